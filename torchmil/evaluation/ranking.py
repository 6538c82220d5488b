"""The rows of a comparison, ranked and set against the best."""

from typing import Any

import numpy as np

from torchmil.evaluation.trials import Result, Trial
from torchmil.measures.scores import as_scores
from torchmil.measures.weighted import Answers


class Comparison(list[dict[str, Any]]):
    """The rows that `compare` gives, as a list, with the folds and the predictions behind them.

    Attributes:
        images: the names of the images that were used.
        terms: the names of the columns.
        truth: ``(images, terms)`` of 1, 0 and NaN.
        folds: ``(images,)``, the fold, from 0, in which each image was first held out; -1 if it never was.
        groups: each image's group, or None.
        confidences: for each row, the ``(images, terms)`` out-of-fold confidences; None if it has an "error".
        predicted: the same for the boolean decisions, or for an outcome's grades, intervals or risk groups.
        grades: those of an ordinal outcome, which the matrices give by their positions.
        tests, answers: each fold's held-out images by number, and for each row the answers in each fold.

    Example::

        rows = compare("images", "labels.csv", learners=["gpmil"])
        first_fold = rows.confidences[0][rows.folds == 0]  # of the best row
        torchmil.report.write_folds(rows, "folds.csv")
    """

    images: list[str]
    terms: list[str]
    truth: np.ndarray
    folds: np.ndarray
    groups: list[str] | None
    confidences: list[np.ndarray | None]
    predicted: list[np.ndarray | None]
    grades: list[Any]
    tests: list[np.ndarray]
    answers: list[list[Answers] | None]


def rank_rows(results: list[Result], trial: Trial, images: list[str]) -> Comparison:
    """The rows, best first, each with its paired difference from the best."""
    ranking = trial.task.compared[0]
    results.sort(key=lambda each: np.inf if each.row[ranking] is None else -each.row[ranking])
    best = next(result.draws for result in results if result.draws)
    for row, _, draws in results:
        gaps = {name: each.minus(best[name]) for name, each in (draws or {}).items()}
        row["difference"] = as_scores({name: np.array([each.estimate]) for name, each in gaps.items()})
        row["difference_intervals"] = {name: each.interval() for name, each in gaps.items()}
    labels, groups = trial.labelled.labels, trial.labelled.groups
    rows = Comparison(result.row for result in results)
    rows.images = images
    rows.terms = list(labels.terms)
    rows.grades = labels.grades
    rows.truth = labels.matrix
    rows.groups = None if groups is None else groups.tolist()
    rows.tests = [split.test for split in trial.splits]
    rows.answers = [result.folds for result in results]
    rows.folds = np.full(len(images), -1)
    for fold, test in reversed(list(enumerate(rows.tests))):
        rows.folds[test] = fold
    pooled = [None if folds is None else trial.pooled(folds) for folds in rows.answers]
    rows.confidences = [each and _for_all(each.confidence, rows.folds >= 0) for each in pooled]
    rows.predicted = [each and _for_all(each.predicted, rows.folds >= 0) for each in pooled]
    return rows


def _for_all(values: np.ndarray, scored: np.ndarray) -> Any:
    """A row for each image, with NaN or zero for those that were never held out."""
    filled = np.full((len(scored), values.shape[1]), np.nan if values.dtype.kind == "f" else 0, values.dtype)
    filled[scored] = values
    return filled
