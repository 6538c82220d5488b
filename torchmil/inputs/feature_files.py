"""Bags of features: in one file each, with their tiles' places on their slides, or already open."""

import math
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from torchmil.core.bags import Bags, bag_spans
from torchmil.core.disk_bags import DiskBags
from torchmil.core.errors import InputError, OnError, listing, reporting, reraise
from torchmil.core.layouts import SlideGeometry, Tiles, tiles_of
from torchmil.core.origin import Origin
from torchmil.core.types import Record
from torchmil.extraction.views import Batch, View
from torchmil.inputs import base
from torchmil.inputs.base import Inputs, Sample
from torchmil.io.bags.feature_files import FeatureFile
from torchmil.io.bags.reading import BAG_FILE_SUFFIXES, Gathered, open_feature_files, read_bags
from torchmil.io.folders import IMAGE_SUFFIXES, find_files, fitting_files
from torchmil.io.labels import Labels
from torchmil.io.slides.opening import open_slide

# Bags of features in one file each, and where their tiles lie on their slides.


class FeatureFiles(base.Inputs):
    """Files as CLAM, TRIDENT and STAMP write them, or plain matrices."""

    most_per_block = 1

    def __init__(self, paths: list[Path], names: list[str], where: object) -> None:
        self.files = paths
        self.names = names
        self.where = where
        self.locate(None)

    def locate(self, folder: Path | None, slide_mpp: float | None = None, **opening: Any) -> None:
        self._slides = _find_slides(self.names, folder) if folder else [None] * len(self)
        self._slide_mpp = slide_mpp
        self._opening = opening

    def has_places(self) -> bool:
        for path in self.files:
            with suppress(InputError):
                if FeatureFile(path).coords() is not None:
                    return True
        return False

    def origin(self, position: int) -> Origin:
        try:
            return FeatureFile(self.files[position]).origin
        except InputError:
            return {}  # reading it will give the cause

    def read(self, positions: Sequence[int], on_error: OnError) -> Iterator[Batch]:
        for position in positions:
            with reporting(position, on_error):
                opened = open_feature_files(
                    {position: self.files[position]}, self.names, math.inf, reraise, False
                )
                bag = opened.bags.read_bags(slice(None))
                (tiles,) = tiles_of(bag)
                yield Batch([position], bag, [View(tiles and self._place(position, tiles.coords))])

    def gather(self, positions: Sequence[int], on_error: OnError, sample: Sample | None = None) -> Gathered:
        paths = {position: self.files[position] for position in positions}
        return open_feature_files(paths, self.names, base.IN_MEMORY, on_error, self.progress)

    def _place(self, position: int, coords: np.ndarray) -> Tiles:
        """A file's tiles in full-resolution pixels; in microns if nothing gives the slide's scale."""
        file = self.files[position]
        stated = FeatureFile(file).geometry
        geometry = stated.slide.told(self._slide_mpp, file)
        slide = self._slides[position]
        opening: Record = self._opening | {"srgb": bool(self.origin(position).get("srgb"))}
        if slide is not None:
            with open_slide(slide, self._slide_mpp, **opening) as opened:
                if stated.microns and geometry.true_mpp is None:
                    opened.known_mpp()
                geometry = geometry.completed_by(opened.geometry)
        factor = 1.0
        if stated.microns:
            factor = stated.microns / (geometry.mpp or 1.0)
            geometry = geometry if geometry.mpp else SlideGeometry(mpp=1.0, in_microns=True)
        coords = coords if factor == 1 else coords * factor
        extent = stated.extent and stated.extent * factor
        if slide is None:
            return Tiles(coords, extent, geometry)
        size = geometry.size
        assert size is not None
        if (coords.max(0) >= size).any() or not np.allclose(stated.slide.size or size, size, rtol=0.01):
            raise InputError(f"{file}: its tiles do not fit {slide}, of {size[0]}x{size[1]} pixels")
        return Tiles(coords, extent, geometry, os.path.abspath(slide), opening=opening)


def _find_slides(names: Sequence[str], folder: Path) -> list[Path | None]:
    """For each feature file, the slide of the same name in a folder."""
    if not folder.is_dir():
        raise InputError(f"{folder}: not a folder of slides")
    files = find_files(folder, IMAGE_SUFFIXES)
    by_path = fitting_files([os.path.splitext(name)[0] for name in names], files)
    by_stem = fitting_files([Path(name).stem for name in names], files)
    fits = [path or stem for path, stem in zip(by_path, by_stem)]
    if unmatched := [name for name, found in zip(names, fits) if len(found) != 1]:
        warnings.warn(
            f"{folder}: has no slide, or several, for {listing(unmatched, 3)}, whose maps get no picture",
            stacklevel=2,
        )
    return [folder / files[found[0]] if len(found) == 1 else None for found in fits]


# Bags that are already open.

_INSTANCES_PER_BATCH = 16384


class PackedBags(Inputs):
    """`Bags` or the result of ``open_bags`` from the caller."""

    def __init__(self, bags: Bags | DiskBags, where: object = "the bags") -> None:
        self.bags = bags
        self.where = where
        self.named = bags.names is not None
        self.names = bags.names or [str(i) for i in range(len(bags))]

    def has_places(self) -> bool:
        return len(self) > 0 and self.bags.read_bags(slice(0, 1)).coords is not None

    def read(self, positions: Sequence[int], on_error: OnError) -> Iterator[Batch]:
        for span in bag_spans(self.bags.host_sizes[list(positions)], _INSTANCES_PER_BATCH):
            bags = self._take(positions[span]).read_bags(slice(None))
            yield Batch(list(positions[span]), bags, list(map(View, tiles_of(bags))))

    def gather(self, positions: Sequence[int], on_error: OnError, sample: Sample | None = None) -> Gathered:
        return Gathered(list(positions), self._take(positions))

    def _take(self, positions: Sequence[int]) -> Bags | DiskBags:
        if len(positions) and list(positions) == list(range(positions[0], positions[-1] + 1)):
            return self.bags[positions[0] : positions[-1] + 1]  # a slice copies nothing
        return self.bags[list(positions)]


class BagFile(PackedBags):
    """One file that holds all the bags, and perhaps their labels."""

    @staticmethod
    def recognises(path: Path) -> bool:
        return path.is_file() and path.suffix.lower() in BAG_FILE_SUFFIXES

    def __init__(self, path: Path) -> None:
        bags, targets, terms = read_bags(path)
        super().__init__(bags, path)
        self.labels = None if targets is None else Labels(self.names, terms, targets)
