"""Sets of terms that hold the true ones at a stated rate, by conformal risk control (Angelopoulos et al.)."""

import math
import warnings
from numbers import Real

import numpy as np
import torch
from torch import Tensor

from torchmil.errors import InputError, listing
from torchmil.runtime import upload


def conformal_record(held_out: Tensor, y: Tensor, groups: np.ndarray | None = None) -> Tensor:
    """``(pairs, 2)``: each true (bag, term) pair's held-out probability, and its share of its unit.

    The unit is a bag, or with ``groups`` a patient, whose bags are too alike to count as several.
    """
    true = y == 1
    shares = 1 / true.sum(1, keepdim=True)
    if groups is not None:
        owners = np.unique(groups, return_inverse=True)[1]
        bags_with_terms = np.bincount(owners, true.any(1).cpu().numpy())
        shares = shares / upload(bags_with_terms[owners, None], y.device)
    shares = shares.expand_as(y)
    return torch.stack([held_out.nan_to_num()[true], shares[true]], 1).float()


def conformal_cut(record: np.ndarray, coverage: float) -> float:
    """The highest probability that a set may demand, while it misses at most ``1 - coverage`` of true terms.

    That holds both for the mean over units and for all pairs together. The new unit counts as a miss.

    >>> conformal_cut(np.array([[p / 10, 1] for p in range(1, 10)]), 0.8)
    0.2
    """
    if not isinstance(coverage, Real) or not 0 < coverage < 1:
        raise InputError(f"coverage must lie between 0 and 1, such as 0.9; got {coverage!r}")
    probabilities, shares = record[record[:, 0].argsort()].T
    units = round(float(shares.sum()))
    allowed = (1 - coverage) * (units + 1) - 1 + 1e-6
    if allowed < 0:
        warnings.warn(
            f"the model was fitted on {units} images or patients, and --coverage {coverage:g} needs "
            f"{math.ceil(coverage / (1 - coverage) - 1e-6)}, so every set or interval holds "
            "everything; ask for less",
            stacklevel=1,
        )
    missed = np.maximum(shares.cumsum() - shares, np.arange(len(shares)) * units / max(len(shares), 1))
    return float(probabilities[missed <= allowed].max(initial=0))


def sensitive_thresholds(positives: dict[str, np.ndarray], sensitivity: float) -> np.ndarray:
    """For each term, the highest threshold that a new positive reaches with that probability.

    ``positives`` has the held-out confidences of each term's positive training bags.

    >>> sensitive_thresholds({"tumour": np.arange(1, 20) / 20}, 0.75).tolist()
    [0.25]
    """
    if isinstance(sensitivity, bool) or not isinstance(sensitivity, Real) or not 0 < sensitivity < 1:
        raise InputError(f"sensitivity must lie between 0 and 1, such as 0.95; got {sensitivity!r}")
    ranks = {term: int((1 - sensitivity) * (len(found) + 1) + 1e-6) for term, found in positives.items()}
    if few := [term for term, rank in ranks.items() if rank < 1]:
        warnings.warn(
            f"a sensitivity of {sensitivity:g} needs {math.ceil(sensitivity / (1 - sensitivity) - 1e-6)} "
            f"positives in training, and {listing(few)} had fewer, so expect less there",
            stacklevel=1,
        )
    rising = {term: np.append(np.sort(found), 1.0) for term, found in positives.items()}
    return np.array([rising[term][max(rank, 1) - 1] for term, rank in ranks.items()], dtype=np.float32)
