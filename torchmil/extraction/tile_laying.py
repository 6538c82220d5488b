"""Lay a slide's tiles, and say when they miss much of what looks like tissue."""

import os
import warnings
from typing import NamedTuple

import numpy as np

from torchmil.bags.layouts import Tiles
from torchmil.errors import InputError
from torchmil.slides.slide import Slide
from torchmil.slides.tiling import Tiling, tile_corners

_MUCH = 0.25  # of what looks like tissue
_OUTLINE_IT = "torchmil preview shows what is kept, and --tissue takes your own outlines"


class Coverage(NamedTuple):
    """Masks over a slide's overview: what its tiles hold, and what is left out for each cause."""

    kept: np.ndarray
    pen: np.ndarray
    untiled: np.ndarray
    colourless: np.ndarray

    @property
    def dropped(self) -> np.ndarray:
        return self.pen | self.untiled | self.colourless

    @property
    def dropped_share(self) -> float:
        return float(self.dropped.sum() / max(1, (self.kept | self.dropped).sum()))

    @property
    def cause(self) -> str:
        """Why most of it is left out, and the option that keeps it."""
        causes = {
            "tissue is told from glass by its colour": self.colourless.sum(),
            "it looks like pen; if that is a blue or green stain, use --keep-ink": self.pen.sum(),
            "the pieces are too small for a tile; lower --tile, --mpp or --min-tissue": self.untiled.sum(),
        }
        return max(causes, key=causes.__getitem__)


def survey_tiles(slide: Slide, tiling: Tiling, *, to_edges: bool = False) -> tuple[Tiles, Coverage]:
    """Where the tiles that hold tissue lie, and how much of it they hold. There may be none."""
    extent = slide.extent(tiling)
    tissue = slide.tissue(tiling)
    corners = tile_corners(tissue.mask, slide.size, extent, tiling, to_edges=to_edges)
    path = os.path.abspath(slide.path)
    tiles = Tiles(corners, extent, slide.geometry, path, tissue.mask, tissue.ink, tiling.opening)
    scale = np.divide(tissue.mask.shape[::-1], slide.size)
    covered = np.zeros_like(tissue.mask)
    for (left, top), (right, bottom) in np.rint(np.stack([corners, corners + extent], 1) * scale).astype(int):
        covered[top:bottom, left:right] = True
    colourless = np.zeros_like(covered) if tissue.colourless is None else tissue.colourless
    return tiles, Coverage(tissue.mask & covered, tissue.ink, tissue.mask & ~covered, colourless & ~covered)


def lay_tiles(slide: Slide, tiling: Tiling, *, to_edges: bool = False) -> Tiles:
    """The tiles of `survey_tiles`. A slide without any is an error."""
    tiles, coverage = survey_tiles(slide, tiling, to_edges=to_edges)
    check_tiles(slide, tiling, tiles, coverage)
    return tiles


def check_tiles(slide: Slide, tiling: Tiling, tiles: Tiles, coverage: Coverage) -> None:
    if not len(tiles.coords):
        raise InputError(f"{slide.path}: no tissue found ({coverage.cause}); {_OUTLINE_IT}")
    if coverage.dropped_share > _MUCH:
        warnings.warn(
            f"{slide.path}: {coverage.dropped_share:.0%} of what may be tissue is left out "
            f"({coverage.cause}); {_OUTLINE_IT}",
            stacklevel=2,
        )
    if slide.known_mpp() > 1.5 * tiling.mpp:
        warnings.warn(
            f"{slide.path}: has {slide.mpp:.3g} microns per pixel, so tiles at {tiling.mpp:g} are blurred",
            stacklevel=2,
        )
