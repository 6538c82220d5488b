"""Scores over a whole slide, on a grid that is far coarser than its pixels."""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import ndimage

from torchmil.bags.geometry import SlideGeometry
from torchmil.bags.layouts import Tiles
from torchmil.errors import InputError
from torchmil.io.slides.opening import open_slide
from torchmil.localization.labelling import best_terms
from torchmil.localization.outlines import outlines
from torchmil.slides.slide import Slide

_MOST_CELLS = 2**22
_MOST_VALUES = 2**25  # cells x terms
_MOST_PIXELS = 2**26  # in a mask or a term's map


@dataclass(frozen=True)
class CellGrid:
    """Square cells of ``cell`` full-resolution pixels over a slide of ``size`` (width, height)."""

    size: tuple[int, int]
    cell: float

    @classmethod
    def over(cls, size: tuple[int, int], extent: float, finest: int, terms: int) -> "CellGrid":
        """The finest grid that memory allows, with at most ``finest`` cells along a tile's side."""
        smallest = math.sqrt(size[0] * size[1] / min(_MOST_CELLS, _MOST_VALUES / terms))
        return cls(size, extent / min(finest, int(extent / smallest)) if smallest <= extent else smallest)

    @property
    def shape(self) -> tuple[int, int]:
        return math.ceil(self.size[1] / self.cell - 1e-6), math.ceil(self.size[0] / self.cell - 1e-6)

    def from_picture(self, values: np.ndarray) -> np.ndarray:
        """Sample an ``(h, w)`` picture of the whole slide at each cell's middle."""
        rows, columns = (
            np.minimum(((np.arange(cells) + 0.5) * self.cell * n / length).astype(int), n - 1)
            for cells, n, length in zip(self.shape, values.shape, self.size[::-1])
        )
        return np.asarray(values[rows][:, columns])

    def inside(self, covered: np.ndarray, tissue: np.ndarray | None) -> np.ndarray:
        """The covered cells that lie on the tissue, and not over the slide's edge."""
        rows, columns = (max(1, int(length / self.cell + 1e-6)) for length in self.size[::-1])
        kept = covered.copy() if tissue is None else covered & self.from_picture(tissue)
        kept[rows:] = kept[:, columns:] = False
        return kept

    def to_picture(self, values: np.ndarray, height: int, width: int) -> np.ndarray:
        """The cells' values as a picture of the whole slide."""
        rows, columns = (
            np.minimum(((np.arange(n) + 0.5) * length / n / self.cell).astype(int), cells - 1)
            for cells, n, length in zip(self.shape, (height, width), self.size[::-1])
        )
        return np.asarray(values[:, columns][rows])


@dataclass(frozen=True)
class SlideMap:
    """Where each term lies on a slide.

    Attributes:
        grid: the cells, whose shape is ``(h, w)``.
        scores: ``(terms, h, w)`` in 0..1, and 0 off the tissue.
        labels: ``(h, w)``: a column of the terms, or -1 for none.
        tissue: ``(h, w)``: the tissue that lies in some tile.
        tiles: where the scored tiles or fields lie, and on which slide.
    """

    grid: CellGrid
    scores: np.ndarray
    labels: np.ndarray
    tissue: np.ndarray
    tiles: Tiles

    @property
    def geometry(self) -> SlideGeometry:
        return self.tiles.geometry

    @property
    def mpp(self) -> float | None:
        """Microns per full-resolution pixel, if they are truly known."""
        return self.geometry.true_mpp

    @property
    def picture_shape(self) -> tuple[int, int]:
        """The slide's height and width, halved until they make at most 67 megapixels."""
        width, height = self.grid.size
        factor = 2 ** max(0, math.ceil(math.log(width * height / _MOST_PIXELS, 4)))
        return -(-height // factor), -(-width // factor)

    def mask(self, height: int, width: int) -> np.ndarray:
        return self.grid.to_picture(self.labels, height, width)

    @property
    def full_mask(self) -> np.ndarray:
        return self.mask(*self.picture_shape)

    def term_map(self, column: int, height: int, width: int) -> np.ndarray:
        return self.grid.to_picture(self.scores[column].astype(np.float32), height, width)

    def shares(self) -> np.ndarray:
        """Each term's share of the tissue."""
        cells = np.bincount(self.labels[self.labels >= 0], minlength=len(self.scores))
        return cells / max(1, int(self.tissue.sum()))

    @property
    def area(self) -> float:
        """The tissue, in full-resolution pixels."""
        return float(self.tissue.sum()) * self.grid.cell**2

    @property
    def tissue_mm2(self) -> float | None:
        return self.geometry.mm2(self.area)

    def outlines(self, terms: Sequence[str]) -> dict[str, Any]:
        return outlines(self.labels, terms, (self.grid.cell,) * 2, self.geometry)

    def covered_by(self, tiles: Sequence[int], values: np.ndarray) -> list[np.ndarray]:
        """Of the ``(h, w)`` values of a picture of the whole slide, those that lie in each of some tiles."""
        scale = np.divide(values.shape[::-1], self.grid.size)
        corners = self.tiles.coords[list(tiles)]
        starts = (corners * scale).astype(int)
        stops = np.ceil((corners + tile_extent(self.tiles)) * scale).astype(int)
        return [values[top:bottom, left:right].ravel() for (left, top), (right, bottom) in zip(starts, stops)]


def tile_extent(tiles: Tiles) -> float:
    """The side of a tile. A file that does not say is taken to have tiles that touch."""
    if tiles.extent:
        return tiles.extent
    from scipy.spatial import KDTree

    places = np.unique(tiles.coords, axis=0)
    return float(np.median(KDTree(places).query(places, 2, p=np.inf)[0][:, 1])) if len(places) > 1 else 1.0


@contextmanager
def reopened(tiles: Tiles) -> Iterator[Slide | None]:
    """The tiles' slide, if they have one and the file is still what it was."""
    if tiles.slide is None:
        yield None
        return
    try:
        slide = open_slide(tiles.slide, **tiles.opening | {"srgb": bool(tiles.opening.get("srgb"))})
    except InputError as error:
        warnings.warn(f"{error}; its maps get no picture, and follow whole tiles", stacklevel=2)
        yield None
        return
    with slide:
        yield slide if slide.size == tiles.slide_size else None


def spread_tiles(tiles: Tiles, scores: np.ndarray) -> tuple[CellGrid, np.ndarray, np.ndarray]:
    """A grid, its tissue, and the ``(N, K)`` scores as K maps, with the mean where tiles overlap."""
    extent = tile_extent(tiles)
    right, bottom = np.maximum(np.ceil(tiles.coords.max(0) + extent), 1).astype(int).tolist()
    grid = CellGrid.over(tiles.slide_size or (right, bottom), extent, 16, scores.shape[1])
    limit = np.array(grid.shape[::-1])
    low = np.rint(tiles.coords / grid.cell).astype(int).clip(0, limit - 1)
    high = np.rint((tiles.coords + extent) / grid.cell).astype(int).clip(low + 1, limit)

    def painted(values: np.ndarray) -> np.ndarray:
        steps = np.zeros((grid.shape[0] + 1, grid.shape[1] + 1))
        for x, y, sign in ((low, low, 1), (high, low, -1), (low, high, -1), (high, high, 1)):
            np.add.at(steps, (y[:, 1], x[:, 0]), sign * values)
        return steps.cumsum(0).cumsum(1)[:-1, :-1]

    count = painted(np.ones(len(scores)))
    tissue = grid.inside(count > 0.5, tiles.tissue)
    share = tissue / np.maximum(count, 1)
    maps = np.stack([(painted(column) * share).clip(0, 1).astype(np.float32) for column in scores.T])
    return grid, tissue, maps


def rounded(values: np.ndarray, tiles: Tiles, grid: CellGrid) -> np.ndarray:
    """A map with the tiles' corners rounded off."""
    return np.asarray(ndimage.gaussian_filter(values, 0.2 * tile_extent(tiles) / grid.cell, truncate=2.5))


def map_tiles(tiles: Tiles, scores: np.ndarray, earned: np.ndarray, exclusive: bool) -> SlideMap:
    """The map of the learner's ``(N, terms)`` scores, for a model that has no `MaskModel`.

    A cell goes to the best of the terms that the slide has ``earned``, if that scores over a half. Among
    ``exclusive`` classes, it must beat the others too.

    >>> tiles = Tiles(np.array([[0, 0], [50, 0]]), extent=100)
    >>> found = map_tiles(tiles, np.array([[1.0], [0.0]]), np.array([True]), False)
    >>> found.term_map(0, 1, 3).tolist()
    [[1.0, 0.5, 0.0]]
    """
    grid, tissue, maps = spread_tiles(tiles, scores)
    floor = np.where(tissue, rounded(tissue.astype(np.float32), tiles, grid) / 2, np.inf)
    rivals = range(len(maps)) if exclusive else np.flatnonzero(earned).tolist()
    smooth = ((column if earned[column] else -1, rounded(maps[column], tiles, grid)) for column in rivals)
    return SlideMap(grid, maps, best_terms(smooth, floor), tissue, tiles)


class Blend:
    """Joins the maps of overlapping fields. A field counts least at its rim, so no seam shows."""

    def __init__(self, tiles: Tiles, size: int, terms: int) -> None:
        assert tiles.slide_size and tiles.extent
        self._tiles = tiles
        self.grid = CellGrid.over(tiles.slide_size, tiles.extent, size // 2, 2 * terms)
        self.side = max(1, round(tiles.extent / self.grid.cell))
        ramp = np.sin(np.pi * (np.arange(self.side, dtype=np.float32) + 0.5) / self.side) ** 2
        self._window = np.outer(ramp, ramp)
        self._scores = np.zeros((terms, *self.grid.shape), np.float32)
        self._votes = np.zeros((terms + 1, *self.grid.shape), np.float32)  # the first is for no term

    def add(self, corner: np.ndarray, scores: np.ndarray, votes: np.ndarray) -> None:
        """Add a field's ``(terms, side, side)`` scores, and each term's share of each cell in its mask."""
        x, y = np.rint(corner / self.grid.cell).astype(int)
        for total, values in (
            (self._scores, scores),
            (self._votes, np.vstack([1 - votes.sum(0)[None], votes])),
        ):
            part = total[:, y : y + self.side, x : x + self.side]
            part += (values * self._window)[:, : part.shape[1], : part.shape[2]]

    def result(self) -> SlideMap:
        weight = self._votes.sum(0)
        tissue = self.grid.inside(weight > 0, self._tiles.tissue)
        labels = best_terms(enumerate(self._votes[1:]), np.where(tissue, self._votes[0], np.inf))
        scores = (self._scores * (tissue / np.maximum(weight, 1e-20))).clip(0, 1)
        return SlideMap(self.grid, scores, labels, tissue, self._tiles)
