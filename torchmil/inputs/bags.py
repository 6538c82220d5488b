"""Bags of features, in memory or in one file each."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from torchmil.bags import Bags, bag_spans
from torchmil.bags.layouts import Tiles, tiles_of
from torchmil.errors import InputError, OnError, reraise
from torchmil.extraction import Batch, Extractor
from torchmil.inputs.base import Inputs
from torchmil.inputs.slides import Origin, find_slides, geometry_origin, place_tiles
from torchmil.io.bags.feature_files import FeatureFile, read_feature_files
from torchmil.runtime.progress import Progress


class PackedBags(Inputs):
    """Bags that are already in memory."""

    def __init__(self, bags: Bags, where: object = "the bags") -> None:
        self.bags, self.where, self.named = bags, where, bags.names is not None
        self.names = bags.names or [str(i) for i in range(len(bags))]

    def _take(self, positions: Sequence[int]) -> Batch:
        run = len(positions) and list(positions) == list(range(positions[0], positions[-1] + 1))
        key = slice(positions[0], positions[-1] + 1) if run else np.array(positions, dtype=np.int64)
        bags = self.bags[key]  # a slice copies nothing
        return Batch(list(positions), bags, tiles_of(bags))

    def batches(
        self, extractor: Extractor | None, positions: Sequence[int], on_error: OnError | None
    ) -> Iterator[Batch]:
        return (
            self._take(positions[span]) for span in bag_spans(self.bags.host_sizes[list(positions)], 16384)
        )

    def load(
        self,
        extractor: Extractor | None,
        positions: Sequence[int],
        on_error: OnError | None,
        progress: Progress,
    ) -> Batch:
        return self._take(positions)


class FeatureFiles(Inputs):
    """One bag per file."""

    most_per_block = 1

    def __init__(self, paths: list[Path], names: list[str], where: object) -> None:
        self.files, self.names, self.where = paths, names, where
        self.locate(None)

    def locate(self, folder: Path | None, slide_mpp: float | None = None) -> None:
        """Say where the files' slides are, and their resolution if they lack it."""
        self._slides = find_slides(self.names, folder) if folder else [None] * len(self)
        self._slide_mpp = slide_mpp

    def has_places(self) -> bool:
        for path in self.files:
            with suppress(InputError):
                if FeatureFile(path).coords() is not None:
                    return True
        return False

    def origin(self, position: int) -> Origin:
        try:
            return geometry_origin(FeatureFile(self.files[position]).geometry)
        except InputError:
            return {}  # reading it will give the cause

    def batches(
        self, extractor: Extractor | None, positions: Sequence[int], on_error: OnError | None
    ) -> Iterator[Batch]:
        for i in positions:
            if not (batch := self.load(None, [i], on_error, False)).positions:
                continue
            if isinstance(tiles := batch.layouts[0], Tiles):
                try:
                    geometry = FeatureFile(self.files[i]).geometry
                    tiles = place_tiles(
                        self.files[i], tiles.coords, geometry, self._slides[i], self._slide_mpp
                    )
                except InputError as error:
                    (on_error or reraise)(i, error)
                    continue
            yield batch._replace(layouts=[tiles])

    def load(
        self,
        extractor: Extractor | None,
        positions: Sequence[int],
        on_error: OnError | None,
        progress: Progress,
    ) -> Batch:
        report = on_error and (lambda i, error: on_error(positions[i], error))
        bags = read_feature_files(
            [self.files[i] for i in positions], [self.names[i] for i in positions], report
        )
        read = set(bags.names or ())
        return Batch([i for i in positions if self.names[i] in read], bags, tiles_of(bags))
