"""The folds of a comparison: drawn at random, or given by name."""

import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from torchmil.errors import InputError, listing
from torchmil.io.folders import fitting_files
from torchmil.io.labels.headers import is_patient_header
from torchmil.io.splits import NamedSplit, read_splits
from torchmil.runtime.folds import assign_folds, encode_groups, split_rows
from torchmil.sources import Inputs, Labelled
from torchmil.tasks import Task


class Split(NamedTuple):
    """What messages call a fold, and its rising rows among the labelled inputs."""

    name: str
    train: np.ndarray
    test: np.ndarray


def make_splits(
    inputs: Inputs, labelled: Labelled, task: Task, folds: int, given: Any, seed: int
) -> list[Split]:
    """Checked folds. ``given`` is None, or a path, or pairs of names to train on and to score."""
    y = task.truth(labelled.labels, labelled.labels.terms)
    if given is None:
        fold_of = assign_folds(task.strata(y), encode_groups(labelled.groups, len(y)), folds, seed)
        splits = [Split(f"fold {i}", *rows) for i, rows in enumerate(split_rows(fold_of))]
    else:
        splits = _by_name(inputs, labelled, _named(given))
    for split in splits:
        task.check_fold(y[split.test], f"the held-out part of {split.name}")
        task.check_fold(y[split.train], f"the training part of {split.name}")
    return splits


def _named(given: Any) -> list[NamedSplit]:
    if isinstance(given, str | Path):
        return read_splits(Path(given))
    pairs = [(list(train), list(test)) for train, test in given]
    if not pairs or not all(isinstance(name, str) for train, test in pairs for name in train + test):
        raise InputError("splits must be a path, or pairs of lists of names: to train on, and to score")
    return [NamedSplit(f"split {i}", *pair) for i, pair in enumerate(pairs)]


def _by_name(inputs: Inputs, labelled: Labelled, named: list[NamedSplit]) -> list[Split]:
    names = list(dict.fromkeys(name for each in named for name in each.train + each.test))
    rows_of = _rows_of(names, inputs, labelled)
    splits = []
    for each in named:
        train, test = (np.unique([row for name in side for row in rows_of[name]]) for side in each[1:])
        if not len(train) or not len(test):
            raise InputError(
                f"{each.where}: no labelled input fits {listing(each.test if len(train) else each.train, 3)}"
                "; `splits` must name the files, or the patients in a column of the labels"
            )
        if len(both := np.intersect1d(train, test)):
            shared = listing((labelled.labels.images[row] for row in both), 3)
            raise InputError(f"{each.where}: has {shared} both in training and among those to score")
        splits.append(Split(each.where, train, test))
    _warn_of_gaps(labelled, splits, [name for name in names if not rows_of[name]])
    return splits if labelled.groups is None else _with_whole_groups(splits, labelled.groups)


def _with_whole_groups(splits: list[Split], groups: np.ndarray) -> list[Split]:
    """The same folds, without training on a group or patient that the fold scores."""
    whole = [
        each._replace(train=each.train[~np.isin(groups[each.train], groups[each.test])]) for each in splits
    ]
    for split in whole:
        if not len(split.train):
            raise InputError(f"{split.name}: all its training groups or patients are among those to score")
    shared = {name for split in splits for name in np.intersect1d(groups[split.train], groups[split.test])}
    if shared:
        warnings.warn(
            f"`splits` has {len(shared)} groups or patients on both sides of a fold, such as "
            f"{listing(sorted(shared), 3)}; that fold scores them, and does not train on them",
            stacklevel=2,
        )
    return whole


def _rows_of(names: list[str], inputs: Inputs, labelled: Labelled) -> dict[str, list[int]]:
    """The rows that each name stands for, as a file, an input or a patient: whichever fits the most."""
    files = [(row, name) for row, i in enumerate(labelled.positions) for name in inputs.part_names(i)]
    patients = [values for header, values in labelled.labels.columns.items() if is_patient_header(header)]
    groups = [] if labelled.groups is None else [labelled.groups.tolist()]
    readings = []
    for pairs in (files, *(list(enumerate(ids)) for ids in (labelled.labels.images, *patients, *groups))):
        fits = fitting_files(names, [name for _, name in pairs])
        readings.append({name: [pairs[i][0] for i in found] for name, found in zip(names, fits)})
    return max(readings, key=lambda reading: sum(map(bool, reading.values())))


def _warn_of_gaps(labelled: Labelled, splits: list[Split], absent: list[str]) -> None:
    if absent:
        warnings.warn(
            f"`splits` names {len(absent)} that are not among the labelled inputs: "
            f"{listing(absent, 2)}; the folds go without them",
            stacklevel=2,
        )
    used = np.concatenate([rows for split in splits for rows in (split.train, split.test)])
    if len(unused := np.setdiff1d(np.arange(len(labelled.positions)), used)):
        names = listing((labelled.labels.images[row] for row in unused), 2)
        warnings.warn(f"`splits` leaves out {len(unused)} of the labelled inputs: {names}", stacklevel=2)
