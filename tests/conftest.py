"""Fixtures that several folders of tests share."""

import csv
import shutil
import socket
import subprocess
import sys
from typing import NamedTuple

import pytest
from PIL import Image

from torchmil import Annotator, CitationKNN
from torchmil.cli import main
from torchmil.demo import make_mosaics


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys, device):
    """Run the command line in this process."""

    def run(*arguments):
        capsys.readouterr()
        status = 0
        try:
            placed = () if arguments[0] in ("preview", "export") else ("--device", str(device))
            main([str(arguments[0]), *placed, *map(str, arguments[1:])])
        except SystemExit as stop:
            status = stop.code
        return Result(status, *capsys.readouterr())

    return run


@pytest.fixture
def torchrun():
    """Run a script or a module on two ranks, and return its stdout."""

    def run(*arguments):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
        command = [*launcher, *address, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if program is None:
        pytest.skip("no Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def visit(browser):
    """Open a report. The test fails if a script does, or if the page asks the network for anything."""
    page = browser.new_page(viewport={"width": 1280, "height": 800})
    page.set_default_timeout(20_000)
    problems = []
    page.on("pageerror", problems.append)
    page.on("requestfailed", lambda sent: "ABORTED" in sent.failure or problems.append(sent.url))
    page.on("request", lambda sent: sent.url.startswith(("data:", "file:")) or problems.append(sent.url))

    def go(path, view=""):
        page.goto(path.as_uri() + view)
        return page

    yield go
    assert not problems and page.evaluate("window.hit") is None
    page.close()


@pytest.fixture(scope="session")
def mosaics():
    return make_mosaics(30)


@pytest.fixture(scope="session")
def folder(tmp_path_factory, mosaics):
    """images/, masks/, labels.csv with a patient column, and values.csv. Not to be changed."""
    root = tmp_path_factory.mktemp("mosaics")
    (root / "images").mkdir()
    (root / "masks").mkdir()
    rows = [("image", "terms", "patient")]
    for i, (image, terms, mask) in enumerate(zip(*mosaics)):
        Image.fromarray(image[::2, ::2]).save(root / "images" / f"m{i:02}.png")
        Image.fromarray(mask[::2, ::2].astype("uint8") + 1).save(root / "masks" / f"m{i:02}.png")
        rows.append((f"m{i:02}.png", ";".join(terms), f"p{i // 3}"))
    with (root / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    names = sorted({term for terms in mosaics.terms for term in terms})
    (root / "values.csv").write_text(
        "value,term\n" + "".join(f"{i},{name}\n" for i, name in enumerate(names, 1))
    )
    return root


@pytest.fixture(scope="session")
def annotator(folder, mosaics, device):
    return Annotator(features="dwt", learner=CitationKNN(), device=device).fit(
        folder / "images", mosaics.terms
    )


@pytest.fixture(scope="session")
def model(annotator, folder):
    annotator.save(folder / "model.safetensors")
    return folder / "model.safetensors"
