"""Every measure that applies to some predictions, with its confidence interval."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from torchmil.errors import InputError, check_choice, check_count
from torchmil.evaluation.bootstrap import RESAMPLES, Bootstrap
from torchmil.measures.scores import as_decisions, as_matrices, as_scores
from torchmil.measures.weighted import Measures, Outcomes, set_measures, top_k_measures
from torchmil.tasks import OFFERED, Task


def summarize(
    truth: Any,
    confidence: Any,
    terms: Sequence[str],
    predicted: Any = None,
    *,
    task: str = "terms",
    top_k: int | None = None,
    sets: Sequence[Sequence[str]] | None = None,
    groups: Any = None,
    resamples: int = RESAMPLES,
    seed: int = 0,
) -> dict[str, Any]:
    """What ``torchmil evaluate`` prints: the scores, each overall one with a 95% bootstrap interval.

    Args:
        truth: ``(images, terms)`` of 1, 0 and NaN for unknown.
        confidence: ``(images, terms)`` in 0..1.
        terms: the names of the columns.
        predicted: ``(images, terms)`` decisions, as ``Annotator.decide`` gives them. By default they are
            the ``top_k`` most confident terms, or the most confident class, or the terms that reach 0.5.
        task: "classes" adds what `score_classes` gives.
        top_k: adds "top_k_precision" and "top_k_recall", which are means over the terms that have a
            positive image, and "top_k_f1", which is made from those two means.
        sets: one list of terms per image. It adds "coverage", the mean share of an image's true terms that
            its set holds, and "mean_set_size".
        groups: one name per image, such as its patient. A resample then draws whole groups.
        resamples, seed: how many resamples to draw, and from which seed.

    Returns:
        The dict of `score_terms`, with "task", "intervals" (measure -> ``[low, high]``, or None if there is
        only one image or group) and "bootstrap" (how those were made).

    >>> truth, confidence = [[1, 0], [0, 1]] * 20, [[0.9, 0.1], [0.2, 0.8]] * 15 + [[0.6, 0.4]] * 10
    >>> scores = summarize(truth, confidence, ["benign", "malignant"], task="classes")
    >>> low, high = scores["intervals"]["accuracy"]
    >>> scores["accuracy"], 0.7 < low < 0.8, 0.95 < high < 1
    (0.875, True, True)
    """
    check_choice("task", task, OFFERED)
    check_count("top_k", top_k, optional=True)
    chosen = OFFERED[task]()
    truth, confidence = as_matrices(truth, confidence, terms)
    if predicted is None:
        values = torch.from_numpy(confidence.copy())
        predicted = (
            chosen.best(values, None, top_k) if top_k else chosen.decide(values, values.new_tensor(0.5))
        )
    outcomes = Outcomes(truth, confidence, as_decisions(predicted, confidence))
    members = None if sets is None else _members(sets, terms, len(truth))
    bootstrap = Bootstrap(len(truth), groups, resamples, seed)

    def further(weights: np.ndarray) -> Measures:
        return (
            chosen.pooled_measures(outcomes, weights)
            | (top_k_measures(outcomes, weights) if top_k else {})
            | ({} if members is None else set_measures(truth, members, weights))
        )

    return {
        "task": task,
        **chosen.scores(outcomes, terms),
        **chosen.pooled_scores(outcomes, terms),
        **({"top_k": top_k} if top_k else {}),
        **as_scores(further(np.ones((len(truth), 1)))),
        "intervals": bootstrap.intervals(
            lambda weights: chosen.measures(outcomes, weights) | further(weights)
        ),
        "bootstrap": bootstrap.describe(),
    }


def scored_truth(task: Task, y: np.ndarray) -> np.ndarray:
    """The labels, and whichever unknown ones the task can infer: a bag with one class has no other."""
    return np.where(np.isnan(y), task.encode(y), y)


def _members(sets: Sequence[Sequence[str]], terms: Sequence[str], images: int) -> np.ndarray:
    if len(sets) != images or not all(set(chosen) <= set(terms) for chosen in sets):
        raise InputError(f"sets must have a list of some of the terms for each of the {images} images")
    return np.array([[term in chosen for term in terms] for chosen in map(set, sets)], dtype=bool)
