"""How often slides and feature files are flagged as unfamiliar, rightly and wrongly."""

import csv
from pathlib import Path

import numpy as np
from skimage import data
from sklearn.model_selection import GroupKFold

from bench import datasets
from bench.datasets import Extractions
from bench.slide_accuracy import COUNTS, compose
from bench.tables import heading, row
from torchmil import Annotator, Bags, LinearProbe, Tiling
from torchmil.slides.composed import write_pyramid

_ORGANS = {"lung": ("LUAD", "LUSC"), "kidney": ("KIRC", "KIRP", "KICH")}
_LEAST_SLIDES = 20  # of a hospital, for its own rate to mean something


def _flags(annotator: Annotator, inputs: Bags | Path | list[Path]) -> np.ndarray:
    return np.array([result.unfamiliar for result in annotator.annotate(inputs)])


def _new_hospitals(work: Extractions) -> None:
    root = datasets.folder("tcga")
    with (root / "slides.csv").open() as file:
        rows = list(csv.DictReader(file))
    bags = Bags([np.load(root / "features" / f"{each['slide']}.npy").astype(np.float32) for each in rows])
    cancers, sites, patients = (
        np.array([each[key] for each in rows]) for key in ("cancer", "site", "patient")
    )
    heading("Flagged in tcga", "Trained on", "New hospitals", "The worst of those", "Other organs")
    for organ, kinds in _ORGANS.items():
        own = np.flatnonzero(np.isin(cancers, kinds))
        others = np.flatnonzero(~np.isin(cancers, kinds))[::5]
        flagged = np.zeros(len(rows), bool)
        foreign = []
        for train, test in GroupKFold(5).split(own, groups=sites[own]):
            annotator = Annotator(learner=LinearProbe(), device=work.device)
            annotator.fit(bags[own[train]], cancers[own[train]].tolist(), groups=patients[own[train]])
            flagged[own[test]] = _flags(annotator, bags[own[test]])
            foreign.append(_flags(annotator, bags[others]).mean())
        by_site = [flagged[own][sites[own] == site] for site in np.unique(sites[own])]
        worst = max(flags.mean() for flags in by_site if len(flags) >= _LEAST_SLIDES)
        row(organ, *(f"{share:.1%}" for share in (flagged[own].mean(), worst, np.mean(foreign))))


def _other_pictures(work: Extractions) -> None:
    train, test, shifted = (compose(work.cache, "lung_he", split) for split in COUNTS)
    annotator = Annotator(tiling=Tiling(), mask_steps=0, device=work.device)
    annotator.fit(train, [["tumour"] * (i % 2) for i in range(COUNTS["train"])])
    photographs = [work.cache / f"{name}.tif" for name in ("astronaut", "coffee", "chelsea", "rocket")]
    for path in photographs:
        write_pyramid(path, getattr(data, path.stem)(), 1.5, enlarge=3)
    heading("Flagged by a model of composed lung slides", "Inputs", "Flagged")
    for name, inputs in {
        "The test slides": test,
        "The same with another stain": shifted,
        "Photographs saved as slides": photographs,
        "A fluorescence scan": [datasets.folder("slides") / "fluorescence.ndpi"],
    }.items():
        flags = _flags(annotator, inputs)
        row(name, f"{flags.sum()} of {len(flags)}")


def familiarity(work: Extractions, repeats: int | None) -> None:
    """Unfamiliar slides: false alarms at new hospitals in tcga, and pictures that are no H&E."""
    _new_hospitals(work)
    _other_pictures(work)
