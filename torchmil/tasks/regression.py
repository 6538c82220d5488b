"""A number for each bag, such as a tumour's purity."""

from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor

from torchmil.core.types import Record
from torchmil.tasks.measures import Answers, Measures, error_sizes, interval_measures, spearman
from torchmil.tasks.outcome import Outcome, Scale


class NumberScale(Scale):
    """A score is the number, standardised."""

    mean: Tensor
    deviation: Tensor

    @classmethod
    def of(cls, y: Tensor, levels: int) -> Self:
        return cls({"mean": y.mean(), "deviation": y.std()})

    def targets(self, y: Tensor) -> Tensor:
        return (y - self.mean) / self.deviation

    def loss(self, scores: Tensor, y: Tensor) -> Tensor:
        """That of a normal distribution with the variance that fits best."""
        return len(y) / 2 * ((scores - self.targets(y)).square().mean() + 1e-6).log()

    def forward(self, scores: Tensor) -> Tensor:
        return self.mean + self.deviation * scores

    def plausibility(self, values: Tensor, y: Tensor) -> Tensor:
        return 1 / (1 + (values - y).abs() / self.deviation)

    def interval(self, values: Tensor, cut: float) -> Tensor:
        reach = self.deviation * (1 / cut - 1) if cut else torch.inf
        return torch.cat([values - reach, values + reach], 1)

    def verdicts(self, values: Tensor, cut: float) -> Tensor:
        return self.interval(values, cut)


class Regression(Outcome):
    """Its measures take each bag's interval as ``predicted``."""

    name = "regression"
    description = "regression, a number each"
    compared = ("spearman", "mae", "r2", "coverage")
    scale = NumberScale
    columns_of_y = ("value",)

    def describe(self, scale: Scale, values: Tensor, cut: float, times: Sequence[float]) -> Record:
        low, high = scale.interval(values, cut).T.tolist()
        return {"value": values[:, 0].tolist(), "low": low, "high": high}

    def default_verdicts(self, values: np.ndarray) -> np.ndarray:
        return values[:, :0]

    def score(self, y: np.ndarray, probabilities: np.ndarray) -> float:
        """R², as for scikit-learn's regressors."""
        answers = Answers(y, probabilities, self.default_verdicts(probabilities))
        return float(self.measures(answers, np.ones((len(y), 1)))["r2"][0])

    def measures_of_known(self, answers: Answers, weights: np.ndarray) -> Measures:
        truth = answers.truth[:, 0]
        found = answers.confidence[:, 0]
        measures = {"spearman": spearman(truth, found, weights)} | error_sizes(truth, found, weights)
        has_intervals = answers.predicted.shape[1] > 0
        return measures | (interval_measures(truth, answers.predicted, weights) if has_intervals else {})
