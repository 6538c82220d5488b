"""Terms, regions and cuts against the public labels, with default settings, on the test splits."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy.io import loadmat
from scipy.sparse import diags
from scipy.sparse.linalg import eigsh
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from bench import datasets, references
from bench.datasets import Extractions
from bench.tables import heading, row
from torchmil import JSEG, Annotator, NCut
from torchmil.evaluation.assessment import assess
from torchmil.extraction.segmentation.ncut import default_cut
from torchmil.functional import average_hausdorff
from torchmil.io import find_images, read_image
from torchmil.io.bags.shards import ShardFolder
from torchmil.kernels.color import rgb_to_luv
from torchmil.learners import learner_named

DINO = "hf:facebook/dinov2-small"
_BOTH = ("ensemble", "linear-probe")
_ALL = (*_BOTH, "citation-knn", "gpmil", "ebmil")
RUNS = [
    ("corel1000", "classic", _ALL),
    ("msrc", "classic", _ALL),
    ("msrc", DINO, _BOTH),
    ("lung_he", "classic", _BOTH),
    ("lung_he", DINO, _BOTH),
]
_MEASURES = {
    "map": "MAP",
    "roc_auc": "ROC AUC",
    "f1": "F1",
    "accuracy": "Accuracy",
    "calibration_error": "Calibration error",
}


def _image_means(name: str, shards: Path, split: str) -> np.ndarray:
    """The mean of the feature map over the whole, uncropped image: the very features that we learn from."""
    means = {
        file: np.average(bag.numpy(), 0, np.bincount(cut.ids.flatten()))
        for bags, cuts in ShardFolder(shards)
        for file, bag, cut in zip(bags.names, bags, cuts)
    }
    return np.stack([means[file] for file in datasets.labels(name, split).images])


def _probe(name: str, describe: Callable[[str], np.ndarray]) -> float:
    """A logistic regression per term on standardised features, with C chosen on the training split."""
    train, test = (datasets.labels(name, split) for split in ("train", "test"))
    probe = GridSearchCV(
        make_pipeline(StandardScaler(), OneVsRestClassifier(LogisticRegression(max_iter=1000))),
        {"onevsrestclassifier__estimator__C": [0.001, 0.01, 0.1, 1, 10]},
        scoring=lambda model, x, y: average_precision_score(
            y[:, y.any(0)], model.predict_proba(x)[:, y.any(0)]
        ),
        cv=KFold(3, shuffle=True, random_state=0),
    ).fit(describe("train"), train.matrix)
    return float(average_precision_score(test.matrix_for(train.terms), probe.predict_proba(describe("test"))))


def accuracy(extractions: Extractions, repeats: int | None) -> None:
    """The Annotator's terms on each set's test split, and linear probes. It downloads a backbone."""
    heading("Test splits", "Data", "Features", "Learner", *_MEASURES.values())
    for name, features, learners in RUNS:
        shards = extractions.shards(name, features, default_cut())
        for learner in learners:
            annotator = Annotator(learner=learner_named(learner), device=extractions.device)
            annotator.fit(shards, datasets.labels(name, "train"))
            scores = assess(annotator, shards, datasets.labels(name, "test"), None, None)
            row(name, features, learner, *(scores.get(key, "") for key in _MEASURES))
        if features == DINO and name == "msrc":
            probe = _probe(name, partial(_image_means, name, shards))
            row(name, features, "scikit-learn's probe", probe, *[""] * (len(_MEASURES) - 1))


def _covering(segmenter: Any, device: torch.device) -> tuple[float, float]:
    scores, counts = [], []
    for path in find_images(datasets.folder("bsds") / "images"):
        regions = segmenter(read_image(path)[None].to(device))[0].cpu().numpy()
        people = loadmat(datasets.folder("bsds") / "human" / f"{path.stem}.mat")["groundTruth"][0]
        scores.append(
            np.mean([references.covering(regions, p["Segmentation"][0, 0].astype(int)) for p in people])
        )
        counts.append(regions.max() + 1)
    return float(np.mean(scores)), float(np.mean(counts))


def _eigenvalue_error(device: torch.device) -> float:
    images, errors = F.interpolate(datasets.photographs(10), (150, 200), mode="bilinear", antialias=True), []
    for image in images.to(device):
        graph, values, _ = NCut(nodes="pixels")._pixel_spectrum(rgb_to_luv(image[None]))
        weights = references.sparse_graph(graph)
        scale = diags(np.asarray(weights.sum(1)).ravel() ** -0.5)
        exact = np.sort(eigsh(scale @ weights @ scale, 10, sigma=1.0001, return_eigenvectors=False))[::-1]
        errors.append(np.abs(values[0].cpu().numpy() - exact).max())
    return float(max(errors))


def _hausdorff_error(device: torch.device) -> float:
    rng, errors = np.random.default_rng(0), []
    for width, offset in ((9, 0), (9, 1e4), (128, 0), (128, 1e4)):
        x = rng.normal(size=(30, 10, width)) + offset
        x = np.concatenate([x, x + 1e-3 * rng.normal(size=x.shape)]).astype(np.float32)  # near-duplicates
        exact = references.average_hausdorff(x.astype(float), x.astype(float))
        errors.append(
            np.abs(average_hausdorff(torch.tensor(x, device=device)).cpu().numpy() - exact).max()
            / np.median(exact)
        )
    return float(max(errors))


def cuts(extractions: Extractions, repeats: int | None) -> None:
    """Covering on BSDS500's validation images, and numerical errors."""
    heading("Cuts", "Segmenter", "Covering", "Regions")
    for name, segmenter in (
        ("NCut()", NCut()),
        ('NCut(nodes="pixels")', NCut(nodes="pixels")),
        ("JSEG()", JSEG()),
    ):
        covering, regions = _covering(segmenter, extractions.device)
        row(f"`{name}`", covering, f"{regions:.1f}")
    heading("Numerics", "What", "Largest error")
    row(
        "Pixel graph's eigenvalues against `eigsh`, ten 200x150 images",
        f"{_eigenvalue_error(extractions.device):.1e}",
    )
    row(
        "`average_hausdorff` against a float64 loop, over the median distance",
        f"{_hausdorff_error(extractions.device):.1e}",
    )
