"""No command replaces a file that it did not write, an input, or a model that it was not told to replace."""

import shutil
from pathlib import Path

import pytest
from PIL import Image

import torchmil

QUICK = ("--features", "dwt", "--learner", "linear-probe", "--mask-steps", 0)


@pytest.fixture(autouse=True)
def own_folder(folder, model, tmp_path, monkeypatch):
    for name in ("images", "masks"):
        (tmp_path / name).mkdir()
        for path in sorted((folder / name).iterdir())[:6]:
            shutil.copy(path, tmp_path / name)
    (tmp_path / "train.csv").write_text(
        "image,terms\n" + "".join(f"m{i:02},{'ab'[i % 2]}\n" for i in range(6))
    )
    shutil.copy(model, tmp_path / "m.safetensors")
    monkeypatch.chdir(tmp_path)


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("annotate m.safetensors images --masks masks", "did not write"),
        ("annotate m.safetensors images --overlays masks", "did not write"),
        ("annotate m.safetensors images --overlays images", "among the inputs"),
        ("annotate m.safetensors images --masks images/masks", "among the inputs"),
        ("annotate m.safetensors images --instances images/m00.png", "another input"),
        ("annotate m.safetensors images --instances m.safetensors", "another input"),
        ("fit images --labels train.csv --out train.csv", "another input"),
        ("fit images --labels train.csv --checkpoint m.safetensors --learner gpmil", "is a model"),
        ("compare images --labels train.csv --out train.csv", "another input"),
        ("demo --out .", "did not write"),
    ],
)
def test_a_users_files_are_left_as_they_are(cli, command, cause):
    before = contents()
    result = cli(*command.split())
    assert result.status == 2 and cause in result.err
    assert contents() == before


def test_own_pictures_are_replaced_until_someone_edits_one(cli):
    command = ("annotate", "m.safetensors", "images", "--masks", "drawn", "--overlays", "overlays")
    assert cli(*command).status == cli(*command).status == 0
    Image.open("drawn/m03.png").rotate(180).save("drawn/m03.png")
    before = contents()
    assert "'m03.png'" in cli(*command).err and contents() == before


def test_fit_keeps_an_earlier_model_unless_it_is_named(cli):
    shutil.copy("m.safetensors", "model.safetensors")
    fit = ("fit", "images", "--labels", "train.csv", *QUICK)
    cli(*fit)
    assert Path("model.safetensors.1.bak").read_bytes() == Path("m.safetensors").read_bytes()
    cli(*fit, "--out", "m.safetensors")
    assert torchmil.load("m.safetensors").terms_ == torchmil.load("model.safetensors").terms_ == ["a", "b"]
    assert len(list(Path().glob("*.bak"))) == 1
