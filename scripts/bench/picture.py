"""The README's picture."""

import numpy as np
from PIL import Image

from bench import datasets
from bench.datasets import Extractions
from torchmil import Annotator
from torchmil.report import overlay

_COUNT = 4
_SIDE = 280
_GAP = 8


def picture(work: Extractions, repeats: int | None) -> None:
    """Random test tiles of lung_he that have both terms, above their overlays, as lung.jpg in --cache."""
    images = datasets.folder("lung_he") / "images"
    annotator = Annotator(device=work.device).fit(images, datasets.labels("lung_he", "train"))
    test = datasets.labels("lung_he", "test")
    paths = test.select(np.flatnonzero(test.matrix.all(1))).paths_in(images)
    chosen = [paths[i] for i in np.random.default_rng(0).permutation(len(paths))[:_COUNT]]
    step = _SIDE + _GAP
    sheet = Image.new("RGB", (_COUNT * step - _GAP, 2 * step - _GAP), "white")
    for column, (path, result) in enumerate(zip(chosen, annotator.annotate(chosen))):
        sheet.paste(Image.open(path).resize((_SIDE, _SIDE), Image.Resampling.BICUBIC), (column * step, 0))
        sheet.paste(overlay(result, side=_SIDE), (column * step, step))
    work.cache.mkdir(parents=True, exist_ok=True)
    sheet.save(work.cache / "lung.jpg", quality=88)
