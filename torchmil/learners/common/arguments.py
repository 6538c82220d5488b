"""The arguments of ``fit``, checked and in one form."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike

from torchmil.core.bags import Bags, BagStore, as_bags
from torchmil.core.devices import to_numpy
from torchmil.core.errors import InputError, check_choice, listing
from torchmil.core.folds import encode_groups, held_out_share, hidden
from torchmil.core.types import Grade
from torchmil.io.labels import Labels
from torchmil.io.labels.labels import shared_patients
from torchmil.learners.common.calibration import as_covariates
from torchmil.learners.common.scaling import cached_store, check_finite
from torchmil.tasks import (
    OFFERED,
    OUTCOMES,
    Outcome,
    Scale,
    Task,
    as_outcome,
    choose_task,
    task_of_classes,
    task_of_labels,
)
from torchmil.tasks.base import encode_targets, indicator_matrix, label_rows

# How much each label counts in the loss.

ClassWeight = Mapping[Any, float] | str | None


def as_sample_weights(sample_weight: ArrayLike | None, count: int) -> np.ndarray:
    weights = to_numpy(sample_weight)
    if weights.shape != (count,) or weights.dtype.kind not in "biuf":
        raise InputError(
            f"sample_weight must be {count} numbers, one for each bag; got the shape {weights.shape}"
        )
    if not (np.isfinite(weights) & (weights >= 0)).all() or not weights.any():
        raise InputError("sample_weight must be finite and at least 0, and above 0 for some bag")
    return weights.astype(np.float32)


def class_weights(class_weight: ClassWeight, y: np.ndarray, terms: list[str], task: Task) -> np.ndarray:
    """``(B, T)`` for labels of 1, 0 and NaN. Among terms, a given weight is that of the term's positives."""
    task.require_terms("class_weight")
    names = terms if task.classes is None else list(map(str, task.classes))
    if class_weight == "balanced":
        shares = np.nanmean(y, 0).clip(1e-6, 1 - 1e-6)
        present = 1 / (shares * (y.shape[1] if task.coupled else 2))
        absent = 1 / (2 * (1 - shares))
    elif isinstance(class_weight, Mapping):
        given = {str(name): weight for name, weight in class_weight.items()}
        if unknown := set(given) - set(names):
            raise InputError(f"class_weight names {listing(sorted(unknown))}, but there are {listing(names)}")
        weights = np.array([given.get(name, 1.0) for name in names], dtype=float)
        if not (np.isfinite(weights) & (weights > 0)).all():
            raise InputError(f"class_weight must hold positive numbers, got {class_weight!r}")
        present = weights[-y.shape[1] :]
        absent = weights[:1] if len(names) > y.shape[1] else np.ones(1)  # two classes make one column
    else:
        raise InputError(f'class_weight must be "balanced" or a dict by class or term, got {class_weight!r}')
    by_label = ((y == 1) @ present)[:, None] if task.coupled else np.where(y == 1, present, absent)
    return np.broadcast_to(by_label, y.shape).astype(np.float32)


BagsLike = Bags | BagStore | Iterable[ArrayLike]


class Problem(NamedTuple):
    """Bags, their ``(B, T)`` labels as a learner takes them, and their groups as numbers.

    Attributes:
        y: 1, 0 and NaN; or for an outcome, its scale's targets.
        covariates: ``(B, C)``, where C may be 0.
        outcome: an outcome's labels as they were given, and their scale.
        weights: how much each label counts, if not all count alike.
    """

    bags: BagStore
    y: np.ndarray
    groups: np.ndarray | None
    terms: list[str]
    task: Task
    covariates: np.ndarray
    outcome: tuple[np.ndarray, Scale] | None = None
    weights: np.ndarray | None = None


def as_store(bags: BagsLike) -> BagStore:
    return bags if isinstance(bags, Bags | BagStore) else as_bags(bags)


def as_problem(
    bags: BagsLike,
    y: ArrayLike | Labels,
    groups: ArrayLike | None,
    terms: Sequence[str] | None,
    task: str,
    covariates: ArrayLike | None,
    grades: Sequence[Grade] | None,
) -> Problem:
    """Check the arguments of ``fit``. A term that cannot be learned gets a warning."""
    check_choice("task", task, ("auto", *OFFERED))
    store = as_store(bags)
    if not len(store):
        raise InputError("there are no bags to fit")
    y = as_outcome(y, task, grades)
    rows = np.arange(len(store))
    if isinstance(y, Labels):
        rows = label_rows(y, getattr(store, "names", None), len(store))
    count = len(y) if isinstance(y, Labels) else len(store)
    groups = y.groups(groups) if isinstance(y, Labels) else groups
    groups = None if groups is None else np.asarray(encode_groups(groups, count))[rows]
    groups = encode_groups(groups, len(store))
    known = as_covariates(covariates, count)[rows]
    if isinstance(y, Labels) and (y.task or task in OUTCOMES):
        outcome = task_of_labels("auto" if task == "terms" else task, y)  # "terms" is only the default
        assert isinstance(outcome, Outcome)
        labels = outcome.truth(y, y.terms)[rows]
        scale = outcome.new_scale(labels)
        names = outcome.names(terms or y.terms)
        return Problem(store, _targets(scale, labels), groups, names, outcome, known, (labels, scale))
    if isinstance(y, Labels):
        terms = terms or y.terms
        y = y.matrix[rows]
    matrix, classes = encode_targets(y, len(store))
    if classes is None:
        chosen = choose_task(task, matrix)
        matrix = chosen.encode(matrix)
    else:
        chosen = task_of_classes(classes)
        terms = classes[-matrix.shape[1] :].tolist()
    names = [str(term) for term in (range(matrix.shape[1]) if terms is None else terms)]
    if len(names) != matrix.shape[1]:
        raise InputError(f"got {len(names)} terms for the {matrix.shape[1]} columns of y")
    for reason, columns in chosen.obstacles(matrix).items():
        if lacking := [names[t] for t in np.flatnonzero(columns)]:
            warnings.warn(f"{reason}, so nothing to learn, for term {listing(lacking, 50)}", stacklevel=3)
    return Problem(store, matrix, groups, names, chosen, known)


def weighted(
    problem: Problem, y: ArrayLike | Labels, class_weight: ClassWeight, sample_weight: ArrayLike | None
) -> Problem:
    """The problem with weights. ``sample_weight`` follows the rows of ``y``, as it was given to ``fit``."""
    if class_weight is None and sample_weight is None:
        return problem
    weights = np.ones_like(problem.y)
    if sample_weight is not None:
        count = len(problem.y)
        rows = label_rows(y, getattr(problem.bags, "names", None), count) if isinstance(y, Labels) else None
        by_row = as_sample_weights(sample_weight, len(y) if isinstance(y, Labels) else count)
        weights *= (by_row if rows is None else by_row[rows])[:, None]
        problem = problem._replace(y=hidden(problem.y, np.flatnonzero(weights[:, 0] == 0)))
    if class_weight is not None:
        weights *= class_weights(class_weight, problem.y, problem.terms, problem.task)
    return problem._replace(weights=weights)


def _targets(scale: Scale, labels: np.ndarray) -> np.ndarray:
    return scale.targets(torch.from_numpy(labels).double()).float().numpy()


def outcome_truth(task: Outcome, y: ArrayLike | Labels, store: BagStore) -> np.ndarray:
    """The labels of some other bags, in the form of those that a model was fitted on."""
    labels = as_outcome(y, task.name, None if task.classes is None else task.classes.tolist())
    return task.truth(labels, labels.terms)[label_rows(labels, getattr(store, "names", None), len(store))]


def hold_out(share: float, problem: Problem, seed: int) -> tuple[Problem, tuple[BagStore, np.ndarray]]:
    """Hide the labels of about that share of the groups. Returns the problem, and the held-out part."""
    if not 0 < share <= 0.5:
        raise InputError(f"validation must be a share above 0 and at most 0.5, got {share}")
    labelled = np.flatnonzero(~np.isnan(problem.y).all(1))
    groups = None if problem.groups is None else np.unique(problem.groups[labelled], return_inverse=True)[1]
    if len(labelled) < 2 or (groups is not None and groups.max() == 0):
        raise InputError("validation needs labelled bags in at least two groups")
    rows = labelled[held_out_share(problem.y[labelled], groups, share, seed)]
    y = hidden(problem.y, rows)
    if len(lost := np.flatnonzero(problem.task.learnable(problem.y) & ~problem.task.learnable(y))):
        raise InputError(
            f"too few bags to hold some out for validation: none would be left to learn "
            f"{listing(problem.terms[t] for t in lost)} from"
        )
    return problem._replace(y=y), (cached_store(problem.bags).select(rows), problem.y[rows])


def check_other_patients(training: ArrayLike | Labels, validation: Any) -> None:
    """Refuse validation `Labels` that name a patient of the training ones."""
    if not isinstance(training, Labels) or not isinstance(validation, Labels):
        return
    if shared := shared_patients(training.columns, validation.columns):
        raise InputError(
            f"{validation.path or 'validation'}: has {len(shared)} of the training patients, such as "
            f"{listing(shared, 3)}, which would flatter the model; validate on other patients, or on a share "
            "such as 0.2"
        )


def as_validation(validation: Any, problem: Problem) -> tuple[BagStore, np.ndarray]:
    """The validation bags, and their labels in the columns of the problem's."""
    if not isinstance(validation, tuple | list) or len(validation) != 2:
        raise InputError("validation must be a pair (bags, y), or a share such as 0.2")
    try:
        store = as_store(validation[0])
        if not len(store):
            raise InputError("there are no bags")
        if store.width != problem.bags.width:
            raise InputError(
                f"the bags have {store.width} columns, but those to fit have {problem.bags.width}"
            )
        check_finite(store)
        matrix = _like(validation[1], store, problem)
        if np.isnan(matrix).all():
            raise InputError("no label is known")
    except InputError as error:
        raise InputError(f"validation: {error}") from error
    return store, matrix


def _like(y: ArrayLike | Labels, store: BagStore, problem: Problem) -> np.ndarray:
    if isinstance(problem.task, Outcome) and problem.outcome is not None:
        return _targets(problem.outcome[1], outcome_truth(problem.task, y, store))
    classes = problem.task.classes
    terms = problem.terms
    if isinstance(y, Labels) and classes is None:
        y = y.matrix_for(terms)[label_rows(y, getattr(store, "names", None), len(store))]
    values = to_numpy(y)
    shape = (len(store), len(terms)) if classes is None else (len(store),)
    if values.shape != shape:
        raise InputError(f"y must have the shape {shape}, got {values.shape}")
    if classes is None:
        matrix = indicator_matrix(values)
        if problem.task.exclusive and ((matrix == 1).sum(1) > 1).any():
            raise InputError(f"{store.label(int((matrix == 1).sum(1).argmax()))} has more than one class")
        return problem.task.encode(matrix)
    known = np.array([value is not None and value == value for value in values.tolist()])
    if strange := set(values[known].tolist()) - set(classes.tolist()):
        raise InputError(f"y has classes that the bags to fit lack: {listing(sorted(map(str, strange)))}")
    return np.where(known[:, None], values[:, None] == classes[-len(terms) :], np.nan).astype(np.float32)
