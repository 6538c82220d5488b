"""What kind of answer is wanted. A learner models each term; its task turns that into the user's answer."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Terms:
    """Any number of terms for each bag.

    Attributes:
        classes: the values of a 1-D ``y``, or None if ``y`` was a matrix.
    """

    name: ClassVar[str] = "terms"
    exclusive: ClassVar[bool] = False
    classes: np.ndarray | None = None

    def loss(self, logits: Tensor, y: Tensor) -> Tensor:
        """The mean over the bags of the cross-entropy of ``(B, T)`` logits. Unknown labels add nothing."""
        losses = F.binary_cross_entropy_with_logits(logits, y.nan_to_num(), reduction="none")
        return (losses * ~y.isnan()).sum() / len(y)

    def columns(self, per_term: Tensor) -> Tensor:
        """Scores for the terms, as scores for the columns that the user sees."""
        return per_term

    def term_columns(self, columns: np.ndarray) -> np.ndarray:
        """Of the user's columns, those that stand for terms."""
        return columns

    def link(self, per_term: Tensor) -> Tensor:
        """Each term's probability, as the probabilities that the user sees."""
        return self.columns(per_term)

    def decide(self, probabilities: Tensor, thresholds: Tensor) -> Tensor:
        """Which of the columns each bag gets, as booleans."""
        return probabilities >= thresholds


class Classes(Terms):
    """Exactly one of several classes, each of which is a term."""

    name = "classes"
    exclusive = True

    def link(self, per_term: Tensor) -> Tensor:
        positive = per_term.clamp_min(1e-30)
        return positive / positive.sum(1, keepdim=True)

    def decide(self, probabilities: Tensor, thresholds: Tensor) -> Tensor:
        return probabilities.argmax(1, keepdim=True) == torch.arange(
            probabilities.shape[1], device=probabilities.device
        )


class Binary(Classes):
    """One of two classes. The second is the only term."""

    name = "binary"

    def columns(self, per_term: Tensor) -> Tensor:
        return torch.cat([1 - per_term, per_term], 1)

    def term_columns(self, columns: np.ndarray) -> np.ndarray:
        return columns[:, 1:]

    def link(self, per_term: Tensor) -> Tensor:
        return self.columns(per_term)


Task = Terms
TASKS = {task.name: task for task in (Terms, Classes, Binary)}


def task_for(classes: np.ndarray | None) -> Task:
    """The task that a 1-D ``y`` with these classes sets; with None, that of a matrix."""
    return Terms() if classes is None else Binary(classes) if len(classes) == 2 else Classes(classes)
