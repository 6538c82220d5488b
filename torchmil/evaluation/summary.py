"""Every measure that applies to some predictions, with its confidence interval."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from torchmil.core.devices import to_numpy
from torchmil.core.errors import InputError, check_choice, check_count
from torchmil.core.types import Record
from torchmil.io.labels import Labels, term_key
from torchmil.io.labels.cells import missing_cells
from torchmil.tasks import OFFERED, Ordinal, Task
from torchmil.tasks.bootstrap import FEWEST_UNITS, RESAMPLES, Bootstrap
from torchmil.tasks.measures import Answers, Measures, as_scores, is_called, set_measures, top_k_measures

# The scores of each hospital, or of each value of any other column.


def subgroup_values(by: ArrayLike | None, count: int) -> np.ndarray:
    """One name for each of ``count`` rows, in one spelling, and "unknown" for a gap."""
    values = to_numpy(by).astype(str)
    if values.shape != (count,):
        raise InputError(f"by must have one entry for each of the {count} images, got shape {values.shape}")
    missing = missing_cells(values.tolist())
    spellings = {term_key(value): "unknown" if value in missing else value for value in values[::-1].tolist()}
    return np.array([spellings[term_key(value)] for value in values.tolist()])


def subgroup_by_image(by: ArrayLike | None, labels: Labels) -> dict[str, str] | None:
    """Each image's subgroup. ``by`` is a column's header, or a value for each row of the labels, or None."""
    if by is None:
        return None
    values = labels.column(by, blanks=True) if isinstance(by, str) else by
    return dict(zip(labels.images, subgroup_values(values, len(labels)).tolist()))


def score_subgroups(task: Task, answers: Answers, by: np.ndarray, whole: Bootstrap) -> Record:
    """For each value, the largest first: its "images", the overall measures, and their "intervals".

    A subgroup of too few images or groups gets no intervals.
    """
    names, counts = np.unique(by, return_counts=True)
    found = {}
    for name in names[np.argsort(-counts, kind="stable")].tolist():
        rows = np.flatnonzero(by == name)
        part = answers.select(rows)

        def measure(weights: np.ndarray, part: Answers = part) -> Measures:
            return task.measures(part, weights) | task.pooled_measures(part, weights)

        scores = as_scores(measure(np.ones((len(rows), 1))))
        bootstrap = Bootstrap(len(rows), whole.unit_of[rows], whole.resamples, whole.seed)
        intervals = bootstrap.intervals(measure) if bootstrap.units >= FEWEST_UNITS else dict.fromkeys(scores)
        found[name] = {"images": int((~np.isnan(part.truth)).any(1).sum()), **scores, "intervals": intervals}
        found[name]["no_call"] = int((~is_called(part.confidence)).sum())
    return found


def summarize(
    truth: ArrayLike | Labels,
    confidence: ArrayLike,
    terms: Sequence[str],
    predicted: ArrayLike | None = None,
    *,
    task: str | Task = "terms",
    top_k: int | None = None,
    sets: Sequence[Sequence[str] | None] | None = None,
    groups: ArrayLike | None = None,
    resamples: int = RESAMPLES,
    seed: int = 0,
    by: ArrayLike | None = None,
) -> Record:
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
    answers = chosen.as_answers(truth, confidence, terms, predicted, top_k)
    return summarize_answers(chosen, answers, terms, top_k, sets, groups, resamples, seed, by)


def summarize_answers(
    task: Task,
    answers: Answers,
    terms: Sequence[str],
    top_k: int | None = None,
    sets: Sequence[Sequence[str] | None] | None = None,
    groups: ArrayLike | None = None,
    resamples: int = RESAMPLES,
    seed: int = 0,
    by: ArrayLike | None = None,
) -> Record:
    """`summarize`, for answers that need no checks."""
    count = len(answers.truth)
    members = None if sets is None else _members(sets, terms, count)
    bootstrap = Bootstrap(count, groups, resamples, seed)
    bootstrap.warn_if_few()

    def further(weights: np.ndarray) -> Measures:
        return (
            task.pooled_measures(answers, weights)
            | (top_k_measures(answers, weights) if top_k else {})
            | ({} if members is None else set_measures(answers.truth, members, weights))
        )

    scores = task.scores(answers, terms)
    pooled = further_scores(
        task, answers, terms, bootstrap, None if by is None else subgroup_values(by, count)
    )
    for term, row in pooled.pop("per_term").items():
        scores["per_term"][term] |= row
    return {
        "task": task.name,
        **scores,
        **pooled,
        **({"top_k": top_k} if top_k else {}),
        **as_scores(further(np.ones((count, 1)))),
        "intervals": bootstrap.intervals(lambda weights: task.measures(answers, weights) | further(weights)),
        "bootstrap": bootstrap.describe(),
    }


def further_scores(
    task: Task, answers: Answers, terms: Sequence[str], bootstrap: Bootstrap, by: np.ndarray | None
) -> Record:
    """The scores that ``compare`` takes over all its folds together."""
    return {
        **task.pooled_scores(answers, terms, bootstrap.unit_of),
        "no_call": int((~is_called(answers.confidence)).sum()),
        "per_term": task.term_intervals(answers, terms, bootstrap),
        **({} if by is None else {"by": score_subgroups(task, answers, by, bootstrap)}),
    }


def _task(task: str | Task, terms: Sequence[Any]) -> Task:
    if isinstance(task, Task):
        return task
    check_choice("task", task, OFFERED)
    return OFFERED[task](np.array(terms) if task == Ordinal.name else None)


def _members(given: Sequence[Sequence[str] | None], terms: Sequence[str], images: int) -> np.ndarray:
    """An image with no call has no set, and so holds none of its terms."""
    sets = [chosen or () for chosen in given]
    if len(sets) != images or not all(set(chosen) <= set(terms) for chosen in sets):
        raise InputError(f"sets must have a list of some of the terms for each of the {images} images")
    return np.array([[term in chosen for term in terms] for chosen in map(set, sets)], dtype=bool)
