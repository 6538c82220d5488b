"""The README's picture."""

import numpy as np
from PIL import Image

from bench import datasets
from bench.datasets import Extractions
from bench.masks import mask_path, true_values
from torchmil import Annotation, Annotator
from torchmil.demo import make_findings
from torchmil.evaluation import MaskScorer
from torchmil.io.outlines.folders import read_mask
from torchmil.report import overlay

_COUNT = 4
_SIDE = 280
_GAP = 8


def _quality(result: Annotation, image: str) -> float:
    """The lower of the terms' IoU. Glass that has a term counts twenty times against it."""
    truth = read_mask(mask_path("lung_he", image))
    scorer = MaskScorer(list(result.scores), true_values("lung_he"))
    scorer.add(result, truth, None)
    least = min(row["iou"] or 0 for row in scorer.overlaps()["per_term"].values())
    return least - 20 * ((truth == 0) & (result.mask >= 0)).mean()


def picture(work: Extractions, repeats: int | None) -> None:
    """The test tiles of lung_he whose masks are best, and a drawn lesion, as masks.jpg in --cache."""
    images = datasets.folder("lung_he") / "images"
    annotator = Annotator(device=work.device).fit(images, datasets.labels("lung_he", "train"))
    test = datasets.labels("lung_he", "test")
    both = test.select(np.flatnonzero(test.matrix.all(1)))
    found = annotator.annotate(both.paths_in(images))
    overlaps = [_quality(result, image) for result, image in zip(found, both.images)]
    chosen = [found[i] for i in np.argsort(overlaps)[:-_COUNT:-1]]
    scans, (_, scan) = make_findings(60, shadows=False), make_findings(2, shadows=False, seed=1).images
    results = chosen + Annotator(device=work.device).fit(scans.images, scans.terms).annotate([scan])
    step = _SIDE + _GAP
    sheet = Image.new("RGB", (_COUNT * step - _GAP, 2 * step - _GAP), "white")
    for column, result in enumerate(results):
        sheet.paste(result.canvas(_SIDE)[0], (column * step, 0))
        sheet.paste(overlay(result, side=_SIDE), (column * step, step))
    work.cache.mkdir(parents=True, exist_ok=True)
    sheet.save(work.cache / "masks.jpg", quality=88)
