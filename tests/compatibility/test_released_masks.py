"""Released models of images and slides keep their masks. `scripts/pin_masks.py` recorded them."""

import shutil
from pathlib import Path

import numpy as np
import pin_masks
import pytest

import torchmil
from torchmil.inputs import as_inputs, bag_by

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


def test_inputs_take_an_extractor_as_they_did(answers):
    model = torchmil.load("tiles.safetensors", "cpu")
    labels = torchmil.Labels(["new.tif"], ["lesion"], [[1]], {"patient": ["p"]})
    for inputs in (as_inputs("slides"), as_inputs("shards"), bag_by("slides", labels, "patient")[0]):
        (batch,) = inputs.batches(model.extractor_, [0], None)
        ((_, in_block),) = next(model.annotate_blocks(inputs, [[0]], None))
        for result in (in_block, *model.annotate_batch(inputs, batch)):
            assert [result.scores["lesion"]] == pytest.approx(answers["slides scores"], abs=0.01)
        assert inputs.load(model.extractor_, [0], None, False).bags.sizes == batch.bags.sizes
        assert [len(block) for block in inputs.blocks(model.extractor_, [[0], []], None)] == [1, 0]
    assert as_inputs("shards").stored_extractor().tiling == model.tiling
