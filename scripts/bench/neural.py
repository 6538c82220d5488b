"""The neural learners beside those of the unrelated torchmil on PyPI.

TORCHMIL_PEER names the Python of an environment that has that package, and not this one.
"""

import math
import os
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.model_selection import StratifiedKFold
from torch import Tensor

import torchmil
from bench import datasets
from bench.tables import heading, row
from bench.timing import Clock
from torchmil import Bags
from torchmil.io import read_bags

NAMES = ("AttentionMIL", "CLAM", "TransMIL")
Split = tuple[Bags, np.ndarray, Bags, np.ndarray]


def _peer(jobs: list[dict[str, Any]]) -> list[tuple[Tensor, float]]:
    if not (python := os.environ.get("TORCHMIL_PEER")):
        sys.exit("This part needs PyPI's torchmil: set TORCHMIL_PEER (see docs/accuracy.md)")
    with tempfile.TemporaryDirectory() as scratch:
        torch.save(jobs, Path(scratch, "jobs.pt"))
        worker = Path(__file__).with_name("neural_peer.py").resolve()
        subprocess.run([python, "-P", str(worker), "jobs.pt", "results.pt"], cwd=scratch, check=True)
        return torch.load(Path(scratch, "results.pt"))


def _job(name: str, split: Split, batch: int, epochs: int, seed: int) -> dict[str, Any]:
    """Standardised bags, and our optimiser's settings, with a lower rate for single bags."""
    train, y, test, _ = split
    centre, spread = train.instances.mean(0), train.instances.std(0).clamp_min(1e-6)
    varies = spread > 1e-6
    first, second = ([((bag - centre) / spread * varies).float() for bag in bags] for bags in (train, test))
    settings = {"batch": batch, "epochs": epochs, "rate": 3e-4 if batch == 1 else 2e-3, "seed": seed}
    return {"name": name, "train": first, "y": torch.tensor(y).float(), "test": second, **settings}


def composed_slides(count: int, side: int, width: int, seed: int) -> tuple[Bags, np.ndarray]:
    """Square grids of tiles, of eight tissue types. Every other has a patch, 2% of it, of a ninth."""
    types = 4 / width**0.5 * torch.randn(9, width, generator=torch.Generator().manual_seed(0))
    generator, y, bags = torch.Generator().manual_seed(seed), np.arange(count) % 2, []
    coords = torch.cartesian_prod(torch.arange(side), torch.arange(side))
    for positive in y:
        kinds = torch.rand(8, generator=generator).multinomial(side**2, True, generator=generator)
        distances = (coords - side * torch.rand(2, generator=generator)).norm(dim=1)
        kinds[distances.argsort()[: positive * side**2 // 50]] = 8
        bags.append(types[kinds] + torch.randn(side**2, width, generator=generator))
    return Bags(bags, coords=[224 * coords] * count), y


def _splits(file: str, seed: int) -> list[Split]:
    bags, labels, _ = read_bags(datasets.folder("bags") / file)
    assert labels is not None
    y = labels[:, 0].astype(int)
    folds = StratifiedKFold(5, shuffle=True, random_state=seed).split(y, y)
    return [(bags[train], y[train], bags[test], y[test]) for train, test in folds]


def _mean_and_error(values: Any) -> str:
    return f"{100 * np.mean(values):.1f} ± {100 * np.std(values, ddof=1) / len(values) ** 0.5:.1f}"


def neural(extractions: datasets.Extractions, repeats: int | None) -> None:
    """The neural learners' accuracy, beside PyPI's torchmil (needs TORCHMIL_PEER)."""
    runs = range(repeats or 1)
    sets = {
        "MUSK1": [split for run in runs for split in _splits("musk1.arff", run)],
        "Elephant": [split for run in runs for split in _splits("elephant.mat", run)],
        "composed slides": [
            (*composed_slides(96, 16, 32, 1 + run), *composed_slides(100, 16, 32, 1000 + run))
            for run in range(2 * len(runs))
        ],
    }
    heading(
        "Accuracy in %, ± its standard error over the splits", "Data", "Learner", "Ours", "Theirs", "Gain"
    )
    jobs = []
    for splits, name in product(sets.values(), NAMES):
        # Their TransMIL takes no mask, so it gets one bag per step. The others get our 200 steps or more.
        passes = max(30, math.ceil(200 / math.ceil(len(splits[0][0]) / 32)))
        batch, passes = (1, 6) if name == "TransMIL" else (32, passes)
        jobs += [_job(name, split, batch, passes, seed) for seed, split in enumerate(splits)]
    results = iter(_peer(jobs))
    for data, splits in sets.items():
        for name in NAMES:
            found = [next(results) for _ in splits]
            theirs = [np.mean((p.numpy() > 0.5) == split[3]) for (p, _), split in zip(found, splits)]
            ours = [
                getattr(torchmil, name)(seed=seed, device=extractions.device)
                .fit(*split[:2])
                .score(*split[2:])
                for seed, split in enumerate(splits)
            ]
            row(data, f"`{name}`", *map(_mean_and_error, (ours, theirs, np.subtract(ours, theirs))))


def _our_epoch(name: str, bags: Bags, y: np.ndarray, **settings: Any) -> float:
    """CPU seconds per epoch, in the quickest stretch between two entries of the history."""
    marks = []

    def note(entry: dict[str, float]) -> bool:
        marks.append((time.process_time(), entry["epoch"]))
        return len(marks) == 4

    getattr(torchmil, name)(device="cpu", **settings).fit(bags, y, callback=note)
    seconds, passes = np.diff(marks, axis=0).T
    return float((seconds / passes).min())


def epochs(clock: Clock) -> None:
    """CPU time of the neural learners' epochs, beside PyPI's torchmil (needs TORCHMIL_PEER)."""
    sets = {
        "MUSK1": _splits("musk1.arff", 0)[0][:2],
        "Elephant": _splits("elephant.mat", 0)[0][:2],
        "10 slides of 4,900 x 1,024": composed_slides(10, 70, 1024, 1),
    }
    columns = ("Ours", "Ours, whole bags", "Theirs, 1 bag a step", "Theirs, 32 padded")
    heading("CPU milliseconds per epoch", "Data", "Learner", *columns)
    for data, (bags, y) in sets.items():
        for name in NAMES:
            large = bags.host_sizes.max() > 1024
            batches = (1,) if large or name == "TransMIL" else (1, 32)
            found = _peer([_job(name, (bags, y, bags[:1], y[:1]), batch, 4, 0) for batch in batches])
            seconds = [
                _our_epoch(name, bags, y),
                _our_epoch(name, bags, y, max_instances=None) if large else None,
                *(each for _, each in found),
                None,
            ]
            row(data, f"`{name}`", *("" if each is None else f"{1000 * each:.1f}" for each in seconds[:4]))
