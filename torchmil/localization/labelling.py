"""The one rule that gives each place a term, in images and on slides."""

from collections.abc import Iterable

import numpy as np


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
