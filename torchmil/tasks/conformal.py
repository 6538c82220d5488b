"""Sets of terms that hold the true ones at a stated rate, by conformal risk control (Angelopoulos et al.)."""

import math
import warnings
from numbers import Real

import numpy as np
from torch import Tensor

from torchmil.core.devices import upload
from torchmil.core.errors import InputError, listing


def conformal_record(held_out: Tensor, y: Tensor, groups: np.ndarray | None = None) -> Tensor:
    """``(pairs, 4)``: a row for each true (bag, term) pair, sorted so that it keeps nothing of their order.

    The columns are its held-out probability, its share of its unit, its term, and its share of its unit's
    bags with that term. The unit is a bag, or with ``groups`` a patient, whose bags are too alike to count
    as several.
    """
    true = (y == 1).cpu().numpy()
    owners = np.arange(len(true)) if groups is None else np.unique(groups, return_inverse=True)[1]
    bags, terms = true.nonzero()
    units = owners[bags]
    shares = 1 / (true.sum(1)[bags] * np.bincount(owners, true.any(1))[units])
    _, alike, counts = np.unique(units * true.shape[1] + terms, return_inverse=True, return_counts=True)
    probabilities = held_out.detach().nan_to_num().cpu().numpy()[true]
    record = np.stack([probabilities, shares, terms, 1 / counts[alike]], 1, dtype=np.float32)
    return upload(record[np.lexsort(record.T[::-1])], y.device)


def decision_state(held_out: Tensor, y: Tensor, groups: np.ndarray | None) -> dict[str, Tensor]:
    """The `conformal_record`, under the names by which a learner or a vote keeps it."""
    record = conformal_record(held_out, y, groups)
    return {
        "conformal_": record[:, :2].clone(),
        "conformal_columns_": record[:, 2].long(),
        "conformal_shares_": record[:, 3].clone(),
    }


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
            f"the model was fitted on {units} images or patients, and `coverage={coverage:g}` needs "
            f"{math.ceil(coverage / (1 - coverage) - 1e-6)}, so every set or interval holds "
            "everything; ask for less",
            stacklevel=1,
        )
    missed = np.maximum(shares.cumsum() - shares, np.arange(len(shares)) * units / max(len(shares), 1))
    return float(probabilities[missed <= allowed].max(initial=0))


def sensitive_thresholds(positives: dict[str, np.ndarray], sensitivity: float) -> np.ndarray:
    """For each term, the highest threshold that a new positive reaches with that probability.

    ``positives`` has a row for each of a term's positive training bags: its held-out confidence, and its
    share of its patient's. So each patient counts once.

    >>> sensitive_thresholds({"tumour": np.c_[np.arange(1, 20) / 20, np.ones(19)]}, 0.75).tolist()
    [0.25]
    """
    if isinstance(sensitivity, bool) or not isinstance(sensitivity, Real) or not 0 < sensitivity < 1:
        raise InputError(f"sensitivity must lie between 0 and 1, such as 0.95; got {sensitivity!r}")
    # The new patient counts as a miss.
    misses = {
        term: (1 - sensitivity) * (found[:, 1].sum() + 1) - 1 + 1e-4 for term, found in positives.items()
    }
    if few := [term for term, allowed in misses.items() if allowed < 0]:
        warnings.warn(
            f"a sensitivity of {sensitivity:g} needs {math.ceil(sensitivity / (1 - sensitivity) - 1e-6)} "
            f"positive images or patients in training, and {listing(few)} had fewer, so expect less there",
            stacklevel=1,
        )
    return np.array([_highest_cut(found, misses[term]) for term, found in positives.items()], np.float32)


def _highest_cut(positives: np.ndarray, misses: float) -> float:
    """The highest confidence below which the positives' shares add up to at most ``misses``."""
    if not len(positives):
        return 1.0
    confidences, shares = positives[positives[:, 0].argsort()].T
    return float(confidences[shares.cumsum() - shares <= max(misses, 0)].max())
