"""Small findings: lesions in ultrasound scans, and defects in magnetic tiles."""

import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import train
from sklearn.metrics import average_precision_score

from bench import datasets
from bench.datasets import Extractions
from bench.masks import RESNET, fitted, mask_path
from bench.tables import duration, heading, row, spread
from torchmil import Annotation, Annotator, load
from torchmil.io.outlines.folders import read_mask

SETS = ("ultrasound", "defects")


def dice(found: np.ndarray, true: np.ndarray) -> float:
    return 2 * (found & true).sum() / max(1, found.sum() + true.sum())


def finding_scores(
    name: str, images: Iterable[str], results: Iterable[Annotation], truth: np.ndarray
) -> dict[str, float]:
    """MAP; the mean Dice of the images with a finding; and the share of the others that get no outline."""
    confidences = []
    overlaps = []
    clean = []
    for image, result, labels in zip(images, results, truth):
        confidences.append(np.nan_to_num(list(result.scores.values())))
        found = result.mask >= 0
        if labels.any():
            overlaps.append(dice(found, read_mask(mask_path(name, image)) > 0))
        else:
            clean.append(not found.any())
    return {
        "map": average_precision_score(truth, confidences),
        "dice": np.mean(overlaps),
        "clean": np.mean(clean),
    }


def on_test_split(name: str, annotator: Annotator) -> dict[str, Any]:
    test = datasets.labels(name, "test")
    results = annotator.iter_annotate(test.paths_in(datasets.folder(name) / "images"))
    return finding_scores(name, test.images, results, test.matrix_for(annotator.terms_))


def findings(work: Extractions, repeats: int | None) -> None:
    """Terms and masks of small findings, with no download and with resnet18, over three seeds."""
    heading("Small findings", "Data", "Features", "MAP", "Dice", "Clean", "The fit")
    for features in ("classic", RESNET):
        for name in SETS:
            scores = []
            for seed in range(repeats or 3):
                annotator, seconds = fitted(name, features, work.device, seed)
                scores.append(list(on_test_split(name, annotator).values()))
            row(name, features, *map(spread, np.transpose(scores)), duration(seconds))


def fine_tuning(work: Extractions, repeats: int | None) -> None:
    """What ``scripts/train.py`` adds to resnet18 on the ultrasound scans, at its own working size."""
    heading("Fine-tuning on ultrasound", "resnet18", "MAP", "Dice", "Clean")
    root = datasets.folder("ultrasound")
    labels = datasets.labels("ultrasound", "train")
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "model.safetensors")
        given = [
            root / "images",
            "--labels",
            labels.path,
            "--groups",
            "group",
            "--encoder",
            RESNET,
            "--out",
            out,
        ]
        given += ["--checkpoint", Path(folder, "checkpoint.pt"), "--workers", 0, "--device", work.device]
        train.main(list(map(str, given)))
        tuned = load(out, work.device)
    frozen = Annotator(features=RESNET, size=tuned.size, device=work.device)
    frozen.fit(root / "images", labels, groups=labels.column("group"))
    for name, annotator in (("Frozen", frozen), ("Tuned", tuned)):
        row(name, *on_test_split("ultrasound", annotator).values())
