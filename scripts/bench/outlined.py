"""What outlines buy, beside the kind of pixel classifier that QuPath and ilastik have."""

from collections.abc import Sequence

import numpy as np
from PIL import Image
from skimage.feature import multiscale_basic_features
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import jaccard_score

from bench import datasets
from bench.datasets import Extractions
from bench.findings import SETS, on_test_split
from bench.masks import correct, fitted, mask_path, mask_scores, pick_outlined
from bench.tables import duration, heading, row, spread
from torchmil import Annotator
from torchmil.io.outlines.folders import read_mask

_DATA = "glands"
_COUNTS = (1, 3, 10, 30)
_TRAINING_PIXELS = 60_000
_STRIDE = 3  # between the pixels that the forest is scored on


def _pixels(images: Sequence[str], stride: int) -> tuple[np.ndarray, np.ndarray]:
    """The features of the labelled pixels, and their values in the true masks."""
    features = []
    values = []
    for image in images:
        picture = np.asarray(Image.open(datasets.folder(_DATA) / "images" / image))
        described = multiscale_basic_features(picture, sigma_min=1, sigma_max=16, channel_axis=-1)
        truth = read_mask(mask_path(_DATA, image))[::stride, ::stride]
        features.append(described[::stride, ::stride][truth > 0])
        values.append(truth[truth > 0])
    return np.concatenate(features), np.concatenate(values)


def _forest_miou(outlined: Sequence[str], test: tuple[np.ndarray, np.ndarray]) -> float:
    features, values = _pixels(outlined, 1)
    rows = np.random.default_rng(0).permutation(len(values))[:_TRAINING_PIXELS]
    forest = RandomForestClassifier(50, max_depth=12, n_jobs=-1, random_state=0)
    forest.fit(features[rows], values[rows])
    return float(jaccard_score(test[1], forest.predict(test[0]), average="macro"))


def _score(name: str, annotator: Annotator) -> float:
    return on_test_split(name, annotator)["dice"] if name in SETS else mask_scores(name, annotator)["miou"]


def _by_count(name: str, seeds: range, work: Extractions) -> None:
    """Print a row with the scores for no outlines and for each count."""
    annotator, _ = fitted(name, "classic", work.device)
    scores = [[_score(name, annotator)]]
    seconds = []
    for count in _COUNTS:
        scores.append([])
        for seed in seeds:
            seconds.append(correct(annotator, name, pick_outlined(name, count, seed)))
            scores[-1].append(_score(name, annotator))
    row(name, scores[0][0], *map(spread, scores[1:]), duration(max(seconds)))


def outlined(work: Extractions, repeats: int | None) -> None:
    """The masks against the number of outlined images."""
    heading("Outlined images", "Data", "0", *map(str, _COUNTS), "The longest fit_masks")
    _by_count(_DATA, range(repeats or 3), work)
    _by_count("ultrasound", range(repeats or 3), work)
    test = _pixels(datasets.labels(_DATA, "test").images, _STRIDE)
    theirs = [_forest_miou(pick_outlined(_DATA, count), test) for count in _COUNTS]
    row("glands, pixel classifier", "", *theirs, "")
