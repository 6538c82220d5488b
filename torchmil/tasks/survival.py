"""The time to an event, which for some bags had not yet come when they were last seen.

Cox's partial likelihood joins all the bags, so it suits neither minibatches nor several ranks. Learners
therefore fit its Poisson form (LeBlanc and Crowley), in which the baseline hazard is fixed beforehand and
each bag has a loss of its own. Calibration then fits a true Cox model to their held-out scores.
"""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor

from torchmil.core.errors import InputError
from torchmil.core.types import Grade, Record
from torchmil.io.labels import Labels
from torchmil.tasks.measures import Answers, Measures, ratio
from torchmil.tasks.outcome import Outcome, Scale

# How well risks rank the times of events, and the survival of risk groups.

_PAIRS_AT_ONCE = 1 << 22


def concordance(time: np.ndarray, event: np.ndarray, risk: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Harrell's C-index for each column of ``(images, resamples)`` weights.

    It is the share of pairs in which the earlier event has the higher risk, where equal risks count half.
    Whoever is censored at the time of an event has outlived it.

    >>> time, event = np.array([1, 2, 3]), np.array([1, 0, 1])
    >>> concordance(time, event, np.array([0.5, 0.9, 0.1]), np.ones((3, 1))).tolist()
    [0.5]
    """
    events = np.flatnonzero(event == 1)
    right = np.zeros(weights.shape[1])
    pairs = np.zeros(weights.shape[1])
    for rows in np.array_split(events, 1 + len(events) * len(time) // _PAIRS_AT_ONCE):
        outlived = (time > time[rows, None]) | ((time == time[rows, None]) & (event == 0))
        credit = (1 + np.sign(risk[rows, None] - risk)) / 2
        right += (weights[rows] * ((outlived * credit) @ weights)).sum(0)
        pairs += (weights[rows] * (outlived.astype(np.float64) @ weights)).sum(0)
    return ratio(right, pairs)


def risk_groups(time: np.ndarray, event: np.ndarray, is_high: np.ndarray, units: np.ndarray) -> Record:
    """The Kaplan-Meier curves of the low and the high risks, and the log-rank test between them.

    Rows of the same one of the ``units``, such as a patient's slides, are not taken as independent.
    """
    from scipy import stats

    members = {name: rows for name, rows in (("low", ~is_high), ("high", is_high)) if rows.any()}
    samples = {
        name: stats.CensoredData.right_censored(time[rows], event[rows] == 0)
        for name, rows in members.items()
    }
    curves = {name: _curve(samples[name], time[rows], event[rows]) for name, rows in members.items()}
    with np.errstate(invalid="ignore", divide="ignore"):
        p = stats.logrank(*samples.values()).pvalue if len(samples) == 2 and event.any() else np.nan
        if not np.isnan(p) and len(np.unique(units)) < len(units):
            p = max(p, _clustered_log_rank(time, event, is_high, units))
    return {"risk_groups": curves, "log_rank_p": None if np.isnan(p) else float(p)}


def _clustered_log_rank(time: np.ndarray, event: np.ndarray, is_high: np.ndarray, units: np.ndarray) -> float:
    """The p-value with Lin and Wei's robust variance, from each unit's sum of score residuals."""
    from scipy import stats

    moments, deaths = np.unique(time[event == 1], return_counts=True)
    at_risk = time[:, None] >= moments
    dying = (time[:, None] == moments) & (event[:, None] == 1)
    excess = is_high[:, None] - is_high.astype(float) @ at_risk / at_risk.sum(0)
    residuals = (excess * (dying - at_risk * deaths / at_risk.sum(0))).sum(1)
    by_unit = np.bincount(units, residuals)
    return float(stats.chi2.sf(by_unit.sum() ** 2 / (by_unit @ by_unit), 1))


def _curve(sample: Any, time: np.ndarray, event: np.ndarray) -> Record:
    from scipy import stats

    curve = stats.ecdf(sample).sf
    halved = curve.quantiles[curve.probabilities <= 0.5 + 1e-12]
    return {
        "images": len(time),
        "events": int(event.sum()),
        "median_survival": float(halved[0]) if len(halved) else None,
        "times": curve.quantiles.tolist(),
        "survival": curve.probabilities.tolist(),
        "at_risk": (len(time) - np.searchsorted(np.sort(time), curve.quantiles)).tolist(),
    }


# The scale and the task.

_LEAST_HAZARD = 1e-4  # so that a target keeps its sign before the first event
_HIGHEST_SCORE = 15.0


class HazardScale(Scale):
    """A score is the logarithm of a bag's hazard, relative to that of the average training bag.

    Attributes:
        times: those of the training events, rising.
        counts: the events at each of them.
        usual, baseline: the cumulative hazard there, of all bags together and of one with the score 0.
        follow_up: the longest time that any training bag was followed for.
        median: the score that parts the high risks from the low ones.
    """

    times: Tensor
    counts: Tensor
    usual: Tensor
    baseline: Tensor
    follow_up: Tensor
    median: Tensor

    @classmethod
    def of(cls, y: Tensor, levels: int) -> Self:
        times, counts = y[y[:, 1] == 1, 0].unique(return_counts=True)
        scale = cls({"times": times, "counts": counts.to(y.dtype), "follow_up": y[:, 0].max()})
        scale.settle(torch.zeros_like(y[:, :1]), y)
        scale.register_buffer("usual", scale.baseline.clone())
        return scale

    def _log_at_risk(self, scores: Tensor, y: Tensor) -> Tensor:
        """At each of the `times`, the log of the summed hazards of those who were still followed."""
        followed, order = y[:, 0].sort()
        from_each_on = scores[order, 0].flip(0).logcumsumexp(0).flip(0)
        return from_each_on[torch.searchsorted(followed, self.times)]

    def _at(self, hazard: Tensor, times: Tensor) -> Tensor:
        return F.pad(hazard, (1, 0))[torch.searchsorted(self.times, times.contiguous(), right=True)]

    def targets(self, y: Tensor) -> Tensor:
        """Nelson and Aalen's cumulative hazard up to the bag's time, negated if it was censored."""
        hazard = self._at(self.usual, y[:, :1].nan_to_num()).clamp_min(_LEAST_HAZARD)
        return hazard * (2 * y[:, 1:] - 1)

    def loss(self, scores: Tensor, y: Tensor) -> Tensor:
        """Cox's partial likelihood, with Breslow's rule for ties."""
        return self.counts @ self._log_at_risk(scores, y) - scores[:, 0] @ y[:, 1]

    def settle(self, scores: Tensor, y: Tensor) -> None:
        self.register_buffer("baseline", (self.counts / self._log_at_risk(scores, y).exp()).cumsum(0))
        self.register_buffer("median", scores.quantile(0.5))

    def survival(self, values: Tensor, times: Tensor) -> Tensor:
        """NaN past the follow-up, of which training says nothing."""
        curves = (-self._at(self.baseline, times) * values.clamp_max(_HIGHEST_SCORE).exp()).exp()
        return curves.where(times.float() <= self.follow_up, torch.nan)

    def usual_times(self) -> list[float]:
        """The quartiles of the events' times, rounded."""
        quartiles = np.quantile(self.times.cpu(), (0.25, 0.5, 0.75))
        return sorted({min(float(f"{time:.2g}"), float(self.follow_up)) for time in quartiles})

    def verdicts(self, values: Tensor, cut: float) -> Tensor:
        return (values > self.median).long()


class Survival(Outcome):
    """Its labels are a time and 1 for an event. Its measures take 1 for a high risk as ``predicted``."""

    name = "survival"
    description = "survival, a risk and a curve each"
    compared = ("c_index",)
    unit = "patients"
    scale = HazardScale
    columns_of_y = ("time", "event")
    noise = "extreme"

    @classmethod
    def read(cls, y: ArrayLike, grades: Sequence[Grade] | None = None) -> Labels:
        if isinstance(y, np.ndarray) and y.dtype.names:  # as in scikit-survival, whose event is boolean
            fields = [y[name] for name in y.dtype.names]
            y = np.stack(sorted(fields, key=lambda field: field.dtype.kind == "b"), 1)
        return super().read(y)

    def names(self, terms: Sequence[str]) -> list[str]:
        return ["risk"]

    def check(self, y: np.ndarray, images: Sequence[str] | None) -> None:
        super().check(y, images)
        time, event = y.T
        self.refuse_rows(time < 0, images, "has a negative time; correct it, or leave it unknown")
        neither = ~np.isin(event, (0, 1)) & ~np.isnan(event)
        self.refuse_rows(neither, images, "has an event that is neither 0 nor 1; the order is (time, event)")

    def check_learnable(self, y: np.ndarray) -> None:
        if not (y[:, 1] == 1).any():
            raise InputError("there are no events, since every bag is censored; 1 must stand for an event")

    def check_fold(self, y: np.ndarray, name: str) -> None:
        if not (y[:, 1] == 1).any():
            raise InputError(f"{name} has no events; use fewer folds, or folds that share out the events")

    def obstacles(self, y: np.ndarray) -> dict[str, np.ndarray]:
        return {"no events": np.asarray(~(y > 0).any(0))}

    def loss(self, logits: Tensor, y: Tensor, weights: Tensor | float = 1.0) -> Tensor:
        known = y.nan_to_num()
        losses = known.abs() * logits.clamp_max(_HIGHEST_SCORE).exp() - (known > 0) * logits
        return (losses * weights).sum() / len(y)

    def derivatives(self, logits: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        expected = y.abs() * logits.clamp_max(_HIGHEST_SCORE).exp()
        return expected - (y > 0).to(y.dtype), expected

    def ridge_targets(self, y: Tensor) -> Tensor:
        """Prentice's scores: the share of bags that outlive one, less the share that it outlives."""
        return 2 * ((-y.abs()).exp() * (1 + (y > 0)) - 1)

    def validation_score(self, y: np.ndarray, values: np.ndarray) -> float:
        """A target rises with its bag's time, and so can stand in for it."""
        return self.score(np.hstack([np.abs(y), y > 0]), values)

    def describe(self, scale: Scale, values: Tensor, cut: float, times: Sequence[float]) -> Record:
        assert isinstance(scale, HazardScale)
        times = times or scale.usual_times()
        groups = np.where(scale.verdicts(values, cut)[:, 0].cpu(), "high", "low").tolist()
        curves = scale.survival(values, values.new_tensor(times)).T.tolist()
        columns = {"risk": values[:, 0].tolist(), "risk_group": groups}
        return columns | {f"survival:{time:g}": column for time, column in zip(times, curves)}

    def default_verdicts(self, values: np.ndarray) -> np.ndarray:
        return values > np.nanmedian(values)

    def score(self, y: np.ndarray, probabilities: np.ndarray) -> float:
        """Harrell's C-index."""
        answers = Answers(y, probabilities, probabilities)
        return float(self.measures(answers, np.ones((len(y), 1)))["c_index"][0])

    def measures_of_known(self, answers: Answers, weights: np.ndarray) -> Measures:
        time, event = answers.truth.T
        return {"c_index": concordance(time, event, answers.confidence[:, 0], weights)}

    def pooled_scores(self, answers: Answers, terms: Sequence[str], units: np.ndarray) -> Record:
        known = answers.select(answers.comparable)
        time, event = known.truth.T
        is_high = known.predicted[:, 0] == 1
        return {"events": int(event.sum())} | risk_groups(time, event, is_high, units[answers.comparable])
