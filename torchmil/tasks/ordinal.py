"""One of several ordered grades for each bag."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor

from torchmil.core.devices import to_numpy
from torchmil.core.errors import InputError, listing
from torchmil.core.types import Grade, Record
from torchmil.io.labels import Labels, term_key
from torchmil.io.labels.cells import evident_order
from torchmil.tasks.measures import (
    Answers,
    Measures,
    interval_measures,
    spearman,
    weighted_kappa,
    weighted_mean,
)
from torchmil.tasks.outcome import Outcome, Scale


class GradeScale(Scale):
    """The proportional odds model: P(a grade above k) = sigmoid(score - border k).

    Attributes:
        places: each grade's target, which is its standardised rank.
        first, log_gaps: the lowest border, and the logarithms of the steps to the others.
    """

    places: Tensor
    first: Tensor
    log_gaps: Tensor

    @classmethod
    def of(cls, y: Tensor, levels: int) -> Self:
        grades = y[:, 0].long()
        counts = grades.bincount(minlength=levels).to(y.dtype) + 0.5
        shares = counts.cumsum(0) / counts.sum()
        ranks = shares - counts / counts.sum() / 2
        places = (ranks - ranks[grades].mean()) / ranks[grades].std()
        borders = shares[:-1].logit()
        return cls({"places": places, "first": borders[:1].clone(), "log_gaps": borders.diff().log()})

    def targets(self, y: Tensor) -> Tensor:
        return self.places[y.nan_to_num().long()].where(~y.isnan(), torch.nan)

    def probabilities(self, values: Tensor) -> Tensor:
        borders = torch.cat([self.first, self.log_gaps.exp()]).cumsum(0)
        at_most = (borders - values).sigmoid()
        return F.pad(at_most, (0, 1), value=1.0) - F.pad(at_most, (1, 0))

    def loss(self, scores: Tensor, y: Tensor) -> Tensor:
        """A weak prior keeps some room for a grade that no bag has."""
        prior = self.log_gaps.square().sum() / 8 + self.first.square().sum() / 200
        return prior - (self.plausibility(scores, y) + 1e-12).log().sum()

    def free(self) -> list[Tensor]:
        return [self.first, self.log_gaps]

    def plausibility(self, values: Tensor, y: Tensor) -> Tensor:
        return self.probabilities(values).gather(1, y.long())

    def choose(self, values: Tensor) -> Tensor:
        """The median grade, which is the fewest grades off on average."""
        return (self.probabilities(values).cumsum(1) < 0.5).sum(1)

    def interval(self, values: Tensor, cut: float) -> Tensor:
        plausible = (self.probabilities(values) >= cut).scatter(1, self.choose(values)[:, None], True).long()
        return torch.stack([plausible.argmax(1), len(self.places) - 1 - plausible.flip(1).argmax(1)], 1)

    def verdicts(self, values: Tensor, cut: float) -> Tensor:
        return torch.cat([self.choose(values)[:, None], self.interval(values, cut)], 1)


class Ordinal(Outcome):
    """Its ``classes`` are the grades in order, and its labels are their positions.

    Its measures take each bag's grade, and then the two ends of its interval, as ``predicted``.
    """

    name = "ordinal"
    description = "ordinal, one of several ordered grades each"
    compared = ("weighted_kappa", "spearman", "accuracy", "coverage")
    scale = GradeScale
    columns_of_y = ("grade",)

    @property
    def grades(self) -> list[Grade]:
        assert self.classes is not None
        return self.classes.tolist()

    @classmethod
    def read(cls, y: ArrayLike, grades: Sequence[Grade] | None = None) -> Labels:
        values = np.array(y, object) if isinstance(y, list | tuple) else to_numpy(y)
        if values.shape[1:] not in ((), (1,)) or values.ndim == 0:
            raise InputError(f"for ordinal, y must be one grade per bag, but it has the shape {values.shape}")
        given = values.ravel().tolist()
        known = list(dict.fromkeys(value for value in given if value is not None and value == value))
        if grades is None:
            dtype: Any = getattr(y, "dtype", None)  # that of pandas may have an order
            grades = list(dtype.categories) if getattr(dtype, "ordered", False) else evident_order(known)
        position = {grade: i for i, grade in enumerate(grades)}
        if strange := [value for value in known if value not in position]:
            raise InputError(f"y has {listing(strange)}, which is none of the grades {listing(grades)}")
        labels = super().read([position.get(value, np.nan) for value in given])
        labels.grades = list(grades)
        return labels

    def truth(self, labels: Labels, terms: Sequence[str]) -> np.ndarray:
        """Another table may lack some of the grades, and so number them otherwise."""
        theirs = super().truth(labels, terms)
        position = {term_key(str(grade)): i for i, grade in enumerate(self.grades)}
        mine = np.full_like(theirs, np.nan)
        for i, grade in enumerate(labels.grades):
            if (theirs == i).any() and term_key(str(grade)) not in position:
                where = labels.path or "the labels"
                raise InputError(f"{where}: has the grade {grade!r}; the model knows {listing(self.grades)}")
            mine[theirs == i] = position.get(term_key(str(grade)), np.nan)
        return mine

    def describe(self, scale: Scale, values: Tensor, cut: float, times: Sequence[float]) -> Record:
        chosen = np.array(self.grades, object)[scale.verdicts(values, cut).cpu().numpy()]
        shares = scale.probabilities(values).T.tolist()
        columns = dict(zip(("grade", "low", "high"), chosen.T.tolist()))
        return columns | {f"p:{grade}": column for grade, column in zip(self.grades, shares)}

    def default_verdicts(self, values: np.ndarray) -> np.ndarray:
        return np.rint(values).clip(0, len(self.grades) - 1)

    def score(self, y: np.ndarray, probabilities: np.ndarray) -> float:
        """The quadratic weighted kappa of the chosen grades."""
        answers = Answers(y, probabilities, probabilities)
        return float(self.measures(answers, np.ones((len(y), 1)))["weighted_kappa"][0])

    def measures_of_known(self, answers: Answers, weights: np.ndarray) -> Measures:
        truth = answers.truth[:, 0]
        chosen = answers.predicted[:, 0]
        ends = answers.predicted[:, 1:]
        return {
            "weighted_kappa": weighted_kappa(truth, chosen, weights),
            "spearman": spearman(truth, answers.confidence[:, 0], weights),
            "accuracy": weighted_mean(chosen == truth, weights),
            "mae": weighted_mean(np.abs(chosen - truth), weights),
        } | (interval_measures(truth, ends, weights) if ends.shape[1] else {})

    def pooled_scores(self, answers: Answers, terms: Sequence[str], units: np.ndarray) -> Record:
        known = answers.select(answers.comparable)
        confusion = np.zeros((len(self.grades),) * 2, dtype=np.int64)
        np.add.at(confusion, (known.truth[:, 0].astype(int), known.predicted[:, 0].astype(int)), 1)
        return {"classes": self.grades, "confusion_matrix": confusion.tolist()}
