"""How a slide is cut into tiles."""

from dataclasses import KW_ONLY, dataclass, replace
from numbers import Real
from os import PathLike

import numpy as np
from scipy import ndimage

from torchmil.core.errors import InputError, check_count, check_positive
from torchmil.core.types import Record
from torchmil.io.slides.tissue import Tissue

_LARGEST_TILE = 8192
_WELL_FILLED = 0.25  # of a tile. One with less tissue is there only if no other holds that tissue
_MPP_RANGE = (0.01, 100.0)


def check_mpp(name: str, mpp: float) -> None:
    """Require microns per pixel at which a slide can be seen."""
    check_positive(name, mpp)
    least, most = _MPP_RANGE
    if not least <= mpp <= most:
        raise InputError(f"{name} must be {least:g} to {most:g} microns per pixel, such as 0.5; got {mpp:g}")


@dataclass(frozen=True)
class Tiling:
    """Work on slides tile by tile, at one scale whatever the scanner.

    Args:
        mpp: microns per pixel of a tile. 0.5 is about a 20x objective.
        size: the side of a tile, in pixels.
        overlap: the share of a tile's side that its neighbour covers too. By default tiles do not
            overlap, except that a model fitted on images takes 0.5, which hides the seams.
        min_tissue: the share of a tile that must be tissue. By default, all tissue lies in some tile.
        stain: whether to normalise each slide's haematoxylin and eosin.
        keep_ink: whether to keep what looks like pen.
        srgb: whether to convert a slide's colours by its ICC profile. By default they stay as they are
            stored, and a profile that would change them gets a warning.
        slide_mpp: the resolution of the files themselves, if they lack it or get it wrong.
        scene, plane: which image and which focal plane of a TIFF to read, counted from 0.
        tissue: a folder of outlines, named like the slides, that say where the tissue is.

    The last four describe files and not a model, so they are not saved.

    >>> Tiling(mpp=0.5, size=224).extent(slide_mpp=0.25)
    448
    """

    mpp: float = 0.5
    size: int = 224
    _: KW_ONLY
    overlap: float | None = None
    min_tissue: float = 0.0
    stain: bool = False
    keep_ink: bool = False
    srgb: bool | None = None
    slide_mpp: float | None = None
    scene: int | None = None
    plane: int | None = None
    tissue: str | PathLike[str] | None = None

    def __post_init__(self) -> None:
        check_mpp("`mpp`", self.mpp)
        check_count("the tile size", self.size, 16)
        if self.size > _LARGEST_TILE:
            raise InputError(
                f"the tile size (`Tiling.size`) can be at most {_LARGEST_TILE} pixels, got {self.size}; "
                "raise `Tiling.mpp` for tiles that show more"
            )
        if self.slide_mpp is not None:
            check_mpp("`slide_mpp`", self.slide_mpp)
        check_count("scene", self.scene, 0, optional=True)
        check_count("plane", self.plane, 0, optional=True)
        for name, value, most in (("overlap", self.overlap or 0, 0.9), ("min_tissue", self.min_tissue, 1)):
            if not isinstance(value, Real) or not 0 <= float(value) <= most:
                raise InputError(f"{name} must be a share from 0 to {most}, got {value!r}")

    def settings(self) -> Record:
        """What a model file keeps. They identify extracted bags, so "srgb" is there only if it is set."""
        return {
            "mpp": float(self.mpp),
            "size": int(self.size),
            "overlap": float(self.overlap or 0),
            "min_tissue": self.min_tissue,
            "stain": self.stain,
            "keep_ink": self.keep_ink,
        } | ({"srgb": True} if self.srgb else {})

    def for_files_of(self, other: "Tiling") -> "Tiling":
        """These settings, with what another tiling says of the files."""
        about_files = {name: getattr(other, name) for name in ("slide_mpp", "scene", "plane", "tissue")}
        return replace(self, srgb=self.srgb if other.srgb is None else other.srgb, **about_files)

    @property
    def opening(self) -> Record:
        """The arguments for `open_slide` that choose the pixels."""
        return {"scene": self.scene, "plane": self.plane, "srgb": self.srgb}

    def extent(self, slide_mpp: float) -> int:
        """The side of a tile in the full-resolution pixels of a slide."""
        return max(1, round(self.size * self.mpp / slide_mpp))


def tile_corners(tissue: Tissue, size: tuple[int, int], extent: int, tiling: Tiling) -> np.ndarray:
    """``(N, 2)`` corners (x, y), row by row, of tiles that hold the tissue of a slide of that size.

    They lie on a grid, which a last row and column along the slide's far edges complete.

    >>> mask = np.arange(250)[None].repeat(100, 0) >= 100
    >>> tile_corners(Tissue(mask, mask & False, (255, 255, 255)), (250, 100), 100, Tiling()).tolist()
    [[100, 0], [150, 0]]
    """
    stride = max(1, round(extent * (1 - (tiling.overlap or 0))))
    across, down = (np.union1d(np.arange(0, side - extent, stride), [max(0, side - extent)]) for side in size)
    corners = np.stack(np.meshgrid(across, down), -1).reshape(-1, 2).astype(np.int64)
    shares = tissue_shares(tissue.mask, size, corners, extent)
    corners, shares = (each[(shares >= tiling.min_tissue) & (shares > 0)] for each in (corners, shares))
    on_grid = (corners % stride == 0).all(1)
    is_filled = shares >= _WELL_FILLED
    is_usable = is_filled | (tissue_shares(tissue.ink, size, corners, extent) < shares)
    kept = on_grid & is_filled
    # The tissue's blurred rim, of one pixel, is no reason for a tile.
    rim = 3 if extent * tissue.mask.shape[1] >= 8 * size[0] else 1
    for candidates in (on_grid, is_filled, is_usable):
        held = ndimage.maximum_filter(covered(tissue.mask.shape, size, corners[kept], extent), rim)
        kept |= candidates & is_usable & (tissue_shares(tissue.mask & ~held, size, corners, extent) > 0)
    return corners[kept]


def tissue_shares(mask: np.ndarray, size: tuple[int, int], corners: np.ndarray, extent: float) -> np.ndarray:
    """``(N,)``: the share of each tile that an ``(h, w)`` mask of the whole slide marks."""
    left, top, right, bottom = _boxes(mask.shape, size, corners, extent).T
    sums = np.pad(mask, ((1, 0), (1, 0))).cumsum(0, dtype=np.int32).cumsum(1, dtype=np.int32)
    marked = sums[bottom, right] - sums[bottom, left] - sums[top, right] + sums[top, left]
    return np.asarray(marked / ((right - left) * (bottom - top)))


def covered(shape: tuple[int, ...], size: tuple[int, int], corners: np.ndarray, extent: float) -> np.ndarray:
    """A mask of that shape over the whole slide, of what lies in some tile."""
    mask = np.zeros(shape, bool)
    for left, top, right, bottom in _boxes(shape, size, corners, extent).tolist():
        mask[top:bottom, left:right] = True
    return mask


def _boxes(shape: tuple[int, ...], size: tuple[int, int], corners: np.ndarray, extent: float) -> np.ndarray:
    """``(N, 4)``: each tile's left, top, right and bottom in a mask's pixels. None is empty."""
    pixels = np.array(shape[::-1])
    low = np.minimum(np.rint(corners * pixels / size).astype(int), pixels - 1)
    high = np.rint((corners + extent) * pixels / size).astype(int).clip(low + 1, pixels)
    return np.hstack([low, high])
