"""Confidence intervals, from resamples of the images or of their groups."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from torchmil.decisions.folds import encode_groups
from torchmil.errors import check_count
from torchmil.measures.weighted import Measures

LEVEL = 0.95
RESAMPLES = 1000
_WEIGHTS_AT_ONCE = 1 << 22


class Bootstrap:
    """Seeded resamples of ``images`` images, in which each group is drawn whole."""

    def __init__(self, images: int, groups: Any = None, resamples: int = RESAMPLES, seed: int = 0) -> None:
        check_count("resamples", resamples, 2)
        check_count("seed", seed, 0)
        numbers = encode_groups(groups, images)
        self.by = "images" if numbers is None else "groups"
        self.unit_of: np.ndarray = np.arange(images) if numbers is None else numbers
        self.units = len(np.unique(self.unit_of))
        self.resamples = resamples
        self.seed = seed

    def describe(self) -> dict[str, Any]:
        """What a reader needs to know of how the intervals were made."""
        return {
            "level": LEVEL,
            "resamples": self.resamples,
            "by": self.by,
            "units": self.units,
            "seed": self.seed,
        }

    def weights(self) -> Iterator[np.ndarray]:
        """How often each resample holds each image, in ``(images, resamples)`` blocks of bounded size."""
        rng = np.random.default_rng(self.seed)
        step = max(1, _WEIGHTS_AT_ONCE // len(self.unit_of))
        for start in range(0, self.resamples, step):
            draws = rng.integers(self.units, size=(min(step, self.resamples - start), self.units))
            counts = np.stack([np.bincount(draw, minlength=self.units) for draw in draws], 1)
            yield counts[self.unit_of].astype(np.float64)

    def intervals(self, measure: Callable[[np.ndarray], Measures]) -> dict[str, list[float] | None]:
        """``[low, high]`` for each measure, or None where there is nothing to resample."""
        estimates = measure(np.ones((len(self.unit_of), 1)))
        if self.units < 2:
            return dict.fromkeys(estimates)
        blocks = [measure(weights) for weights in self.weights()]
        return {
            name: _interval(
                estimate[0],
                np.concatenate([block[name] for block in blocks]),
                np.inf if name == "mean_set_size" else 1,
            )
            for name, estimate in estimates.items()
        }


def _interval(estimate: float, values: np.ndarray, most: float) -> list[float] | None:
    """The percentile interval, moved by the resamples' bias if that is over a quarter of their deviation.

    A resample loses some of the rare terms and repeats images, which shifts MAP and the calibration error
    so far that the plain percentiles can miss the estimate itself.
    """
    values = values[~np.isnan(values)]
    if np.isnan(estimate) or len(values) < 2:
        return None
    bias = values.mean() - estimate
    ends = np.quantile(values, [(1 - LEVEL) / 2, (1 + LEVEL) / 2])
    low, high = ends - bias if abs(bias) > values.std() / 4 else ends
    return [float(np.clip(low, 0, estimate)), float(np.clip(high, estimate, most))]
