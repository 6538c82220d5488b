"""From labelled bags to a model. `Annotator.fit` and each fold of ``compare`` come through here."""

import inspect
import re
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np
import torch
from sklearn.base import clone

from torchmil.annotator.known_patients import KnownPatients
from torchmil.annotator.model import Model
from torchmil.bags import Bags
from torchmil.bags.disk import DiskBags
from torchmil.decisions.folds import encode_groups
from torchmil.decisions.known_instances import fit_known_instances
from torchmil.errors import InputError, listing, reraise
from torchmil.extraction import Extractor
from torchmil.io.labels import Labels
from torchmil.io.labels.headers import TERM_HEADERS
from torchmil.io.labels.marks import term_key
from torchmil.io.tables import header_key
from torchmil.learners.core.base import Learner
from torchmil.learners.core.weighting import as_sample_weights
from torchmil.learners.ensemble import Ensemble
from torchmil.localization.region_model import fit_region_model, learner_factor
from torchmil.runtime.arrays import to_numpy
from torchmil.sources import Labelled, Source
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
            f"{listing(numbers, 3)}, and each would become a class of its own; give --task regression for "
            "measurements or --task ordinal for grades, or confirm with --task classes or --task terms"
        )


def _median_count(labels: Labels, terms: list[str]) -> float:
    return float(np.median((labels.matrix_for(terms) == 1).sum(0))) if terms else 0.0


def new_learner(learner: Any, seed: int, device: torch.device) -> Any:
    """An unfitted copy of the learner, or the default one."""
    fresh = Ensemble(seed=seed) if learner is None else clone(learner, safe=False)
    if isinstance(fresh, type) or not hasattr(fresh, "predict_proba"):
        raise InputError(f"learner must be a learner such as GPMIL(), got {learner!r}")
    if isinstance(fresh, Learner):
        fresh.device = fresh.device or str(device)
    return fresh


def check_able(learner: Any, task: Task, labels: Labels) -> None:
    """Refuse a task or covariates that the learner cannot take, before the long work."""
    if isinstance(learner, Learner):
        learner.check_task(task)
    elif task.is_outcome or labels.covariates is not None:
        what = task.name if task.is_outcome else "covariates"
        raise InputError(f"{type(learner).__name__} is no torchmil learner, so it cannot take {what}")


def weights_by_image(learner: Any, labels: Labels, sample_weight: Any) -> dict[str, float]:
    """Checked weights by the labels' names for their images. Empty if none were given."""
    if sample_weight is None:
        return {}
    if isinstance(learner, Learner):
        learner.check_training(sample_weight=True)
    return dict(zip(labels.images, as_sample_weights(sample_weight, len(labels)).tolist()))


def check_training(learner: Any, training: dict[str, Any]) -> None:
    """Refuse options for the learner's ``fit`` that it would not act on, before the long work."""
    options = ("validation", "callback", "checkpoint", "distributed")
    if unknown := set(training) - {*options, "patience"}:
        raise TypeError(f"fit() got unexpected keyword arguments: {listing(sorted(unknown))}")
    if isinstance(learner, Learner):
        learner.check_training(**{name: bool(training.get(name)) for name in options})
    validation = training.get("validation")
    is_pair = isinstance(validation, tuple | list) and len(validation) == 2
    if not (is_pair or isinstance(validation, float | None)):
        raise InputError("validation must be a pair (images, terms), or a share such as 0.2")


def gather_validation(
    source: Source, labelled: Labelled, training: Labels, patients: KnownPatients | None
) -> tuple[Bags | DiskBags, np.ndarray | Labels]:
    """The validation inputs and their labels, as a learner takes them."""
    shared, whose = (0, "") if patients is None else patients.among(labelled)
    if shared:
        raise InputError(
            f"{shared} of the {len(labelled.labels)} validation {source.unit}s come from {whose}, which "
            "would flatter the model; give --validation other patients, or a share such as 0.2"
        )
    matrix = _by_position(labelled.labels) if training.task else labelled.labels.matrix_for(training.terms)
    if isinstance(matrix, np.ndarray) and not (matrix == 1).any():
        raise InputError(f"validation: none of its images has any of the terms {listing(training.terms)}")
    return source.gather(labelled.positions, reraise).bags, matrix


def takes_vote(learner: Any, labels: Labels, sample_weight: Any) -> bool:
    """Whether the map may join the learner: the default one, on terms or classes alone."""
    if not isinstance(learner, Ensemble) or learner.held_out_confidences is None:
        return False
    return all(
        each is None for each in (learner.members, learner.class_weight, sample_weight, labels.covariates)
    )


def in_terms_of(model: Model, labels: Labels) -> Labels:
    """The labels with the model's terms as their columns."""
    if model.kind.is_outcome:
        raise InputError(f"masks show where terms are, and cannot be learned for {model.task}")
    if foreign := set(map(term_key, labels.terms)) - set(map(term_key, model.terms)):
        raise InputError(f"the model does not know {listing(sorted(foreign))}; new terms need a new fit")
    return replace(labels, terms=model.terms, matrix=labels.matrix_for(model.terms))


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
    learner: Any,
    bags: Bags | DiskBags,
    labels: Labels,
    groups: np.ndarray | None,
    task: Task,
    seed: int,
    extractor: Extractor | None = None,
    **training: Any,
) -> Model:
    """Fit the learner, and learn which bags are familiar. The masks are left to `MaskFit`."""
    check_able(learner, task, labels)
    numbers = encode_groups(groups, len(labels))
    given: dict[str, Any] = {"groups": numbers, "covariates": labels.covariates}
    options = training | {name: value for name, value in given.items() if value is not None}
    if isinstance(learner, Learner):
        if "task" in inspect.signature(learner.fit).parameters:
            options["task"] = task.name
        learner.fit(
            bags, _by_position(labels) if labels.task else labels.matrix, terms=labels.terms, **options
        )
    else:
        learner.fit(bags.read_bags(slice(None)), labels.matrix, **options)
    marks = np.zeros_like(labels.matrix) if task.is_outcome else labels.matrix
    regions = fit_region_model(learner, bags, marks, numbers, seed)
    known = None
    if regions is None and isinstance(learner, Learner):
        known = fit_known_instances(
            bags, learner.centre_.float(), learner_factor(learner, bags), numbers, seed
        )
    return Model(
        learner,
        task.names(labels.terms),
        extractor,
        seed=seed,
        task=task.name,
        region_model=regions,
        known_instances=known,
        read_with=labels.read_with or None,
        label_columns=labels.label_columns,
    )
