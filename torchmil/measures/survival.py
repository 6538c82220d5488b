"""How well risks rank the times of events, and the survival of risk groups."""

from typing import Any

import numpy as np

from torchmil.measures.weighted import ratio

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


def risk_groups(
    time: np.ndarray, event: np.ndarray, is_high: np.ndarray, units: np.ndarray
) -> dict[str, Any]:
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


def _curve(sample: Any, time: np.ndarray, event: np.ndarray) -> dict[str, Any]:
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
