"""One learner through the folds of a cross-validation, and its scores."""

import time
import warnings
from typing import Any, NamedTuple

import numpy as np
import torch

from torchmil.annotator.deciding import decide
from torchmil.annotator.fitting import fit_model, new_learner
from torchmil.annotator.predicting import Predictor
from torchmil.bags import Bags
from torchmil.bags.disk import DiskBags
from torchmil.decisions.folds import assign_folds, encode_groups
from torchmil.errors import InputError
from torchmil.evaluation.bootstrap import Bootstrap
from torchmil.evaluation.summary import scored_truth
from torchmil.measures.scores import as_scores
from torchmil.measures.weighted import Measures, Outcomes, mean_where
from torchmil.sources import Labelled
from torchmil.tasks import Task


class Fold(NamedTuple):
    """The answers for one fold's held-out bags, and how long its fit took."""

    confidence: np.ndarray
    predicted: np.ndarray
    seconds: float


class Trial:
    """What all rows of a comparison share, so that they meet the same folds and the same resamples."""

    def __init__(self, labelled: Labelled, task: Task, folds: int, seed: int, device: torch.device) -> None:
        self.labelled = labelled
        self.task = task
        self.seed = seed
        self.device = device
        self.groups = encode_groups(labelled.groups, len(labelled.positions))
        self.fold_of = assign_folds(labelled.labels.matrix, self.groups, folds, seed)
        self.tests = [self.fold_of == fold for fold in np.unique(self.fold_of)]

    def run(self, learner: Any, bags: Bags | DiskBags, fold: int) -> Fold | str:
        """One fold's predictions, or the learner's reason for refusing it."""
        test = self.tests[fold]
        _, labels, groups = self.labelled.select(np.flatnonzero(~test))
        learner = new_learner(learner, self.seed, self.device)
        start = time.perf_counter()
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".* so nothing to learn")  # see "left_out"
                model = fit_model(learner, bags[~test], labels, groups, self.task, self.seed)
        except InputError as error:
            return str(error)
        seconds = time.perf_counter() - start
        confidence = Predictor(model).confidences(bags[test])
        return Fold(confidence, decide(model, confidence), seconds)

    def join(self, folds: list[Fold | str]) -> tuple[dict[str, Any], Outcomes | None]:
        """One row of the comparison, and its out-of-fold predictions."""
        truth = scored_truth(self.task, self.labelled.labels.matrix)
        outcomes = Outcomes(truth.astype(np.float64), np.zeros(truth.shape), np.zeros(truth.shape, bool))
        seconds = []
        for test, fold in zip(self.tests, folds):
            if isinstance(fold, str):
                return {**dict.fromkeys(self.task.compared), "error": fold}, None
            outcomes.confidence[test] = fold.confidence
            outcomes.predicted[test] = fold.predicted
            seconds.append(fold.seconds)
        return {**self._score(outcomes), "fit_seconds": float(np.mean(seconds))}, outcomes

    def _score(self, outcomes: Outcomes) -> dict[str, Any]:
        task = self.task
        terms = self.labelled.labels.terms
        parts = [outcomes.select(test) for test in self.tests]
        scores = [task.scores(part, terms) for part in parts]
        pooled = [as_scores(task.pooled_measures(part, np.ones((len(part.truth), 1)))) for part in parts]
        row: dict[str, Any] = {"task": task.name}
        for name in (*task.compared, *pooled[0]):
            values = [value for each in scores + pooled if (value := each.get(name)) is not None]
            row[name] = float(np.mean(values)) if values else None
            row[f"{name}_std"] = float(np.std(values)) if values else None

        def measure(weights: np.ndarray) -> Measures:
            by_fold = [task.measures(part, weights[test]) for part, test in zip(parts, self.tests)]
            stacked = {name: np.stack([fold[name] for fold in by_fold]) for name in task.compared}
            means = {name: mean_where(values, ~np.isnan(values)) for name, values in stacked.items()}
            return means | task.pooled_measures(outcomes, weights)

        bootstrap = Bootstrap(len(self.fold_of), self.groups, seed=self.seed)
        return {
            **row,
            **task.pooled_scores(outcomes, terms),
            "intervals": bootstrap.intervals(measure),
            "bootstrap": bootstrap.describe(),
            "folds": len(scores),
            "left_out": sorted({term for score in scores for term in score["left_out"]}),
        }
