"""What every learner promises."""

import inspect
import pickle
from functools import cache

import numpy as np
import pytest
import torch
from samples import LEARNER_NAMES, numpy, planted, quick, ragged
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import average_precision_score
from sklearn.model_selection import GridSearchCV, cross_val_score

import torchmil
from torchmil import Bags, InputError

TRAIN, Y = planted(60)
TEST, TEST_Y = planted(40, seed=1)

pytestmark = pytest.mark.parametrize("name", LEARNER_NAMES)


@cache
def fitted(name, device):
    return quick(name, device=device).fit(TRAIN, Y)


def assert_same(found, expected, tolerance=1e-4):
    np.testing.assert_allclose(numpy(found), numpy(expected), atol=tolerance)


def test_it_finds_planted_terms_and_their_witnesses(name, device):
    learner = fitted(name, device)
    probabilities, scores = learner.predict_proba(TEST), learner.instance_scores(TEST)
    assert probabilities.shape == (40, 2) and probabilities.min() >= 0 and probabilities.max() <= 1
    assert learner.score(TEST, TEST_Y) == pytest.approx(average_precision_score(TEST_Y, probabilities))
    assert learner.score(TEST, TEST_Y) > 0.9 and (learner.predict(TEST) == TEST_Y).mean() > 0.8
    assert [s.shape for s in scores] == [(len(bag), 2) for bag in TEST]
    assert np.mean([scores[i][:, t].argmax() == t for i, t in np.argwhere(TEST_Y)]) > 0.8


def test_it_builds_with_no_arguments_and_keeps_them_unchanged(name):
    learner = getattr(torchmil, name)()
    assert {"seed", "device", "memory_budget"} <= set(learner.get_params())
    assert clone(learner).get_params() == learner.get_params() and not list(learner.children())


def test_outputs_take_the_form_of_the_input(name, device):
    learner, bags = (
        fitted(name, device),
        Bags([torch.tensor(bag, requires_grad=True) for bag in TEST]).to(device),
    )
    assert isinstance(learner.predict_proba(TEST), np.ndarray) and isinstance(
        learner.instance_scores(TEST)[0], np.ndarray
    )
    for given in (bags, list(bags)):
        for result in (
            learner.predict_proba(given),
            learner.predict(given),
            learner.instance_scores(given)[0],
        ):
            assert result.device == device and not result.requires_grad
    assert learner.predict_proba([]).shape == (0, 2)


def test_neither_batch_nor_order_nor_budget_changes_a_prediction(name, device):
    learner = fitted(name, device)
    expected, scores = learner.predict_proba(TEST), learner.instance_scores(TEST)
    assert_same(learner.predict_proba([bag[::-1] for bag in TEST[::-3]]), expected[::-3])
    assert_same(learner.predict_proba(TEST[7:8]), expected[7:8])
    small = clone(learner).set_params(memory_budget=4000)
    small.load_state_dict(learner.state_dict())
    assert_same(small.predict_proba(TEST[:8]), expected[:8])
    assert_same(np.concatenate(small.instance_scores(TEST[:8])), np.concatenate(scores[:8]))


def test_a_fit_depends_on_its_seed_alone(name, device):
    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    with torch.inference_mode(), torch.autocast(device.type, dtype=torch.bfloat16):
        again = quick(name, device=device, memory_budget=30_000).fit(TRAIN, Y)
    assert torch.equal(torch.get_rng_state(), before[0]) and (np.random.get_state()[1] == before[1]).all()
    assert_same(again.predict_proba(TEST), fitted(name, device).predict_proba(TEST), 5e-3)


def test_columns_of_any_scale_work(name, device):
    def stretch(bags):
        return [
            np.pad(bag * np.logspace(-6, 6, 4) + 1e4, ((0, 0), (0, 2)), constant_values=3) for bag in bags
        ]

    assert quick(name, device=device).fit(stretch(TRAIN), Y).score(stretch(TEST), TEST_Y) > 0.9


def test_classes_follow_scikit_learn(name, device):
    classes = np.array(["none", "a", "b", "b"])[Y @ [1, 2]]
    learner = quick(name, device=device).fit(TRAIN, classes)
    probabilities = learner.predict_proba(TRAIN)
    assert learner.classes_.tolist() == ["a", "b", "none"] and np.allclose(probabilities.sum(1), 1)
    assert (
        learner.score(TRAIN, classes) == np.mean(learner.classes_[probabilities.argmax(1)] == classes) > 0.7
    )
    learner.fit(TRAIN, 2 * Y[:, 0] - 1)
    assert learner.predict_proba(TEST).shape == (40, 2) and learner.instance_scores(TEST)[0].shape[1] == 2
    assert set(learner.predict(TEST)) == {-1, 1}
    # Even a bag's mean holds the witness at over three deviations, so nine in ten can be told apart.
    # The accuracy on 40 bags would be uncertain by 0.05; on 400, it is by 0.015.
    many, truth = planted(400, seed=1)
    assert learner.score(many, 2 * truth[:, 0] - 1) > 0.85


def test_it_works_in_scikit_learns_searches(name, device):
    bags, learner = Bags(TRAIN, sources={"a": range(2), "b": range(2, 4)}), quick(name, device=device)
    assert cross_val_score(learner, bags, Y, cv=2, scoring="roc_auc", error_score="raise").min() > 0.7
    search = GridSearchCV(learner, {"seed": [3]}, cv=[(np.arange(40), np.arange(40, 60))], refit=False)
    assert search.fit(TRAIN, Y[:, 0].astype(bool)).best_score_ > 0.7


def test_fitted_state_survives_every_way_of_copying(name, device, tmp_path):
    learner = fitted(name, device)
    learner.save(tmp_path / "model.safetensors")
    blank, other = getattr(torchmil, name)(), quick(name).fit(ragged([2] * 6, 3), list("abcabc"))
    for target in (blank, other):
        target.load_state_dict(learner.state_dict())
    copies = [
        blank,
        other,
        pickle.loads(pickle.dumps(learner)),
        torchmil.load(tmp_path / "model.safetensors", "cpu"),
    ]
    for copy in copies:
        assert type(copy) is type(learner) and clone(copy.to(device)).device == str(device)
        assert_same(copy.predict_proba(TEST), learner.predict_proba(TEST))
        assert (copy.predict(TEST) == learner.predict(TEST)).all()
        assert_same(copy.instance_scores(TEST)[0], learner.instance_scores(TEST)[0])


def test_unknown_labels_and_hopeless_terms_do_not_stop_the_others(name, device):
    y = np.column_stack([Y, np.zeros(60), np.ones(60)])
    y[np.flatnonzero(Y[:, 0])[::2], 0] = np.nan  # read as absent, these would halve the confidence
    with pytest.warns(UserWarning) as caught:
        learner = quick(name, device=device).fit(TRAIN, y, terms=["a", "b", "never", "always"])
    assert "'never'" in str(caught[0].message) and "'always'" in str(caught[1].message)
    found = learner.predict_proba(TEST)
    assert (found[:, 2:] == [0, 1]).all() and average_precision_score(TEST_Y, found[:, :2]) > 0.85
    assert found[TEST_Y[:, 0] == 1, 0].mean() > 0.55


@pytest.mark.parametrize(
    "bags",
    [ragged([1, 1], 1), [np.ones((2, 3))] * 4, ragged([1, 3000, 2, 1], 3)],
    ids=["two", "equal", "uneven"],
)
def test_degenerate_training_sets_give_finite_answers(name, device, bags):
    learner = quick(name, device=device).fit(bags, np.arange(len(bags)) % 2)
    assert (
        np.isfinite(learner.predict_proba(bags)).all()
        and np.isfinite(np.concatenate(learner.instance_scores(bags))).all()
    )


def test_mistakes_name_the_bag_and_keep_the_earlier_fit(name, device):
    with pytest.raises(NotFittedError, match="call fit"):
        quick(name).predict(TEST)
    learner = fitted(name, device)
    expected = learner.predict_proba(TEST)
    for bad, cause in (
        (np.full((2, 4), np.nan), "NaN"),
        (np.zeros((0, 4)), "empty"),
        (np.zeros((2, 5)), "5 columns"),
    ):
        for call in (learner.predict_proba, lambda bags: learner.fit(bags, [0, 1, 0])):
            with pytest.raises(InputError, match=f"bag 2 .*{cause}"):
                call([*TEST[:2], bad])
    with pytest.raises(InputError, match="shape"):
        learner.fit(TRAIN, Y[1:])
    assert_same(learner.predict_proba(TEST), expected)


class Sealed:
    """A store that offers nothing beyond the interface."""

    def __init__(self, bags):
        for name in (
            "host_sizes",
            "sources",
            "shared_units",
            "width",
            "device",
            "label",
            "read_rows",
            "read_bags",
        ):
            setattr(self, name, getattr(bags, name))

    def __len__(self):
        return len(self.host_sizes)


def test_training_needs_only_the_store_interface(name, device):
    bags, y = planted(16)
    packed = Bags(bags).to(device)
    found, expected = (quick(name).fit(given, y).predict_proba(packed) for given in (Sealed(packed), packed))
    np.testing.assert_allclose(numpy(found), numpy(expected), atol=1e-3)


def test_a_notebook_can_list_and_show_a_fitted_one(name, device):
    learner = fitted(name, device)
    assert "predict_proba" in dict(inspect.getmembers(learner))
    assert name in learner._repr_html_()
