"""The last stage of a learner that has covariates or an outcome: from its scores to its answers."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchmil.decisions.fusion import Fusion, fit_fusion
from torchmil.errors import InputError
from torchmil.runtime.arrays import to_numpy
from torchmil.tasks import Scale, Task
from torchmil.tasks.conformal import conformal_record


def as_covariates(covariates: Any, count: int, width: int | None = None) -> np.ndarray:
    """Checked ``(count, C)`` float64. ``width`` is that of a fitted model's, which may be 0."""
    if covariates is None:
        if width:
            raise InputError(
                f"this model was fitted with {width} covariates, so it needs them too; pass covariates=, "
                "with NaN where one is unknown"
            )
        return np.zeros((count, 0))
    if width == 0:
        raise InputError("this model was fitted without covariates, so it cannot use them; leave them out")
    try:
        matrix = to_numpy(covariates).astype(np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"covariates must be numbers, with NaN for unknown; {error}") from error
    matrix = matrix[:, None] if matrix.ndim == 1 else matrix
    if matrix.ndim != 2 or len(matrix) != count or width not in (None, matrix.shape[1]):
        raise InputError(f"covariates must have the shape ({count}, {width or 'C'}), got {matrix.shape}")
    if np.isinf(matrix).any():
        raise InputError("covariates must be finite; write NaN where one is unknown")
    return matrix


def fuse_terms(task: Task, held_out: Tensor, y: Tensor, weights: Tensor, covariates: np.ndarray) -> Fusion:
    """Join the held-out ``(B, T)`` probabilities of terms or classes with the covariates."""
    rows = (~y.isnan()).any(1).cpu()
    labels = y.cpu()[rows].double()
    scores = task.to_logits(held_out.cpu()[rows])
    known = torch.from_numpy(covariates)[rows]
    counts = weights.cpu()[rows]
    return fit_fusion(scores, known, lambda logits: task.loss(logits, labels, counts) * len(labels))


def fuse_outcome(
    scale: Scale, held_out: Tensor, y: np.ndarray, covariates: np.ndarray, groups: np.ndarray | None
) -> tuple[Fusion, Tensor | None]:
    """Calibrate held-out scores and their ``scale``. Also returns the record that intervals need."""
    rows = ~np.isnan(y).any(1)
    labels = torch.from_numpy(y[rows]).double()
    scores = held_out.cpu()[torch.from_numpy(rows)]
    known = torch.from_numpy(covariates[rows])
    fusion = fit_fusion(scores, known, lambda logits: scale.loss(logits, labels), scale.free())
    calibrated = fusion(scores, known)
    scale.settle(calibrated, labels)
    plausibility = scale.plausibility(scale(calibrated), labels)
    if plausibility is None:
        return fusion, None
    units = None if groups is None else groups[rows]
    return fusion, conformal_record(plausibility, torch.ones_like(plausibility), units)[:, :2]
