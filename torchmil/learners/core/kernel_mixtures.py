"""Kernel ridge regression on bags, whose kernel's mixture and noise are chosen on held-out predictions."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchmil.learners.core.ridge import kernel_ridge
from torchmil.runtime import Draws
from torchmil.runtime.folds import assign_folds
from torchmil.tasks import Task

_NOISES = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0)
_OUTCOME_NOISES = (*_NOISES, 3.0, 10.0)
_FAINT_NOISES = (2.0,)
_SHARES = (0.0, 0.4, 0.8)
SOME = 1024  # bags on which the mixture is chosen

Index = Tensor | slice


class Mixture(NamedTuple):
    """A fit. Its prediction is the kernel against the inducing bags times ``weights``, plus ``mean``.

    Attributes:
        share: that of the kernel on the columns' extremes.
        held_out: the ``(B, T)`` predictions without each bag or its group's fold.
    """

    share: float
    noise: float
    weights: Tensor
    mean: Tensor
    held_out: Tensor


def inducing_bags(y: np.ndarray, count: int, seed: int) -> np.ndarray:
    """A random subset that favours bags with rare terms."""
    marks = np.concatenate([y > 0, y <= 0], axis=1)
    rarity = (marks / np.maximum(marks.sum(0), 1)).max(1) + 1 / len(y)
    rng = np.random.default_rng(seed)
    return np.sort(rng.choice(len(y), min(count, len(y)), replace=False, p=rarity / rarity.sum()))


def fit_mixture(
    kernel: Callable[[float, Index, Index], Tensor],
    rows: Tensor,
    y: Tensor,
    groups: np.ndarray | None,
    task: Task,
    noise: float | None,
    seed: int,
) -> Mixture:
    """Fit ``(B, T)`` labels, with the bags of ``rows`` as the inducing ones.

    ``kernel(share, bags, inducing)`` gives the float64 kernel between some bags and some inducing ones.
    """
    mean = task.ridge_targets(y).nanmean(0)
    targets = (task.ridge_targets(y) - mean).double()
    choices = _FAINT_NOISES if task.faint else _OUTCOME_NOISES if task.is_outcome else _NOISES
    noises = targets.new_tensor(choices if noise is None else [noise])
    grouped = groups is not None and groups.max() > 0
    folds = assign_folds(y.cpu().numpy(), groups, 10, seed) if grouped else None

    def fit(share: float, some: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """On all the bags, or on only ``some`` of the inducing ones."""
        kept, columns = (slice(None), slice(None)) if some is None else (rows[some], some)
        inner = folds if some is None or folds is None else folds[rows[some].cpu().numpy()]
        inducing = rows if some is None else torch.arange(len(some), device=y.device)
        weights, held_out = kernel_ridge(kernel(share, kept, columns), inducing, targets[kept], noises, inner)
        return weights, held_out, (held_out - targets[kept]).square().nanmean((1, 2))

    shares = [_SHARES[1]] if task.faint else list(_SHARES)
    if len(rows) > SOME and len(shares) > 1:
        sample = Draws(seed, y.device).subset(len(rows), SOME)
        shares = [min(shares, key=lambda share: float(fit(share, sample)[2].min()))]
    weights, held_out, errors = map(torch.cat, zip(*map(fit, shares)))
    best = int(errors.argmin())
    share, level = divmod(best, len(noises))
    return Mixture(shares[share], float(noises[level]), weights[best].clone(), mean, held_out[best] + mean)
