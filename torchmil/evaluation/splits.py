"""The folds of a comparison: drawn at random, or given by name as CLAM, HIPT and TRIDENT publish them."""

import re
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from torchmil.core.errors import InputError, listing
from torchmil.core.folds import assign_folds, encode_groups, split_rows
from torchmil.inputs.base import Inputs, Labelled
from torchmil.io.folders import fitting_files
from torchmil.io.labels.headers import is_patient_header
from torchmil.io.tables import header_key, read_rows
from torchmil.tasks import Task

# Read folds as CLAM, HIPT and TRIDENT's benchmarks publish them.

_ROLES = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_ROLES |= dict.fromkeys(("val", "valid", "validation"), "val")
_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx")


class NamedSplit(NamedTuple):
    """One fold: where it came from, and the names of the slides or patients on each side."""

    where: str
    train: list[str]
    test: list[str]


def read_splits(path: Path) -> list[NamedSplit]:
    """The folds in a table, or in a folder of tables.

    A fold is scored on its ``test`` names, or on ``val`` if it has none. It trains on ``train`` alone.
    """
    if not path.exists():
        raise InputError(f"{path}: no such file or folder for `splits`")
    files = split_files(path)
    if not files:
        raise InputError(f"{path}: holds no tables for `splits`, such as splits_0.csv")
    return [_split(where, roles) for file in files for where, roles in _read_file(file).items()]


def split_files(folder: Path) -> list[Path]:
    """A table, or a folder's tables by their numbers. CLAM writes each fold twice, and a table of counts."""
    if not folder.is_dir():
        return [folder]
    files = [path for path in folder.iterdir() if path.suffix.lower() in _SUFFIXES and path.name[0] != "."]
    repeats = {f"{path.stem}_bool" for path in files}
    kept = [path for path in files if path.stem not in repeats and not path.stem.endswith("_descriptor")]
    return sorted(kept, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(9), path.name))


def _read_file(path: Path) -> dict[str, dict[str, list[str]]]:
    """For each of its folds, the names that have each role."""
    header, *body = [row.cells for row in read_rows(path)] or [[]]
    columns = [[row[i] if i < len(row) else "" for row in body] for i in range(len(header))]
    by_role = {_ROLES[key]: cells for key, cells in zip(map(header_key, header), columns) if key in _ROLES}
    if "train" in by_role:
        marked = {cell.casefold() for cells in by_role.values() for cell in cells} <= {"true", "false", ""}
        return {str(path): {role: _names(cells, columns[0], marked) for role, cells in by_role.items()}}
    roles = [[_ROLES.get(cell.casefold(), cell) for cell in cells] for cells in columns]
    folds = [i for i, cells in enumerate(roles) if "train" in cells and set(cells) <= {*_ROLES, ""}]
    others = [i for i, cell in enumerate(header) if i not in folds and header_key(cell)]
    if not folds or not others:
        raise InputError(
            f"{path}: has the columns {listing(header)}; `splits` needs the columns train and test or val, "
            "or else a column of names and, for each fold, one that says train, val or test"
        )
    names = columns[next((i for i in others if "slide" in header_key(header[i])), others[0])]
    return {
        f"{path}, {header[i]!r}": {
            role: [name for name, cell in zip(names, roles[i]) if cell == role] for role in set(roles[i])
        }
        for i in folds
    }


def _names(cells: list[str], index: list[str], marked: bool) -> list[str]:
    if marked:
        return [name for name, cell in zip(index, cells) if cell.casefold() == "true"]
    return list(filter(None, cells))


def _split(where: str, roles: dict[str, list[str]]) -> NamedSplit:
    test = roles.get("test") or roles.get("val")
    if not roles["train"] or not test:
        raise InputError(f"{where}: a fold needs names under train, and under test or val")
    return NamedSplit(where, roles["train"], test)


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
