"""How often inputs are flagged as unfamiliar, rightly and wrongly."""

import csv
from pathlib import Path

import numpy as np
from skimage import data
from sklearn.model_selection import GroupKFold

from bench import datasets
from bench.cohorts import specimens
from bench.datasets import Extractions
from bench.slide_accuracy import COUNTS, compose
from bench.tables import heading, row
from torchmil import Annotator, Bags, LinearProbe, Tiling
from torchmil.demo import write_pyramid
from torchmil.extraction.segmentation.ncut import default_cut
from torchmil.inputs.opening import as_inputs
from torchmil.io import read_bags

_ORGANS = {"lung": ("LUAD", "LUSC"), "kidney": ("KIRC", "KIRP", "KICH")}
_LEAST_SLIDES = 20  # of a hospital, for its own rate to mean something
_SPLIT_SETS = ("corel1000", "msrc", "lung_he", "skin", "glands", "ultrasound", "defects")
_BAG_FILES = ("musk1.arff", "elephant.mat", "corel2000.mat", "birds_train.arff")


def _flags(annotator: Annotator, inputs: Bags | Path | list[Path]) -> np.ndarray:
    return np.array([result.unfamiliar for result in annotator.annotate(inputs)])


def tcga_slides() -> tuple[Bags, list[dict[str, str]]]:
    root = datasets.folder("tcga")
    with (root / "slides.csv").open() as file:
        rows = list(csv.DictReader(file))
    features = [np.load(root / "features" / f"{each['slide']}.npy").astype(np.float32) for each in rows]
    return Bags(features), rows


def _new_hospitals(work: Extractions) -> None:
    bags, rows = tcga_slides()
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


def _called(train: Bags, test: Bags, groups: np.ndarray | None, work: Extractions) -> np.ndarray:
    """What is familiar does not depend on the labels, so any will do."""
    annotator = Annotator(learner=LinearProbe(), mask_steps=0, device=work.device)
    return ~_flags(annotator.fit(train, [["a"] * (i % 2) for i in range(len(train))], groups=groups), test)


def _called_in_folds(bags: Bags, groups: np.ndarray, work: Extractions) -> np.ndarray:
    folds = GroupKFold(5).split(groups, groups=groups)
    return np.concatenate([_called(bags[train], bags[test], groups[train], work) for train, test in folds])


def calls(work: Extractions, repeats: int | None) -> None:
    """The share of ordinary new inputs that get a call, in every data set."""
    heading("Calls", "Data", "New inputs", "With a call")

    def report(name: str, called: np.ndarray) -> None:
        row(name, len(called), f"{called.mean():.1%}")

    for name in _SPLIT_SETS:
        shards = work.shards(name, "classic", default_cut())
        annotator = Annotator(mask_steps=0, device=work.device).fit(shards, datasets.labels(name, "train"))
        flagged = {result.name: result.unfamiliar for result in annotator.annotate(shards)}
        report(name, ~np.array([flagged[image] for image in datasets.labels(name, "test").images]))
    # These have no test split. Each patient or specimen is held out once, or else each bag.
    bags = read_bags(work.shards("corel5k", "classic", default_cut()))[0]
    report("corel5k", _called_in_folds(bags, np.arange(len(bags)), work))
    for name, split in (("glands", "train"), ("ucsb_breast", "labels")):
        labels = datasets.labels(name, split)
        shards = work.shards(name, "classic", default_cut())
        groups = labels.groups() if name == "glands" else specimens(labels)
        bags = read_bags(shards)[0][as_inputs(shards).pair(labels).positions]
        report(f"{name}, by patient", _called_in_folds(bags, np.array(groups), work))
    bags, rows = tcga_slides()
    report("tcga, by patient", _called_in_folds(bags, np.array([each["patient"] for each in rows]), work))
    for file in _BAG_FILES:
        bags = read_bags(datasets.folder("bags") / file)[0]
        report(file, _called_in_folds(bags, np.arange(len(bags)), work))


def familiarity(work: Extractions, repeats: int | None) -> None:
    """Unfamiliar slides: false alarms at new hospitals in tcga, and pictures that are no H&E."""
    _new_hospitals(work)
    _other_pictures(work)
