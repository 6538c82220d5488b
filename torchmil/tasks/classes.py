"""Exactly one of several classes for each bag."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchmil.errors import InputError
from torchmil.measures.scores import score_classes
from torchmil.measures.weighted import Answers, Measures, class_measures, is_called
from torchmil.tasks.base import Task
from torchmil.tasks.terms import Terms


class OneVersusRest(Terms):
    """Each class is learned as a term of its own, and the likeliest is chosen."""

    name = "one-versus-rest"
    description = "classes, exactly one each"
    exclusive = True
    rule = "likeliest"

    def suits(self, y: np.ndarray) -> bool:
        unknown = np.isnan(y)
        single = ((y == 1).sum(1) == 1) & ~unknown.any(1)
        return y.shape[1] > 1 and bool((single | unknown.all(1)).all())

    def check(self, y: np.ndarray, images: Sequence[str] | None) -> None:
        if y.shape[1] < 2:
            raise InputError('classes need two or more terms; for one, use the task "terms"')
        counts = (y == 1).sum(1)
        if len(wrong := np.flatnonzero((counts > 1) | (y == 0).all(1))):
            which = f"row {wrong[0]}" if images is None else repr(images[wrong[0]])
            raise InputError(
                f"with classes each image has exactly one term, but {which} has {counts[wrong[0]]}; "
                'correct it, or use the task "terms"'
            )

    def encode(self, y: np.ndarray) -> np.ndarray:
        """A row with a class has none of the others, and a row without one is unknown."""
        return np.where((y == 1).any(1, keepdims=True), y == 1, np.nan).astype(np.float32)

    def link(self, per_term: Tensor) -> Tensor:
        positive = per_term.clamp_min(1e-30)
        return positive / positive.sum(1, keepdim=True)

    def thresholds(self, predict: Callable[[], Tensor], y: Tensor) -> None:
        return None

    def decide(self, probabilities: Tensor, thresholds: Tensor) -> Tensor:
        return self.best(probabilities, None, 1)

    def best(self, probabilities: Tensor, frequencies: Tensor | None, count: int) -> Tensor:
        """Unlike a rare term, a rare class is not favoured."""
        return super().best(probabilities, None, count)

    def sets(self, confidences: np.ndarray, cut: float) -> np.ndarray:
        """A bag has some class, so an empty set could only be wrong."""
        return confidences >= np.minimum(np.float32(cut), confidences.max(1, keepdims=True))

    def pool(self, fields: np.ndarray) -> np.ndarray:
        """A slide's class goes by all its fields."""
        return fields.mean(0)

    def uncertainty(self, probabilities: Tensor) -> Tensor:
        return torch.special.entr(probabilities).sum(1) / np.log(probabilities.shape[1])

    def score(self, y: np.ndarray, probabilities: np.ndarray) -> float:
        """The accuracy on the bags whose class is known."""
        known = (y == 1).any(1) | (y == 0).all(1)
        right = y[np.arange(len(y)), probabilities.argmax(1)] == 1
        right &= is_called(probabilities)
        return float(right[known].mean()) if known.any() else float("nan")

    def pooled_scores(self, answers: Answers, terms: Sequence[str], units: np.ndarray) -> dict[str, Any]:
        """These are pooled, because a fold of a few patients may lack a class."""
        return score_classes(answers.truth, answers.confidence, terms)

    def pooled_measures(self, answers: Answers, weights: np.ndarray) -> Measures:
        return class_measures(answers.truth, answers.confidence, weights)


class Classes(OneVersusRest):
    """The classes compete in a softmax."""

    name = "classes"
    coupled = True

    def loss(self, logits: Tensor, y: Tensor, weights: Tensor | float = 1.0) -> Tensor:
        return -(y.nan_to_num() * logits.log_softmax(1) * weights).sum() / len(y)

    def activate(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1)

    def to_logits(self, values: Tensor) -> Tensor:
        return values.clamp_min(1e-7).log()

    def for_members(self) -> Task:
        return Classes()


class Binary(OneVersusRest):
    """One of two classes. The learner sees only the second, as a term."""

    name = "binary"

    def columns(self, per_term: Tensor) -> Tensor:
        return torch.cat([1 - per_term, per_term], 1)

    def column_deviations(self, per_term: Tensor) -> Tensor:
        return per_term.repeat(1, 2)

    def term_columns(self, columns: Any) -> Any:
        return columns[:, 1:]

    def link(self, per_term: Tensor) -> Tensor:
        return self.columns(per_term)
