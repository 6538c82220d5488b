"""Every measure that applies to some predictions, with its confidence interval."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from torchmil.errors import InputError, check_choice, check_count
from torchmil.evaluation.bootstrap import RESAMPLES, Bootstrap
from torchmil.evaluation.sensitivity import sensitivities
from torchmil.evaluation.subgroups import score_subgroups, subgroup_values
from torchmil.measures.scores import as_decisions, as_matrices, as_scores
from torchmil.measures.weighted import Answers, Measures, is_called, set_measures, top_k_measures
from torchmil.runtime.arrays import to_numpy
from torchmil.tasks import OFFERED, Ordinal, Outcome, Task, as_outcome


def summarize(
    truth: Any,
    confidence: Any,
    terms: Sequence[str],
    predicted: Any = None,
    *,
    task: str | Task = "terms",
    top_k: int | None = None,
    sets: Sequence[Sequence[str] | None] | None = None,
    groups: Any = None,
    resamples: int = RESAMPLES,
    seed: int = 0,
    by: Any = None,
) -> dict[str, Any]:
    """What ``torchmil evaluate`` prints: the scores, each overall one with a 95% bootstrap interval.

    Args:
        truth: ``(images, terms)`` of 1, 0 and NaN for unknown.
        confidence: ``(images, terms)`` in 0..1, with a row of NaN for no call.
        terms: the names of the columns.
        predicted: ``(images, terms)`` decisions, as ``Annotator.decide`` gives them. By default they are
            the ``top_k`` most confident terms, or the most confident class, or the terms that reach 0.5.
        task: "classes" adds what `score_classes` gives. For an outcome, ``truth`` is as ``y`` in ``fit``, and
            ``confidence`` is what ``predict`` gave. ``predicted`` may then be the intervals of numbers, or
            true for a high risk. For grades, ``terms`` lists them in order.
        top_k: adds "top_k_precision" and "top_k_recall", which are means over the terms that have a
            positive image, and "top_k_f1", which is made from those two means.
        sets: one list of terms per image. It adds "coverage", the mean share of an image's true terms that
            its set holds, and "mean_set_size".
        groups: one name per image, such as its patient. A resample then draws whole groups.
        resamples, seed: how many resamples to draw, and from which seed.
        by: one name per image, such as its hospital. It adds "by", which has the scores of each.

    Returns:
        The dict of `score_terms`, with "task", "intervals" (measure -> ``[low, high]``, or None if there is
        only one image or group) and "bootstrap" (how those were made).

    >>> truth, confidence = [[1, 0], [0, 1]] * 20, [[0.9, 0.1], [0.2, 0.8]] * 15 + [[0.6, 0.4]] * 10
    >>> scores = summarize(truth, confidence, ["benign", "malignant"], task="classes")
    >>> low, high = scores["intervals"]["accuracy"]
    >>> scores["accuracy"], 0.7 < low < 0.8, 0.95 < high < 1
    (0.875, True, True)
    """
    check_count("top_k", top_k, optional=True)
    chosen = _task(task, terms)
    if isinstance(chosen, Outcome):
        answers = _outcome_answers(chosen, truth, confidence, predicted)
    else:
        answers = _term_answers(chosen, *as_matrices(truth, confidence, terms), predicted, top_k)
    count = len(answers.truth)
    members = None if sets is None else _members(sets, terms, count)
    bootstrap = Bootstrap(count, groups, resamples, seed)
    bootstrap.warn_if_few()

    def further(weights: np.ndarray) -> Measures:
        return (
            chosen.pooled_measures(answers, weights)
            | (top_k_measures(answers, weights) if top_k else {})
            | ({} if members is None else set_measures(answers.truth, members, weights))
        )

    scores = chosen.scores(answers, terms)
    pooled = further_scores(
        chosen, answers, terms, bootstrap, None if by is None else subgroup_values(by, count)
    )
    for term, row in pooled.pop("per_term").items():
        scores["per_term"][term] |= row
    return {
        "task": chosen.name,
        **scores,
        **pooled,
        **({"top_k": top_k} if top_k else {}),
        **as_scores(further(np.ones((count, 1)))),
        "intervals": bootstrap.intervals(
            lambda weights: chosen.measures(answers, weights) | further(weights)
        ),
        "bootstrap": bootstrap.describe(),
    }


def further_scores(
    task: Task, answers: Answers, terms: Sequence[str], bootstrap: Bootstrap, by: np.ndarray | None
) -> dict[str, Any]:
    """The scores that ``compare`` takes over all its folds together."""
    return {
        **task.pooled_scores(answers, terms, bootstrap.unit_of),
        "no_call": int((~is_called(answers.confidence)).sum()),
        "per_term": {} if task.is_outcome else sensitivities(answers, terms, bootstrap),
        **({} if by is None else {"by": score_subgroups(task, answers, by, bootstrap)}),
    }


def _task(task: str | Task, terms: Sequence[Any]) -> Task:
    if isinstance(task, Task):
        return task
    check_choice("task", task, OFFERED)
    return OFFERED[task](np.array(terms) if task == Ordinal.name else None)


def _term_answers(
    task: Task, truth: np.ndarray, confidence: np.ndarray, predicted: Any, top_k: int | None
) -> Answers:
    if predicted is None:
        values = torch.from_numpy(confidence.copy())
        predicted = task.best(values, None, top_k) if top_k else task.decide(values, values.new_tensor(0.5))
    return Answers(truth, confidence, as_decisions(predicted, confidence))


def _outcome_answers(task: Outcome, truth: Any, confidence: Any, predicted: Any) -> Answers:
    grades = None if task.classes is None else task.classes.tolist()
    labels = as_outcome(truth, task.name, grades)
    given = to_numpy(confidence).ravel().tolist()
    called = [value for value in given if value is not None and value == value]
    if grades is not None and predicted is None and set(called) <= set(grades):
        confidence = task.read(confidence, grades).matrix
    values = to_numpy(confidence).astype(np.float64)
    if values.shape not in ((len(labels),), (len(labels), 1)) or np.isinf(values).any():
        raise InputError(
            f"need one prediction, or NaN, for each of the {len(labels)} images, got {values.shape}"
        )
    values = values.reshape(-1, 1)
    verdicts = task.default_verdicts(values) if predicted is None else to_numpy(predicted)
    return Answers(
        task.truth(labels, labels.terms).astype(np.float64),
        values,
        verdicts.reshape(len(values), -1 if verdicts.size else 0),
    )


def _members(given: Sequence[Sequence[str] | None], terms: Sequence[str], images: int) -> np.ndarray:
    """An image with no call has no set, and so holds none of its terms."""
    sets = [chosen or () for chosen in given]
    if len(sets) != images or not all(set(chosen) <= set(terms) for chosen in sets):
        raise InputError(f"sets must have a list of some of the terms for each of the {images} images")
    return np.array([[term in chosen for term in terms] for chosen in map(set, sets)], dtype=bool)
