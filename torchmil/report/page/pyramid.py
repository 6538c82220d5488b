"""A slide's tissue as square pictures at several scales, for the viewer to zoom into."""

import math
import warnings
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from PIL import Image

from torchmil.bags.layouts import Tiles
from torchmil.errors import InputError
from torchmil.localization.slide_grid import reopened
from torchmil.report.page.pictures import as_jpeg
from torchmil.slides.slide import Slide

SIDE = 512
_FINEST_MPP = 0.55  # a 20x objective, at which cells are plain to see
_SAMPLES = 6


class ZoomLevels:
    """At level k, a square has `SIDE` pixels of 2^k full-resolution ones. Glass gets no squares."""

    def __init__(self, tiles: Tiles, extent: float) -> None:
        self._tiles = replace(tiles, tissue=None, ink=None)  # which are large, and not needed
        self._extent = extent
        mpp = tiles.geometry.mpp or _FINEST_MPP
        self.finest = max(0, math.floor(math.log2(_FINEST_MPP / mpp)))
        self.coarsest = max(self.finest, math.ceil(math.log2(max(tiles.slide_size or (1,)) / SIDE)))

    def places(self, level: int) -> np.ndarray:
        """``(n, 2)``: the column and row of each square that a tile of tissue, or its margin, reaches."""
        side = SIDE << level
        reach = np.linspace(-0.25, 1.25, 2 + math.ceil(1.5 * self._extent / side)) * self._extent
        offsets = np.stack(np.meshgrid(reach, reach), -1).reshape(-1, 1, 2)
        last = np.subtract(self._tiles.slide_size or 1, 1)
        points = (self._tiles.coords + offsets).reshape(-1, 2).clip(0, last)
        return np.unique(points // side, axis=0).astype(int)

    def levels(self, most_squares: float) -> list[int]:
        """From the coarsest on, as many levels as fit in that number of squares."""
        levels = []
        for level in range(self.coarsest, self.finest - 1, -1):
            most_squares -= len(self.places(level))
            if most_squares < 0:
                break
            levels.append(level)
        return levels

    def estimated_bytes(self) -> int:
        """Of all the levels, judged by a few squares."""
        places = self.places(self.finest)
        sample = [(self.finest, *place) for place in places[:: 1 + len(places) // _SAMPLES].tolist()]
        sizes = [len(content) for _, content in self._read(sample)]
        count = sum(len(self.places(level)) for level in self.levels(math.inf))
        return count * sum(sizes) // max(1, len(sizes))

    def squares(self, levels: list[int]) -> Iterator[tuple[str, bytes]]:
        """Each square's "level/column/row", and its JPEG."""
        return self._read([(level, *place) for level in levels for place in self.places(level).tolist()])

    def _read(self, wanted: list[tuple[int, ...]]) -> Iterator[tuple[str, bytes]]:
        with reopened(self._tiles) as slide:
            if slide is None:
                return
            try:
                for level, column, row in wanted:
                    yield f"{level}/{column}/{row}", _square(slide, level, column, row)
            except InputError as error:
                warnings.warn(f"{error}; the report lacks some of its detail", stacklevel=2)


def _square(slide: Slide, level: int, column: int, row: int) -> bytes:
    side = SIDE << level
    return as_jpeg(Image.fromarray(slide.view((column * side, row * side, side, side), (SIDE, SIDE))))
