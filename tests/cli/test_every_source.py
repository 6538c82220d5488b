"""Every command on every kind of source: it works, or is refused at once with advice that works."""

import csv
import json
import shlex
import shutil
from contextlib import chdir
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from PIL import Image

from torchmil.cli import main
from torchmil.demo import compose_slide, paint_tissue, write_pyramid
from torchmil.extraction.extractor import Extractor
from torchmil.extraction.tiles import TileExtractor

COUNT = 12  # the first eight are for training; the odd ones have a lesion
QUICK = "--learner linear-probe"
COLOUR = "--features color_moments"
TILES = "--mpp 1 --tile 32"
PATIENTS = "--slides patients.csv --bag-by patient"


class Kind(NamedTuple):
    inputs: str
    reading: str = ""  # the options that every command needs for it
    stages: str = ""  # those that a new model needs too
    model: str | None = None  # by default, its own


KINDS = {
    "images": Kind("images", stages=f"{COLOUR} --size 48"),
    "slides": Kind("slides", stages=f"{COLOUR} {TILES}"),
    "unscaled slides": Kind("images", "--slide-mpp 2", f"{COLOUR} {TILES.replace('1', '2')}"),
    "swept slides": Kind("slides", "--mpp 1 --tile 48 --overlap 0", model="fields"),
    "feature files": Kind("h5"),
    "plain features": Kind("npy"),
    "image shards": Kind("image-shards"),
    "slide shards": Kind("slide-shards"),
}
every_source = pytest.mark.parametrize(
    ("name", "patients"), [(name, patients) for name in KINDS for patients in ("", PATIENTS)]
)


def run(command):
    main([*shlex.split(command), "--device", "cpu"])


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """The same tissue as slides, as small images, extracted in every way, and with its true masks."""
    root, rng = tmp_path_factory.mktemp("study"), np.random.default_rng(0)
    stroma, lesion = ([paint_tissue(crowded, rng, 128) for _ in range(4)] for crowded in (False, True))
    with chdir(root):
        for folder in ("slides", "images", "npy", "fields", "slide-masks", "image-masks"):
            Path(folder).mkdir()
        for i in range(COUNT):
            pixels, mask = compose_slide(stroma, lesion * (i % 2), (512, 384), rng, pen=False)
            write_pyramid(f"slides/s{i:02}.tif", pixels, 0.5)
            Image.fromarray(pixels).reduce(4).save(f"images/s{i:02}.png")
            Image.fromarray((mask + 1).astype(np.uint8)).save(f"slide-masks/s{i:02}.png")
            Image.fromarray((mask + 1).astype(np.uint8)[2::4, 2::4]).save(f"image-masks/s{i:02}.png")
            np.save(f"npy/s{i:02}.npy", rng.normal(size=(5, 3)) + 4 * (i % 2))
            Image.fromarray((lesion if i % 2 else stroma)[i // 4][i : i + 96, :96]).reduce(2).save(
                f"fields/s{i:02}.png"
            )
        for folder in ("slide-masks", "image-masks"):
            Path(folder, "mask_values.csv").write_text("value,term\n1,stroma\n2,lesion\n")
        rows = [f"s{i:02},{'lesion' * (i % 2)}\n" for i in range(COUNT)]
        for table, part in (("train", rows[:8]), ("test", rows[8:]), ("all", rows)):
            Path(f"{table}.csv").write_text("image,terms\n" + "".join(part))
        owners = [f"s{i:02},p{i // 4}{'ab'[i % 2]}\n" for i in range(COUNT)]
        Path("patients.csv").write_text("image,patient\n" + "".join(owners))
        run(f"extract slides {COLOUR} {TILES} --format h5 --out h5")
        run(f"extract slides {COLOUR} {TILES} --out slide-shards")
        run(f"extract images {COLOUR} --size 48 --out image-shards")
        cut = "--regions 2 --affinity colour"
        run(f"fit fields --labels all.csv {COLOUR} {QUICK} {cut} --out fields.model")
    return root


@pytest.fixture
def command(cli, study, monkeypatch):
    monkeypatch.chdir(study)
    return lambda line: cli(*shlex.split(line))


def model_for(name, patients, command):
    kind = KINDS[name]
    path = f"{kind.model or name.replace(' ', '-') + '-by-patient' * bool(patients)}.model"
    if not Path(path).exists():
        options = f"{kind.reading} {kind.stages} {patients} {QUICK}"
        result = command(f"fit {kind.inputs} --labels train.csv {options} --out {path}")
        assert result.status == 0 and f"from {4 if patients else 8} " in result.out, result.err
    return f"{path} {kind.inputs} {kind.reading} {patients}"


def refused(command, line, monkeypatch):
    """The message of a command that must stop before it extracts anything."""
    with monkeypatch.context() as patch:
        for extractor, method in ((Extractor, "with_maps"), (TileExtractor, "extract_slide")):
            patch.setattr(extractor, method, lambda *_: pytest.fail("the work began"))
        result = command(line)
    assert result.status == 2 and result.out.count("\n") <= 1  # no row follows a header
    return result.err.splitlines()[-1]


@every_source
def test_fit_and_evaluate(name, patients, command, monkeypatch, tmp_path):
    line = (
        f"evaluate {model_for(name, patients, command)} --labels test.csv --json --report {tmp_path}/r.html"
    )
    masks = f"--masks {'image' if KINDS[name].inputs.startswith('image') else 'slide'}-masks"
    if name == "plain features":
        assert "leave out --masks" in refused(command, f"{line} {masks}", monkeypatch)
        masks = ""
    scores = json.loads(command(f"{line} {masks}").out)
    assert (scores["images"], scores["roc_auc"]) == (2 if patients else 4, 1)
    assert (scores["seen_in_training"], scores["of_training_patients"]) == (0, 0)
    # The lesions are under a seventh of the test tissue, so outlining all of it would give less than this.
    assert not masks or scores["per_term"]["lesion"]["iou"] > 1 / 7


@every_source
def test_annotate(name, patients, command, monkeypatch, tmp_path):
    line = f"annotate {model_for(name, patients, command)} --instances {tmp_path}/i.csv"
    maps = f"--outlines {tmp_path}/o --masks {tmp_path}/m --areas"
    if name == "plain features":
        assert "use --instances" in refused(command, f"{line} {maps}", monkeypatch)
        maps = ""
    result = command(f"{line} {maps}")
    rows = list(csv.DictReader(result.out.splitlines()))
    assert (result.status, len(rows)) == (0, COUNT // 2 if patients else COUNT)
    assert all(float(clear["lesion"]) < float(ill["lesion"]) for clear, ill in zip(rows[::2], rows[1::2]))
    if maps:
        assert sorted(path.stem for path in (tmp_path / "o").iterdir()) == [f"s{i:02}" for i in range(COUNT)]
        assert float(rows[1]["area:lesion"]) > float(rows[0]["area:lesion"])
        assert all(float(row["area:lesion"]) == 0 for row in rows if not row["terms"])
        assert ("mm2:lesion" in rows[0]) == (not name.startswith("image"))


@every_source
def test_compare(name, patients, command):
    kind = KINDS[name]
    stages = COLOUR if kind.model else kind.stages  # a new model takes the swept slides as tiles
    options = f"{kind.reading} {stages} {patients} {QUICK} --folds 3 --json"
    (row,) = json.loads(command(f"compare {kind.inputs} --labels all.csv {options}").out)
    assert row["roc_auc"] > 0.9 and row["bootstrap"]["units"] == (COUNT // 2 if patients else COUNT)


@every_source
def test_suggest(name, patients, command):
    result = command(f"suggest {model_for(name, patients, command)} --labels train.csv")
    names = {row["image"].partition(".")[0] for row in csv.DictReader(result.out.splitlines())}
    assert names == ({"p2a", "p2b"} if patients else {"s08", "s09", "s10", "s11"})


@pytest.mark.parametrize("name", KINDS)
def test_survival(name, command, tmp_path):
    kind = KINDS[name]
    rows = "".join(f"s{i:02},{100 - 80 * (i % 2) + i},1\n" for i in range(COUNT))
    (tmp_path / "t.csv").write_text("image,time,event\n" + rows)
    fields = f"fields {COLOUR} --regions 2 --affinity colour"
    inputs = fields if kind.model else f"{kind.inputs} {kind.reading} {kind.stages}"
    command(f"fit {inputs} --labels {tmp_path}/t.csv --task survival {QUICK} --out {tmp_path}/m")
    maps = "" if name == "plain features" else f"--outlines {tmp_path}/o --report {tmp_path}/r.html"
    result = command(f"annotate {tmp_path}/m {kind.inputs} {kind.reading} {maps}")
    risks = [float(row["risk"]) for row in csv.DictReader(result.out.splitlines())]
    assert result.status == 0 and np.mean(risks[::2]) < np.mean(risks[1::2])


@pytest.mark.parametrize("name", KINDS)
def test_extract(name, command, monkeypatch, tmp_path):
    kind = KINDS[name]
    line = f"extract {kind.inputs} {kind.reading} {kind.stages or COLOUR} --out {tmp_path}/bags"
    if kind.inputs in ("images", "slides"):
        assert f"holds {COUNT} bags" in command(line).out
    else:
        assert "the other commands take as they are" in refused(command, line, monkeypatch)


@pytest.mark.parametrize(
    ("model", "inputs", "advice", "following_it"),
    [
        ("feature files", "slides", "give it bags from the same encoder", "h5"),
        ("images", "slide-shards", "give the pictures themselves", "images"),
        ("images", "npy", "give it inputs like its training inputs", "images"),
        ("slides", "slides --mpp 2", "leave that option out", "slides"),
        ("slides", "slide-shards --slide-folder slides", "omit it", "slide-shards"),
        ("feature files", "h5 --mpp 1", "leave it out", "h5"),
    ],
)
def test_a_model_of_one_kind_refuses_another(model, inputs, advice, following_it, command, monkeypatch):
    path = model_for(model, "", command).split()[0]
    assert advice in refused(command, f"annotate {path} {inputs}", monkeypatch)
    assert command(f"annotate {path} {following_it}").status == 0


@pytest.mark.parametrize("name", ["images", "slides", "swept slides", "feature files", "plain features"])
def test_a_patient_whose_only_file_is_broken_costs_no_other(name, command, tmp_path):
    path, inputs, *options = model_for(name, "", command).split()
    files = sorted(shutil.copytree(inputs, tmp_path / "new").glob("s*"))
    files[1].write_text("broken")
    (tmp_path / "s.csv").write_text("image,patient\n" + "".join(f"s0{i},p{i}\n" for i in range(3)))
    result = command(
        f"annotate {path} {tmp_path}/new {' '.join(options)} --slides {tmp_path}/s.csv --bag-by patient"
    )
    assert result.status == 2 and files[1].name in result.err
    assert [row["image"] for row in csv.DictReader(result.out.splitlines())] == ["p0", "p2"]


def test_feature_files_find_slides_of_one_name_by_their_folders(command, tmp_path):
    for folder, slide in (("a", "s00"), ("b", "s01")):
        for kind, suffix in (("h5", ".h5"), ("slides", ".tif")):
            (tmp_path / kind / folder).mkdir(parents=True)
            shutil.copy(f"{kind}/{slide}{suffix}", tmp_path / kind / folder / f"A{suffix}")
    path = model_for("feature files", "", command).split()[0]
    result = command(f"annotate {path} {tmp_path}/h5 --slide-folder {tmp_path}/slides --areas")
    assert result.status == 0 and "warning" not in result.err
