"""Any number of terms for each bag."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from torchmil.measures.scores import score_terms
from torchmil.measures.weighted import Answers, Measures, term_measures
from torchmil.tasks.base import Task
from torchmil.tasks.thresholds import choose_thresholds, top_terms

_TOP_SHARE = 0.01
_FEWEST_FIELDS = 3


class Terms(Task):
    """Each term is a question of its own, whose labels are 1 and 0."""

    name = "terms"
    description = "terms, any number each"
    compared = ("map", "roc_auc", "f1", "calibration_error")

    def suits(self, y: np.ndarray) -> bool:
        return True

    def obstacles(self, y: np.ndarray) -> dict[str, np.ndarray]:
        return {"no positive example": ~(y == 1).any(0), "no negative example": ~(y == 0).any(0)}

    def fallback(self, y: np.ndarray) -> np.ndarray:
        return np.any(y == 1, axis=0)

    def loss(self, logits: Tensor, y: Tensor, weights: Tensor | float = 1.0) -> Tensor:
        losses = F.binary_cross_entropy_with_logits(logits, y.nan_to_num(), reduction="none")
        return (losses * ~y.isnan() * weights).sum() / len(y)

    def derivatives(self, logits: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        p = self.activate(logits)
        return p - y, p * (1 - p)

    def softened(self, y: Tensor) -> Tensor:
        """Platt's targets, which keep the slope finite when the scores separate the labels."""
        positives = (y == 1).sum()
        negatives = (y == 0).sum()
        return torch.where(y == 1, (positives + 1) / (positives + 2), 1 / (negatives + 2))

    def activate(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def to_logits(self, values: Tensor) -> Tensor:
        return values.logit(1e-7)

    def for_members(self) -> Task:
        return Terms()

    def thresholds(self, predict: Callable[[], Tensor], y: Tensor) -> Tensor | None:
        return choose_thresholds(predict(), y)

    def decide(self, probabilities: Tensor, thresholds: Tensor) -> Tensor:
        return probabilities >= thresholds

    def best(self, probabilities: Tensor, frequencies: Tensor | None, count: int) -> Tensor:
        return top_terms(probabilities, frequencies, count)

    def sets(self, confidences: np.ndarray, cut: float) -> np.ndarray:
        return confidences >= np.float32(cut)

    def pool(self, fields: np.ndarray) -> np.ndarray:
        """A slide has a term if its most confident fields do."""
        count = max(_FEWEST_FIELDS, round(_TOP_SHARE * len(fields)))
        return np.sort(fields, 0)[-count:].mean(0)

    def uncertainty(self, probabilities: Tensor) -> Tensor:
        entropies = torch.special.entr(probabilities) + torch.special.entr(1 - probabilities)
        return entropies.mean(1) / np.log(2)

    def score(self, y: np.ndarray, probabilities: np.ndarray) -> float:
        """The mean average precision of the terms that have a positive and a negative bag."""
        answers = Answers(y, probabilities, probabilities >= 0.5)
        return float(term_measures(answers, np.ones((len(y), 1)))["map"][0])

    def scores(self, answers: Answers, terms: Sequence[str]) -> dict[str, Any]:
        return score_terms(answers.truth, answers.confidence, terms, predicted=answers.predicted)

    def measures(self, answers: Answers, weights: np.ndarray) -> Measures:
        return term_measures(answers, weights)
