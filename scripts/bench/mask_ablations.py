"""What each part of the masks' method is worth, on a third of each training split that is held out."""

from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from typing import Any
from unittest import mock

import numpy as np
import torch

from bench import datasets
from bench.datasets import Extractions
from bench.findings import SETS, finding_scores
from bench.masks import mask_path, true_values
from bench.tables import heading, row
from torchmil import Annotator
from torchmil.annotator.estimator import prepare
from torchmil.annotator.maps.cells import resized
from torchmil.annotator.maps.mask_model import MaskModel
from torchmil.annotator.maps.training import fit_mask_model
from torchmil.annotator.predicting import Predictor
from torchmil.core.errors import reraise
from torchmil.evaluation import MaskScorer
from torchmil.io.outlines.folders import read_mask

_NAME_PARTS = {"skin": 3, "lung_he": 1}  # that name an image's field

# What to put in the place of which name, to do without something.
_IN_TRAINING: dict[str, dict[str, Any]] = {
    "the permission": {"head._PERMISSION": 0},
    "the halo": {"head._HALO": 0},
    "revising the teacher": {"head._TEACHER_ALONE": 1},
    "dropout": {"head._DROPPED": 0},
}
_OF_FINDINGS: dict[str, dict[str, Any]] = {
    "favouring novel cells": {"head._NOVELTY": 0},
    "learning the shares": {"head.Head.pool": lambda head, by_share: by_share.mean(-1)},
    "self-training": {"training.self_train": lambda *given: None},
    "the rule for thin findings": {"self_training._BODY": 1},
    "filling the gaps of scattered findings": {"self_training._SCATTERED": np.inf},
    "the regions' say in broad findings": {"self_training._BROAD": 1},
}
_OF_TISSUES: dict[str, dict[str, Any]] = {"restaining": {"examples._STAIN_SPREAD": 0}}
_IN_DRAWING: dict[str, dict[str, Any]] = {
    "the walk": {"edges._STEPS": 0},
    "choosing the cut": {"edges._LEVELS": (0.5,)},
    "keeping the head's surest places": {"mask_model._SURE": 2},
    "clearing a lesion's rim": {"edges._SAME_COLOUR": 0},
    "weighing by colour": {"edges._COLOUR_POWER": 0},
    "the temperature": {"mask_model._TEMPERATURE": 1},
    "following edges": {"score_map.follow_edges": lambda pixels, scores: resized(scores, *pixels.shape[2:])},
}


def replaced(values: dict[str, Any]) -> ExitStack:
    stack = ExitStack()
    for name, value in values.items():
        stack.enter_context(mock.patch(f"torchmil.annotator.maps.{name}", value))
    return stack


class Trial:
    """A model of two thirds of a training split's groups, and the images of the others."""

    def __init__(self, name: str, features: str, device: torch.device) -> None:
        self.name = name
        labels = datasets.labels(name, "train")
        fields = ["_".join(image.split("_")[: _NAME_PARTS.get(name)]) for image in labels.images]
        groups = np.array(labels.columns.get("group") or labels.columns.get("patient") or fields)
        shuffled = np.random.default_rng(0).permutation(np.unique(groups))
        held = np.isin(groups, shuffled[: len(shuffled) // 3])
        images = datasets.folder(name) / "images"
        with mock.patch("torchmil.annotator.mask_fitting.fit_mask_model", wraps=fit_mask_model) as spy:
            annotator = Annotator(features=features, device=device)
            annotator.fit(images, labels.select(np.flatnonzero(~held)), groups=groups[~held])
        self.cases, self.training = spy.call_args.args
        self.held = labels.select(np.flatnonzero(held))
        self.source, predictor = prepare(annotator, self.held.paths_in(images))
        self.model = predictor.model
        self.least_confidence = self.model.mask_model_.settings.least_confidence
        self.batches = list(self.source.read(range(len(self.held)), reraise))

    def refit(self, **changes: Any) -> MaskModel:
        masks = fit_mask_model(self.cases, self.training._replace(**changes)).model
        masks.settings = replace(masks.settings, least_confidence=self.least_confidence)
        return masks

    def score(self, masks: MaskModel | None) -> float:
        """Dice for findings, and otherwise mIoU."""
        self.model.mask_model_ = masks
        predictor = Predictor(self.model)
        results = [result for _, result in predictor.annotate(self.source, self.batches)]
        if self.name in SETS:
            return finding_scores(self.name, self.held.images, results, self.held.matrix)["dice"]
        scorer = MaskScorer(self.model.terms_, true_values(self.name))
        for image, result in zip(self.held.images, results):
            scorer.add(result, read_mask(mask_path(self.name, image)), None)
        return scorer.overlaps()["miou"]


def _column(trial: Trial) -> dict[str, float]:
    masks = trial.model.mask_model_
    assert masks is not None
    found = {"nothing": trial.score(masks), "the head": trial.score(trial.refit(steps=0))}
    for part, values in (_IN_TRAINING | (_OF_FINDINGS if masks.settings.background else _OF_TISSUES)).items():
        with replaced(values):
            found[part] = trial.score(trial.refit())
    for part, values in _IN_DRAWING.items():
        with replaced(values):
            found[part] = trial.score(masks)
    masks.settings = replace(masks.settings, prior_power=0.0)
    return found | {"the regions as prior": trial.score(masks)}


def mask_ablations(work: Extractions, repeats: int | None) -> None:
    """Dice or mIoU without each part of the masks' method, on held-out training images."""
    names = *SETS, "glands", "lung_he"
    columns = [_column(Trial(name, "classic", work.device)) for name in names]
    heading("Held-out training images", "Without", *names)
    for part in dict.fromkeys(chain(*columns)):
        row(part, *(column.get(part, "") for column in columns))
