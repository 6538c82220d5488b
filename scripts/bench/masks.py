"""The default model's masks against the public ones, on the test splits."""

import shutil
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bench import datasets
from bench.accuracy import DINO
from bench.datasets import Extractions
from bench.tables import duration, heading, row
from torchmil import Annotator
from torchmil.evaluation.assessment import assess
from torchmil.io.outlines.folders import read_mask_values

RESNET = "timm:resnet18.a1_in1k"
_MEASURES = {
    "miou": "mIoU",
    "dice": "Dice",
    "pixel_accuracy": "Pixel accuracy",
    "top_region_purity": "Top-region purity",
    "map": "MAP",
}
_RUNS = {  # data, and the number of outlined images
    "classic": [("skin", 0), ("glands", 0), ("glands", 30), ("lung_he", 0), ("msrc", 0)],
    RESNET: [("skin", 0), ("glands", 0), ("glands", 30)],
    DINO: [("skin", 0), ("glands", 0), ("lung_he", 0), ("msrc", 0)],
}


def mask_path(name: str, image: str) -> Path:
    return datasets.folder(name) / "masks" / Path(image).with_suffix(".png")


def true_values(name: str) -> dict[int, str]:
    """What the values of a set's masks stand for. In these sets, 0 is unlabelled and not "no term"."""
    return read_mask_values(datasets.folder(name) / "mask_values.csv") | {0: "unlabelled"}


def pick_outlined(name: str, count: int, seed: int = 0) -> list[str]:
    """Training images that have a term, at random. A larger pick includes each smaller one."""
    labels = datasets.labels(name, "train")
    return (
        np.random.default_rng(seed)
        .permutation(np.compress(labels.matrix.any(1), labels.images))[:count]
        .tolist()
    )


def fitted(name: str, features: str, device: Any, seed: int = 0) -> tuple[Annotator, float]:
    """The default model of a training split, with its groups kept whole, and the seconds that it took."""
    labels = datasets.labels(name, "train")
    start = time.perf_counter()
    annotator = Annotator(features=features, device=device, seed=seed)
    annotator.fit(datasets.folder(name) / "images", labels, groups=labels.columns.get("group"))
    return annotator, time.perf_counter() - start


def correct(annotator: Annotator, name: str, outlined: Sequence[str]) -> float:
    """Learn the masks again with the true ones of some training images. Returns the seconds."""
    root = datasets.folder(name)
    with tempfile.TemporaryDirectory() as folder:
        for image in outlined:
            shutil.copy(mask_path(name, image), folder)
        start = time.perf_counter()
        annotator.fit_masks(
            root / "images", datasets.labels(name, "train"), folder, mask_values=root / "mask_values.csv"
        )
        return time.perf_counter() - start


def mask_scores(name: str, annotator: Annotator) -> dict[str, Any]:
    """The scores on the test split."""
    root = datasets.folder(name)
    with tempfile.TemporaryDirectory() as folder:
        declared = Path(folder, "declared.csv")
        declared.write_text("".join(f"{value},{term}\n" for value, term in true_values(name).items()))
        return assess(
            annotator, root / "images", datasets.labels(name, "test"), (root / "masks", declared), None
        )


def _table(features: Sequence[str], work: Extractions) -> None:
    heading("Masks", "Data", "Outlined", "Features", *_MEASURES.values(), "The fit")
    annotator: Any = None
    for spec in features:
        for name, count in _RUNS[spec]:
            if count:  # its model is that of the row before
                seconds = correct(annotator, name, pick_outlined(name, count))
            else:
                annotator, seconds = fitted(name, spec, work.device)
            scores = mask_scores(name, annotator)
            row(name, count, spec, *(scores[key] for key in _MEASURES), duration(seconds))


def masks(work: Extractions, repeats: int | None) -> None:
    """The default model's masks on skin, glands, lung and MSRC."""
    _table(["classic"], work)


def mask_backbones(work: Extractions, repeats: int | None) -> None:
    """The same masks with resnet18 and dinov2-small."""
    _table([RESNET, DINO], work)
