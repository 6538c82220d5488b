"""What each part of the masks' method is worth, on a third of each training split that is held out."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any
from unittest import mock

import numpy as np

from bench import datasets
from bench.accuracy import DINO
from bench.datasets import Extractions
from bench.masks import RESNET, mask_path, true_values
from bench.tables import heading, row
from torchmil import Annotator
from torchmil.annotator.estimator import prepare
from torchmil.annotator.predicting import Predictor
from torchmil.errors import reraise
from torchmil.evaluation import MaskScorer
from torchmil.io.images.masks import read_mask
from torchmil.localization.mask_model import MaskModel, resized
from torchmil.localization.mask_training import fit_mask_model

_RUNS = [
    ("skin", "classic"),
    ("lung_he", "classic"),
    ("msrc", "classic"),
    ("glands", RESNET),
    ("lung_he", DINO),
    ("msrc", DINO),
]
_NAME_PARTS = {"skin": 3, "glands": 2, "lung_he": 1, "msrc": None}  # that name an image's field

# What to put in the place of which name, to do without something.
_IN_TRAINING: dict[str, tuple[str, Any]] = {
    "the regions as teacher": ("head.loss.cross_entropy", lambda log_p, targets: 0.0),
    "whitening": ("head.training.whitened", lambda layer, pixels: nullcontext()),
    "revising the teacher": ("head.training._REVISIONS", ()),
}
_IN_DRAWING: dict[str, tuple[str, Any]] = {
    "smoothing by a backbone": ("image_map.smooth_by_features", lambda scores, maps: scores),
    "weighing by colour": ("image_map.weigh_by_colour", lambda scores, colour, stride: scores),
    "taking off a halo": ("image_map._without_halo", lambda scores, colour: scores),
    "spreading none over glass": ("image_map._without_bare_glass", lambda scores, is_glass: scores),
    "following edges": ("image_map.follow_edges", lambda grey, scores: resized(scores, *grey.shape)),
}


def _replaced(name: str, value: Any) -> Any:
    return mock.patch(f"torchmil.localization.{name}", value)


def _held_out(name: str, images: list[str]) -> np.ndarray:
    fields = np.array(["_".join(image.split("_")[: _NAME_PARTS[name]]) for image in images])
    shuffled = np.random.default_rng(0).permutation(np.unique(fields))
    return np.isin(fields, shuffled[: len(shuffled) // 3])


def _column(name: str, features: str, work: Extractions) -> dict[str, float]:
    root = datasets.folder(name)
    labels = datasets.labels(name, "train")
    held = _held_out(name, labels.images)
    with mock.patch("torchmil.annotator.mask_fitting.fit_mask_model", wraps=fit_mask_model) as spy:
        annotator = Annotator(features=features, device=work.device)
        annotator.fit(root / "images", labels.select(np.flatnonzero(~held)))
    cases, training = spy.call_args.args
    paths = labels.select(np.flatnonzero(held)).paths_in(root / "images")
    source, predictor = prepare(annotator, paths)
    batches = list(source.read(range(len(paths)), reraise))

    def miou(masks: MaskModel | None) -> float:
        scorer = MaskScorer(annotator.terms_, true_values(name))
        for i, result in Predictor(predictor.model._replace(mask_model=masks)).annotate(source, batches):
            scorer.add(result, read_mask(mask_path(name, paths[i].name)), None)
        return scorer.overlaps()["miou"]

    found = {"nothing": miou(annotator.mask_model_)}
    found["the head"] = miou(fit_mask_model(cases, training._replace(steps=0)))
    for part, replacement in _IN_TRAINING.items():
        with _replaced(*replacement):
            found[part] = miou(fit_mask_model(cases, training))
    for part, replacement in _IN_DRAWING.items():
        with _replaced(*replacement):
            found[part] = miou(annotator.mask_model_)
    masks = annotator.mask_model_
    assert masks is not None
    masks.settings = replace(masks.settings, prior_power=0.0)
    found["the regions as prior"] = miou(masks)
    return found


def mask_ablations(work: Extractions, repeats: int | None) -> None:
    """mIoU without each part of the masks' method, on held-out training images."""
    columns = [_column(name, features, work) for name, features in _RUNS]
    heading("mIoU on held-out training images", "Without", *(", ".join(run) for run in _RUNS))
    for part in columns[0]:
        row(part, *(column[part] for column in columns))
