"""An open slide: any box at any scale, its tissue, and its tiles."""

import io
import math
import os
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Self

import numpy as np
import torch
from PIL import Image, ImageCms
from torch import Tensor

from torchmil.core.errors import InputError, check_count, check_pixel_count, check_positive, one_line
from torchmil.core.layouts import SlideGeometry
from torchmil.core.types import Record
from torchmil.io.images.pixels import believable_mpp
from torchmil.io.slides.pyramids import Pyramid
from torchmil.io.slides.tiling import Tiling, tile_corners
from torchmil.io.slides.tissue import Tissue, find_tissue

# Convert a scanner's colours to sRGB, by the ICC profile in its file.

_PROBE = np.array([[(240, 240, 240), (230, 150, 200), (105, 60, 145), (130, 85, 50)]], np.uint8)
_SAME = 2  # of 255: a profile that moves none of those colours further is as good as sRGB

Conversion = Callable[[np.ndarray], np.ndarray]


def colour_conversion(profile: bytes | None, srgb: bool | None) -> Conversion | None:
    """What to apply to ``(h, w, 3)`` uint8 pixels, or None if they stay as they are.

    With ``srgb`` at None, nobody has chosen, so a profile that would change the colours gets a warning.
    """
    if profile is None or srgb is False:
        return None
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), "RGB", "RGB")
    except (OSError, ImageCms.PyCMSError) as error:
        if srgb:
            raise InputError(f"its colour profile is unusable ({one_line(error)}); omit `srgb`") from error
        return None

    def convert(pixels: np.ndarray) -> np.ndarray:
        return np.asarray(transform.apply(Image.fromarray(pixels)))

    if srgb:
        return convert
    if np.abs(convert(_PROBE).astype(int) - _PROBE).max() > _SAME:
        name = ImageCms.getProfileDescription(source).strip()
        warnings.warn(
            f"a slide has the colour profile {name!r}, which is not applied, so its colours differ from "
            "other scanners'; give `srgb=True` to apply it, or `srgb=False` to confirm",
            stacklevel=1,
        )
    return None


# The open slide.

_LARGEST_READ = 2048
_MOST_ENLARGED = 16
_LARGEST_OVERVIEW = 4096


class Slide:
    """What `open_slide` returns. Close it, or use it in a ``with`` block.

    Attributes:
        path: the file.
        size: the width and height at full resolution.
        mpp: microns per full-resolution pixel, or None if the file states none that is plausible.
        geometry: those two, and the scanned part, where QuPath has its origin.
        downsamples: the pixel of each of the file's levels, in full-resolution pixels.
        peak: the brightest pixel of a deep file that does not declare its depth.
        mend_tissue: if set, it takes the mask of the tissue that was found, and gives the one to use.
    """

    def __init__(
        self, path: Path, opener: Callable[[], Pyramid], mpp: float | None = None, srgb: bool | None = None
    ) -> None:
        self._opener = opener
        self._opened: dict[int, Pyramid] = {}
        pyramid = self._pyramid
        self.path = path
        self.size = pyramid.sizes[0]
        self.downsamples = pyramid.downsamples
        stated, self._doubt = believable_mpp(pyramid.resolution)
        bounds = None if pyramid.bounds == (0, 0, *self.size) else pyramid.bounds
        self.geometry = SlideGeometry(self.size, stated, bounds=bounds).told(mpp, path)
        self.mend_tissue: Callable[[np.ndarray], np.ndarray] | None = None
        self.peak = pyramid.peak
        self._srgb = srgb
        self._convert = colour_conversion(pyramid.profile, srgb)
        self._tissue: dict[tuple[int, bool], Tissue] = {}

    @property
    def _pyramid(self) -> Pyramid:
        """Each process opens the file itself, since forked ones would share its position."""
        if os.getpid() not in self._opened:
            self._opened[os.getpid()] = self._opener()
        return self._opened[os.getpid()]

    def __getstate__(self) -> Record:
        return vars(self) | {"_opened": {}, "_convert": None}

    def __setstate__(self, state: Record) -> None:
        vars(self).update(state)
        self._convert = colour_conversion(self._pyramid.profile, bool(self._srgb))

    @property
    def mpp(self) -> float | None:
        return self.geometry.mpp

    @mpp.setter
    def mpp(self, value: float | None) -> None:
        self.geometry = replace(self.geometry, mpp=value)

    def known_mpp(self) -> float:
        """`mpp`, or an error that says how to supply it."""
        if self.mpp is None:
            raise InputError(f"{self.path}: {self._doubt}; give its microns per pixel with `slide_mpp`")
        return self.mpp

    def read(self, x: int, y: int, width: int, height: int, mpp: float | None = None) -> Tensor:
        """A ``(3, height, width)`` uint8 picture. What lies outside the slide is white.

        Args:
            x, y: its top left corner, in full-resolution pixels.
            width, height: its size, in its own pixels.
            mpp: its microns per pixel; by default the slide's own.
        """
        width, height = (int(side) if isinstance(side, Tensor) else side for side in (width, height))
        check_count("width", width)
        check_count("height", height)
        check_positive("mpp", mpp, optional=True)
        check_pixel_count(height, width)
        scale = 1 if mpp is None else mpp / self.known_mpp()
        box = int(x), int(y), max(1, round(width * scale)), max(1, round(height * scale))
        return torch.from_numpy(self.view(box, (width, height)).transpose(2, 0, 1).copy())

    def view(self, box: tuple[float, float, float, float], size: tuple[int, int]) -> np.ndarray:
        """A full-resolution box (x, y, width, height) as ``(size[1], size[0], 3)`` uint8.

        It comes from the coarsest level that has the detail.
        """
        (x, y, across, down), (width, height) = box, size
        level = self.level_for(min(across / width, down / height))
        step = self.downsamples[level]
        if down / step > _LARGEST_READ and height > 1 and (down >= across or width == 1):
            half = height // 2
            cut = down * half / height
            upper = self.view((x, y, across, cut), (width, half))
            return np.vstack([upper, self.view((x, y + cut, across, down - cut), (width, height - half))])
        if across / step > _LARGEST_READ and width > 1:
            half = width // 2
            cut = across * half / width
            left = self.view((x, y, cut, down), (half, height))
            return np.hstack([left, self.view((x + cut, y, across - cut, down), (width - half, height))])
        return self._resample(level, (x / step, y / step, across / step, down / step), size)

    def level_for(self, scale: float) -> int:
        """The coarsest level that has the detail for pixels of ``scale`` full-resolution ones."""
        return max((i for i, step in enumerate(self.downsamples) if step <= 1.02 * scale), default=0)

    def _resample(self, level: int, box: tuple[float, ...], size: tuple[int, int]) -> np.ndarray:
        x, y, across, down = box
        factor = max(1, round(across / size[0]))
        if abs(across - factor * size[0]) <= 0.5 and abs(down - factor * size[1]) <= 0.5:
            pixels = self._padded(level, round(x), round(y), factor * size[0], factor * size[1])
            return pixels if factor == 1 else np.asarray(Image.fromarray(pixels).reduce(factor))
        # The filter reaches past the box, as far as the slide goes.
        margin, (width, height) = factor + 1, self._pyramid.sizes[level]
        left, top = (min(math.floor(at), max(0, math.floor(at) - margin)) for at in (x, y))
        right, bottom = (
            max(math.ceil(end), min(most, math.ceil(end) + margin))
            for end, most in ((x + across, width), (y + down, height))
        )
        picture = Image.fromarray(self._padded(level, left, top, right - left, bottom - top))
        inside = x - left, y - top, x - left + across, y - top + down
        return np.asarray(picture.resize(size, Image.Resampling.BILINEAR, inside))

    def _padded(self, level: int, x: int, y: int, width: int, height: int) -> np.ndarray:
        columns, rows = self._pyramid.sizes[level]
        left, top, right, bottom = max(0, x), max(0, y), min(columns, x + width), min(rows, y + height)
        if right <= left or bottom <= top:
            return np.full((height, width, 3), 255, np.uint8)
        try:
            pixels = self._pyramid.region(level, left, top, right - left, bottom - top)
        except MemoryError:
            raise
        except Exception as error:  # decoders raise every kind of error on damaged files
            raise InputError(f"{self.path}: damaged slide: {one_line(error)}") from error
        if self._convert is not None:
            pixels = self._convert(pixels)
        if pixels.shape[:2] == (height, width):
            return pixels
        around = (top - y, y + height - bottom), (left - x, x + width - right), (0, 0)
        return np.pad(pixels, around, constant_values=255)

    def overview(self, side: int) -> np.ndarray:
        """The whole slide as ``(h, w, 3)`` uint8, with its longer side at most ``side``."""
        width, height = (max(1, round(n * min(1, side / max(self.size)))) for n in self.size)
        return self.view((0, 0, *self.size), (width, height))

    def tissue(self, tiling: Tiling) -> Tissue:
        """The tissue and the pen marks, as masks over the whole slide."""
        if tiling.tissue is not None:
            raise InputError(
                "Tiling(tissue=) applies in an Annotator; a single slide's tissue is found by colour"
            )
        side = min(_LARGEST_OVERVIEW, math.ceil(16 * max(self.size) / self.extent(tiling)))
        key = side, tiling.keep_ink
        if key not in self._tissue:
            overview = self.overview(side)
            mpp = (tiling.slide_mpp or self.known_mpp()) * max(self.size) / max(overview.shape[:2])
            found = find_tissue(overview, keep_ink=tiling.keep_ink, mpp=mpp)
            if self.mend_tissue is not None:
                mask = self.mend_tissue(found.mask)
                found = Tissue(mask, np.zeros_like(mask), found.background, found.fluorescent)
            self._tissue = {key: found}
        return self._tissue[key]

    def extent(self, tiling: Tiling) -> int:
        """The side of a tile, in full-resolution pixels. A scale that is far from the slide's is an error."""
        mpp = tiling.slide_mpp or self.known_mpp()
        extent = tiling.extent(mpp)
        if mpp > _MOST_ENLARGED * tiling.mpp:
            raise InputError(
                f"{self.path}: has {mpp:.3g} microns per pixel, so tiles at {tiling.mpp:g} would show "
                "only blur; raise `Tiling.mpp`, or correct `slide_mpp`"
            )
        if extent > _MOST_ENLARGED * max(self.size):
            raise InputError(
                f"{self.path}: is {mpp * max(self.size):.0f} microns across, and a tile would be "
                f"{mpp * extent:.0f}; lower `Tiling.mpp` or `Tiling.size`, or correct `slide_mpp`"
            )
        return extent

    def tiles(self, tiling: Tiling) -> np.ndarray:
        """``(N, 2)`` corners (x, y), in full-resolution pixels, of the tiles that hold tissue."""
        return tile_corners(self.tissue(tiling), self.size, self.extent(tiling), tiling)

    def close(self) -> None:
        self._pyramid.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Slide({str(self.path)!r}, size={self.size}, mpp={self.mpp})"
