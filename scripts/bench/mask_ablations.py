"""What each part of the masks' method is worth, on a third of each training split that is held out."""

from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch

from bench import datasets
from bench.datasets import Extractions
from bench.drawn import DRAWN
from bench.findings import SETS, dice
from bench.masks import RESNET, mask_path, true_values
from bench.tables import heading, row
from torchmil import Annotator
from torchmil.annotator.maps.mask_model import MaskModel
from torchmil.annotator.maps.training import fit_mask_model
from torchmil.annotator.predicting import Predictor, Scores
from torchmil.annotator.preparing import prepare
from torchmil.core.errors import reraise
from torchmil.evaluation import MaskScorer
from torchmil.extraction.views import Batch
from torchmil.io.outlines.folders import read_mask

_NAME_PARTS = {"skin": 3, "lung_he": 1}  # that name an image's field

# What to put in the place of which name, to do without something.
_IN_TRAINING: dict[str, dict[str, Any]] = {
    "the permission": {"head._PERMISSION": 0},
    "revising the teacher": {"head._TEACHER_ALONE": 1},
    "dropout": {"head._DROPPED": 0},
    "the textons": {"cells._THRESHOLD": 1e3},
}
_OF_FINDINGS: dict[str, dict[str, Any]] = {
    "favouring novel cells": {"head._NOVELTY": 0},
    "learning the shares": {"head.Head.pool": lambda head, by_share: by_share.mean(-1)},
    "self-training": {"training.self_train": lambda *given: None},
    "setting flooded masks aside": {"self_training._FLOODED": 1e6},
    "the rule for thin findings": {"self_training._BODY": 1},
    "favouring a small finding's cells": {"self_training._FAVOUR": 0},
    "filling the gaps of scattered findings": {"self_training._SCATTERED": np.inf},
    "the regions' say in broad findings": {"self_training._BROAD": 1},
}
_OF_TISSUES: dict[str, dict[str, Any]] = {"restaining": {"examples._STAIN_SPREAD": 0}}
_IN_DRAWING: dict[str, dict[str, Any]] = {
    "the walk": {"edges._STEPS": 0},
    "damping the border": {"edges._BORDER": 1},
    "choosing the cut": {"findings._SPREAD_LEVELS": (0.44,), "findings._PEAK_LEVELS": (2.0,)},
    "cutting along the peaks": {"findings._PEAK_LEVELS": (2.0,)},
    "clearing a lesion's rim": {"edges._SAME_COLOUR": 0},
    "weighing by colour": {"edges._COLOUR_POWER": 0},
    "smoothing among like cells": {"mask_model.smooth_by_features": lambda scores, cells: scores},
    "the blanks": {"mask_model.blank_places": lambda pixels, kinds: pixels[:, :1] < 0},
    "the temperature": {"findings._TEMPERATURE": 1},
    "following edges": {"edges._FLAT": 1e9},
}


def replaced(values: dict[str, Any]) -> ExitStack:
    stack = ExitStack()
    for name, value in values.items():
        stack.enter_context(mock.patch(f"torchmil.annotator.maps.{name}", value))
    return stack


class Split(NamedTuple):
    """Images to fit on, with their labels and groups, and held-out images with their true masks."""

    images: list[Any]
    terms: Any
    groups: np.ndarray | None
    held: list[Any]
    truth: list[np.ndarray]


def _real_split(name: str) -> Split:
    """A third of the training split's groups is held out."""
    labels = datasets.labels(name, "train")
    fields = ["_".join(image.split("_")[: _NAME_PARTS.get(name)]) for image in labels.images]
    groups = np.array(labels.columns.get("group") or labels.columns.get("patient") or fields)
    shuffled = np.random.default_rng(0).permutation(np.unique(groups))
    is_held = np.isin(groups, shuffled[: len(shuffled) // 3])
    fitted = labels.select(np.flatnonzero(~is_held))
    held = labels.select(np.flatnonzero(is_held & labels.matrix.any(1)))
    folder = datasets.folder(name) / "images"
    truth = [read_mask(mask_path(name, image)) for image in held.images]
    return Split(fitted.paths_in(folder), fitted, groups[~is_held], held.paths_in(folder), truth)


def _drawn_split(name: str) -> Split:
    rng = np.random.default_rng(0)
    images = [DRAWN[name](i % 2 == 0, rng)[0] for i in range(80)]
    held, truth = zip(*(DRAWN[name](True, rng) for _ in range(30)))
    return Split(images, [["finding"], []] * 40, None, list(held), list(truth))


class _OwnCells(Predictor):
    """Masks that were fitted anew need not have the vote's cells, so they take nothing from it."""

    def scores(self, batch: Batch) -> Scores:
        return super().scores(batch)._replace(logits={})


class Trial:
    """A model, and images that it has not seen."""

    def __init__(self, name: str, features: str, device: torch.device) -> None:
        self.name = name
        split = _drawn_split(name) if name in DRAWN else _real_split(name)
        with mock.patch("torchmil.annotator.mask_fitting.fit_mask_model", wraps=fit_mask_model) as spy:
            self.model = Annotator(features=features, device=device)
            self.model.fit(split.images, split.terms, groups=split.groups)
        self.cases, self.training = spy.call_args.args
        self.truth = split.truth
        self.source, _ = prepare(self.model, split.held)
        self.least_confidence = self.model.mask_model_.settings.least_confidence
        self.batches = list(self.source.read(range(len(split.held)), reraise))

    def refit(self, **changes: Any) -> MaskModel:
        masks = fit_mask_model(self.cases, self.training._replace(**changes)).model
        masks.settings = replace(masks.settings, least_confidence=self.least_confidence)
        return masks

    def score(self, masks: MaskModel | None) -> float:
        """Dice for findings, and otherwise mIoU."""
        self.model.mask_model_ = masks
        results = (result for _, result in _OwnCells(self.model).annotate(self.source, self.batches))
        if self.name in (*SETS, *DRAWN):
            return float(np.mean([dice(each.mask >= 0, true > 0) for each, true in zip(results, self.truth)]))
        scorer = MaskScorer(self.model.terms_, true_values(self.name))
        for result, true in zip(results, self.truth):
            scorer.add(result, true, None)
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
    trials = [*((name, "classic") for name in (*SETS, *DRAWN, "skin", "glands", "lung_he")), ("msrc", RESNET)]
    columns = [_column(Trial(name, features, work.device)) for name, features in trials]
    heading("Held-out training images", "Without", *(name for name, _ in trials))
    for part in dict.fromkeys(chain(*columns)):
        row(part, *(column.get(part, "") for column in columns))
