"""Cohorts: rows whose file is missing, and one bag for all of a patient's files."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from torchmil.errors import InputError, OnError, listing, reraise
from torchmil.extraction import Batch, Extractor
from torchmil.inputs.base import Inputs
from torchmil.inputs.opening import as_inputs
from torchmil.inputs.slides import common_origin
from torchmil.io.folders import fitting_files, match_names
from torchmil.io.labels import Labels


class MergedBags(Inputs):
    """Each bag holds the instances of several inputs, in their order. It fails if any of them does.

    Attributes:
        members: for each bag, the rising positions of its parts among ``source``.
    """

    def __init__(self, source: Inputs, names: list[str], members: list[list[int]]) -> None:
        self.source, self.names, self.members = source, names, members
        self.where, self.has_pixels = source.where, source.has_pixels
        self.most_per_block = max(1, source.most_per_block // max(map(len, members), default=1))

    def stored_extractor(self) -> Extractor | None:
        return self.source.stored_extractor()

    def origin(self, position: int) -> dict[str, Any]:
        members = self.members[position]
        return common_origin(
            [self.source.origin(i) for i in members], [self.source.names[i] for i in members]
        )

    def batches(
        self, extractor: Extractor | None, positions: Sequence[int], on_error: OnError | None
    ) -> Iterator[Batch]:
        for start in range(0, len(positions), self.most_per_block):
            yield from self._merge(extractor, positions[start : start + self.most_per_block], on_error)

    def complete(
        self, positions: Sequence[int], failed: dict[int, InputError], on_error: OnError | None
    ) -> list[int]:
        """The bags of which no part has ``failed``. The others are reported."""
        whole = []
        for i in positions:
            if causes := [str(failed[member]) for member in self.members[i] if member in failed]:
                error = InputError(f"the bag {self.names[i]!r} is incomplete: {'; '.join(causes)}")
                (on_error or reraise)(i, error)
            else:
                whole.append(i)
        return whole

    def _merge(
        self, extractor: Extractor | None, positions: Sequence[int], on_error: OnError | None
    ) -> Iterator[Batch]:
        failed: dict[int, InputError] = {}
        wanted = sorted(chain.from_iterable(self.members[i] for i in positions))
        read = self.source.load(extractor, wanted, failed.__setitem__, False)
        place, whole = (
            {position: i for i, position in enumerate(read.positions)},
            self.complete(positions, failed, on_error),
        )
        if whole:
            rows = [[place[member] for member in self.members[i]] for i in whole]
            sizes = np.array([read.bags.host_sizes[row].sum() for row in rows])
            bags = read.bags[np.concatenate(rows)].regroup(sizes, [self.names[i] for i in whole])
            yield Batch(whole, bags, [None] * len(whole))


def skip_missing(images: Any, labels: Labels) -> Labels:
    """The labels without the rows that fit none of ``images``. A warning counts those."""
    inputs, table = as_inputs(images), labels.path or "the labels"
    fits = fitting_files(labels.images, inputs.names) if inputs.named else [[0]] * len(labels)
    missing = [name for name, files in zip(labels.images, fits) if not files]
    if len(missing) == len(labels):
        raise InputError(
            f"{table}: nothing in {inputs.where} fits any row, such as {listing(missing, 3)}; "
            "check the folder, or name the column of files with --image-column"
        )
    if missing:
        warnings.warn(
            f"{table}: left out {len(missing)} of {len(labels)} rows, which have no file in {inputs.where}: "
            f"{listing(missing)}",
            stacklevel=2,
        )
    return labels.select([row for row, files in enumerate(fits) if files])


def bag_by(images: Any, labels: Labels, column: str) -> tuple[MergedBags, Labels]:
    """One bag for each value of a column, and those bags' labels. Both go to an `Annotator` as they are.

    A bag has every term that one of its files has. It keeps the columns on which its files agree.
    """
    inputs, table = as_inputs(images), labels.path or "the labels"
    rows_of: dict[str, list[int]] = {}
    for row, value in enumerate(labels.column(column)):
        rows_of.setdefault(value, []).append(row)
    if inputs.named:
        positions = match_names(labels.images, inputs.names, inputs.where, table)
    else:
        positions = inputs.pair(labels).positions
    members = {name: sorted(positions[row] for row in rows) for name, rows in rows_of.items()}
    names = sorted(members, key=members.__getitem__)  # in the files' order, so each shard is read few times
    groups = [rows_of[name] for name in names]
    highest, lowest = (
        np.stack([extreme.reduce(labels.matrix[rows]) for rows in groups]) for extreme in (np.fmax, np.fmin)
    )
    if mixed := [name for name, differs in zip(names, highest > lowest) if differs.any()]:
        warnings.warn(
            f"{table}: the files of {listing(mixed)} differ in their terms, and each bag gets all of them; "
            "to keep the files apart, use --groups in place of --bag-by",
            stacklevel=2,
        )
    columns = {
        header: [values[rows[0]] for rows in groups]
        for header, values in labels.columns.items()
        if all(values[row] == values[rows[0]] for rows in groups for row in rows)
    }
    merged = MergedBags(inputs, names, [members[name] for name in names])
    return merged, replace(labels, images=names, matrix=highest, columns=columns)
