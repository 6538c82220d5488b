"""From a fitted model's values to its answers: terms, classes, numbers, grades, intervals and curves."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from torchmil.core.devices import Array, to_numpy, upload
from torchmil.core.errors import InputError
from torchmil.core.types import Record
from torchmil.tasks.base import Task
from torchmil.tasks.conformal import conformal_cut
from torchmil.tasks.outcome import COVERAGE, Outcome, Scale

_ONLY_OUTCOMES = (
    'intervals and survival curves are for a model of an outcome, such as task="regression"; '
    "this one was fitted on terms or classes"
)


@dataclass(frozen=True)
class Decoder:
    """For terms and classes, whose values are their ``(B, columns)`` confidences."""

    task: Task
    thresholds: Tensor

    def answers(self, values: Tensor) -> Tensor | np.ndarray:
        """``(B, T)`` of 0 and 1, or the likeliest class after a 1-D ``y``. Text stays NumPy."""
        chosen = self.task.decide(values, self.thresholds).long()
        classes = self.task.classes
        if classes is None:
            return chosen
        if classes.dtype.kind in "bif":
            return upload(classes, chosen.device)[chosen.argmax(1)]
        return classes[to_numpy(chosen.argmax(1))]

    def probabilities(self, values: Tensor) -> Tensor:
        return values

    def intervals(self, values: Tensor, coverage: float) -> np.ndarray:
        raise InputError(_ONLY_OUTCOMES)

    def survival(self, values: Tensor, times: ArrayLike) -> np.ndarray:
        raise InputError(_ONLY_OUTCOMES)

    def chosen(self, values: np.ndarray) -> np.ndarray:
        """What the task's ``score`` takes."""
        return values

    def verdicts(self, values: np.ndarray, decided: np.ndarray, coverage: float | None) -> np.ndarray:
        """What the task's measures take as ``predicted``, given the terms that were ``decided``."""
        return decided

    def columns(self, values: np.ndarray, coverage: float | None, times: ArrayLike) -> Record:
        """An outcome's answers as the columns of a table, with None for what cannot be said."""
        return {}


@dataclass(frozen=True)
class OutcomeDecoder(Decoder):
    """For an outcome's ``(B, 1)`` values. Its ``record`` is the `conformal_record` behind any intervals.

    A value of NaN is no call. Its answers are NaN too, or None where they would be text.
    """

    task: Outcome
    scale: Scale
    record: Tensor | None

    def _placed(self, values: Array) -> Tensor:
        return upload(torch.as_tensor(to_numpy(values), device="cpu"), next(self.scale.buffers()).device)

    def _in_users_terms(self, found: Tensor, values: Array) -> np.ndarray:
        """Grades for their positions, and otherwise float32."""
        grades = self.task.classes
        if grades is None:
            return to_numpy(found).astype(np.float32)
        answers = grades[to_numpy(found)]
        if (no_call := np.isnan(to_numpy(values)[:, 0])).any():
            are_numbers = grades.dtype.kind in "iuf"
            answers = answers.astype(float if are_numbers else object)
            answers[no_call] = np.nan if are_numbers else None
        return answers

    def _cut(self, coverage: float | None) -> float:
        if self.record is None and coverage is not None:
            raise InputError("intervals are for numbers and grades; survival has curves instead")
        if self.record is None:
            return 0.0
        return conformal_cut(to_numpy(self.record), COVERAGE if coverage is None else coverage)

    def chosen(self, values: Array) -> np.ndarray:
        """``(B, 1)``: the `answers`, with grades as their positions."""
        chosen = to_numpy(self.scale.choose(self._placed(values)))[:, None]
        return np.where(np.isnan(to_numpy(values)), np.nan, chosen)

    def answers(self, values: Array) -> np.ndarray:
        return self._in_users_terms(self.scale.choose(self._placed(values)), values)

    def probabilities(self, values: Tensor) -> Tensor:
        return self.scale.probabilities(self._placed(values)).float()

    def intervals(self, values: Array, coverage: float) -> np.ndarray:
        cut = self._cut(coverage)
        return self._in_users_terms(self.scale.interval(self._placed(values), cut), values)

    def survival(self, values: Array, times: ArrayLike) -> np.ndarray:
        curves = self.scale.survival(self._placed(values), self._placed(as_times(times)))
        return to_numpy(curves).astype(np.float32)

    def verdicts(self, values: np.ndarray, decided: np.ndarray, coverage: float | None) -> np.ndarray:
        return to_numpy(self.scale.verdicts(self._placed(values), self._cut(coverage)))

    def columns(self, values: Array, coverage: float | None, times: ArrayLike) -> Record:
        moments = as_times(times).tolist()
        columns = self.task.describe(self.scale, self._placed(values), self._cut(coverage), moments)
        called = ~np.isnan(to_numpy(values)[:, 0])
        return {
            name: [cell if is_called and cell == cell else None for cell, is_called in zip(cells, called)]
            for name, cells in columns.items()
        }


def as_times(times: ArrayLike) -> np.ndarray:
    """Checked ``(count,)`` float64."""
    moments = np.atleast_1d(to_numpy(times))
    if moments.ndim != 1 or moments.dtype.kind not in "iuf" or not (moments >= 0).all():
        raise InputError(f"times must be a list of numbers from 0 up, got {times!r:.60}")
    return moments.astype(np.float64)
