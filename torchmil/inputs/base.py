"""What every kind of input can do, and how inputs are paired with their labels."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from torchmil.bags import Bags
from torchmil.decisions.folds import encode_groups
from torchmil.errors import InputError, OnError
from torchmil.extraction import Batch, Extractor
from torchmil.io.folders import match_names
from torchmil.io.labels import Labels, read_labels
from torchmil.runtime.progress import Progress, progress_bar


class Labelled(NamedTuple):
    """The positions of the inputs that have labels, rising, with their labels and groups in that order."""

    positions: list[int]
    labels: Labels
    groups: np.ndarray | None

    def only(self, positions: list[int]) -> "Labelled":
        """Those that could be read."""
        if not positions:
            raise InputError("there is no labelled input that could be read")
        rows = np.searchsorted(self.positions, positions)
        return Labelled(
            positions, self.labels.select(rows), None if self.groups is None else self.groups[rows]
        )


class Inputs:
    """Numbered inputs that come out as bags.

    Attributes:
        names: one per input, as outputs show it.
        where: how messages refer to the whole.
        labels: those that came in the same file, if any.
        has_pixels: whether they are images, which an extractor has yet to turn into bags.
        has_regions: whether their instances are regions that can be drawn.
        files: the files that hold one input each, if that is how they came.
        most_per_block: how many to annotate at a time, at most.
    """

    names: list[str]
    where: object = "the inputs"
    labels: Labels | None = None
    named = True  # false where the names are only positions
    has_pixels = has_regions = False
    files: Sequence[Path] = ()
    most_per_block = 128

    def __len__(self) -> int:
        return len(self.names)

    def stored_extractor(self) -> Extractor | None:
        """The extractor that made these bags, if it is known."""
        return None

    def has_places(self) -> bool:
        """Whether the instances can be drawn: as regions, or as tiles with coordinates."""
        return self.has_regions

    def origin(self, position: int) -> dict[str, Any]:
        """The encoder and the scale that an input's own file names, if it does."""
        return {}

    def batches(
        self, extractor: Extractor | None, positions: Sequence[int], on_error: OnError | None
    ) -> Iterator[Batch]:
        """The inputs at ``positions``, in that order and in bounded batches, without those that fail."""
        raise NotImplementedError

    def blocks(
        self, extractor: Extractor | None, blocks: Iterable[Sequence[int]], on_error: OnError | None
    ) -> Iterator[list[Batch]]:
        """The batches of each block of positions. They do not depend on the other blocks."""
        return (list(self.batches(extractor, block, on_error)) for block in blocks)

    def load(
        self,
        extractor: Extractor | None,
        positions: Sequence[int],
        on_error: OnError | None,
        progress: Progress,
    ) -> Batch:
        """The same as one batch, without layouts or pictures."""
        kept, parts = [], []
        with progress_bar(len(positions), "extracting", progress) as bar:
            for batch in self.batches(extractor, positions, on_error):
                kept += batch.positions
                parts.append(batch.bags)
                bar.update(len(batch.positions))
        return Batch(kept, Bags.cat(parts) if parts else Bags([]))

    def pair(self, terms: Any, groups: Any = None) -> Labelled:
        """Join `Labels` by name, where both sides have names; lists of terms go by position."""
        labels = _as_labels(terms)
        groups = encode_groups(groups, len(labels))
        numbered = labels.path is None and labels.images == [str(i) for i in range(len(labels))]
        if self.named and not numbered and labels.images != self.names:
            positions = match_names(labels.images, self.names, self.where, labels.path or "the labels")
            order = np.argsort(positions)
            return Labelled(
                sorted(positions), labels.select(order), None if groups is None else groups[order]
            )
        if len(labels) != len(self):
            raise InputError(f"got {len(self)} images but terms for {len(labels)}")
        return Labelled(list(range(len(self))), labels, groups)


def is_path(item: object) -> bool:
    return isinstance(item, str | os.PathLike)


def _as_labels(terms: Any) -> Labels:
    if is_path(terms):
        return read_labels(terms)
    if isinstance(terms, Mapping):
        return Labels.from_terms(terms.values(), list(map(str, terms)))
    return terms if isinstance(terms, Labels) else Labels.from_terms(terms)
