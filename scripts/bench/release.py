"""The main job against the last release, which is taken from the git history, and the cost of compiling."""

import compileall
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

from bench import datasets, tcga
from bench.tables import duration, heading, row
from bench.timing import Clock

ROOT = Path(__file__).parents[2]
LAST_RELEASE = "3003eb5"
_STAGES = {
    "gpmil": "`GPMIL().fit` on 785 lung slides",
    "ensemble": "`Ensemble().fit` on the same",
    "terms": "A JPEG of COREL to terms",
    "masks": "A JPEG of COREL to terms and masks",
    "cut": "`NCut()`",
    "classic": '"classic" features',
    "fit msrc": "`Annotator().fit` on MSRC's training split",
    "masks msrc": "An image of MSRC to terms and masks",
    "fit skin": "`Annotator().fit` on the skin's training split",
    "masks skin": "An image of the skin to terms and masks",
}


def _start(source: Path, scratch: Path, clock: Clock) -> subprocess.Popen[str]:
    arguments = (
        Path(__file__).with_name("worker.py"),
        datasets.folder("msrc").parent,
        scratch,
        str(clock.device),
    )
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


def _measures(worker: subprocess.Popen[str], stage: str) -> list[float]:
    print(stage, file=worker.stdin, flush=True)
    return list(map(float, worker.stdout.readline().split()))


def _save_lung(path: Path) -> None:
    """785 slides to fit on, and the other 173 to score."""
    bags, labels = tcga.subtype_cohort("lung")
    parts = np.split(np.random.default_rng(0).permutation(len(bags)), [785])
    torch.save([(list(bags[part]), torch.tensor(labels.matrix[part].argmax(1))) for part in parts], path)


def _process(clock: Clock, source: Path, *arguments: object, **variables: str) -> float:
    environment = os.environ | {"PYTHONPATH": str(source)} | variables
    command = [sys.executable, "-P", *map(str, arguments)]
    return clock.once(lambda: subprocess.run(command, env=environment, check=True, capture_output=True))


def _whole_processes(scratch: Path, clock: Clock) -> None:
    image = min((datasets.folder("corel1000") / "images").iterdir())
    for source in (ROOT, scratch / "old"):  # as installing does
        compileall.compile_dir(source / "torchmil", quiet=1)

    def annotate(source: Path, model: str, **variables: str) -> float:
        arguments = "annotate", scratch / f"{model}.safetensors", image, "--device", clock.device
        return _process(clock, source, "-m", "torchmil", *arguments, **variables)

    turns = [
        [annotate(ROOT, "new"), annotate(scratch / "old", "old"), _process(clock, ROOT, "-c", "import torch")]
        for _ in range(5)
    ]
    ours, theirs, importing = np.median(turns, 0)
    row(
        "`annotate` on one image, the whole process",
        duration(ours),
        duration(theirs),
        f"{theirs / ours:.1f}x",
    )
    row("Importing torch, which is part of that", duration(importing), "", "")
    caches = dict.fromkeys(("NUMBA_CACHE_DIR", "TRITON_CACHE_DIR"), str(scratch / "cache"))
    row("Compiling the kernels, once", duration(annotate(ROOT, "new", **caches) - ours), "", "")


def release(clock: Clock) -> None:
    """The main jobs against the last release, the two taking turns, each with its own defaults."""
    heading("Against the last release", "Job", "Now", LAST_RELEASE, "Ratio")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        subprocess.run(
            ["git", "archive", "-o", scratch / "old.zip", LAST_RELEASE, "torchmil"], cwd=ROOT, check=True
        )
        shutil.unpack_archive(scratch / "old.zip", scratch / "old")
        _save_lung(scratch / "lung.pt")
        with _start(scratch / "old", scratch, clock) as old, _start(ROOT, scratch, clock) as new:
            for stage, title in _STAGES.items():
                turns = [
                    [_measures(worker, stage) for worker in (new, old)]
                    for _ in range(1 if stage.startswith("fit") else 3)
                ]
                ours, theirs = np.median(turns, 0)
                row(title, _cell(*ours), _cell(*theirs), f"{theirs[0] / ours[0]:.1f}x")
        _whole_processes(scratch, clock)


def _cell(seconds: float, roc_auc: float | None = None) -> str:
    return duration(seconds) + ("" if roc_auc is None else f", ROC AUC {roc_auc:.3f}")
