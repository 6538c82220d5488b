"""Lay a slide's tiles, and say when they miss much of what looks like tissue."""

import os
import warnings
from typing import NamedTuple

import numpy as np

from torchmil.bags.layouts import Tiles
from torchmil.errors import InputError
from torchmil.slides.slide import Slide
from torchmil.slides.tiling import Tiling, covered, tile_corners

_MUCH = 0.25  # of what looks like tissue
_OUTLINE_IT = "torchmil preview shows what is kept, and `Tiling.tissue` takes your own outlines"


class Coverage(NamedTuple):
    """Masks over a slide's overview: what its tiles hold, and what is left out for each cause."""

    kept: np.ndarray
    pen: np.ndarray
    untiled: np.ndarray

    @property
    def dropped(self) -> np.ndarray:
        return self.pen | self.untiled

    @property
    def dropped_share(self) -> float:
        return float(self.dropped.sum() / max(1, (self.kept | self.dropped).sum()))

    @property
    def cause(self) -> str:
        """Why most of it is left out, and the option that keeps it."""
        if not self.dropped.any():
            return "nothing on it has the colour or the texture of tissue"
        if self.pen.sum() > self.untiled.sum():
            return "it looks like pen; if it is not, use `Tiling.keep_ink`"
        return "it fills too little of its tiles; lower `Tiling.min_tissue`"


def survey_tiles(slide: Slide, tiling: Tiling) -> tuple[Tiles, Coverage]:
    """Where the tiles that hold tissue lie, and how much of it they hold. There may be none."""
    extent = slide.extent(tiling)
    tissue = slide.tissue(tiling)
    corners = tile_corners(tissue, slide.size, extent, tiling)
    path = os.path.abspath(slide.path)
    tiles = Tiles(corners, extent, slide.geometry, path, tissue.mask, tissue.ink, tiling.opening)
    held = covered(tissue.mask.shape, slide.size, corners, extent)
    return tiles, Coverage(tissue.mask & held, tissue.ink, tissue.mask & ~held)


def lay_tiles(slide: Slide, tiling: Tiling) -> Tiles:
    """The tiles of `survey_tiles`. A slide without any is an error."""
    tiles, coverage = survey_tiles(slide, tiling)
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
