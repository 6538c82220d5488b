"""Confidence intervals, from resamples of the images or of their groups."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from torchmil.core.errors import check_count
from torchmil.core.folds import encode_groups
from torchmil.core.types import Record
from torchmil.tasks.measures import Answers, Measures, as_scores, ratio

LEVEL = 0.95
RESAMPLES = 1000
_WEIGHTS_AT_ONCE = 1 << 22
FEWEST_UNITS = 10
# The measures that can leave 0..1.
_RANGES = dict.fromkeys(("mean_set_size", "mae", "rmse", "interval_width"), (0.0, np.inf))
_RANGES |= {"spearman": (-1, 1), "weighted_kappa": (-1, 1), "r2": (-np.inf, 1)}


class Resampled(NamedTuple):
    """A measure of the images, and of each resample."""

    estimate: float
    values: np.ndarray

    def minus(self, other: "Resampled") -> "Resampled":
        """The paired difference from another that has the same resamples."""
        return Resampled(self.estimate - other.estimate, self.values - other.values)

    def interval(self, least: float = -np.inf, most: float = np.inf) -> list[float] | None:
        """The percentile interval, moved by the resamples' bias if that is over a quarter of their deviation.

        A resample loses some of the rare terms and repeats images, which shifts MAP and the calibration error
        so far that the plain percentiles can miss the estimate itself.
        """
        values = self.values[~np.isnan(self.values)]
        if np.isnan(self.estimate) or len(values) < 2:
            return None
        bias = values.mean() - self.estimate
        ends = np.quantile(values, [(1 - LEVEL) / 2, (1 + LEVEL) / 2])
        low, high = ends - bias if abs(bias) > values.std() / 4 else ends
        return [float(np.clip(low, least, self.estimate)), float(np.clip(high, self.estimate, most))]


class Bootstrap:
    """Seeded resamples of ``images`` images, in which each group is drawn whole."""

    def __init__(
        self, images: int, groups: ArrayLike | None = None, resamples: int = RESAMPLES, seed: int = 0
    ) -> None:
        check_count("resamples", resamples, 2)
        check_count("seed", seed, 0)
        numbers = encode_groups(groups, images)
        self.by = "images" if numbers is None else "groups"
        self.unit_of: np.ndarray = np.arange(images) if numbers is None else numbers
        self.units = len(np.unique(self.unit_of))
        self.resamples = resamples
        self.seed = seed

    def describe(self) -> Record:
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

    def draw(self, measure: Callable[[np.ndarray], Measures]) -> dict[str, Resampled]:
        """Each measure, on the images and on their resamples. There are none of a single unit."""
        estimates = measure(np.ones((len(self.unit_of), 1)))
        blocks = [measure(weights) for weights in self.weights()] if self.units > 1 else []
        return {
            name: Resampled(estimate[0], np.concatenate([[], *(block[name] for block in blocks)]))
            for name, estimate in estimates.items()
        }

    def intervals(self, measure: Callable[[np.ndarray], Measures]) -> dict[str, list[float] | None]:
        return intervals_of(self.draw(measure))

    def warn_if_few(self) -> None:
        if self.by == "groups" and 1 < self.units < FEWEST_UNITS:
            warnings.warn(
                f"the intervals come from only {self.units} groups, so they mean little and are often far "
                f"too narrow; they need {FEWEST_UNITS} or more",
                stacklevel=2,
            )


def intervals_of(draws: dict[str, Resampled]) -> dict[str, list[float] | None]:
    """``[low, high]`` for each measure, or None where there is nothing to resample."""
    return {name: each.interval(*_RANGES.get(name, (0, 1))) for name, each in draws.items()}


# Each term's sensitivity and specificity, with their intervals.


def sensitivities(answers: Answers, terms: Sequence[str], bootstrap: Bootstrap) -> dict[str, Record]:
    """For each term, "sensitivity", "specificity" and their "intervals".

    Resamples of a few positives, or of a perfect score, hardly vary. So an interval is widened to hold
    Wilson's too, for which each group counts once.
    """
    found: dict[str, Record] = {term: {"intervals": {}} for term in terms}
    for name, label in (("sensitivity", 1), ("specificity", 0)):
        cases = (answers.truth == label).T.astype(np.float64)
        right = cases * ((answers.predicted == label) & ~np.isnan(answers.confidence)).T

        def measure(weights: np.ndarray, cases: np.ndarray = cases, right: np.ndarray = right) -> Any:
            return dict(zip(terms, ratio(right @ weights, cases @ weights)))

        draws = bootstrap.draw(measure)
        estimates = as_scores(measure(np.ones((cases.shape[1], 1))))
        for term, counted in zip(terms, cases > 0):
            ends = draws[term].interval(0, 1)
            units = len(np.unique(bootstrap.unit_of[counted]))
            found[term][name] = estimates[term]
            found[term]["intervals"][name] = ends and _widened(ends, estimates[term], units)
    return found


def _widened(ends: list[float], share: Any, count: int) -> list[float]:
    from scipy.stats import binomtest

    wilson = binomtest(round(share * count), count).proportion_ci(LEVEL, "wilson")
    return [min(ends[0], float(wilson.low)), max(ends[1], float(wilson.high))]
