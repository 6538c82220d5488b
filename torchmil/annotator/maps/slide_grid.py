"""Scores over a whole slide, on a grid that is far coarser than its pixels."""

import math
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage

from torchmil.annotator.maps.mask_model import MaskModel
from torchmil.core.devices import full_precision
from torchmil.core.errors import InputError
from torchmil.core.layouts import Tiles
from torchmil.io.slides.opening import open_slide
from torchmil.io.slides.slide import Slide
from torchmil.kernels.cells import resized

TILE_SIDE = 64  # pixels at which the head sees a tile
_MOST_CELLS = 2**22
_MOST_VALUES = 2**25  # cells x terms
_BLOCK = 512  # pixels along the side of what the head takes at once
_MARGIN = 32  # pixels around a block, which the head sees too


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


class GridScores(NamedTuple):
    """``(K, h, w)`` scores for the terms and then none, and the ``(h, w)`` tissue that lies in some tile."""

    grid: CellGrid
    scores: np.ndarray
    tissue: np.ndarray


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


def spread_tiles(tiles: Tiles, scores: np.ndarray) -> GridScores:
    """The ``(N, K)`` scores as K maps, with the mean where tiles overlap, and with rounded corners."""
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

    def rounded(values: np.ndarray) -> np.ndarray:
        return np.asarray(
            ndimage.gaussian_filter(values, 0.2 * extent / grid.cell, output=np.float32, truncate=2.5)
        )

    weight = tissue / rounded(tissue.astype(np.float32)).clip(1e-9)
    maps = np.stack([(rounded(painted(column) * share) * weight).clip(0, 1) for column in scores.T])
    return GridScores(grid, maps, tissue)


def tile_scores(model: MaskModel, tiles: Tiles, prior: np.ndarray) -> GridScores:
    """If the slide's pixels are at hand, the head lets the borders follow the tissue inside a tile."""
    found = spread_tiles(tiles, prior)
    if model.head is not None:
        with reopened(tiles) as slide:
            if slide is not None:
                _join_head(found, model, slide, tile_extent(tiles))
    return found


@full_precision
@torch.no_grad()
def _join_head(found: GridScores, model: MaskModel, slide: Slide, extent: float) -> None:
    """Change the scores in place, one block of tissue at a time."""
    grid, scores, tissue = found
    pixels_per_cell = grid.cell * TILE_SIDE / extent
    step = max(1, round(_BLOCK / pixels_per_cell))
    margin = math.ceil(_MARGIN / pixels_per_cell)
    for top, left in product(*(range(0, cells, step) for cells in grid.shape)):
        block = np.s_[top : top + step, left : left + step]
        if not tissue[block].any():
            continue
        rows, columns = (cells + 2 * margin for cells in tissue[block].shape)
        x, y, width, height = (cells * grid.cell for cells in (left - margin, top - margin, columns, rows))
        size = max(1, round(columns * pixels_per_cell)), max(1, round(rows * pixels_per_cell))
        pixels = torch.tensor(slide.view((x, y, width, height), size), device="cpu").permute(2, 0, 1)
        pixels = pixels[None].to(model.device)
        logits = model.logits(pixels, model.cells(pixels, None)).cpu()
        logits = resized(logits, rows, columns)[..., margin:-margin, margin:-margin]
        joined = model.join(torch.from_numpy(scores[None, :, *block]), logits)[0]
        scores[:, *block] = joined.softmax(0).numpy() * tissue[block]


def field_grid(tiles: Tiles, size: int, terms: int) -> tuple[CellGrid, int]:
    """The grid for fields of that many pixels, and the number of its cells along a field's side."""
    assert tiles.slide_size and tiles.extent
    grid = CellGrid.over(tiles.slide_size, tiles.extent, size // 2, terms + 1)
    return grid, max(1, round(tiles.extent / grid.cell))


def join_fields(tiles: Tiles, grid: CellGrid, columns: int, fields: Iterable[np.ndarray]) -> GridScores:
    """Average the ``(K, side, side)`` maps of fields. Each counts least at its rim, so no seam shows."""
    totals = np.zeros((columns + 1, *grid.shape), np.float32)  # the last holds the weights
    for scores, corner in zip(fields, tiles.coords, strict=True):
        side = scores.shape[1]
        ramp = np.sin(np.pi * (np.arange(side, dtype=np.float32) + 0.5) / side) ** 2
        weighted = np.vstack([scores, np.ones_like(scores[:1])]) * np.outer(ramp, ramp)
        x, y = np.rint(corner / grid.cell).astype(int)
        part = totals[:, y : y + side, x : x + side]
        part += weighted[:, : part.shape[1], : part.shape[2]]
    tissue = grid.inside(totals[-1] > 0, tiles.tissue)
    return GridScores(grid, (totals[:-1] * (tissue / totals[-1].clip(1e-20))).clip(0, 1), tissue)
