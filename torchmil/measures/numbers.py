"""How near some numbers or grades are to the true ones. Shapes are as in `weighted`."""

import numpy as np

from torchmil.measures.weighted import Measures, ratio, totals


def weighted_mean(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Of ``(images,)`` or ``(images, resamples)`` values."""
    return ratio((values.reshape(len(weights), -1 if len(weights) else 1) * weights).sum(0), weights.sum(0))


def _centred(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return (values[:, None] if values.ndim == 1 else values) - weighted_mean(values, weights)


def _ranks(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """``(images, resamples)``: each value's rank in each resample. Ties share their middle rank."""
    levels, level_of = np.unique(values, return_inverse=True)
    counts = totals(level_of, np.arange(len(values)), len(levels), weights)
    return (counts.cumsum(0) - counts / 2)[level_of]


def spearman(truth: np.ndarray, found: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The correlation of the ranks."""
    first, second = (_centred(_ranks(values, weights), weights) for values in (truth, found))
    variances = weighted_mean(first**2, weights) * weighted_mean(second**2, weights)
    return ratio(weighted_mean(first * second, weights), np.sqrt(variances))


def error_sizes(truth: np.ndarray, found: np.ndarray, weights: np.ndarray) -> Measures:
    """The mean absolute error, the root mean squared error, and the share of the variance explained."""
    squared = weighted_mean((found - truth) ** 2, weights)
    return {
        "mae": weighted_mean(np.abs(found - truth), weights),
        "rmse": np.sqrt(squared),
        "r2": 1 - ratio(squared, weighted_mean(_centred(truth, weights) ** 2, weights)),
    }


def weighted_kappa(truth: np.ndarray, found: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Cohen's kappa with quadratic weights, of grades that are numbered in order."""
    variances = sum(weighted_mean(_centred(grades, weights) ** 2, weights) for grades in (truth, found))
    by_chance = variances + weighted_mean(found - truth, weights) ** 2
    return 1 - ratio(weighted_mean((found - truth) ** 2, weights), by_chance)


def interval_measures(truth: np.ndarray, ends: np.ndarray, weights: np.ndarray) -> Measures:
    """How often the ``(images, 2)`` intervals hold the truth, and how wide they are."""
    low, high = ends.T
    coverage = weighted_mean((low <= truth) & (truth <= high), weights)
    if not np.isfinite(ends).all():
        return {"coverage": coverage}
    return {"coverage": coverage, "interval_width": weighted_mean(high - low, weights)}
