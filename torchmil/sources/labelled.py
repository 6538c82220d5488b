"""Join inputs to their labels and their groups."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from torchmil.errors import InputError
from torchmil.io.folders import match_names
from torchmil.io.labels import Labels, read_labels
from torchmil.tasks import as_outcome


class Labelled(NamedTuple):
    """The positions of the inputs that have labels, rising, with their labels and groups in that order."""

    positions: list[int]
    labels: Labels
    groups: np.ndarray | None

    def select(self, rows: Sequence[int] | np.ndarray) -> "Labelled":
        groups = None if self.groups is None else self.groups[rows]
        return Labelled([self.positions[row] for row in rows], self.labels.select(rows), groups)

    def only(self, positions: list[int]) -> "Labelled":
        """Those at the positions that could be read."""
        if not positions:
            raise InputError("there is no labelled input that could be read")
        return self.select(np.searchsorted(self.positions, positions))


def pair(names: list[str], named: bool, where: object, terms: Any, groups: Any, task: str) -> Labelled:
    """As `Inputs.pair`, for the inputs of those names."""
    labels = as_labels(terms, task)
    table = labels.path or "the labels"
    groups = labels.groups(groups)
    if named and labels.named and labels.images != names:
        positions = match_names(labels.images, names, where, table)
        return Labelled(positions, labels, groups).select(np.argsort(positions))
    if len(labels) != len(names):
        raise InputError(f"got {len(names)} images but terms for {len(labels)}")
    return Labelled(list(range(len(names))), labels, groups)


def as_labels(terms: Any, task: str, grades: Sequence[Any] | None = None) -> Labels:
    """Whatever ``fit`` takes as ``terms``. ``grades`` give the order of an ordinal outcome."""
    if isinstance(terms, str | os.PathLike):
        return read_labels(terms, task=task, grades=grades)
    if isinstance(terms, Mapping):
        return replace(as_labels(list(terms.values()), task, grades), images=list(map(str, terms)))
    terms = as_outcome(terms, task, grades)
    return terms if isinstance(terms, Labels) else Labels.from_terms(terms)
