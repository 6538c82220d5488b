"""Released models of images and slides keep their masks. `scripts/pin_masks.py` recorded them."""

import pickle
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
    """Another processor rounds otherwise, which may move a border by a pixel here and there."""
    assert {f"{name} mask" for name in results} == {key for key in answers if key.endswith("mask")}
    for name, result in results.items():
        assert (answers[f"{name} mask"] == 0).mean() > 0.03, "the record outlines no lesion"
        assert (result.mask == answers[f"{name} mask"]).mean() > 0.99, name
        assert np.abs(result.term_map("lesion")[::8, ::8] - answers[f"{name} map"]).mean() < 0.01, name
        assert list(result.scores.values()) == pytest.approx(answers[f"{name} scores"], abs=0.01), name
        assert list(result.areas.values()) == pytest.approx(answers[f"{name} areas"], abs=0.01), name


def test_model_files_give_the_recorded_masks(answers):
    assert_as_recorded(dict(pin_masks.annotations()), answers)


def test_pickled_models_annotations_and_stores_still_work(answers):
    kept = pickle.loads(Path("slides.pickle").read_bytes())
    assert_as_recorded(kept["annotations"], answers)
    assert all(
        result._repr_png_() and result.outlines()["features"] for result in kept["annotations"].values()
    )
    assert kept["store"].names == ["new.h5"]  # it refuses to read, since the file's date has changed
    for inputs in ("slides", torchmil.io.open_bags("h5"), *kept["patients"]):
        assert kept["annotator"].predict_proba(inputs)[0] == pytest.approx(answers["slides scores"], abs=0.01)


@pytest.mark.parametrize("kind", ["shards", "h5"])
def test_extracted_slides_need_not_be_extracted_again(answers, cli, kind):
    assert "0 extracted now, 1 already there" in cli(*pin_masks.EXTRACT, "--format", kind, "--out", kind).out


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
