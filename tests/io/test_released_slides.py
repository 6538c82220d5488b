"""Released models of images and slides keep their masks. `scripts/pin_masks.py` recorded them."""

import shutil
from pathlib import Path

import numpy as np
import pin_masks
import pytest

import torchmil

RECORDS = sorted(path.parent for path in Path(__file__).parents[1].glob("fixtures/release-*/answers.npz"))


@pytest.fixture(params=RECORDS, ids=lambda path: path.name)
def answers(request, tmp_path, monkeypatch):
    """The recorded answers. A copy of the record is the current folder."""
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "record"))
    return np.load("answers.npz")


def assert_as_recorded(results, answers):
    """A stored model keeps its confidences, and nine in ten of its masks' pixels."""
    assert {f"{name} mask" for name in results} == {key for key in answers if key.endswith("mask")}
    for name, result in results.items():
        assert (answers[f"{name} mask"] == 0).mean() > 0.03, "the record outlines no lesion"
        assert (result.mask == answers[f"{name} mask"]).mean() > 0.9, name
        assert list(result.scores.values()) == pytest.approx(answers[f"{name} scores"], abs=0.01), name
        assert list(result.areas.values()) == pytest.approx(answers[f"{name} areas"], abs=0.1), name


def test_model_files_give_the_recorded_masks(answers):
    assert_as_recorded(dict(pin_masks.annotations()), answers)


@pytest.mark.parametrize("kind", ["shards", "h5"])
def test_released_bags_are_not_mixed_with_tiles_of_todays_default(answers, cli, kind):
    extract = *pin_masks.EXTRACT, "--format", kind, "--out", kind
    assert "holds bags of another configuration" in cli(*extract).err
    assert cli(*extract, "--min-tissue", 0.25).status == 0
    scores = torchmil.load("tiles.safetensors", "cpu").predict_proba(kind)
    assert scores[0] == pytest.approx(answers["slides scores"], abs=0.01)


def test_a_new_setting_orphans_no_released_bags(monkeypatch, tmp_path, cli):
    settings, first = torchmil.NCut.settings, RECORDS[0].with_name("format-1")
    model = torchmil.load(first / "gpmil.safetensors")
    expected = model.predict_proba(first / "bags")
    monkeypatch.setattr(torchmil.NCut, "settings", lambda cut: settings(cut) | {"memory_budget": None})
    assert (torchmil.load(first / "gpmil.safetensors").predict_proba(first / "bags") == expected).all()
    shutil.copytree(first / "bags", tmp_path / "bags")
    done = cli(
        "extract",
        first / "images",
        "--affinity",
        "colour",
        "--out",
        tmp_path / "bags",
        "--features",
        "dwt+position",
        "--regions",
        "3",
    )
    assert "0 extracted now, 8 already there" in done.out
