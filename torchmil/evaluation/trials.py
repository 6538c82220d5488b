"""Learners through the folds of a cross-validation: their scores, and their ranking."""

import time
import warnings
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from torchmil.annotator.fitting import fit_model, new_learner
from torchmil.annotator.predicting import Predictor
from torchmil.core.bags import Bags
from torchmil.core.disk_bags import DiskBags
from torchmil.core.errors import InputError
from torchmil.core.types import Grade, Record
from torchmil.evaluation.splits import Split
from torchmil.evaluation.summary import further_scores
from torchmil.inputs.base import Labelled
from torchmil.learners.common.base import Learner
from torchmil.tasks import Task
from torchmil.tasks.bootstrap import Bootstrap, Resampled, intervals_of
from torchmil.tasks.measures import Answers, Measures, as_scores, mean_where

# One learner through the folds of a cross-validation, and its scores.


class Fold(NamedTuple):
    """The answers for one fold's held-out bags, and how long its fit took."""

    answers: Answers
    seconds: float


class Result(NamedTuple):
    """One row of a comparison, its answers in each fold, and the resamples of its measures."""

    row: Record
    folds: list[Answers] | None = None
    draws: dict[str, Resampled] | None = None


@dataclass
class Trial:
    """What all rows of a comparison share, so that they meet the same folds and the same resamples.

    Attributes:
        by: each labelled input's subgroup, if there are any.
    """

    labelled: Labelled
    task: Task
    splits: list[Split]
    seed: int
    device: torch.device
    by: np.ndarray | None = None
    sensitivity: float | None = None

    def __post_init__(self) -> None:
        labels = self.labelled.labels
        self.truth = self.task.truth(labels, labels.terms).astype(np.float64)
        # Given folds may hold out an input several times, or never. Pooled scores take its first time.
        self.scored, self._first = np.unique(np.concatenate([s.test for s in self.splits]), return_index=True)
        groups = self.labelled.groups
        self.bootstrap = Bootstrap(
            len(self.scored), None if groups is None else groups[self.scored], seed=self.seed
        )

    def run(self, learner: Learner, bags: Bags | DiskBags, fold: int, with_covariates: bool) -> Fold | str:
        """One fold's predictions, or the learner's reason for refusing it."""
        _, train, test = self.splits[fold]
        _, labels, groups = self.labelled.select(train)
        covariates = self.labelled.labels.covariates if with_covariates else None
        labels = labels if with_covariates else replace(labels, covariates=None)
        learner = new_learner(learner, self.seed, self.device)
        start = time.perf_counter()
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".* so nothing to learn")  # see "left_out"
                model = fit_model(learner, bags[train], labels, groups, self.task, self.seed)
            seconds = time.perf_counter() - start
            model.sensitivity = self.sensitivity
            confidence = Predictor(model, covariates).confidences(bags[test], test)
            decided = model.verdicts(confidence)
        except InputError as error:
            return str(error)
        return Fold(Answers(self.truth[test], confidence.astype(np.float64), decided), seconds)

    def pooled(self, folds: list[Answers]) -> Answers:
        """The answers for the `scored` inputs."""
        return Answers(*map(np.concatenate, zip(*folds))).select(self._first)

    def join(self, folds: list[Fold | str]) -> Result:
        """One row of the comparison."""
        done = [fold for fold in folds if isinstance(fold, Fold)]
        if len(done) < len(folds):
            error = next(fold for fold in folds if isinstance(fold, str))
            return Result({**dict.fromkeys(self.task.compared), "error": error})
        parts = [fold.answers for fold in done]
        answers = self.pooled(parts)
        terms = self.labelled.labels.terms
        scores = [self.task.scores(part, terms) for part in parts]
        draws = self.bootstrap.draw(lambda weights: self._measure(parts, answers, weights))
        by = None if self.by is None else self.by[self.scored]
        row = {
            "task": self.task.name,
            **self._over_folds(parts, scores),
            **further_scores(self.task, answers, terms, self.bootstrap, by),
            "intervals": intervals_of(draws),
            "bootstrap": self.bootstrap.describe(),
            "folds": len(scores),
            "left_out": sorted({term for score in scores for term in score["left_out"]}),
            "fit_seconds": float(np.mean([fold.seconds for fold in done])),
        }
        return Result(row, parts, draws)

    def _over_folds(self, parts: list[Answers], scores: list[Record]) -> dict[str, float | None]:
        """Each measure's mean and deviation."""
        pooled = [as_scores(self.task.pooled_measures(part, np.ones((len(part.truth), 1)))) for part in parts]
        row = {}
        for name in (*self.task.compared, *pooled[0]):
            values = [value for each in scores + pooled if (value := each.get(name)) is not None]
            row[name] = float(np.mean(values)) if values else None
            row[f"{name}_std"] = float(np.std(values)) if values else None
        return row

    def _measure(self, parts: list[Answers], pooled: Answers, weights: np.ndarray) -> Measures:
        by_fold = [
            self.task.measures(part, weights[np.searchsorted(self.scored, split.test)])
            for part, split in zip(parts, self.splits)
        ]
        stacked = {name: np.stack([fold[name] for fold in by_fold]) for name in self.task.compared}
        means = {name: mean_where(values, ~np.isnan(values)) for name, values in stacked.items()}
        return means | self.task.pooled_measures(pooled, weights)


# The rows of a comparison, ranked and set against the best.


class Comparison(list[Record]):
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
    grades: list[Grade]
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
