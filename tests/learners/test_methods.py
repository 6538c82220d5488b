"""What sets each learner apart."""

import numpy as np
import pytest
import torch
from bench import references
from bench.neural import composed_slides
from hypothesis import given
from hypothesis import strategies as st
from samples import numpy, planted, quick, ragged
from scipy.optimize import linprog
from scipy.spatial.distance import cdist
from sklearn.metrics import roc_auc_score

import torchmil
from torchmil import EBMIL, GPMIL, Bags, CitationKNN, Ensemble, InputError, OneNormSVM, SetKernelGP
from torchmil.core.folds import assign_folds
from torchmil.functional import average_hausdorff
from torchmil.learners.citation_knn import build_locality, search_locality
from torchmil.learners.common.boosting import boost
from torchmil.learners.common.ridge import ridge
from torchmil.learners.common.scaling import ScaledBags, fit_scaling
from torchmil.learners.common.set_kernels import exact_distances, self_likeness
from torchmil.learners.one_norm_svm import _solve
from torchmil.tasks.terms import choose_thresholds


def test_sources_get_equal_variance_and_histograms_one_factor(device):
    x = ragged([500], 6)[0] * np.float32([1, 100, 0, 1, 2, 3]) + 7
    bags = Bags([x], sources={"mixed": range(3), "histogram": range(3, 6)}, shared_units=["histogram"])
    variance = numpy(ScaledBags(bags, *fit_scaling(bags, True, device, 2000), 2000).whole().instances).var(0)
    np.testing.assert_allclose(
        variance, [0.25, 0.25, 0, *(0.5 * x[:, 3:].var(0) / x[:, 3:].var(0).sum())], atol=1e-5
    )


@given(seed=st.integers(0, 99), folds=st.integers(2, 5))
def test_folds_keep_groups_whole_and_spread_a_rare_term(seed, folds):
    groups = np.random.default_rng(seed).permutation(60) // 3
    y = np.column_stack([groups < folds, np.arange(60) % 2]).astype(float)
    fold = assign_folds(y, groups, folds, seed)
    assert all(len(set(fold[groups == group])) == 1 for group in range(20))
    assert set(fold[y[:, 0] == 1]) == set(range(folds))


def test_citation_votes_equal_a_plain_count(device):
    (train, y), (test, _) = planted(30), planted(10, seed=1)
    learner = CitationKNN(3, 4, standardize=False, device=device).fit(train, y)
    between = references.average_hausdorff(train, train)
    radii = np.sort(between, axis=1)[:, 4]
    expected = [
        y[[*np.argsort(row)[:3], *np.flatnonzero(row <= radii)]].mean(0)
        for row in references.average_hausdorff(test, train)
    ]
    np.testing.assert_allclose(learner.predict_proba(test), expected, atol=1.1e-3)
    assert CitationKNN(500, 500).fit(train, y).references_ == 30


def test_the_locality_matrix_lists_every_bag_and_is_exact_when_all_rows_are_probed(device):
    (train, y), (test, truth) = planted(200), planted(40, seed=1)
    exact = CitationKNN(5, 5, device=device).fit(train, y)
    probing_all = CitationKNN(5, 5, locality=True, medoids=8, probes=8, device=device).fit(train, y)
    np.testing.assert_allclose(probing_all.predict_proba(test), exact.predict_proba(test), atol=1e-5)
    local = CitationKNN(locality=True, probes=2, device=device).fit(train, y)
    assert (
        local.locality_.any(0).all()
        and local.locality_.float().mean() < 0.3
        and local.score(test, truth) > 0.95
    )


@pytest.mark.parametrize("largest", [5, 400])
def test_a_shortlist_holds_true_distances_and_most_of_the_nearest(device, largest):
    bags, queries = (
        Bags(given).to(device)
        for given in (ragged([largest, *[3, 4, 5] * 200], 2), ragged([2, 6] * 10, 2, 1))
    )
    found, listed = search_locality(queries, bags, build_locality(bags, 40, 0, None), 20, 60, None)
    exact = average_hausdorff(queries, bags)
    torch.testing.assert_close(found, exact.gather(1, listed), atol=1e-4, rtol=0)
    assert (exact.topk(5, largest=False).indices[..., None] == listed[:, None]).any(2).float().mean() > 0.8


def test_gpmil_is_less_sure_far_from_the_data_and_stops_by_itself(device):
    bags, y = planted(60)
    learner = GPMIL(inducing=24, device=device).fit(bags, y)
    near, far = (learner.predict_uncertainty(given).mean() for given in (bags, [np.full((3, 4), -30.0)]))
    assert far > 1.5 * near and learner.steps_ < learner.max_steps


def test_gpmil_does_not_judge_by_size(device):
    rng = np.random.default_rng(0)
    bags, y = planted(60, terms=1)
    learner = quick("GPMIL", device=device).fit(bags, y)
    small, large = learner.predict_proba([rng.normal(size=(4, 4)), rng.normal(size=(5000, 4))])[:, 0]
    assert large < 0.3 and abs(large - small) < 0.2


def test_a_correlated_term_borrows_from_its_twin(device):
    (bags, y), (test, truth) = planted(60, terms=1), planted(60, terms=1, seed=1)
    twin = np.full(60, np.nan)
    twin[[y.argmax(), y.argmin()]] = 1, 0
    learner = quick("GPMIL", latents=1, max_steps=100, device=device).fit(bags, np.column_stack([y, twin]))
    assert roc_auc_score(truth, learner.predict_proba(test)[:, 1]) > 0.98


def a_and_b_and_no_c(count, seed):
    """A, B and C are points in the first source, among background; the second source is noise."""
    rng = np.random.default_rng(seed)
    has = rng.random((count, 3)) < [0.8, 0.8, 0.4]
    bags = []
    for row in has:
        centres = np.zeros((6, 8))
        centres[range(3), range(3)] = 5 * row
        bags.append(centres + rng.normal(size=(6, 8)) * ([0.5] * 5 + [1] * 3))
    return Bags(bags, sources={"signal": range(5), "noise": range(5, 8)}), has[:, 0] & has[:, 1] & ~has[:, 2]


def test_ebmil_learns_a_and_b_and_no_c_only_with_opposite_prototypes(device):
    (train, y), (test, truth) = a_and_b_and_no_c(200, 0), a_and_b_and_no_c(300, 1)
    full, without = (EBMIL(40, opposite=choice, device=device).fit(train, y) for choice in (True, False))
    assert full.score(test, truth) > 0.95 > without.score(test, truth) + 0.08
    chosen = full.explain()["True"]
    assert {p.source for p in chosen[:3]} == {"signal"} and len(full.origins_) <= 40
    assert next(p for p in chosen if p.kind == "opposite").weight < 0
    assert all(y[p.bag] for p in chosen if p.kind == "positive")
    assert next(p for p in chosen if p.kind == "positive").instance in (0, 1)


def test_ebmil_by_the_papers_rules(device):
    (train, y), (test, truth) = planted(60), planted(40, seed=1)
    learner = EBMIL("paper", criterion="error", binning="width", shrinkage=1, sweeps=None, device=device).fit(
        train, y
    )
    assert learner.score(test, truth) > 0.9
    assert learner.answers_.any(2).sum(1).tolist() == np.ceil(1.1 * y.sum(0)).tolist()


@pytest.mark.parametrize("criterion", ["z", "error"])
def test_boosting_equals_the_papers_table_as_a_loop(device, criterion):
    rng = np.random.default_rng(0)
    binned, y = rng.integers(0, 3, (7, 200)), rng.random(200) < 0.3
    choices, answers = boost(
        torch.tensor(binned[None], dtype=torch.uint8, device=device),
        torch.tensor(y[None], device=device).float(),
        3,
        5,
        criterion,
    )
    weights = np.ones(200)
    for choice, answer in zip(choices[0].tolist(), numpy(answers[0])):
        weights = 0.5 * weights / np.where(y, weights[y].sum(), weights[~y].sum())
        plus, minus = (
            np.array([np.bincount(column, weights * side, 3) for column in binned]) for side in (y, ~y)
        )
        assert (
            choice == (np.sqrt(plus * minus) if criterion == "z" else np.minimum(plus, minus)).sum(1).argmin()
        )
        h = 0.5 * np.log((plus[choice] + 1 / 200) / (minus[choice] + 1 / 200))
        np.testing.assert_allclose(answer, h, atol=1e-5)
        weights = weights * np.exp(-(2 * y - 1) * h[binned[choice]])


def test_the_growing_dual_solves_the_whole_linear_program():
    rng = np.random.default_rng(0)
    x, y = rng.random((40, 90)), np.repeat([1.0, -1.0], 20)
    weights, bias = _solve(x, y, 0.8)
    margins = y[:, None] * np.hstack([x, -x, np.ones((40, 1)), -np.ones((40, 1))])
    primal = linprog(
        np.r_[[0.8] * 180, 0, 0, [1] * 40], A_ub=-np.hstack([margins, np.eye(40)]), b_ub=-np.ones(40)
    )
    assert 0.8 * np.abs(weights).sum() + np.maximum(0, 1 - y * (x @ weights + bias)).sum() == pytest.approx(
        primal.fun, rel=1e-5
    )


def test_miles_can_use_what_only_negative_bags_hold(device):
    (train, y), (test, truth) = a_and_b_and_no_c(120, 0), a_and_b_and_no_c(200, 1)
    miles, positive = (
        OneNormSVM(prototypes=kind, device=device).fit(train, y).score(test, truth)
        for kind in ("all", "positive")
    )
    assert miles > positive


def test_the_set_kernels_discrepancy_equals_its_definition(device):
    a, b = ragged([1, 7, 3], 4), ragged([2, 9], 4, seed=1)
    packed = Bags(b).to(device)
    found = exact_distances(Bags(a).to(device), packed, self_likeness(packed, 300), 300)[0]

    def k(x, y):
        return np.exp(-cdist(x, y, "sqeuclidean")).mean()

    np.testing.assert_allclose(
        numpy(found), [[k(x, x) + k(y, y) - 2 * k(x, y) for y in b] for x in a], atol=1e-5
    )


@pytest.mark.parametrize("folds", [None, np.arange(12) % 3])
def test_closed_form_held_out_predictions_equal_refitting(device, folds):
    x, y = ragged([12, 12], 5, dtype=np.float64)
    y[3, 1] = np.nan
    _, found = ridge(*(torch.tensor(v, device=device) for v in (x, y, np.array([0.5]))), folds)
    fold = np.arange(12) if folds is None else folds
    for bag, term in np.ndindex(12, 2):
        rest = (fold != fold[bag]) & ~np.isnan(y[:, term])
        weights = np.linalg.solve(x[rest].T @ x[rest] + 0.5 * np.eye(5), x[rest].T @ y[rest, term])
        assert found[0, bag, term].item() == pytest.approx(x[bag] @ weights)


@pytest.mark.parametrize("settings", [{"inducing": 25}, {"summarize": True}])
def test_the_set_kernel_scales_by_inducing_bags_or_summaries(device, settings):
    (train, y), (test, truth) = planted(150), planted(40, seed=1)
    learner = SetKernelGP(device=device, **settings).fit(train, y)
    assert len(learner.weights_) == settings.get("inducing", 150) and learner.score(test, truth) > 0.9


@pytest.mark.parametrize("name", ["CitationKNN", "SetKernelGP", "EBMIL"])
def test_groups_keep_an_ensemble_from_trusting_memorised_patients(device, name):
    rng = np.random.default_rng(0)
    patients, labels = rng.normal(size=(24, 3, 8)), np.arange(24) % 2
    groups = np.repeat(np.arange(24), 4)
    bags, y = list(patients[groups] + 0.01 * rng.normal(size=(96, 3, 8))), labels[groups]
    leaky, honest = (
        Ensemble([quick(name)], device=device).fit(bags, y, groups=g).predict_proba(bags)
        for g in (None, groups)
    )
    assert np.abs(leaky - 0.5).mean() > 0.4 > np.abs(honest - 0.5).mean() + 0.05


def test_a_rare_term_gets_a_threshold_that_it_can_reach(device):
    scores = torch.tensor([[0.2], [0.18], [0.1], [0.02], [0.01]], device=device)
    y = torch.tensor([[1.0], [1], [0], [torch.nan], [0]], device=device)
    assert choose_thresholds(scores, y).item() == pytest.approx(0.14)


def test_hundreds_of_terms_share_one_fit(device):
    bags, y = planted(40)
    found = quick("Ensemble", device=device).fit(bags, np.tile(y, 150)).predict(bags)
    assert (found == np.tile(y, 150)).mean() > 0.95


def test_a_fit_that_would_take_hours_is_refused_at_once():
    slides = Bags.from_packed(torch.randn(2_000_000, 1), [20_000] * 100)
    with pytest.raises(InputError, match="out of reach; GPMIL"):
        CitationKNN().fit(slides, np.arange(100) % 2)


def test_a_learner_goes_on_in_smaller_chunks_when_memory_runs_out(device, monkeypatch):
    bags, y = planted(30)
    learner = quick("EBMIL", device=device).fit(bags, y)
    expected, predict = learner.predict_proba(bags), EBMIL._predict

    def cramped(self, chunk):
        if self._budget(device) > 2**24:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return predict(self, chunk)

    monkeypatch.setattr(EBMIL, "_predict", cramped)
    np.testing.assert_allclose(learner.predict_proba(bags), expected, atol=1e-6)


def test_the_set_kernel_turns_to_extremes_where_they_decide(device):
    rng, y = np.random.default_rng(0), np.arange(120) % 2
    bags = rng.uniform(-1, 1, (120, 40, 12))
    bags[y == 1, rng.integers(40, size=(12, 1)), np.arange(12)[:, None]] = 1.3  # one high value per column
    model = SetKernelGP(device=device).fit(list(bags[:80]), y[:80])
    assert model.minimax_ > 0 and model.score(list(bags[80:]), y[80:]) > 0.9


@pytest.mark.parametrize("votes", [False, True], ids=["plain to see", "a rare tile"])
def test_on_a_cohort_gpmil_gets_folds_only_if_it_can_add_to_the_terms(real_defaults, votes, monkeypatch):
    bags, y = composed_slides(200, 10 if votes else 6, 32, 1)
    if not votes:
        bags.instances[:, 0] += torch.from_numpy(2.0 * y).repeat_interleave(bags.sizes)
    fits, fit = [], GPMIL._fit
    monkeypatch.setattr(GPMIL, "_fit", lambda *given: fits.append(1) or fit(*given))
    model = Ensemble().fit(bags, y)
    assert (len(fits), bool(model.weights_[1] > 0)) == (3 if votes else 1, votes)
    assert float(model.weights_.sum()) == pytest.approx(1)
    assert model.instance_scores(bags[:1])[0].isfinite().all()


def test_the_default_learner_finds_three_marked_rows_among_a_thousand(real_defaults, device):
    rng = np.random.default_rng(0)
    bags = rng.normal(size=(48, 1000, 16)).astype(np.float32)
    bags[1::2, :3] += 2 * rng.choice([-1, 1], 16)
    y = np.arange(24) % 2
    learner = torchmil.Ensemble(device=device).fit(list(bags[:24]), y)
    assert (learner.predict(list(bags[24:])) == y).mean() > 0.9
    assert learner.instance_scores([bags[25]])[0][:, 1].argmax() < 3
