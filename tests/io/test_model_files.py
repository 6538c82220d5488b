import errno
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from samples import numpy

import torchmil
from torchmil import InputError
from torchmil.io import read_bags
from torchmil.io.files import atomic_path, check_writable
from torchmil.io.model_files import read_file, write_file

FIXTURES = Path(__file__).parents[1] / "fixtures"
FIRST = FIXTURES / "format-1"
STORED = sorted(FIXTURES.glob("format-*/*.safetensors"))


def record_of(path):
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()["torchmil"])


@pytest.mark.parametrize("path", STORED, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_models_of_every_format_predict_as_they_did(path, device):
    expected = json.loads((path.parent / "expected.json").read_text())[path.stem]
    results = torchmil.load(path, device).annotate(path.parent / "bags")
    np.testing.assert_allclose([list(r.scores.values()) for r in results], expected["scores"], atol=1e-3)
    np.testing.assert_allclose(results[0].region_scores, expected["first_region_scores"], atol=1e-3)
    assert [r.terms for r in results] == expected["terms"]


@pytest.mark.parametrize("folder", sorted(FIXTURES.glob("format-*/head")), ids=lambda path: path.parent.name)
def test_a_stored_head_draws_the_masks_that_it_did(folder, device):
    """Another processor rounds otherwise, which may move a border here and there."""
    expected = np.load(folder / "masks.npz")["arr_0"]
    results = torchmil.load(folder / "model.safetensors", device).annotate(folder.parent / "images")
    assert len(np.unique(expected)) > 2
    assert (np.stack([each.mask for each in results]) == expected).mean() > 0.98


def test_shards_of_every_format_are_what_their_extractor_makes_today(device):
    from torchmil.extraction.stages import read_extractor
    from torchmil.extraction.streaming import stream
    from torchmil.io import find_images
    from torchmil.io.bags.shards import ShardFolder

    for folder in (path.parent for path in sorted(FIXTURES.glob("format-*/*/extractor.safetensors"))):
        extractor, stored = (
            read_extractor(folder / "extractor.safetensors").extractor.place(device, None),
            read_bags(folder)[0],
        )
        ((fresh,),) = stream(extractor, find_images(folder.parent / "images"), [range(len(stored))])
        cuts = [cut for _, cuts in ShardFolder(folder) for cut in cuts]
        alike = [i for i, cut in enumerate(cuts) if (cut.ids == fresh.layouts[i].ids).all()]
        assert (
            len(alike) > len(stored) / 2 and fresh.bags.sources == stored.sources
        )  # rounding may flip a near-tie
        assert (
            np.isclose(numpy(fresh.bags[alike].instances), numpy(stored[alike].instances), atol=0.02).mean()
            > 0.995
        )


def test_a_folder_of_an_earlier_format_goes_on_with_the_regions_that_it_had(cli, tmp_path):
    from torchmil.io.bags.shards import ShardFolder

    stored = FIXTURES / "format-3"
    shutil.copytree(stored / "bags", tmp_path / "bags", ignore=shutil.ignore_patterns("shard-*"))
    cli(
        "extract", stored / "images", "--regions", 3, "--features", "dwt+position", "--out", tmp_path / "bags"
    )
    before, after = (
        torch.stack([cut.ids for _, cuts in ShardFolder(root / "bags") for cut in cuts])
        for root in (stored, tmp_path)
    )
    assert (before == after).float().mean() > 0.98


def test_a_file_stores_resolved_settings(tmp_path, mosaics):
    torchmil.Annotator(learner=torchmil.CitationKNN()).fit(mosaics.images[:2], ["a", "b"]).save(
        tmp_path / "m"
    )
    record = record_of(tmp_path / "m")
    assert "classic" not in json.dumps(record) and "lbp" in record["extractor"]["features"]
    assert (record["format_version"], record["extractor"]["segmenter"]["settings"]["contrast"]) == (4, 0.33)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[:-9], "truncated"),
        (lambda content: content[:-1] + bytes([content[-1] ^ 1]), "edited"),
        (lambda content: content.replace(b"brick", b"stone"), "edited"),
        (lambda content: b"", "not a torchmil file"),
        (lambda content: (2**40).to_bytes(8, "little") + content[8:], "over the limit"),
    ],
)
def test_a_damaged_file_is_named(model, tmp_path, damage, message):
    (tmp_path / "bad.safetensors").write_bytes(damage(model.read_bytes()))
    with pytest.raises(InputError, match=rf"bad\.safetensors: .*{message}"):
        torchmil.load(tmp_path / "bad.safetensors")


def test_newer_and_foreign_files_are_named(model, tmp_path):
    newer = json.dumps(record_of(model) | {"format_version": 5})
    for metadata, message in (({"torchmil": newer}, "newer torchmil"), (None, "not one that torchmil wrote")):
        save_file(load_file(model), tmp_path / "m", metadata)
        with pytest.raises(InputError, match=message):
            torchmil.load(tmp_path / "m")


def test_a_file_cannot_name_code(model, tmp_path):
    record, tensors = read_file(model, "annotator")
    write_file(tmp_path / "m", "annotator", record | {"learner": {"name": "os.system"}}, tensors)
    with pytest.raises(InputError, match=r"'os\.system'.*does not have"):
        torchmil.load(tmp_path / "m")


def test_a_full_disk_or_an_interrupt_leaves_the_old_file(annotator, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "m").write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_path(tmp_path / "m") as partial:
        partial.write_text("half")
        raise KeyboardInterrupt
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(InputError, match="No space left"):
        annotator.save(tmp_path / "m")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_checking_a_path_leaves_nothing_behind(tmp_path):
    check_writable(tmp_path / "new" / "deeper" / "m")
    assert not list(tmp_path.iterdir())
    with pytest.raises(InputError, match="it is a folder"):
        check_writable(tmp_path)
