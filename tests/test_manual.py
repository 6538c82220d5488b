"""The README, the docs and the notebooks work as typed."""

import os
import pkgutil
import re
import shlex
import shutil
import sys
from doctest import ELLIPSIS, OutputChecker
from pathlib import Path

import manual_reference
import nbformat
import numpy as np
import pytest
import torch
import typer
from jupyter_client import KernelManager
from nbclient import NotebookClient
from PIL import Image
from samples import planted

from torchmil import Annotator
from torchmil.cli.app import app
from torchmil.core.bags import bag_mean
from torchmil.demo import make_mosaics
from torchmil.inputs import feature_files, opening
from torchmil.inputs.images import Images
from torchmil.io import Labels, read_labels
from torchmil.learners.common import base

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
GUIDES = [page for page in PAGES if page.parent.name == "guides"]
# What conftest.py does for the other tests, for a notebook's own process.
SHORT_TRAINING = """
from torchmil.annotator.maps import examples, training
from torchmil.learners import ensemble
training._MOST_STEPS = 16
examples._MOST_TILES = 160
ensemble._GPMIL["max_steps"] = 20
"""


def flags():
    """Each command's options."""
    root = typer.main.get_command(app)
    commands = {"": root, **root.commands}
    return {
        name: [flag for each in command.params for flag in each.opts] for name, command in commands.items()
    }


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.fixture(scope="module")
def unseen():
    return make_mosaics(12, unseen=True)


def save(mosaics, prefix):
    """Write the images at half size, and return their rows for a table of labels."""
    paths = [Path(f"{prefix}{i:02}.png") for i in range(len(mosaics.images))]
    for path, image in zip(paths, mosaics.images):
        Image.fromarray(image[::2, ::2]).save(path)
    return "".join(f"{path.name},{';'.join(terms)}\n" for path, terms in zip(paths, mosaics.terms))


@pytest.fixture
def workplace(folder, unseen, tmp_path, monkeypatch):
    """The files that the examples name. The test images and the new ones share no pixel with the others."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(folder / "images", "images")
    shutil.copy(folder / "labels.csv", "train.csv")
    Path("test.csv").write_text("image,terms\n" + save(unseen, "images/test"))
    Path("new_images").mkdir()
    save(unseen, "new_images/m")
    return tmp_path


def run_python(code, names):
    """A line such as ``print(x)  # 3`` must print 3, where "..." stands for any text."""
    printed = {}

    def record(*values):
        printed.setdefault(sys._getframe(1).f_lineno, " ".join(map(str, values)))

    names["print"] = record
    exec(code, names)
    claims = {n: line.partition("  # ")[2] for n, line in enumerate(code.split("\n"), 1) if "print(" in line}
    for number, claim in claims.items():
        assert claim.strip(". ")
        assert OutputChecker().check_output(claim, printed[number], ELLIPSIS), (claim, printed[number])


def test_the_readmes_python_gives_what_its_comment_says(workplace):
    (code,) = blocks(PAGES[0], "python")
    run_python(code, {})


@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.stem)
def test_a_guide_runs_as_typed_in_an_empty_folder(page, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("torchmil.annotator.maps.training._MOST_STEPS", 64)  # so that the map votes
    monkeypatch.setattr("torchmil.cli.demo._MOSAICS", {"train": 48, "test": 12})
    monkeypatch.setattr("torchmil.cli.demo._SLIDES", {"train": 8, "test": 2})
    steps, names = re.findall(r"```(sh|python)\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL), {}
    assert len(steps) >= 4
    for language, code in steps:
        if language == "python":
            run_python(code, names)
            continue
        for line in code.replace("\\\n", " ").splitlines():
            program, *arguments = shlex.split(line)
            done = cli(*arguments)
            assert (program, done.status) == ("torchmil", 0), (line, done.err)
            assert all("as annotate wrote them" in text for text in done.err.split("warning:")[1:]), done.err


def test_the_readmes_commands_give_the_right_terms(workplace, cli, unseen):
    Path("train.csv").write_text("image,terms\n" + save(make_mosaics(120), "images/m"))  # as in the demo
    lines = [line for block in blocks(PAGES[0], "sh") for line in block.splitlines()]
    commands = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("torchmil ")]
    results = {command[0]: cli(*command) for command in commands}
    assert {name: result.status for name, result in results.items()} == {
        "fit": 0,
        "evaluate": 0,
        "annotate": 0,
    }
    assert "trained on" not in results["evaluate"].err
    # Guessing gives a MAP of about 0.4, and gets about 0.6 of the marks right.
    assert float(results["evaluate"].out.split("\nMAP")[1].split()[0]) > 0.85
    truth = Labels.from_terms(unseen.terms)
    assert (read_labels("predictions.csv").matrix_for(truth.terms) == truth.matrix).mean() > 0.85
    assert len(list((workplace / "overlays").iterdir())) == 12


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_has_every_flag_and_each_function_of_the_methods_exists():
    offered = {flag for options in flags().values() for flag in options if flag.startswith("--")}
    assert offered - set(re.findall(r"--[\w-]+", manual_reference.commands())) == {"--version"}
    methods = (ROOT / "docs" / "methods.md").read_text(encoding="utf-8")
    names = re.findall(r"`(\w+(?:\.\w+)+)`", methods.partition("## Regions")[0])
    assert len(names) > 8 and all(callable(pkgutil.resolve_name(f"torchmil.{name}")) for name in names)


@pytest.fixture(scope="module")
def kernel():
    """One for all the notebooks, so that torch is imported once."""
    manager = KernelManager()
    manager.start_kernel(env=os.environ | {"HF_HUB_OFFLINE": "1"})
    yield manager
    manager.shutdown_kernel(now=True)


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem)
def test_notebooks_run_offline_and_draw(path, kernel, tmp_path):
    notebook = nbformat.read(path, 4)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(f"%cd {tmp_path}\n{SHORT_TRAINING}\n%reset -f"))
    client = NotebookClient(notebook, km=kernel, timeout=300)
    client.execute()
    client.kc.stop_channels()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert sum("image/png" in output.get("data", ()) for output in outputs) >= 2


def test_the_learner_and_the_kind_of_input_in_the_notes_on_development_work(tmp_path, monkeypatch):
    names = vars(base) | vars(feature_files) | {"F": torch.nn.functional, "bag_mean": bag_mean}
    for code in blocks(ROOT / "docs" / "development.md", "python"):
        exec(code, names)
    monkeypatch.setattr(opening, "_KINDS", (*opening._KINDS, names["NumpyArchive"]))
    bags, y = planted(60, terms=1)
    np.savez(tmp_path / "bags.npz", *bags)
    terms = [["marked"] * int(mark) for mark in y[:, 0]]
    annotator = Annotator(learner=names["MeanDifference"](), device="cpu").fit(tmp_path / "bags.npz", terms)
    assert annotator.score(tmp_path / "bags.npz", terms) > 0.9


def test_a_kind_of_input_may_hold_its_pictures_in_one_file(tmp_path, monkeypatch, cli, model, mosaics):
    class Archive(Images):
        @staticmethod
        def recognises(path):
            return path.suffix == ".npz"

        def __init__(self, path):
            with np.load(path) as archive:
                super().__init__(list(archive.values()), list(archive), path)

    monkeypatch.setattr(opening, "_KINDS", (*opening._KINDS, Archive))
    monkeypatch.chdir(tmp_path)
    np.savez("pictures.npz", a=mosaics.images[0], b=mosaics.images[1])
    assert cli("annotate", model, "pictures.npz", "--overlays", "overlays").status == 0
    assert sorted(path.name for path in Path("overlays").iterdir()) == ["a.png", "b.png"]
    assert cli("extract", "pictures.npz", "--features", "dwt", "--out", "bags").status == 0
    assert cli("annotate", model, "bags", "--overlays", "of_bags").status == 0
