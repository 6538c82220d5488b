"""Each term's sensitivity and specificity, with their intervals."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from torchmil.measures.bootstrap import LEVEL, Bootstrap
from torchmil.measures.scores import as_scores
from torchmil.measures.weighted import Answers, ratio


def sensitivities(answers: Answers, terms: Sequence[str], bootstrap: Bootstrap) -> dict[str, dict[str, Any]]:
    """For each term, "sensitivity", "specificity" and their "intervals".

    Resamples of a few positives, or of a perfect score, hardly vary. So an interval is widened to hold
    Wilson's too, for which each group counts once.
    """
    found: dict[str, dict[str, Any]] = {term: {"intervals": {}} for term in terms}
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
