"""Bags that stay in their files."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from torchmil.core.bags import Bags, packed_rows
from torchmil.core.errors import InputError
from torchmil.core.memory import empty_matrix, read_ahead, spans

# What one pass over a large bag tells of its columns.

_LARGE = 256  # instances per bag, on average


def are_large(sizes: np.ndarray) -> bool:
    """Whether bags are like slides, so that a few rows of statistics for each are small beside them."""
    return bool(len(sizes) and sizes.mean() >= _LARGE)


def column_statistics(x: Tensor) -> Tensor:
    """``(4, D)``: the mean, the standard deviation, the least and the greatest of each column.

    The last two are finite only if all the values are.
    """
    dtype = torch.promote_types(x.dtype, torch.float32)
    first = x[0].to(dtype)  # measured from a row, a constant column is exactly zero
    total, squares = (
        torch.zeros_like(first, dtype=torch.float64),
        torch.zeros_like(first, dtype=torch.float64),
    )
    least, greatest = first, first
    for span in spans(len(x), (2**17 if x.is_cpu else 2**26) // x.shape[1]):  # a CPU's block stays in cache
        block = x[span].to(dtype, copy=True)
        least, greatest = least.minimum(block.amin(0)), greatest.maximum(block.amax(0))
        total += block.sub_(first).sum(0)
        squares += block.square_().sum(0)
    mean = total / len(x)
    deviation = (squares / len(x) - mean.square()).clamp_min(0).sqrt()
    return torch.stack([(first + mean).to(dtype), deviation.to(dtype), least, greatest])


class BagFile(Protocol):
    """A file of packed instances."""

    def read(self, name: str, rows: np.ndarray | slice) -> Tensor:
        """A copy of some rising, distinct rows of its "instances", "coords" or "areas"."""


class Piece(NamedTuple):
    """A run of rows in one of the files."""

    file: int
    start: int
    size: int


@dataclass(eq=False, repr=False)
class DiskBags:
    """A `BagStore` that reads from files when asked, and keeps nothing of them but a few numbers per bag.

    Indexing with a slice, indices or a mask gives another such store, and reads nothing.

    Attributes:
        pieces: for each bag, where its instances lie.
        dtypes: the type of "instances", and of "coords" and "areas" if every file has them.
        columns: those of the files' columns that are used; by default all.
        known: the `column_statistics` of the bags that have been read. Derived stores share it.
    """

    files: Sequence[BagFile]
    pieces: list[tuple[Piece, ...]]
    names: list[str]
    sources: dict[str, range]
    dtypes: dict[str, torch.dtype]
    shared_units: frozenset[str] = frozenset()
    columns: np.ndarray | None = None
    known: dict[tuple[Piece, ...], Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.host_sizes = np.array([sum(piece.size for piece in bag) for bag in self.pieces], dtype=np.int64)

    @property
    def width(self) -> int:
        return sum(map(len, self.sources.values()))

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    @property
    def shape(self) -> tuple[int]:
        return (len(self),)

    def __len__(self) -> int:
        return len(self.pieces)

    def __iter__(self) -> Iterator[Tensor]:
        return (self[i] for i in range(len(self)))

    def __repr__(self) -> str:
        return f"DiskBags({len(self)} bags, {self.host_sizes.sum()} instances x {self.width})"

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, tuple) and len(key) == 2 and key[1] is Ellipsis:  # as scikit-learn indexes
            key = key[0]
        index = np.arange(len(self))[key.tolist() if isinstance(key, Tensor) else key]
        if index.ndim == 0:
            return self.read_bags(index[None]).instances
        return replace(self, pieces=[self.pieces[i] for i in index], names=[self.names[i] for i in index])

    def label(self, index: int) -> str:
        return f"bag {index} ({self.names[index]!r})"

    def merge(self, members: Sequence[Sequence[int]], names: list[str]) -> DiskBags:
        """One bag for each list of these bags."""
        pieces = [tuple(chain.from_iterable(self.pieces[i] for i in bag)) for bag in members]
        return replace(self, pieces=pieces, names=names)

    def select(self, sources: Sequence[str]) -> DiskBags:
        """The same bags with only some of their feature sources."""
        columns = np.arange(self.width) if self.columns is None else self.columns
        numbers = Bags.from_packed(
            torch.from_numpy(columns[None]).double(),
            [1],
            sources=self.sources,
            shared_units=self.shared_units,
        ).select(sources)
        return replace(
            self,
            sources=numbers.sources,
            shared_units=numbers.shared_units,
            columns=numbers.instances[0].long().numpy(),
            known={},
        )

    @cached_property
    def _table(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each piece: its file, the row at which it ends here, and the shift to its rows in the file."""
        files, starts, sizes = np.array([*chain.from_iterable(self.pieces)], dtype=np.int64).reshape(-1, 3).T
        return files, sizes.cumsum(), starts - (sizes.cumsum() - sizes)

    def _read(self, name: str, index: np.ndarray) -> Tensor:
        """Each file is opened once, whatever the order of the rows."""
        files, ends, shifts = self._table
        piece = np.searchsorted(ends, index, side="right")
        file, row = files[piece], index + shifts[piece]
        order = np.lexsort((row, file))
        cuts, result = [0, *(np.flatnonzero(np.diff(file[order])) + 1), len(order)], None
        for places in (order[start:stop] for start, stop in pairwise(cuts)):
            rows, repeats = np.unique(row[places], return_inverse=True)
            values = self.files[file[places[0]]].read(name, _as_run(rows)).to(self.dtypes[name])
            if len(rows) < len(places):
                values = values[torch.from_numpy(repeats)]
            if len(places) == len(index) and isinstance(_as_run(places), slice):
                return values
            if result is None:
                result = empty_matrix(len(index), values.shape[1], values.dtype, self.device)
            # NumPy does the copying, because a torch op on a reading thread would start a team of threads.
            _bytes(result)[_as_run(places)] = _bytes(values.contiguous())
        assert result is not None
        return result

    def read_rows(self, index: np.ndarray | slice) -> Tensor:
        """``(rows, width)`` instances, in the type that the files hold."""
        rows = np.arange(*index.indices(self.host_sizes.sum())) if isinstance(index, slice) else index
        if not len(rows):
            return torch.empty(0, self.width, dtype=self.dtypes["instances"], device="cpu")
        x = self._read("instances", rows)
        return x if self.columns is None else x.index_select(1, torch.from_numpy(self.columns))

    def read_coords(self, index: np.ndarray) -> Tensor | None:
        """``(rows, 2)`` coordinates, if the bags have any."""
        return self._read("coords", index) if "coords" in self.dtypes and len(index) else None

    def read_bags(self, index: np.ndarray | slice) -> Bags:
        """Whole bags, in memory."""
        chosen = np.arange(len(self))[index]
        sizes = self.host_sizes[chosen]
        rows = packed_rows(self.host_sizes.cumsum()[chosen] - sizes, sizes)
        return Bags.from_packed(
            self.read_rows(rows),
            sizes,
            sources=self.sources,
            shared_units=self.shared_units,
            names=[self.names[i] for i in chosen],
            coords=self.read_coords(rows),
            areas=self._read("areas", rows) if "areas" in self.dtypes and len(rows) else None,
        )

    def statistics(self) -> Tensor:
        """``(B, 4, width)``: each bag's `column_statistics`. Only bags that were never read are read."""
        if not len(self):
            raise InputError("there are no bags")
        missing = [i for i, bag in enumerate(self.pieces) if bag not in self.known]
        for i, x in zip(missing, read_ahead(self.__getitem__, missing, 1)):
            self.known[self.pieces[i]] = column_statistics(x)
        return torch.stack([self.known[bag] for bag in self.pieces])


def _as_run(rows: np.ndarray) -> np.ndarray | slice:
    return slice(int(rows[0]), int(rows[-1]) + 1) if (np.diff(rows) == 1).all() else rows


def _bytes(values: Tensor) -> np.ndarray:
    return values.view(torch.uint8).numpy()
