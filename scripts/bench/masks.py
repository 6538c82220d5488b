"""The default model's masks against the public ones, on the test splits."""

import shutil
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from bench import datasets
from bench.accuracy import DINO
from bench.datasets import Extractions
from bench.tables import duration, heading, row
from torchmil import Annotator
from torchmil.annotator.mask_fitting import MaskFit
from torchmil.evaluation.assessment import assess
from torchmil.io.images.masks import read_mask_values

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


def pick_outlined(name: str, count: int) -> list[str]:
    """Training images at random. A larger pick includes each smaller one."""
    return np.random.default_rng(0).permutation(datasets.labels(name, "train").images)[:count].tolist()


def fit_and_score(name: str, features: str, outlined: Sequence[str], device: Any) -> dict[str, Any]:
    """The scores on the test split, and under "seconds" how much of the fit went into the masks."""
    root = datasets.folder(name)
    values = root / "mask_values.csv"
    fit_masks = MaskFit.fit
    seconds = []

    def timed(*arguments: Any) -> Any:
        start = time.perf_counter()
        fitted = fit_masks(*arguments)
        seconds.append(time.perf_counter() - start)
        return fitted

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(MaskFit, "fit", timed):
        for image in outlined:
            shutil.copy(mask_path(name, image), folder)
        outlines: dict[str, Any] = {"masks": folder, "mask_values": values} if outlined else {}
        annotator = Annotator(features=features, device=device)
        annotator.fit(root / "images", datasets.labels(name, "train"), **outlines)
        declared = Path(folder, "declared.csv")
        declared.write_text("".join(f"{value},{term}\n" for value, term in true_values(name).items()))
        truth = root / "masks", declared
        scores = assess(annotator, root / "images", datasets.labels(name, "test"), truth, None)
    return scores | {"seconds": sum(seconds)}


def _table(features: Sequence[str], work: Extractions) -> None:
    heading("Masks", "Data", "Outlined", "Features", *_MEASURES.values(), "Learning the masks")
    for spec in features:
        for name, count in _RUNS[spec]:
            scores = fit_and_score(name, spec, pick_outlined(name, count), work.device)
            row(name, count, spec, *(scores[key] for key in _MEASURES), duration(scores["seconds"]))


def masks(work: Extractions, repeats: int | None) -> None:
    """The default model's masks on skin, glands, lung and MSRC."""
    _table(["classic"], work)


def mask_backbones(work: Extractions, repeats: int | None) -> None:
    """The same masks with resnet18 and dinov2-small."""
    _table([RESNET, DINO], work)
