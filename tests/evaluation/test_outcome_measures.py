"""The measures of outcomes, against lifelines, SciPy and scikit-learn."""

import numpy as np
import pytest
from lifelines import KaplanMeierFitter
from lifelines.statistics import logrank_test
from lifelines.utils import concordance_index
from scipy.stats import spearmanr
from sklearn import metrics

from torchmil.evaluation import summarize
from torchmil.tasks.measures import spearman, weighted_kappa
from torchmil.tasks.survival import concordance

RNG = np.random.default_rng(0)
# Everything has ties.
RISK = RNG.normal(size=90).round(1)
TIME = RNG.exponential(8 * np.exp(-RISK)).round()
EVENT = RNG.integers(0, 2, 90)
GRADES, GUESSES = (np.digitize(RISK + RNG.normal(0, 0.7, 90), [-0.8, 0, 0.8]) for _ in range(2))


def test_a_resample_scores_as_its_repeated_rows_do():
    counts = RNG.integers(0, 4, (90, 3))
    found = (
        concordance(TIME, EVENT, RISK, counts),
        spearman(TIME, RISK, counts),
        weighted_kappa(GRADES, GUESSES, counts),
    )
    for column, ours in zip(counts.T, np.transpose(found)):
        time, event, risk, grades, guesses = (
            np.repeat(each, column) for each in (TIME, EVENT, RISK, GRADES, GUESSES)
        )
        kappa = metrics.cohen_kappa_score(grades, guesses, weights="quadratic")
        assert ours == pytest.approx([concordance_index(time, -risk, event), spearmanr(time, risk)[0], kappa])


def test_risk_groups_have_lifelines_curves():
    scores = summarize(np.stack([TIME, EVENT], 1), RISK, ["risk"], task="survival")
    high = np.median(RISK) < RISK
    assert scores["log_rank_p"] == pytest.approx(
        logrank_test(TIME[high], TIME[~high], EVENT[high], EVENT[~high]).p_value
    )
    theirs, ours = KaplanMeierFitter().fit(TIME[high], EVENT[high]), scores["risk_groups"]["high"]
    assert ours["survival"] == pytest.approx(theirs.predict(ours["times"]).tolist())
    assert ours["at_risk"] == theirs.event_table.at_risk[ours["times"]].tolist()
    assert ours["median_survival"] == theirs.median_survival_time_


def test_numbers_score_as_in_scikit_learn_and_their_intervals_leave_0_to_1():
    truth = np.where(np.arange(90) % 9, TIME, np.nan)
    found = 10 + 8 * RISK
    scores = summarize(truth, found, ["days"], np.stack([found - 5, found + 5], 1), task="regression")
    truth, found = truth[~np.isnan(truth)], found[~np.isnan(truth)]
    assert (scores["images"], scores["interval_width"]) == (80, pytest.approx(10))
    assert scores["coverage"] == pytest.approx(np.mean(np.abs(truth - found) <= 5))
    assert scores["mae"] == pytest.approx(metrics.mean_absolute_error(truth, found))
    assert scores["r2"] == pytest.approx(metrics.r2_score(truth, found))
    for name in ("mae", "r2", "spearman"):
        low, high = scores["intervals"][name]
        assert low < scores[name] < high and not 0 <= scores[name] <= 1


def test_grades_go_by_their_names():
    names = np.array(["z", "y", "x", "w"])
    scores = summarize(names[GRADES], names[GUESSES], list(names), task="ordinal")
    assert scores["weighted_kappa"] == pytest.approx(
        metrics.cohen_kappa_score(GRADES, GUESSES, weights="quadratic")
    )
    assert scores["confusion_matrix"] == metrics.confusion_matrix(GRADES, GUESSES).tolist()


def test_a_perfect_sensitivity_still_has_an_interval():
    row = summarize([[1]] * 10 + [[0]] * 10, [[0.9]] * 13 + [[0.1]] * 7, ["a"])["per_term"]["a"]
    assert (row["sensitivity"], row["specificity"]) == (1, 0.7)
    assert row["intervals"]["sensitivity"] == pytest.approx([0.7225, 1], abs=1e-4)  # Wilson's


def test_each_hospital_is_scored_alone_and_few_groups_get_a_warning():
    sites = np.array(["A", "a", "B"] * 29 + ["", "C", "C"])
    with pytest.warns(UserWarning, match="only 5 groups, so they mean little"):
        summarize(TIME, RISK, ["days"], task="regression", groups=sites)
    by = summarize(TIME, RISK, ["days"], task="regression", by=sites)["by"]
    assert {name: row["images"] for name, row in by.items()} == {"A": 58, "B": 29, "C": 2, "unknown": 1}
    assert by["B"]["spearman"] == pytest.approx(spearmanr(TIME[sites == "B"], RISK[sites == "B"])[0])
    assert by["B"]["intervals"]["mae"] and by["C"]["intervals"]["mae"] is None
