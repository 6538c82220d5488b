"""The default model's masks against the public ones, on the test splits."""

from pathlib import Path

import numpy as np

from bench import datasets
from bench.accuracy import DINO
from bench.datasets import Extractions
from bench.tables import heading, row
from torchmil import Annotation, Annotator
from torchmil.evaluation.assessment import assess
from torchmil.io.images.masks import read_mask

_MEASURES = {
    "map": "MAP",
    "top_region_purity": "Top-region purity",
    "pixel_accuracy": "Pixel accuracy",
    "miou": "mIoU",
    "dice": "Dice",
}


def _tumour_share_error(result: Annotation) -> float:
    """The share is tumour over tumour and stroma, whose values in the masks are 1 and 2."""
    true = read_mask(datasets.folder("lung_he") / "masks" / Path(result.name).with_suffix(".png"))
    found = result.areas["tumour"] / max(sum(result.areas.values()), 1e-9)
    return abs(found - (true == 1).sum() / max(np.isin(true, (1, 2)).sum(), 1))


def _measure(name: str, features: str, extractions: Extractions) -> None:
    root, errors = datasets.folder(name), []
    annotator = Annotator(features=features, device=extractions.device).fit(
        root / "images", datasets.labels(name, "train")
    )
    observe = (
        (lambda result, truth: errors.append(_tumour_share_error(result))) if name == "lung_he" else None
    )
    truth = root / "masks", root / "mask_values.csv"
    scores = assess(annotator, root / "images", datasets.labels(name, "test"), truth, None, observe)
    row(name, features, *(scores[key] for key in _MEASURES), float(np.mean(errors)) if errors else "")


def masks(extractions: Extractions, repeats: int | None) -> None:
    """The default model's masks on MSRC and the lung tiles, with and without a backbone."""
    heading("Masks", "Data", "Features", *_MEASURES.values(), "Error of the tumour share")
    for features in ("classic", DINO):
        for name in ("lung_he", "msrc"):
            _measure(name, features, extractions)
