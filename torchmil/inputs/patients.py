"""One bag for all of a patient's files, whatever kind those are."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from torchmil.core.bags import Bags
from torchmil.core.errors import InputError, OnError, listing
from torchmil.core.memory import spans
from torchmil.core.origin import Origin
from torchmil.core.progress import Progress
from torchmil.extraction.extractor import Extractor
from torchmil.extraction.stages import Stages
from torchmil.extraction.views import Batch, Part, View
from torchmil.inputs.base import Inputs, Sample
from torchmil.inputs.opening import InputsLike, as_inputs
from torchmil.io.bags.reading import Gathered
from torchmil.io.folders import match_names
from torchmil.io.labels import Labels
from torchmil.io.labels.labels import check_ids
from torchmil.io.slides.tiling import Tiling


class Patients(Inputs):
    """Each bag holds the instances of several inputs, in their order. It fails if any of them does.

    Attributes:
        members: for each patient, the rising positions of their files among `parts`.
    """

    def __init__(self, parts: Inputs, names: list[str], members: list[list[int]]) -> None:
        self.inputs = parts
        self.names = names
        self.members = members
        self.where = parts.where
        self.has_pixels = parts.has_pixels
        self.progress = parts.progress
        self.most_per_block = max(1, parts.most_per_block // max(map(len, members), default=1))

    @property
    def parts(self) -> Inputs:
        return self.inputs

    @property
    def extractor(self) -> Any:  # type: ignore[override]
        return self.parts.extractor

    def tiled(self, tiling: Tiling | None) -> "Patients":
        return Patients(self.parts.tiled(tiling), self.names, self.members)

    def locate(self, folder: Path | None, slide_mpp: float | None = None, **opening: Any) -> None:
        self.parts.locate(folder, slide_mpp, **opening)

    def through(self, extractor: Any, progress: Progress) -> "Patients":
        return Patients(self.parts.through(extractor, progress), self.names, self.members)

    def new_extractor(self, stages: Stages, positions: Sequence[int]) -> Extractor | None:
        return self.parts.new_extractor(stages, self._files(positions))

    def part_positions(self, position: int) -> list[int]:
        return self.members[position]

    def has_places(self) -> bool:
        return self.parts.has_places()

    def origin(self, position: int) -> Origin:
        return self.parts.common_origin(self.members[position])

    def read(self, positions: Sequence[int], on_error: OnError) -> Iterator[Batch]:
        for span in spans(len(positions), self.most_per_block):
            failed: dict[int, InputError] = {}
            bags: list[Bags] = []
            parts: dict[int, Part] = {}
            for batch in self.parts.read(self._files(positions[span]), failed.__setitem__):
                names = [self.parts.names[i] for i in batch.positions]
                if bags and batch.bags.width != bags[0].width:
                    first = next(iter(parts.values())).name
                    widths = f"{first} has {bags[0].width} features, but {names[0]} has {batch.bags.width}"
                    error = InputError(f"{self.where}: {widths}")
                    failed |= dict.fromkeys(batch.positions, error)
                    continue
                bags.append(batch.bags)
                parts |= dict(zip(batch.positions, map(Part, names, batch.bags.host_sizes, batch.views)))
            files = Gathered(list(parts), Bags.cat(bags) if bags else Bags([]))
            whole, merged = self._merge(positions[span], files, failed, on_error)
            if whole:
                views = [View(parts=tuple(parts[i] for i in self.members[patient])) for patient in whole]
                yield Batch(whole, merged.read_bags(slice(None)), views)

    def gather(self, positions: Sequence[int], on_error: OnError, sample: Sample | None = None) -> Gathered:
        failed: dict[int, InputError] = {}
        files = self.parts.gather(self._files(positions), failed.__setitem__, sample)
        return self._merge(positions, files, failed, on_error)

    def _files(self, positions: Sequence[int]) -> list[int]:
        return sorted(i for patient in positions for i in self.members[patient])

    def _merge(
        self, positions: Sequence[int], files: Gathered, failed: dict[int, InputError], on_error: OnError
    ) -> Gathered:
        """The patients of whose files none has ``failed``. The others are reported."""
        whole = []
        for patient in positions:
            if causes := [str(failed[i]) for i in self.members[patient] if i in failed]:
                message = f"the bag {self.names[patient]!r} is incomplete: {'; '.join(causes)}"
                on_error(patient, InputError(message))
            else:
                whole.append(patient)
        if not whole:
            return Gathered([], Bags([]))
        row_of = {position: row for row, position in enumerate(files.positions)}
        rows = [[row_of[i] for i in self.members[patient]] for patient in whole]
        return Gathered(whole, files.bags.merge(rows, [self.names[patient] for patient in whole]))


def bag_by(images: InputsLike, labels: Labels, column: str) -> tuple[Patients, Labels]:
    """One bag for each value of a column, and those bags' labels. Both go to an `Annotator` as they are.

    A bag has every term that one of its files has. It keeps the columns on which its files agree.
    """
    inputs = as_inputs(images)
    table = labels.path or "the labels"
    check_ids(labels.column(column), table)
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
    highest = np.stack([np.fmax.reduce(labels.matrix[rows]) for rows in groups])
    lowest = np.stack([np.fmin.reduce(labels.matrix[rows]) for rows in groups])
    mixed = [name for name, differs in zip(names, highest > lowest) if differs.any()]
    if mixed and labels.task:
        raise InputError(
            f"{table}: the files of {listing(mixed)} differ in {listing(labels.terms)}, so they cannot be "
            "one bag; correct that, or use `groups` in place of `bag_by`"
        )
    if mixed:
        warnings.warn(
            f"{table}: the files of {listing(mixed)} differ in their terms, and each bag gets all of them; "
            "to keep the files apart, use `groups` in place of `bag_by`",
            stacklevel=2,
        )
    agreed = {header: _agreed(values, groups) for header, values in labels.columns.items()}
    columns = {header: values for header, values in agreed.items() if values is not None}
    patients = Patients(inputs, names, [members[name] for name in names])
    return patients, replace(labels, images=names, matrix=highest, columns=columns)


def _agreed(cells: list[str], groups: list[list[int]]) -> list[str] | None:
    """Each group's one value, apart from blanks. None if some group has two."""
    found = [{cells[row] for row in rows} - {""} for rows in groups]
    return None if any(len(values) > 1 for values in found) else ["".join(values) for values in found]
