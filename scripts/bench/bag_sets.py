"""Every learner on the field's standard bag files."""

from typing import Any

from sklearn.base import clone
from sklearn.model_selection import StratifiedKFold, StratifiedShuffleSplit, cross_val_score

from bench import datasets
from bench.tables import heading, row, spread
from torchmil import OneNormSVM
from torchmil.io import read_bags
from torchmil.learners import LEARNERS

# Accuracy in % on MUSK1, Elephant and COREL 2000. docs/accuracy.md has the sources.
PUBLISHED = {
    "Citation-kNN": ("82.9", "80.9", ""),
    "MILES": ("84.7", "79.5", "68.7"),
    "MInD": ("90.1", "86.8", ""),
    "EMD kernel": ("87.0", "88.3", ""),
    "miGraph": ("88.9", "86.8", "70.5"),
    "MIGraph": ("", "", "72.1"),
    "Diverse Density": ("88.9", "", ""),
    "MI-Boosting": ("87.9", "", ""),
}


def _accuracy(model: Any, file: str, splitters: list[Any]) -> list[float]:
    """Each splitter's scores."""
    bags, y, _ = read_bags(datasets.folder("bags") / file)
    assert y is not None
    classes = y[:, 0].astype(int) if y.shape[1] == 1 else y.argmax(1)
    return [cross_val_score(model, bags, classes, cv=cv, error_score="raise").mean() for cv in splitters]


def _birds(model: Any, seeds: range) -> list[float]:
    (train, y, _), (test, truth, _) = (
        read_bags(datasets.folder("bags") / f"birds_{s}.arff") for s in ("train", "test")
    )
    return [clone(model).set_params(seed=seed).fit(train, y).score(test, truth) for seed in seeds]


def bags(extractions: datasets.Extractions, repeats: int | None) -> None:
    """Every learner on MUSK1, Elephant, COREL 2000 and birds."""
    runs = range(repeats or 3)
    folds = [StratifiedKFold(10, shuffle=True, random_state=run) for run in runs]
    halves = [StratifiedShuffleSplit(1, test_size=0.5, random_state=run) for run in range(repeats or 5)]
    models = {LEARNERS[name].__name__: LEARNERS[name]() for name in LEARNERS}
    models['OneNormSVM(prototypes="all")'] = OneNormSVM(prototypes="all")
    heading("Bag files", "Learner", "MUSK1, %", "Elephant, %", "COREL 2000, %", "birds, MAP")
    for name, model in models.items():
        model.set_params(device=extractions.device)
        splits = halves[:2] if isinstance(model, OneNormSVM) else halves  # its linear programs are slow
        cells = [
            _accuracy(model, *job)
            for job in (("musk1.arff", folds), ("elephant.mat", folds), ("corel2000.mat", splits))
        ]
        row(f"`{name}`", *(spread(cell, percent=True) for cell in cells), spread(_birds(model, runs)))
    for name, figures in PUBLISHED.items():
        row(f"published: {name}", *figures, "")
