"""The main job against the last release, which is taken from the git history, and the cost of compiling."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from bench import datasets
from bench.accuracy import DINO
from bench.tables import duration, heading, row
from bench.timing import Clock
from torchmil import Annotator

ROOT = Path(__file__).parents[2]
LAST_RELEASE = "531d1e3"
_STAGES = {
    "annotate": "JPEG to terms, with the same model",
    "default": "JPEG to terms, each with its own default model",
    "fit": "`Annotator().fit` on all of MSRC's training split",
    "cut": "`NCut()`",
    "classic": '"classic" features',
}


def _start(source: Path, model: Path, clock: Clock) -> subprocess.Popen[str]:
    arguments = Path(__file__).with_name("worker.py"), datasets.folder("corel1000"), model, str(clock.device)
    environment = os.environ | {"PYTHONPATH": str(source)}
    worker = subprocess.Popen(
        [sys.executable, *arguments],
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    worker.stdout.readline()
    return worker


def _seconds(worker: subprocess.Popen[str], stage: str) -> float:
    print(stage, file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def _compiling(model: Path, scratch: Path, clock: Clock) -> float:
    """How much longer a command takes the first time, with empty caches, than the second."""
    images = sorted((datasets.folder("corel1000") / "images").iterdir())[:8]
    command = [sys.executable, "-m", "torchmil", "annotate", model, *images, "--device", str(clock.device)]
    environment = os.environ | dict.fromkeys(("NUMBA_CACHE_DIR", "TRITON_CACHE_DIR"), str(scratch / "cache"))
    first, second = (
        clock.once(lambda: subprocess.run(command, env=environment, check=True, capture_output=True))
        for _ in range(2)
    )
    return first - second


def release(clock: Clock) -> None:
    """The main job against the last release, the two taking turns."""
    heading("Against the last release, per image", "Stage", "Now", LAST_RELEASE, "Ratio")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        subprocess.run(
            ["git", "archive", "-o", scratch / "old.zip", LAST_RELEASE, "torchmil"], cwd=ROOT, check=True
        )
        shutil.unpack_archive(scratch / "old.zip", scratch / "old")
        model = scratch / "model.safetensors"
        with _start(scratch / "old", model, clock) as old, _start(ROOT, model, clock) as new:
            for stage, title in _STAGES.items():
                turns = [
                    [_seconds(worker, stage) for worker in (new, old)]
                    for _ in range(1 if stage == "fit" else 3)
                ]
                ours, theirs = map(statistics.median, zip(*turns))
                row(title, duration(ours), duration(theirs), f"{theirs / ours:.1f}x")
        row("Compiling the kernels, once", duration(_compiling(model, scratch, clock)), "", "")


def mask_cost(clock: Clock) -> None:
    """What masks add to annotating, with no download and with a backbone."""
    heading("Masks, per image", "Data", "Features", "Terms", "Terms and masks", "Ratio")
    runs = [(name, "classic") for name in ("skin", "glands", "lung_he", "msrc")] + [("msrc", DINO)]
    for name, features in runs:
        terms, masks = _terms_and_masks(name, features, clock)
        row(name, features, duration(terms), duration(masks), f"{masks / terms:.2f}")


def _terms_and_masks(name: str, features: str, clock: Clock) -> tuple[float, float]:
    """Seconds for each test image, without its mask and with it."""
    images = datasets.folder(name) / "images"
    training = datasets.labels(name, "train")
    paths = datasets.labels(name, "test").paths_in(images)[::4]
    if features == DINO:
        training = training.select(range(0, len(training), 6))
        paths = paths[::4]
    annotator = Annotator(features=features, device=clock.device).fit(images, training)
    terms = clock.median(lambda: annotator.annotate(paths), 3)
    masks = clock.median(lambda: [result.mask for result in annotator.annotate(paths)], 3)
    return terms / len(paths), masks / len(paths)
