"""Sets of terms that hold the true ones at a stated rate, by conformal risk control (Angelopoulos et al.)."""

from numbers import Real

import numpy as np
import torch
from torch import Tensor

from torchmil.errors import InputError


def conformal_record(held_out: Tensor, y: Tensor) -> Tensor:
    """``(pairs, 2)``: each true (bag, term) pair's held-out probability, and its share of its bag's terms."""
    true = y == 1
    shares = (1 / true.sum(1, keepdim=True)).expand_as(y)
    return torch.stack([held_out.nan_to_num()[true], shares[true]], 1).float()


def conformal_cut(record: np.ndarray, coverage: float) -> float:
    """The highest probability that a set may demand, while it misses at most ``1 - coverage`` of true terms.

    That holds both for the mean over images and for all pairs together. The new image counts as a miss.

    >>> conformal_cut(np.array([[p / 10, 1] for p in range(1, 10)]), 0.8)
    0.2
    """
    if not isinstance(coverage, Real) or not 0 < coverage < 1:
        raise InputError(f"coverage must lie between 0 and 1, such as 0.9; got {coverage!r}")
    probabilities, shares = record[record[:, 0].argsort()].T
    bags = round(float(shares.sum()))
    allowed = (1 - coverage) * (bags + 1) - 1 + 1e-6
    missed = np.maximum(shares.cumsum() - shares, np.arange(len(shares)) * bags / max(len(shares), 1))
    return float(probabilities[missed <= allowed].max(initial=0))
