"""How the terms and none compete for a place, in images and on slides."""

from collections.abc import Iterable

import numpy as np
from torch import Tensor

_MOST_LIFT = 20


def best_terms(maps: Iterable[tuple[int, np.ndarray]], floor: np.ndarray) -> np.ndarray:
    """int16 labels: at each place, that of the highest map, or -1 if none is above the ``floor``.

    The maps come one at a time, each with its label. In a tie, the earlier one wins.

    >>> best_terms([(3, np.array([0.9, 0.6, 0.1])), (5, np.array([0.2, 0.7, 0.3]))], np.full(3, 0.5)).tolist()
    [3, 5, -1]
    """
    best = floor
    labels = np.full(floor.shape, -1, np.int16)
    for label, scores in maps:
        np.putmask(labels, scores > best, label)
        best = np.maximum(best, scores)
    return labels


def lifts_against_none(areas: Tensor) -> Tensor:
    """How much more each of K columns counts in training, from their ``(K,)`` areas. None is the last.

    A model that learns from its own labels gives every doubtful place to the larger class, round after
    round, until a rare term has vanished. So a term that is smaller than none is lifted, by the root of
    their ratio. With the whole ratio, a lesion would spread over the tissue around it.

    >>> import torch
    >>> lifts_against_none(torch.tensor([1.0, 50.0, 16.0]))
    tensor([4., 1., 1.])
    """
    return (areas[-1] / areas.clamp_min(1e-9)).sqrt().clamp(1, _MOST_LIFT)
