"""Histories, validation, callbacks and checkpoints."""

import numpy as np
import pytest
from samples import planted, quick, ragged
from sklearn.metrics import log_loss

import torchmil
from torchmil import Bags, InputError
from torchmil.learners.common import neural

BAGS, Y = planted(24)
NOISE = ragged([4] * 48, 12), np.arange(48) % 2


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(neural, "_FEWEST_STEPS", 60)
    monkeypatch.setattr("torchmil.learners.common.training._COST", 1e9)


class Killed(Exception):
    pass


def kill(entry):
    if entry["step"] >= 20:
        raise Killed


@pytest.mark.parametrize("name", ["CLAM", "GPMIL", "DiverseDensity", "EBMIL", "MIBoosting"])
def test_a_fit_of_noise_stops_early_and_keeps_its_best_state(name, device, tmp_path):
    (bags, y), seen = NOISE, []
    learner = quick(name, device=device).fit(
        bags[:24], y[:24], validation=(bags[24:], y[24:]), patience=2, callback=seen.append
    )
    losses = [entry["validation_loss"] for entry in learner.history_]
    assert seen == learner.history_ and len(losses) == np.argmin(losses) + 3
    assert log_loss(y[24:], learner.predict_proba(bags[24:])) == pytest.approx(min(losses), abs=1e-3)
    assert seen[np.argmin(losses)]["validation_score"] == pytest.approx(learner.score(bags[24:], y[24:]))
    learner.save(tmp_path / "model")
    assert torchmil.load(tmp_path / "model").history_ == seen


def test_only_true_from_a_callback_stops_training(device):
    stopped = quick("AttentionMIL", device=device).fit(BAGS, Y, callback=lambda entry: entry["step"] == 20)
    whole = quick("AttentionMIL", device=device).fit(BAGS, Y, callback=lambda entry: 17)
    assert [entry["step"] for entry in stopped.history_] == [10, 20] and whole.history_[-1]["epoch"] == 60
    assert whole.history_[-1]["loss"] < whole.history_[0]["loss"] / 2


@pytest.mark.parametrize("name", ["TransMIL", "GPMIL", "Ensemble"])
def test_a_killed_fit_resumes_to_the_same_model(name, device, tmp_path):
    learner, path, seen = quick(name, device=device), tmp_path / "checkpoint", []
    learner.set_params(**{} if name == "Ensemble" else {"batch_size": 10})
    options = {"validation": 0.25, "patience": None}
    expected, history = learner.fit(BAGS, Y, **options).predict_proba(BAGS), learner.history_
    with pytest.raises(Killed):
        learner.fit(BAGS, Y, checkpoint=path, callback=kill, **options)
    learner.fit(BAGS, Y, checkpoint=path, callback=seen.append, **options)
    assert [entry["step"] for entry in seen] == [entry["step"] for entry in history if entry["step"] >= 20]
    assert len(learner.history_) == len(history) > len(seen) and not path.exists()
    np.testing.assert_allclose(
        learner.predict_proba(BAGS), expected, atol=1e-6 if device.type == "cpu" else 1e-2
    )


def test_a_checkpoint_serves_only_its_own_fit_and_replaces_no_other_file(device, tmp_path):
    learner, path = quick("AttentionMIL", device=device), tmp_path / "checkpoint"
    for bags, y, seed in (([bag + 1 for bag in BAGS], Y, 0), (BAGS, 1 - Y, 0), (BAGS, Y, 1)):
        with pytest.raises(Killed):
            learner.set_params(seed=0).fit(BAGS, Y, checkpoint=path, callback=kill)
        with pytest.warns(UserWarning, match="starting afresh"):
            learner.set_params(seed=seed).fit(bags, y, checkpoint=path, callback=lambda entry: True)
        assert len(learner.history_) == 1
    learner.save(path)
    with pytest.raises(InputError, match="not checkpoint"):
        learner.fit(BAGS, Y, checkpoint=path)
    assert torchmil.load(path).history_ == learner.history_


@pytest.mark.parametrize("changed", ["training", "validation"])
def test_a_checkpoint_is_not_resumed_after_two_bags_trade_places(changed, device, tmp_path):
    rng = np.random.default_rng(0)
    bags = {name: list(rng.normal(size=(8, 5, 3))) for name in ("training", "validation")}
    y = np.arange(8) % 2

    def fit(callback):
        options = {"validation": (bags["validation"], y), "checkpoint": tmp_path / "c", "callback": callback}
        return quick("AttentionMIL", device=device).fit(bags["training"], y, **options)

    with pytest.raises(Killed):
        fit(kill)
    bags[changed][:2] = bags[changed][1::-1]
    with pytest.warns(UserWarning, match=f"made with other {changed} bags; starting afresh"):
        assert len(fit(lambda entry: True).history_) == 1


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("LinearProbe", {"validation": 0.2}, "validation does not apply"),
        ("EBMIL", {"checkpoint": "file"}, "checkpoint does not apply"),
        ("GPMIL", {"distributed": True}, "distributed does not apply"),
        ("CLAM", {"validation": 0.9}, "at most 0.5"),
        ("CLAM", {"validation": 0.2, "groups": ["a"] * 24}, "two groups"),
        ("CLAM", {"validation": BAGS}, "a pair"),
        ("CLAM", {"validation": (BAGS[:2], [0, 7])}, "validation: .* lack: '7'"),
        ("CLAM", {"validation": (BAGS[:2], [0])}, "validation: y must have the shape"),
        ("CLAM", {"validation": (ragged([2], 5), [0])}, "validation: .* 5 columns"),
        ("CLAM", {"validation": ([np.full((1, 4), np.nan)], [0])}, "validation: bag 0 contains NaN"),
        ("CLAM", {"callback": "print"}, "must be a function"),
    ],
)
def test_mistakes_are_named(name, options, message):
    with pytest.raises(InputError, match=message):
        quick(name).fit(BAGS, Y[:, 0], **options)


def test_transmil_learns_what_only_the_coordinates_show(device, monkeypatch):
    """Every bag has the same tiles. In a positive one, the marked tiles lie together."""
    monkeypatch.setattr(neural, "_FEWEST_STEPS", 100)
    rng, y = np.random.default_rng(0), np.arange(80) % 2
    grid, tiles = np.indices((4, 4)).reshape(2, -1).T, np.eye(2)[[1] * 8 + [0] * 8]
    coords = [grid[:, :: rng.choice([-1, 1])] if label else rng.permutation(grid) for label in y]
    bags = Bags([tiles] * 80, coords=coords)
    learner = quick("TransMIL", device=device).fit(bags[:60], y[:60])
    assert learner.score(bags[60:], y[60:]) >= 0.9
    with pytest.warns(UserWarning, match="fitted on bags with coordinates"):
        learner.predict([tiles])
