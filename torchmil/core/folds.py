"""Folds that keep groups whole."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from torchmil.core.devices import to_numpy
from torchmil.core.errors import InputError


def encode_groups(groups: ArrayLike | None, count: int) -> np.ndarray | None:
    """Group names as numbers from 0."""
    if groups is None:
        return None
    values = to_numpy(groups)
    if values.shape != (count,):
        raise InputError(f"groups must have one entry for each of the {count} bags, got shape {values.shape}")
    return np.unique(values.astype(str), return_inverse=True)[1]


def calibration_folds(y: np.ndarray, groups: np.ndarray | None, seed: int, folds: int = 3) -> np.ndarray:
    """`assign_folds`, for held-out predictions that a model cannot do without."""
    if groups is not None and groups.max() == 0:
        raise InputError("all bags are in one group, so none can be held out to calibrate on")
    return assign_folds(y, groups, folds, seed)


def split_rows(folds: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each fold in turn, the rows to train on and the rows that it holds out.

    >>> [held.tolist() for _, held in split_rows(np.array([1, 0, 1]))]
    [[1], [0, 2]]
    """
    for fold in np.unique(folds):
        yield np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)


def hidden(y: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The labels with some rows unknown. Unlike selecting the other bags, this copies no instances."""
    rest = y.copy()
    rest[rows] = np.nan
    return rest


def assign_folds(y: np.ndarray, groups: np.ndarray | None, folds: int, seed: int) -> np.ndarray:
    """A fold number per bag that keeps groups together. With fewer groups than folds, each is a fold."""
    return _stratify(y, groups, np.ones(folds), seed)


def held_out_share(y: np.ndarray, groups: np.ndarray | None, share: float, seed: int) -> np.ndarray:
    """Booleans for about that share of the bags, in whole groups, and for at least one group."""
    return _stratify(y, groups, np.array([1 - share, share]), seed) == 1


def _stratify(y: np.ndarray, groups: np.ndarray | None, proportions: np.ndarray, seed: int) -> np.ndarray:
    """Deal out the groups into parts of those proportions, spreading each term, the rarest first.

    scikit-learn's stratified splitters take one class per sample; this is the multi-label kind
    (iterative stratification, Sechidis et al.).
    """
    groups = np.arange(len(y)) if groups is None else groups
    # Both the presence and the absence of a term can be what is rare.
    marks = np.concatenate([y > 0, y <= 0], axis=1).astype(np.float64)
    shares = np.zeros((groups.max() + 1, marks.shape[1]))
    np.add.at(shares, groups, marks / np.maximum(marks.sum(0), 1))
    order = np.random.default_rng(seed).permutation(len(shares))
    order = order[np.argsort(-shares[order].max(1), kind="stable")]
    proportions = proportions[: len(shares)]
    held = np.zeros((len(proportions), marks.shape[1]))
    sizes = np.zeros(len(held))
    fold_of = np.zeros(len(shares), dtype=np.int64)
    for group in order:
        crowding = (held @ shares[group] / proportions).round(12)
        fold = fold_of[group] = np.lexsort((sizes / proportions, crowding))[0]
        held[fold] += shares[group]
        sizes[fold] += 1
    return fold_of[groups]
