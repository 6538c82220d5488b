"""Any number of terms for each bag, or exactly one of several classes."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from torchmil.core.errors import InputError
from torchmil.core.types import Record
from torchmil.tasks.base import Task
from torchmil.tasks.measures import (
    Answers,
    Measures,
    class_measures,
    is_called,
    score_classes,
    score_terms,
    term_measures,
)

# Which terms a bag gets: those above their thresholds, or its best few.

_RARITY = 0.5  # chosen by cross-validation on Corel-5k's training images


def choose_thresholds(probabilities: Tensor, y: Tensor) -> Tensor:
    """``(T,)``: the cut with the best F1, at most 0.5, so that rare terms are still predicted.

    F1 alone would give a term that cannot be learned to every image, so a cut may accept at most
    three times as many bags as truly have the term.
    """
    known = ~(y.isnan() | probabilities.isnan())
    ranked, order = torch.where(known, probabilities, 0).sort(dim=0, descending=True, stable=True)
    hits = (y.nan_to_num() * known).gather(0, order).cumsum(0)
    accepted = known.gather(0, order).cumsum(0)
    following = F.pad(ranked[1:], (0, 0, 0, 1))
    possible = (ranked > following) & (accepted <= 3 * hits[-1])
    f1 = torch.where(possible, 2 * hits / (accepted + hits[-1]).clamp_min(1), 0)
    best = ((ranked + following) / 2).gather(0, f1.argmax(0, keepdim=True))[0]
    # With no hit to go by, accept as many bags as have the term.
    count = (y == 1).sum(0, keepdim=True)
    by_count = ranked.gather(0, (count - 1).clamp_min(0))[0]
    cut = torch.where(f1.amax(0) > 0, best, by_count)
    return torch.where((count[0] > 0) & (cut > 0), cut.clamp_max(0.5), 0.5)


def top_terms(probabilities: Tensor, frequencies: Tensor | None, count: int) -> Tensor:
    """``(B, T)`` booleans: each bag's ``count`` best terms, where a rare term needs less confidence."""
    ranks = probabilities if frequencies is None else probabilities / frequencies.clamp_min(1e-9) ** _RARITY
    best = ranks.argsort(dim=1, descending=True, stable=True)[:, :count]
    return torch.zeros_like(probabilities, dtype=torch.bool).scatter_(1, best, True)


# Terms, of which a bag may have any number.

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

    def expected(self, mean: Tensor, variance: Tensor) -> Tensor:
        """By MacKay's approximation."""
        return (mean / (1 + np.pi / 8 * variance).sqrt()).sigmoid()

    def by_column(self) -> Task:
        return Terms()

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

    def scores(self, answers: Answers, terms: Sequence[str]) -> Record:
        return score_terms(answers.truth, answers.confidence, terms, predicted=answers.predicted)

    def measures(self, answers: Answers, weights: np.ndarray) -> Measures:
        return term_measures(answers, weights)


# Exactly one of several classes for each bag.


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

    def pooled_scores(self, answers: Answers, terms: Sequence[str], units: np.ndarray) -> Record:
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

    def term_columns(self, columns: Tensor) -> Tensor:
        return columns[:, 1:]

    def link(self, per_term: Tensor) -> Tensor:
        return self.columns(per_term)
