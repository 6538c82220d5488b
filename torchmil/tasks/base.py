"""What every task provides. The rest of the package asks the task, and never which task it is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from torchmil.core.devices import to_numpy
from torchmil.core.errors import InputError, listing
from torchmil.core.types import Grade, Record
from torchmil.io.folders import match_names
from torchmil.io.labels import Labels, term_key
from torchmil.tasks.bootstrap import Bootstrap, sensitivities
from torchmil.tasks.measures import Answers, Measures, as_decisions, as_matrices

# The forms that ``y`` may take, as one (bags, terms) matrix of 1, 0 and NaN for unknown.


def encode_targets(y: ArrayLike, count: int) -> tuple[np.ndarray, np.ndarray | None]:
    """The float32 matrix, and the classes if ``y`` is 1-D. Two classes make one term, the second.

    >>> encode_targets(["dog", "cat", "dog"], 3)[0].ravel().tolist()
    [1.0, 0.0, 1.0]
    """
    try:
        values = to_numpy(y)
    except ValueError as error:
        raise InputError("y must be one class per bag, or a (bags, terms) matrix of 0 and 1") from error
    if values.ndim not in (1, 2) or len(values) != count or values.size == 0:
        raise InputError(f"y must have the shape ({count},) or ({count}, terms), got {values.shape}")
    if values.ndim == 2:
        return indicator_matrix(values), None
    known = np.array([value is not None and value == value for value in values.tolist()])
    classes = np.unique(values[known])
    if len(classes) < 2:
        raise InputError(f"y needs at least two classes, but has only one class or none: {listing(classes)}")
    if classes.dtype.kind == "f" and (classes % 1).any():
        raise InputError(
            f"y must hold classes, not continuous values such as {classes[classes % 1 != 0][0]}; "
            'for numbers, pass task="regression"'
        )
    columns = classes[1:] if len(classes) == 2 else classes
    return np.where(known[:, None], values[:, None] == columns, np.nan).astype(np.float32), classes


def indicator_matrix(values: np.ndarray) -> np.ndarray:
    """Check a matrix of 0/1 or -1/+1, with NaN for unknown, and give it as 0/1."""
    try:
        matrix = values.astype(np.float32)
    except (TypeError, ValueError) as error:
        raise InputError("a 2-D y must hold 0 and 1, with NaN for unknown, not text") from error
    found = set(np.unique(matrix[~np.isnan(matrix)]).tolist())
    if not (found <= {0, 1} or found <= {-1, 1}):
        raise InputError(
            f"a 2-D y must hold 0/1 or -1/+1, with NaN for unknown; found {listing(sorted(found))}. "
            'For times and events, pass task="survival"'
        )
    return np.maximum(matrix, 0)


def label_rows(labels: Labels, names: Sequence[str] | None, count: int) -> np.ndarray:
    """Each bag's row of the labels: by name where both sides have names, and otherwise by position."""
    if names is not None and labels.named and list(names) != labels.images:
        return np.array(match_names(names, labels.images, labels.path or "the labels", "the bags"))
    if len(labels) != count:
        raise InputError(f"got {count} bags but labels for {len(labels)}")
    return np.arange(count)


@dataclass(frozen=True, eq=False)
class Task(ABC):
    """One kind of answer: its targets, its loss, its decisions and its measures.

    Throughout, ``y`` is ``(B, T)`` with NaN for unknown, and a learner gives one value for each column.

    Attributes:
        name, description: as model files and commands call the task.
        unit: what reports call its inputs.
        exclusive: whether the columns are rivals, so that a bag, or a place in it, has only one.
        coupled: whether the loss joins the columns, so that they cannot be fitted one by one.
        is_outcome: whether it is an `Outcome`, whose answer is one score and no probability.
        noise: that of a label. With "high", a learner must be careful not to learn it by heart. With
            "extreme", a label says so little that settings are better fixed than chosen by the data.
        signed: whether a learner's values raise or lower the answer, or else are probabilities.
        middle: the value that speaks neither for nor against.
        neutral: the same among the instances' scores, as the user gets them.
        rule: how a bag gets its answer by default: by "thresholds", as the "likeliest", or as an "outcome".
        usual_learners: those that ``compare`` tries by default.
        compared: the `measures` that ``compare`` averages over its folds. The first ranks the rows.
        classes: the values of a 1-D ``y``, or None if ``y`` was a matrix.
    """

    name: ClassVar[str]
    description: ClassVar[str]
    unit: ClassVar[str] = "images"
    exclusive: ClassVar[bool] = False
    coupled: ClassVar[bool] = False
    is_outcome: ClassVar[bool] = False
    noise: ClassVar[Literal["low", "high", "extreme"]] = "low"
    signed: ClassVar[bool] = False
    middle: ClassVar[float] = 0.5
    neutral: ClassVar[float] = 0.0
    rule: ClassVar[str] = "thresholds"
    usual_learners: ClassVar[tuple[str, ...]] = ("citation-knn", "gpmil", "ebmil", "ensemble")
    compared: ClassVar[tuple[str, ...]]
    classes: np.ndarray | None = None

    # Targets

    @property
    def grades(self) -> list[Grade] | None:
        """The ordered values of the answer, if it has any."""
        return None

    def require_terms(self, what: str) -> None:  # noqa: B027
        """Refuse something that only terms and classes have, such as masks."""

    def require_own(self, labels: Labels) -> None:
        """Refuse labels that were read for another kind of task."""
        if labels.task != (self.name if self.is_outcome else None):
            raise InputError(
                f"{labels.path or 'the labels'}: were read for {labels.task or 'terms or classes'}, but the "
                f"task is {self.name}; give read_labels that task"
            )

    def truth(self, labels: Labels, terms: Sequence[str]) -> np.ndarray:
        """Some labels as the matrix that a model of those terms is scored against."""
        self.require_own(labels)
        y = labels.matrix_for(terms)
        return np.where(np.isnan(y), self.encode(y), y)  # a bag with one class has no other

    def names(self, terms: Sequence[str]) -> list[str]:
        """What a model's columns are called, if its labels' columns have these names."""
        return list(terms)

    def column_names(self, terms: list[str]) -> list[str]:
        """What the user's `columns` are called, if the learner's have these names."""
        return terms if self.classes is None else list(map(str, self.classes))

    def unknown_terms(self, labels: Labels, terms: Sequence[str]) -> list[str]:
        """The labels' terms that a model of those ``terms`` does not know."""
        learned = set(map(term_key, terms))
        return [term for term in labels.terms if term_key(term) not in learned]

    def marks(self, y: np.ndarray) -> np.ndarray:
        """1 where a bag has a term."""
        return y

    def strata(self, y: np.ndarray) -> np.ndarray:
        """A matrix of which folds should share out evenly both the entries above zero and the others."""
        return y

    def check_fold(self, y: np.ndarray, name: str) -> None:  # noqa: B027
        """Refuse a part of the labels on which a model cannot be fitted or scored."""

    @abstractmethod
    def suits(self, y: np.ndarray) -> bool:
        """Whether "auto" may take this task."""

    def check(self, y: np.ndarray, images: Sequence[str] | None) -> None:  # noqa: B027
        """Refuse labels that the task cannot take."""

    def encode(self, y: np.ndarray) -> np.ndarray:
        """The labels as the loss and the measures take them."""
        return y

    @abstractmethod
    def obstacles(self, y: np.ndarray) -> dict[str, np.ndarray]:
        """Each reason why a column cannot be learned, with ``(T,)`` booleans for where it holds."""

    def learnable(self, y: np.ndarray) -> np.ndarray:
        """``(T,)`` booleans: the columns that have no obstacle."""
        return ~np.logical_or.reduce(list(self.obstacles(y).values()))

    @abstractmethod
    def fallback(self, y: np.ndarray) -> np.ndarray:
        """``(T,)``: the constant answer for each column that cannot be learned."""

    # Learning

    @abstractmethod
    def loss(self, logits: Tensor, y: Tensor, weights: Tensor | float = 1.0) -> Tensor:
        """The mean over the bags. Unknown labels add nothing, and the others count by their ``weights``."""

    @abstractmethod
    def derivatives(self, logits: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """The first and the second derivative of each label's loss by its logit. ``y`` has no NaN."""

    def ridge_targets(self, y: Tensor) -> Tensor:
        """What a learner that knows only least squares should fit."""
        return y

    def softened(self, y: Tensor) -> Tensor:
        """The labels that calibration fits."""
        return y

    @abstractmethod
    def activate(self, logits: Tensor) -> Tensor:
        """The values that `loss` takes ``(B, T)`` logits to stand for."""

    @abstractmethod
    def to_logits(self, values: Tensor) -> Tensor:
        """The inverse of `activate`."""

    @abstractmethod
    def expected(self, mean: Tensor, variance: Tensor) -> Tensor:
        """The mean value of a column whose logit has a normal distribution."""

    @abstractmethod
    def by_column(self) -> "Task":
        """The task in which each column is a question of its own."""

    def starting_bias(self, y: Tensor) -> Tensor:
        """``(T,)``: the best logits for a model that has not yet looked at the bags."""
        return self.to_logits(y.nanmean(0))

    @abstractmethod
    def for_members(self) -> "Task":
        """The task of an ensemble's members, which see ``y`` as a matrix."""

    # Answers

    def columns(self, per_term: Tensor) -> Tensor:
        """The learner's scores, as scores for the columns that the user sees."""
        return per_term

    def column_deviations(self, per_term: Tensor) -> Tensor:
        """The standard deviations of the learner's scores, as those of `columns`."""
        return per_term

    def term_columns(self, columns: Tensor) -> Tensor:
        """The inverse of `columns`."""
        return columns

    def link(self, per_term: Tensor) -> Tensor:
        """The learner's values, as the confidences that the user sees."""
        return self.columns(per_term)

    def thresholds(self, predict: Callable[[], Tensor], y: Tensor) -> Tensor | None:
        """``(T,)`` for `decide`, if it needs any. ``predict`` gives the training bags' values."""
        return None

    @abstractmethod
    def decide(self, probabilities: Tensor, thresholds: Tensor) -> Tensor:
        """Which of the columns each bag gets, as booleans."""

    @abstractmethod
    def best(self, probabilities: Tensor, frequencies: Tensor | None, count: int) -> Tensor:
        """As `decide`, but each bag gets ``count`` columns. ``frequencies`` are those in training."""

    @abstractmethod
    def sets(self, confidences: np.ndarray, cut: float) -> np.ndarray:
        """As `decide`, for the sets that conformal prediction has found this cut for."""

    @abstractmethod
    def pool(self, fields: np.ndarray) -> np.ndarray:
        """A slide's ``(T,)`` confidences, from the ``(N, T)`` of its fields."""

    def join_slides(self, slides: np.ndarray) -> np.ndarray:
        """A patient's ``(T,)`` confidences, from those of their slides, which are repeated for each field."""
        return slides.mean(0) if self.exclusive else slides.max(0)

    @abstractmethod
    def uncertainty(self, probabilities: Tensor) -> Tensor:
        """``(B,)``, from 0 for a sure answer to 1 for no idea."""

    # Measures

    @abstractmethod
    def score(self, y: np.ndarray, probabilities: np.ndarray) -> float:
        """The one number that a model's ``score`` gives. Higher is better."""

    def validation_score(self, y: np.ndarray, values: np.ndarray) -> float:
        """The score in a history of training, from the learner's own ``y`` and values."""
        return self.score(
            self.columns(torch.from_numpy(y)).numpy(), self.link(torch.from_numpy(values)).numpy()
        )

    def as_answers(
        self,
        truth: ArrayLike | Labels,
        confidence: ArrayLike,
        terms: Sequence[str],
        predicted: ArrayLike | None,
        top_k: int | None,
    ) -> Answers:
        """What a user gave to ``summarize``, checked."""
        truth, confidence = as_matrices(to_numpy(truth), confidence, terms)
        if predicted is None:
            values = torch.from_numpy(confidence.copy())
            half = values.new_tensor(0.5)
            predicted = self.best(values, None, top_k) if top_k else self.decide(values, half)
        return Answers(truth, confidence, as_decisions(predicted, confidence))

    def term_intervals(
        self, answers: Answers, terms: Sequence[str], bootstrap: Bootstrap
    ) -> dict[str, Record]:
        """Each term's further scores, with their intervals."""
        return sensitivities(answers, terms, bootstrap)

    @abstractmethod
    def scores(self, answers: Answers, terms: Sequence[str]) -> Record:
        """What ``evaluate`` reports, overall and per term."""

    @abstractmethod
    def measures(self, answers: Answers, weights: np.ndarray) -> Measures:
        """The overall `scores`, for each weighting of the bags."""

    def pooled_scores(self, answers: Answers, terms: Sequence[str], units: np.ndarray) -> Record:
        """Further scores, which ``compare`` takes over all its folds together instead of averaging.

        ``units`` numbers each bag's patient or group.
        """
        return {}

    def pooled_measures(self, answers: Answers, weights: np.ndarray) -> Measures:
        """The overall `pooled_scores`, for each weighting of the bags."""
        return {}
