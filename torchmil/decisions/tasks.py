"""What kind of answer is wanted. A learner models each term; its task turns that into the user's answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.metrics import average_precision_score
from torch import Tensor

from torchmil.errors import InputError, check_choice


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

    def activate(self, logits: Tensor) -> Tensor:
        """The probabilities that `loss` takes ``(B, T)`` logits to stand for."""
        return logits.sigmoid()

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

    def score(self, y: np.ndarray, probabilities: np.ndarray) -> float:
        """The mean average precision of the terms that have a positive and a negative bag."""
        pairs = [(t[t == t], p[t == t]) for t, p in zip(y.T, probabilities.T)]
        precisions = [average_precision_score(t, p) for t, p in pairs if 0 < t.sum() < len(t)]
        return float(np.mean(precisions)) if precisions else float("nan")


class OneVersusRest(Terms):
    """Exactly one of several classes, each learned as a term of its own, as in format 1 files."""

    name = "one-versus-rest"
    exclusive = True

    def score(self, y: np.ndarray, probabilities: np.ndarray) -> float:
        """The accuracy on the bags whose class is known."""
        right = (y[np.arange(len(y)), probabilities.argmax(1)] == 1)[(y == 1).any(1) | (y == 0).all(1)]
        return float(right.mean()) if len(right) else float("nan")

    def link(self, per_term: Tensor) -> Tensor:
        positive = per_term.clamp_min(1e-30)
        return positive / positive.sum(1, keepdim=True)

    def decide(self, probabilities: Tensor, thresholds: Tensor) -> Tensor:
        return probabilities.argmax(1, keepdim=True) == torch.arange(
            probabilities.shape[1], device=probabilities.device
        )


class Classes(OneVersusRest):
    """Exactly one of several classes, which compete in a softmax."""

    name = "classes"

    def loss(self, logits: Tensor, y: Tensor) -> Tensor:
        return -(y.nan_to_num() * logits.log_softmax(1)).sum() / len(y)

    def activate(self, logits: Tensor) -> Tensor:
        return logits.softmax(1)


class Binary(OneVersusRest):
    """One of two classes. The second is the only term."""

    name = "binary"

    def columns(self, per_term: Tensor) -> Tensor:
        return torch.cat([1 - per_term, per_term], 1)

    def term_columns(self, columns: np.ndarray) -> np.ndarray:
        return columns[:, 1:]

    def link(self, per_term: Tensor) -> Tensor:
        return self.columns(per_term)


Task = Terms
TASKS = {task.name: task for task in (Terms, OneVersusRest, Classes, Binary)}


def task_for(classes: np.ndarray | None) -> Task:
    """The task that a 1-D ``y`` with these classes sets; with None, that of a matrix."""
    return Terms() if classes is None else Binary(classes) if len(classes) == 2 else Classes(classes)


def choose_task(name: str, y: np.ndarray, images: Sequence[str] | None = None) -> Task:
    """The task for a matrix of 1, 0 and NaN. "auto" takes classes if every labelled row has exactly one term.

    >>> [choose_task("auto", np.array(y)).name for y in ([[1, 0], [0, 1]], [[1, 0], [0, 0]])]
    ['classes', 'terms']
    """
    check_choice("task", name, ("auto", "terms", "classes"))
    counts, unknown = (y == 1).sum(1), np.isnan(y)
    if name == "classes":
        if y.shape[1] < 2:
            raise InputError('classes need two or more terms; for one, use the task "terms"')
        if len(wrong := np.flatnonzero((counts > 1) | ((counts == 0) & ~unknown.any(1)))):
            which = f"row {wrong[0]}" if images is None else repr(images[wrong[0]])
            raise InputError(
                f"with classes each image has exactly one term, but {which} has {counts[wrong[0]]}; "
                'correct it, or use the task "terms"'
            )
        return Classes()
    single = ((counts == 1) & ~unknown.any(1)) | unknown.all(1)
    return Classes() if name == "auto" and y.shape[1] > 1 and single.all() else Terms()


def complete_classes(y: np.ndarray) -> np.ndarray:
    """A row with a class has none of the others, and a row without one is unknown."""
    return np.where((y == 1).any(1, keepdims=True), y == 1, np.nan).astype(np.float32)
