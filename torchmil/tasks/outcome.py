"""What regression, grades and survival share: each bag gets one score, and a `Scale` says what it means."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar, Literal, NoReturn, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from torchmil.core.devices import TensorState, to_numpy
from torchmil.core.errors import InputError
from torchmil.core.types import Grade, Record
from torchmil.io.labels import Labels
from torchmil.tasks.base import Task
from torchmil.tasks.bootstrap import Bootstrap
from torchmil.tasks.measures import Answers, Measures, as_scores, spearman

COVERAGE = 0.9  # of an interval, unless another is asked for


class Scale(TensorState):
    """What a model has learned of its outcome's values. Its state is tensors alone.

    It turns labels ``y`` into ``(B, 1)`` targets for a learner. It turns a calibrated ``(B, 1)`` score
    into the model's value, and that into intervals, probabilities or curves. Labels have no unknown row
    unless a method says so. A ``cut`` is the least `plausibility` that an interval takes in.
    """

    @classmethod
    def of(cls, y: Tensor, levels: int) -> Self:
        """From the training labels. ``levels`` is the number of grades, if there are any."""
        raise NotImplementedError

    def targets(self, y: Tensor) -> Tensor:
        """What a learner fits: above zero for a high outcome, and NaN where ``y`` is unknown."""
        raise NotImplementedError

    def loss(self, scores: Tensor, y: Tensor) -> Tensor:
        """The negative log likelihood of all the labels, which calibration minimises."""
        raise NotImplementedError

    def free(self) -> list[Tensor]:
        """The tensors of its own that calibration fits too."""
        return []

    def settle(self, scores: Tensor, y: Tensor) -> None:
        """Learn whatever depends on the calibrated scores of the held-out bags."""

    def forward(self, scores: Tensor) -> Tensor:
        return scores

    def plausibility(self, values: Tensor, y: Tensor) -> Tensor | None:
        """``(B, 1)`` in 0..1: how well each label fits its value. None if there are no intervals."""
        return None

    def interval(self, values: Tensor, cut: float) -> Tensor:
        """``(B, 2)``: the lowest and the highest label that is plausible."""
        raise NotImplementedError

    def probabilities(self, values: Tensor) -> Tensor:
        raise InputError("this model gives a number for each bag, and no probabilities; call predict")

    def survival(self, values: Tensor, times: Tensor) -> Tensor:
        raise InputError('survival curves need a model that was fitted with task="survival"')

    def choose(self, values: Tensor) -> Tensor:
        """``(B,)``: what ``predict`` gives, with grades as their positions."""
        return values[:, 0]

    def verdicts(self, values: Tensor, cut: float) -> Tensor:
        """What the task's measures take as ``predicted``."""
        raise NotImplementedError


class Outcome(Task):
    """A task whose answer is one place on a scale.

    A learner sees a `Scale`'s targets as ``y``, and by default fits them by least squares. The measures see
    the labels as they were given.

    Attributes:
        scale: its kind of `Scale`.
        columns_of_y: what the columns of its labels are called, if the user gave no names.
    """

    is_outcome = True
    noise: ClassVar[Literal["low", "high", "extreme"]] = "high"
    signed = True
    middle = 0.0
    neutral = 0.5
    rule = "outcome"
    usual_learners = ("ensemble",)
    scale: ClassVar[type[Scale]]
    columns_of_y: ClassVar[tuple[str, ...]]

    # Labels

    def require_terms(self, what: str) -> NoReturn:
        raise InputError(f"{what} is for terms and classes, and not for {self.name}; leave it out")

    @classmethod
    def read(cls, y: ArrayLike, grades: Sequence[Grade] | None = None) -> Labels:
        """Labels from the values that a user gave in Python."""
        width = len(cls.columns_of_y)
        form = "one number per bag" if width == 1 else f"a pair ({', '.join(cls.columns_of_y)}) per bag"
        try:
            matrix = to_numpy(y).astype(np.float64)
        except (TypeError, ValueError) as error:
            raise InputError(f"for {cls.name}, y must be {form}, with NaN for unknown; {error}") from error
        matrix = matrix[:, None] if matrix.ndim == 1 else matrix
        if matrix.shape[1:] != (width,):
            raise InputError(f"for {cls.name}, y must be {form}, but it has the shape {to_numpy(y).shape}")
        return Labels(list(map(str, range(len(matrix)))), list(cls.columns_of_y), matrix, task=cls.name)

    def truth(self, labels: Labels, terms: Sequence[str]) -> np.ndarray:
        self.require_own(labels)
        self.check(labels.matrix, labels.images if labels.named else None)
        return self.encode(labels.matrix)

    def names(self, terms: Sequence[str]) -> list[str]:
        return list(terms[:1])

    def column_names(self, terms: list[str]) -> list[str]:
        return terms

    def unknown_terms(self, labels: Labels, terms: Sequence[str]) -> list[str]:
        return []

    def marks(self, y: np.ndarray) -> np.ndarray:
        return np.zeros_like(y)

    def suits(self, y: np.ndarray) -> bool:
        return False

    def check(self, y: np.ndarray, images: Sequence[str] | None) -> None:
        self.refuse_rows(np.isinf(y).any(1), images, "has an infinite value; write NaN if it is unknown")

    def refuse_rows(self, wrong: np.ndarray, images: Sequence[str] | None, fault: str) -> None:
        if wrong.any():
            row = int(wrong.argmax())
            raise InputError(f"{f'row {row} of y' if images is None else repr(images[row])} {fault}")

    def encode(self, y: np.ndarray) -> np.ndarray:
        """A row that is partly unknown is unknown."""
        return np.where(np.isnan(y).any(1, keepdims=True), np.float32("nan"), y)

    def check_learnable(self, y: np.ndarray) -> None:
        """Refuse labels from which nothing can be learned."""
        if len(np.unique(y[~np.isnan(y)])) < 2:
            raise InputError(f"{self.name} needs labels of at least two different values")

    def new_scale(self, y: np.ndarray) -> Scale:
        """The scale of these training labels, before calibration."""
        self.check_learnable(y)
        known = torch.from_numpy(y[~np.isnan(y).any(1)]).double()
        return self.scale.of(known, 0 if self.classes is None else len(self.classes))

    def strata(self, y: np.ndarray) -> np.ndarray:
        return self.new_scale(y).targets(torch.from_numpy(y).double()).numpy()

    def obstacles(self, y: np.ndarray) -> dict[str, np.ndarray]:
        return {"no label": np.isnan(y).all(0)}

    def fallback(self, y: np.ndarray) -> np.ndarray:
        return np.zeros(y.shape[1])

    # Learning

    def loss(self, logits: Tensor, y: Tensor, weights: Tensor | float = 1.0) -> Tensor:
        return ((logits - y.nan_to_num()).square() * ~y.isnan() * weights).sum() / (2 * len(y))

    def derivatives(self, logits: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        return logits - y, torch.ones_like(logits)

    def activate(self, logits: Tensor) -> Tensor:
        return logits

    def to_logits(self, values: Tensor) -> Tensor:
        return values

    def expected(self, mean: Tensor, variance: Tensor) -> Tensor:
        return mean

    def by_column(self) -> Task:
        return self

    def starting_bias(self, y: Tensor) -> Tensor:
        return y.new_zeros(y.shape[1])

    def for_members(self) -> Task:
        return replace(self)

    def validation_score(self, y: np.ndarray, values: np.ndarray) -> float:
        """Spearman's correlation, since the scores are not yet calibrated."""
        known = ~np.isnan(y[:, 0])
        return float(spearman(y[known, 0], values[known, 0], np.ones((known.sum(), 1)))[0])

    # Answers

    def decide(self, probabilities: Tensor, thresholds: Tensor) -> Tensor:
        """The one column is every bag's answer."""
        return torch.ones_like(probabilities, dtype=torch.bool)

    def best(self, probabilities: Tensor, frequencies: Tensor | None, count: int) -> NoReturn:
        self.require_terms("`top_k`")

    def sets(self, confidences: np.ndarray, cut: float) -> NoReturn:
        self.require_terms("a set")

    def pool(self, fields: np.ndarray) -> np.ndarray:
        return fields.mean(0)

    def join_slides(self, slides: np.ndarray) -> np.ndarray:
        return slides.mean(0)

    def uncertainty(self, probabilities: Tensor) -> Tensor:
        """One score does not say how sure it is, so all bags are alike."""
        return torch.ones_like(probabilities[:, 0])

    @abstractmethod
    def describe(self, scale: Scale, values: Tensor, cut: float, times: Sequence[float]) -> Record:
        """The columns of a table of answers: for each heading, a list with an entry per bag."""

    # Measures

    def as_answers(
        self,
        truth: ArrayLike | Labels,
        confidence: ArrayLike,
        terms: Sequence[str],
        predicted: ArrayLike | None,
        top_k: int | None,
    ) -> Answers:
        labels = truth if isinstance(truth, Labels) else self.read(truth, self.grades)
        given = to_numpy(confidence).ravel().tolist()
        called = [value for value in given if value is not None and value == value]
        if self.grades is not None and predicted is None and set(called) <= set(self.grades):
            confidence = self.read(confidence, self.grades).matrix
        values = to_numpy(confidence).astype(np.float64)
        if values.shape not in ((len(labels),), (len(labels), 1)) or np.isinf(values).any():
            raise InputError(
                f"need one prediction, or NaN, for each of the {len(labels)} images, got {values.shape}"
            )
        values = values.reshape(-1, 1)
        verdicts = self.default_verdicts(values) if predicted is None else to_numpy(predicted)
        return Answers(
            self.truth(labels, labels.terms).astype(np.float64),
            values,
            verdicts.reshape(len(values), -1 if verdicts.size else 0),
        )

    def term_intervals(
        self, answers: Answers, terms: Sequence[str], bootstrap: Bootstrap
    ) -> dict[str, Record]:
        return {}

    @abstractmethod
    def default_verdicts(self, values: np.ndarray) -> np.ndarray:
        """What stands in for `Scale.verdicts` where only some predictions are at hand."""

    @abstractmethod
    def measures_of_known(self, answers: Answers, weights: np.ndarray) -> Measures:
        """`measures`, of bags that all have a label and a call."""

    def measures(self, answers: Answers, weights: np.ndarray) -> Measures:
        return self.measures_of_known(answers.select(answers.comparable), weights[answers.comparable])

    def scores(self, answers: Answers, terms: Sequence[str]) -> Record:
        measures = self.measures(answers, np.ones((len(answers.truth), 1)))
        images = int((~np.isnan(answers.truth).any(1)).sum())
        return {"images": images, **as_scores(measures), "left_out": [], "per_term": {}}
