"""From an outcome's ``(B, 1)`` values to numbers, grades, intervals and curves, as NumPy arrays."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchmil.decisions.sets import conformal_cut
from torchmil.errors import InputError
from torchmil.runtime import upload
from torchmil.runtime.arrays import to_numpy
from torchmil.tasks import Outcome, Scale
from torchmil.tasks.outcome import COVERAGE


class Reading(NamedTuple):
    """A fitted outcome's task and scale, and the `conformal_record` behind its intervals, if it has any.

    A value of NaN is no call. Its answers are NaN too, or None where they would be text.
    """

    task: Outcome
    scale: Scale
    record: Tensor | None

    def _placed(self, values: Any) -> Tensor:
        return upload(torch.as_tensor(to_numpy(values), device="cpu"), next(self.scale.buffers()).device)

    def _in_users_terms(self, found: Tensor, values: Any) -> np.ndarray:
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

    def chosen(self, values: Any) -> np.ndarray:
        """``(B, 1)``: the `answers`, with grades as their positions."""
        chosen = to_numpy(self.scale.choose(self._placed(values)))[:, None]
        return np.where(np.isnan(to_numpy(values)), np.nan, chosen)

    def answers(self, values: Any) -> np.ndarray:
        return self._in_users_terms(self.scale.choose(self._placed(values)), values)

    def probabilities(self, values: Any) -> np.ndarray:
        return to_numpy(self.scale.probabilities(self._placed(values))).astype(np.float32)

    def intervals(self, values: Any, coverage: float) -> np.ndarray:
        cut = self._cut(coverage)
        return self._in_users_terms(self.scale.interval(self._placed(values), cut), values)

    def survival(self, values: Any, times: Any) -> np.ndarray:
        curves = self.scale.survival(self._placed(values), self._placed(as_times(times)))
        return to_numpy(curves).astype(np.float32)

    def verdicts(self, values: Any, coverage: float | None) -> np.ndarray:
        """What the task's measures take as ``predicted``."""
        return to_numpy(self.scale.verdicts(self._placed(values), self._cut(coverage)))

    def columns(self, values: Any, coverage: float | None, times: Any) -> dict[str, list[Any]]:
        """All of it as the columns of a table, with None for what cannot be said."""
        moments = as_times(times).tolist()
        columns = self.task.describe(self.scale, self._placed(values), self._cut(coverage), moments)
        called = ~np.isnan(to_numpy(values)[:, 0])
        return {
            name: [cell if is_called and cell == cell else None for cell, is_called in zip(cells, called)]
            for name, cells in columns.items()
        }


def as_times(times: Any) -> np.ndarray:
    """Checked ``(count,)`` float64."""
    moments = np.atleast_1d(to_numpy(times))
    if moments.ndim != 1 or moments.dtype.kind not in "iuf" or not (moments >= 0).all():
        raise InputError(f"times must be a list of numbers from 0 up, got {times!r:.60}")
    return moments.astype(np.float64)
