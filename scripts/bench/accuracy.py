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
from torchmil.functional import average_hausdorff
from torchmil.inputs import as_inputs
from torchmil.io import find_images, read_image
from torchmil.io.bags.shards import ShardFolder
from torchmil.kernels.color import rgb_to_luv
from torchmil.learners import learner_named

RESNET, DINO = "timm:resnet18.a1_in1k", "hf:facebook/dinov2-small"
_ALL = ("ensemble", "citation-knn", "gpmil", "ebmil")
RUNS = [
    ("corel1000", "dwt", ("citation-knn",)),
    ("corel1000", "classic", _ALL),
    ("msrc", "dwt", ("citation-knn",)),
    ("msrc", "classic", _ALL),
    ("msrc", RESNET, ("ensemble",)),
    ("msrc", DINO, ("ensemble",)),
    ("lung_he", "classic", ("ensemble",)),
    ("lung_he", DINO, ("ensemble",)),
]
_MEASURES = {
    "map": "MAP",
    "roc_auc": "ROC AUC",
    "f1": "F1",
    "top_region_purity": "Purity",
    "pixel_accuracy": "Pixel accuracy",
    "calibration_error": "Calibration error",
    "brier": "Brier",
}


@torch.no_grad()
def _pooled(name: str, backbone: str, split: str, device: torch.device) -> np.ndarray:
    """The library's own preprocessing and pooled output: what a user would feed to a probe."""
    from PIL import Image

    pictures = [
        Image.open(datasets.folder(name) / "images" / file).convert("RGB")
        for file in datasets.labels(name, split).images
    ]
    library, _, model = backbone.partition(":")
    if library == "timm":
        import timm

        network = timm.create_model(model, pretrained=True, num_classes=0).eval().to(device)
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
        parts = [network(x.to(device)) for x in torch.stack(list(map(transform, pictures))).split(16)]
    else:
        from transformers import AutoImageProcessor, AutoModel

        network = AutoModel.from_pretrained(model).to(device)
        pixels = AutoImageProcessor.from_pretrained(model)(pictures, return_tensors="pt").pixel_values
        parts = [network(x.to(device)).pooler_output for x in pixels.split(16)]
    return torch.cat(parts).cpu().numpy()


def _image_means(name: str, shards: Path, split: str) -> np.ndarray:
    """The mean of the feature map over the whole, uncropped image: the very features that we learn from."""
    means = {
        file: np.average(bag.numpy(), 0, np.bincount(cut.regions.flatten()))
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


def _members_brier(learner: Any, extractions: Extractions, name: str, features: str) -> str:
    bags, y = extractions.splits(name, features)[1]
    scores = [np.mean((member.predict_proba(bags).cpu().numpy() - y) ** 2) for member in learner.members_]
    return ", ".join(f"{score:.4f}" for score in scores)


def accuracy(extractions: Extractions, repeats: int | None) -> None:
    """The Annotator on each set's test split, and linear probes. It downloads two backbones."""
    heading("Test splits", "Data", "Features", "Learner", *_MEASURES.values(), "Members' Brier")
    for name, features, learners in RUNS:
        shards, root = extractions.shards(name, features), datasets.folder(name)
        masks = (root / "masks", root / "mask_values.csv") if (root / "masks").exists() else None
        for learner in learners:
            annotator = Annotator(learner=learner_named(learner), device=extractions.device)
            annotator.fit(shards, datasets.labels(name, "train"))
            scores = assess(annotator, as_inputs(shards), datasets.labels(name, "test"), masks, None)
            scores["brier"] = f"{scores['brier']:.4f}"
            members = (
                _members_brier(annotator.learner_, extractions, name, features)
                if learner == "ensemble"
                else ""
            )
            row(name, features, learner, *(scores.get(key, "") for key in _MEASURES), members)
        if name == "msrc" and features in (RESNET, DINO):
            for kind, describe in (
                ("the model's pooled output", partial(_pooled, name, features, device=extractions.device)),
                ("the mean of its feature map", partial(_image_means, name, shards)),
            ):
                row(name, features, f"probe on {kind}", _probe(name, describe), *[""] * len(_MEASURES))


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
