"""Numbers, grades, survival and covariates in the learners."""

import pickle
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from bench.neural import composed_slides
from lifelines import CoxPHFitter
from samples import LEARNER_NAMES, planted, quick
from sklearn.metrics import cohen_kappa_score, roc_auc_score
from sklearn.model_selection import GridSearchCV, cross_val_predict, cross_val_score

import torchmil
from torchmil import AttentionMIL, Bags, CitationKNN, Ensemble, InputError, LinearProbe
from torchmil.evaluation.comparison import Clinic, blank_bags

ABLE = ["Ensemble", "LinearProbe", "SummaryRidge", "SetKernelGP", "GPMIL", "AttentionMIL", "CLAM", "TransMIL"]
TASKS = ["regression", "ordinal", "survival"]


def cohort(count, seed):
    """The first instance of a bag raises its outcome, and the second lowers it. So does the one covariate."""
    rng = np.random.default_rng(seed)
    up, down = rng.uniform(0, 6, (2, count))
    bags = rng.normal(0, 0.4, (count, 4, 3)).astype(np.float32)
    bags[:, 0, 0] += up
    bags[:, 1, 1] += down
    score = (up - down) / 2
    number = 50 + 10 * score + rng.normal(0, 3, count)
    event, seen = rng.exponential(np.exp(-score)), rng.exponential(2, count)
    return list(bags), {
        "regression": number,
        "ordinal": np.array(["low", "medium", "high"])[np.searchsorted([43, 57], number)],
        "survival": np.stack([np.minimum(event, seen), event <= seen], 1),
        "score": score,
    }


TRAIN, Y = cohort(120, 0)
TEST, TEST_Y = cohort(400, 1)


@cache
def fitted(name, task, device):
    gp = quick("GPMIL", max_steps=100)
    ensemble = Ensemble([quick("SetKernelGP"), gp], folds=2)
    learner = {"GPMIL": gp, "Ensemble": ensemble, "CLAM": quick("CLAM", min_steps=300)}.get(name, quick(name))
    return learner.set_params(device=device).fit(TRAIN, Y[task], task=task)


@pytest.mark.parametrize(
    ("name", "task"),
    [(name, task) for name in ABLE for task in TASKS if task != "ordinal" or name == "LinearProbe"],
)
def test_it_finds_the_outcome_and_what_raises_and_lowers_it(name, task, device, tmp_path):
    learner = fitted(name, task, device)
    values = learner.predict_values(TEST)
    assert np.corrcoef(values[:, 0], TEST_Y["score"])[0, 1] > 0.8
    raising, lowering, *idle = np.mean(learner.instance_scores(TEST), 0)[:, 0]
    assert 0 < lowering < 0.5 < raising < 1 and max(idle) < raising
    assert lowering < min(idle) or name == "TransMIL"  # whose instances mix before they are scored
    learner.save(tmp_path / "m")
    for copy in (torchmil.load(tmp_path / "m", device), pickle.loads(pickle.dumps(learner))):
        assert np.array_equal(copy.predict(TEST), learner.predict(TEST))
    if task != "survival":
        order = {"low": 0, "medium": 1, "high": 2}
        low, high, truth = (
            [order.get(v, v) for v in each] for each in (*learner.predict_interval(TEST).T, TEST_Y[task])
        )
        coverage = np.mean(np.less_equal(low, truth) & np.less_equal(truth, high))
        assert coverage > 0.82 and np.mean(np.subtract(high, low)) < 2.5 * np.std(truth)
        assert coverage < 0.98


@pytest.mark.parametrize("name", sorted(set(LEARNER_NAMES) - set(ABLE)))
def test_other_learners_refuse_by_name(name):
    for learner in (quick(name), Ensemble([quick(name)])):
        with pytest.raises(InputError, match=f"{name} learns terms and classes, and not survival"):
            learner.fit(TRAIN, Y["survival"], task="survival")


def test_grades_keep_their_order_and_their_type(device):
    learner = fitted("LinearProbe", "ordinal", device)
    assert learner.classes_.tolist() == ["low", "medium", "high"]
    assert learner.predict_proba(TEST).sum(1) == pytest.approx(1, abs=1e-5)
    kappa = cohen_kappa_score(
        TEST_Y["ordinal"], learner.predict(TEST), labels=learner.classes_, weights="quadratic"
    )
    assert learner.score(TEST, TEST_Y["ordinal"]) == pytest.approx(kappa)
    coded = [{"low": 6, "medium": 7, "high": 10}[grade] for grade in Y["ordinal"]]
    assert LinearProbe().fit(TRAIN, [None, *coded[1:]], task="ordinal").predict(
        Bags(TEST)
    ).max() == torch.tensor(10)
    backwards = pd.Categorical(Y["ordinal"], ["high", "medium", "low"], ordered=True)
    assert LinearProbe().fit(TRAIN, backwards, task="ordinal").classes_[0] == "high"


def test_survival_curves_match_the_true_ones(device):
    times = np.array([0, 0.3, 1])
    curves = fitted("LinearProbe", "survival", device).predict_survival(TEST, times)
    assert (curves[:, 0] == 1).all() and (np.diff(curves) <= 0).all()
    true = np.exp(-np.exp(TEST_Y["score"])[:, None] * times)
    for third in np.array_split(curves[:, 2].argsort(), 3):  # the bags are too noisy for each one's own curve
        assert curves[third].mean(0) == pytest.approx(true[third].mean(0), abs=0.08)


def test_the_clinic_alone_is_lifelines_cox_model():
    x = np.stack([TEST_Y["score"], np.random.default_rng(0).normal(size=400)], 1)
    table = pd.DataFrame(np.hstack([x, TEST_Y["survival"]]), columns=["a", "b", "time", "event"])
    theirs = CoxPHFitter(penalizer=4 / 400).fit(table, "time", "event")
    ours = Clinic().fit(blank_bags(400), TEST_Y["survival"], task="survival", covariates=x)
    risks = ours.predict(blank_bags(400), covariates=x).numpy()
    assert risks == pytest.approx(theirs.predict_log_partial_hazard(table), abs=0.02)
    times = np.sort(table.time[table.event == 1])[[30, 150]] + 1e-6
    curves = ours.predict_survival(blank_bags(400), times, covariates=x).numpy()
    assert curves == pytest.approx(theirs.predict_survival_function(table, times).to_numpy().T, abs=0.01)


@pytest.mark.parametrize("task", ["terms", "classes", "binary", *TASKS])
@pytest.mark.parametrize("learner", [LinearProbe, CitationKNN])
def test_covariates_add_what_the_bags_lack(task, learner, tmp_path):
    if learner is CitationKNN and task in TASKS:
        learner = torchmil.SetKernelGP
    noise, unseen = cohort(120, 5)[0], cohort(400, 6)[0]
    labels = {
        "terms": (Y["score"][:, None] > [0, 1]).astype(int),
        "classes": Y["ordinal"],
        "binary": Y["score"] > 0,
    } | Y
    known = np.stack([np.where(np.arange(120) % 10, 70 + Y["score"], np.nan), np.ones(120)], 1)
    new = np.stack([70 + TEST_Y["score"], np.ones(400)], 1)
    learner().fit(noise, labels[task], task=task if task in TASKS else "terms", covariates=known).save(
        tmp_path / "m"
    )
    model = torchmil.load(tmp_path / "m", "cpu")
    column = model.predict_values(unseen, covariates=new)[:, 1 if task == "binary" else 0]
    assert roc_auc_score(TEST_Y["score"] > 0, column) > 0.95
    assert np.isfinite(model.predict_values(unseen[:1], covariates=[[np.nan, np.nan]])).all()
    with pytest.raises(InputError, match="fitted with 2 covariates, so it needs them"):
        model.predict(unseen)
    with pytest.raises(InputError, match=r"shape \(400, 2\)"):
        model.predict(unseen, covariates=new[:, :1])


def test_scikit_learns_tools_take_outcomes():
    bags = Bags(TRAIN)
    errors = cross_val_score(
        LinearProbe(), bags, Y["regression"], scoring="neg_mean_absolute_error", params={"task": "regression"}
    )
    assert -6 < errors.mean() < -2
    search = GridSearchCV(LinearProbe(), {"C": [1e-3, 1.0]}, cv=3).fit(bags, Y["survival"], task="survival")
    assert search.best_score_ > 0.7
    grades = cross_val_predict(LinearProbe(), bags, Y["ordinal"], cv=3, params={"task": "ordinal"})
    assert np.mean(grades == Y["ordinal"]) > 0.65
    assert (
        cross_val_score(
            torchmil.Annotator(learner=LinearProbe(), task="survival"), bags, Y["survival"], cv=2
        ).min()
        > 0.7
    )


def test_named_sources_and_bags_of_very_different_sizes():
    sizes = [2, 300] * 6
    bags = Bags([np.full((size, 2), i) for i, size in enumerate(sizes)], sources={"a": [0], "b": [1]})
    assert LinearProbe().fit(bags, range(12), task="regression").score(bags, range(12)) > 0.9


def test_validation_and_unknown_labels_work_on_disk(tmp_path):
    for i, bag in enumerate(TRAIN):
        np.save(tmp_path / f"{i:03}.npy", bag)
    y = np.where(np.arange(120)[:, None] % 7, Y["survival"], [np.nan, 1])
    options = {"task": "survival", "validation": (TEST, TEST_Y["survival"])}
    learner = quick("GPMIL", max_steps=100)
    expected = learner.fit(TRAIN, y, **options).predict(TEST)
    on_disk = learner.fit(torchmil.io.open_bags(tmp_path), y, **options)
    assert on_disk.predict(TEST) == pytest.approx(expected, abs=1e-3)
    assert on_disk.history_[-1]["validation_score"] > 0.7


@pytest.mark.parametrize(
    ("task", "y", "message"),
    [
        ("survival", [[1, 1], [-2, 0], [3, 1]], "row 1 of y has a negative time"),
        ("survival", [[1, 5], [0, 9], [1, 7]], "neither 0 nor 1"),
        ("survival", [[1, 0], [2, 0], [3, 0]], "no events"),
        ("survival", [1, 2, 3], r"a pair \(time, event\)"),
        ("regression", [2, 2, np.nan], "two different values"),
        ("regression", [1, np.inf, 2], "infinite"),
        ("regression", ["a", "b", "c"], "one number per bag"),
        ("regression", [1, 2], "3 bags but labels for 2"),
        ("ordinal", ["3+4", "4+3", "4+4"], "not evident"),
        ("terms", [0.5, 1.5, 2], 'task="regression"'),
    ],
)
def test_bad_labels_get_a_clear_error(task, y, message):
    with pytest.raises(InputError, match=message):
        LinearProbe().fit(TRAIN[:3], y, task=task)


def test_each_prediction_says_which_task_it_is_for(device):
    number, risk = (fitted("LinearProbe", task, device) for task in ("regression", "survival"))
    for call, message in (
        (lambda: number.predict_proba(TEST), "no probabilities"),
        (lambda: number.predict_survival(TEST, [1]), 'task="survival"'),
        (lambda: number.predict(TEST, covariates=np.ones(400)), "without covariates"),
        (lambda: risk.predict_interval(TEST), "survival has curves"),
        (lambda: risk.predict_survival(TEST, [-1]), "from 0 up"),
        (lambda: LinearProbe().fit(*planted(10)).predict_interval(planted(2)[0]), "terms or classes"),
    ):
        with pytest.raises(InputError, match=message):
            call()


def test_attention_finds_a_few_tiles_among_hundreds(device):
    """Without the penalty, it learns these training slides by heart and scores 0.46."""
    model = AttentionMIL(seed=2, device=device).fit(*composed_slides(96, 16, 32, 13))
    assert model.score(*composed_slides(100, 16, 32, 1013)) > 0.9
