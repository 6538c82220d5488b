"""From labelled bags to a model. `Annotator.fit` and each fold of ``compare`` come through here."""

import re
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import clone

from torchmil.annotator.familiarity import KnownPatients, fit_known_instances
from torchmil.annotator.model import Model
from torchmil.core.bags import Bags
from torchmil.core.devices import to_numpy
from torchmil.core.disk_bags import DiskBags
from torchmil.core.errors import InputError, listing, reraise
from torchmil.core.folds import encode_groups
from torchmil.core.types import Record
from torchmil.extraction.extractor import Extractor
from torchmil.inputs.base import Inputs, Labelled
from torchmil.io.labels import Labels
from torchmil.io.labels.cells import term_key
from torchmil.io.labels.headers import TERM_HEADERS
from torchmil.io.tables import header_key
from torchmil.learners.common.arguments import as_sample_weights
from torchmil.learners.common.base import Learner
from torchmil.learners.ensemble import Ensemble
from torchmil.tasks import Outcome, Task, task_of_labels

_MOST_GRADES = 6  # more whole numbers than this look like measurements


def task_for(name: str, labels: Labels) -> Task:
    """The task of that name, checked against the labels."""
    if not labels.terms:
        raise InputError("no image has any term, so there is nothing to learn")
    if name == "auto" and labels.task is None:
        _check_for_measurements(labels)
    task = task_of_labels(name, labels)
    if isinstance(task, Outcome):
        task.check_learnable(task.truth(labels, labels.terms))
    return task


def _check_for_measurements(labels: Labels) -> None:
    """A column of numbers, such as months, becomes a class for each number, which is seldom what is meant."""
    several = len(labels.label_columns) > 1  # their numbers then read as "months=12"
    for header in labels.label_columns:
        pattern = re.escape(f"{header}=") * several + r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?"
        numbers = [term for term in labels.terms if re.fullmatch(pattern, term)]
        whole = all(term.rpartition("=")[2].lstrip("+-").removesuffix(".0").isdigit() for term in numbers)
        are_classes = header_key(header) in TERM_HEADERS and _median_count(labels, numbers) > 1
        coded = whole and (len(numbers) <= _MOST_GRADES or are_classes)
        if coded or (not several and len(numbers) < len(labels.terms) / 2):
            continue
        raise InputError(
            f"{labels.path}: the column {header!r} holds {len(numbers)} different numbers, such as "
            f"{listing(numbers, 3)}, and each would become a class of its own; give `task='regression'` for "
            "measurements or `task='ordinal'` for grades, or confirm with `task='classes'` or `task='terms'`"
        )


def _median_count(labels: Labels, terms: list[str]) -> float:
    return float(np.median((labels.matrix_for(terms) == 1).sum(0))) if terms else 0.0


def new_learner(learner: Learner | None, seed: int, device: torch.device) -> Learner:
    """An unfitted copy of the learner, or the default one."""
    if not isinstance(learner, Learner | None):
        raise InputError(
            f"learner must be a learner such as GPMIL(), or your network in a NetworkLearner; got {learner!r}"
        )
    fresh = Ensemble(seed=seed) if learner is None else clone(learner)
    fresh.device = fresh.device or str(device)
    return fresh


def weights_by_image(learner: Learner, labels: Labels, sample_weight: ArrayLike | None) -> dict[str, float]:
    """Checked weights by the labels' names for their images. Empty if none were given."""
    if sample_weight is None:
        return {}
    learner.check_training(sample_weight=True)
    return dict(zip(labels.images, as_sample_weights(sample_weight, len(labels)).tolist()))


def check_training(learner: Learner, training: Record) -> None:
    """Refuse options for the learner's ``fit`` that it would not act on, before the long work."""
    options = ("validation", "callback", "checkpoint", "distributed")
    if unknown := set(training) - {*options, "patience"}:
        raise TypeError(f"fit() got unexpected keyword arguments: {listing(sorted(unknown))}")
    learner.check_training(**{name: bool(training.get(name)) for name in options})
    validation = training.get("validation")
    is_pair = isinstance(validation, tuple | list) and len(validation) == 2
    if not (is_pair or isinstance(validation, float | None)):
        raise InputError("validation must be a pair (images, terms), or a share such as 0.2")


def gather_validation(
    inputs: Inputs, labelled: Labelled, training: Labels, patients: KnownPatients | None
) -> tuple[Bags | DiskBags, np.ndarray | Labels]:
    """The validation inputs and their labels, as a learner takes them."""
    shared, whose = (0, "") if patients is None else patients.among(labelled)
    if shared:
        raise InputError(
            f"{shared} of the {len(labelled.labels)} validation {inputs.unit}s come from {whose}, which "
            "would flatter the model; give `validation` other patients, or a share such as 0.2"
        )
    matrix = _by_position(labelled.labels) if training.task else labelled.labels.matrix_for(training.terms)
    if isinstance(matrix, np.ndarray) and not (matrix == 1).any():
        raise InputError(f"validation: none of its images has any of the terms {listing(training.terms)}")
    return inputs.gather(labelled.positions, reraise).bags, matrix


def takes_vote(learner: Learner, labels: Labels, sample_weight: ArrayLike | None) -> bool:
    """Whether the map may join the learner: the default one, on terms or classes alone."""
    if not isinstance(learner, Ensemble) or learner.held_out_confidences is None:
        return False
    return all(
        each is None for each in (learner.members, learner.class_weight, sample_weight, labels.covariates)
    )


def in_terms_of(model: Model, labels: Labels) -> Labels:
    """The labels with the model's terms as their columns."""
    if foreign := set(map(term_key, labels.terms)) - set(map(term_key, model.terms_)):
        raise InputError(f"the model does not know {listing(sorted(foreign))}; new terms need a new fit")
    return replace(labels, terms=model.terms_, matrix=labels.matrix_for(model.terms_))


def known_terms(names: list[str], terms: Any, count: int) -> list[list[str]]:
    """Each of ``count`` images' terms, from lists of them, from single classes, or from a matrix."""
    if isinstance(terms, np.ndarray | torch.Tensor) and terms.shape == (count, len(names)):
        return [list(compress(names, row)) for row in to_numpy(terms) == 1]
    lists = [[each] if isinstance(each, str) else list(each) for each in terms]
    if len(lists) != count or not all(set(each) <= set(names) for each in lists):
        raise InputError(f"terms must list, for each of the {count} images, some of {listing(names)}")
    return lists


def _by_position(labels: Labels) -> Labels:
    """Labels that are already in the order of their bags, so that nothing matches them by name again."""
    return replace(labels, images=list(map(str, range(len(labels)))), path=None, columns={})


def fit_model(
    learner: Learner,
    bags: Bags | DiskBags,
    labels: Labels,
    groups: np.ndarray | None,
    task: Task,
    seed: int,
    extractor: Extractor | None = None,
    **training: Any,
) -> Model:
    """Fit the learner, and learn which bags are familiar. The masks are left to `MaskFit`."""
    numbers = encode_groups(groups, len(labels))
    y = _by_position(labels) if labels.task else labels.matrix
    learner.fit(
        bags, y, groups=numbers, terms=labels.terms, task=task.name, covariates=labels.covariates, **training
    )
    model = Model.of_learner(learner)
    model.seed = seed
    model.extractor_ = extractor
    model.known_instances_ = fit_known_instances(learner, bags, task.marks(labels.matrix), numbers, seed)
    model.read_with_ = labels.read_with or None
    model.label_columns_ = labels.label_columns
    return model
