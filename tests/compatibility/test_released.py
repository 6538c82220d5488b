"""What each release promised still holds. `scripts/pin_release.py` recorded it."""

import json
import runpy
import shutil
from pathlib import Path

import pin_release
import pytest
import torch

import torchmil

FIXTURES = Path(__file__).parents[1] / "fixtures"
RELEASES = sorted(path.parent for path in FIXTURES.glob("release-*/names.json"))
FIRST, IMAGES = FIXTURES / "release-1", FIXTURES / "format-1" / "images"


def still_accepts(now, then):
    """Whether every call that fitted the parameters ``then`` fits those ``now``."""
    if now is None or then is None:
        return now == then
    by_name = {name: (kind, optional) for name, kind, optional in now}
    positional = [[name for name, kind, _ in each if kind.startswith("POSITIONAL")] for each in (now, then)]
    return (
        positional[0][: len(positional[1])] == positional[1]
        and all(name in by_name and by_name[name][1] >= optional for name, _, optional in then)
        and all(optional or "VAR" in kind for name, kind, optional in now if name not in {p[0] for p in then})
    )


def test_the_comparison_notices_breaks():
    a, b = ["a", "POSITIONAL_OR_KEYWORD", False], ["b", "POSITIONAL_OR_KEYWORD", True]
    assert still_accepts([a, b], [a])
    assert not any([still_accepts([a], [a, b]), still_accepts([b, a], [a, b]), still_accepts([b, a], [b])])


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_no_name_argument_or_flag_has_gone(release):
    names, flags = pin_release.public_names(), pin_release.flags()
    pinned = json.loads((release / "names.json").read_text())
    assert [
        name for name in pinned if name not in names or not still_accepts(names[name], pinned[name])
    ] == []
    for command, options in json.loads((release / "flags.json").read_text()).items():
        assert set(options) <= set(flags[command]) and options.count("ARGUMENT") == flags[command].count(
            "ARGUMENT"
        )


def test_the_released_training_script_runs(folder, tmp_path, capsys):
    options = ["--size", "32", "--regions", "2", "--epochs", "1", "--workers", "0", "--device", "cpu"]
    files = [folder / "images", "--labels", folder / "labels.csv", "--checkpoint", tmp_path / "c.pt"]
    runpy.run_path(str(FIRST / "train.py"))["main"]([*map(str, files), *options])
    assert float(capsys.readouterr().out.split()[-1]) > 0
    assert torch.load(tmp_path / "c.pt", weights_only=True)["terms"] == torchmil.demo.TERMS


def test_a_new_setting_orphans_no_released_bags(monkeypatch, tmp_path, cli):
    settings, first = torchmil.NCut.settings, FIXTURES / "format-1"
    model = torchmil.load(first / "gpmil.safetensors")
    expected = model.predict_proba(first / "bags")
    monkeypatch.setattr(torchmil.NCut, "settings", lambda cut: settings(cut) | {"memory_budget": None})
    assert (torchmil.load(first / "gpmil.safetensors").predict_proba(first / "bags") == expected).all()
    shutil.copytree(first / "bags", tmp_path / "bags")
    done = cli("extract", IMAGES, "--out", tmp_path / "bags", "--features", "dwt+position", "--regions", "3")
    assert "0 extracted now, 8 already there" in done.out
