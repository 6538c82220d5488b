"""Whole jobs against their alternatives: start-up, fitting, and the approximate search."""

import copy
import subprocess
import sys
import tempfile
from functools import partial

import numpy as np
import torch

from bench import datasets
from bench.tables import duration, heading, row
from bench.timing import Clock
from torchmil import GPMIL, Bags, CitationKNN, Ensemble, NCut, RegionFeatures
from torchmil.core.errors import reraise
from torchmil.extraction.extractor import Extractor
from torchmil.inputs.opening import as_inputs
from torchmil.io import read_image


def _compare(name: str, ours: float, other: str, theirs: float) -> None:
    row(name, duration(ours), other, duration(theirs), f"{theirs / ours:.1f}x")


def _python(*arguments: str) -> None:
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)


def _start_up(clock: Clock) -> None:
    row("`torchmil --help`", duration(clock.median(partial(_python, "-m", "torchmil", "--help"))), "", "", "")
    with tempfile.TemporaryDirectory() as out:
        demo = partial(_python, "-m", "torchmil", "demo", "--out", out, "--device", str(clock.device))
        row("`torchmil demo`", duration(clock.once(demo)), "", "", "")


def _fitting(clock: Clock) -> None:
    inputs = as_inputs(datasets.folder("msrc") / "images")
    positions, labels, _ = inputs.pair(datasets.labels("msrc", "train"))
    extractor = Extractor(NCut(), "classic", 384).place(clock.device, None)
    extract = partial(inputs.through(extractor, False).gather, positions, reraise)
    bags, y = extract().bags, labels.matrix
    _compare(
        "`Ensemble().fit`, msrc",
        clock.median(lambda: Ensemble().fit(bags, y)),
        "extracting",
        clock.median(extract),
    )
    together = clock.median(lambda: GPMIL().fit(bags, y))
    apart = clock.once(lambda: [GPMIL().fit(bags, term[:, None]) for term in y.T])
    _compare("`GPMIL().fit`, msrc", together, "its 21 terms one at a time", apart)


def _crop_bags(split: str, count: int, device: torch.device) -> tuple[Bags, np.ndarray]:
    """Real bags in any number: "dwt" of random crops of COREL's photographs, at half size."""
    rng, labels = np.random.default_rng(0), datasets.labels("corel1000", split)
    photographs = [
        read_image(datasets.folder("corel1000") / "images" / name)[:, ::2, ::2] for name in labels.images
    ]
    chosen = rng.integers(len(photographs), size=count)
    cut, describe, parts = NCut(superpixels=64), RegionFeatures("dwt"), []
    for batch in np.array_split(chosen, count // 100):
        corners = [[rng.integers(side - 63) for side in photographs[i].shape[1:]] for i in batch]
        crops = torch.stack(
            [photographs[i][:, y : y + 64, x : x + 64] for i, (y, x) in zip(batch, corners)]
        ).to(device)
        parts.append(describe(crops, cut(crops)))
    return Bags.cat(parts), labels.matrix[chosen]


def _locality(clock: Clock) -> None:
    bags, y = _crop_bags("train", 20_000, clock.device)
    queries, _ = _crop_bags("test", 1000, clock.device)
    local = CitationKNN(locality=True).fit(bags, y)
    exact = copy.copy(local)
    exact.search_ = None
    scaled = [local._scaled(part).whole() for part in (queries, bags)]
    nearest = exact._search(*scaled)[0].topk(10, largest=False).indices
    found, listed = local._search(*scaled)
    recall = ((nearest[..., None] == listed[:, None]) & found[:, None].isfinite()).any(2).float().mean()
    ours, theirs = (clock.median(partial(model.predict_proba, queries)) for model in (local, exact))
    _compare(
        f"Locality matrix: 1,000 queries, 20,000 bags; finds {recall:.1%} of the 10 nearest",
        ours,
        "exact search",
        theirs,
    )


def jobs(clock: Clock) -> None:
    """Start-up, fitting and the locality matrix."""
    heading("Whole jobs", "Job", "Ours", "Against", "Its time", "Ratio")
    for part in (_start_up, _fitting, _locality):
        part(clock)
