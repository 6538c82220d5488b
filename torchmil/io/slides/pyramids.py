"""A slide's levels: read through OpenSlide, decoded from a TIFF's own tiles, or held in memory."""

from __future__ import annotations

import threading
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np
from PIL import Image

from torchmil.core.errors import InputError, check_pixel_count, import_extra
from torchmil.core.layouts import Bounds
from torchmil.io.images.pixels import depth_of, to_8_bits
from torchmil.io.images.reading import read_whole
from torchmil.io.images.tiff import Scene, is_level_of, plane_pages, significant_bits, stated_resolution

if TYPE_CHECKING:
    from tifffile import TiffFile, TiffPage

# What a reader of slide files provides.


class Pyramid(Protocol):
    """Levels from the finest to the coarsest. Several threads may read at once.

    Attributes:
        sizes: each level's width and height.
        downsamples: each level's pixel, in full-resolution pixels.
        resolution: the microns per pixel across and down that the file states, if it does.
        bounds, profile: the scanned part, and the ICC profile, if the file has them.
        peak: the brightest pixel of a deep file that does not declare its depth.
    """

    sizes: list[tuple[int, int]]
    downsamples: list[float]
    resolution: tuple[float, float] | None
    bounds: Bounds | None = None
    profile: bytes | None = None
    peak: int | None = None

    def region(self, level: int, x: int, y: int, width: int, height: int) -> np.ndarray:
        """``(height, width, 3)`` uint8 of a box inside a level, in that level's pixels."""

    def close(self) -> None: ...


# A slide's levels, read through OpenSlide or held in memory.


class OpenSlidePyramid(Pyramid):
    """The scanners' own formats."""

    def __init__(self, path: Path) -> None:
        openslide = import_extra("openslide", "slides", "reading this slide")
        if openslide.OpenSlide.detect_format(path) is None:
            raise InputError(
                "damaged, incomplete, or of a format that OpenSlide does not read; export it as OME-TIFF"
            )
        self._slide = openslide.OpenSlide(path)
        self.sizes, self.downsamples = list(self._slide.level_dimensions), list(self._slide.level_downsamples)
        across, down = (self._slide.properties.get(f"openslide.mpp-{axis}") for axis in "xy")
        self.resolution = (float(across), float(down or across)) if across else None
        box = [self._slide.properties.get(f"openslide.bounds-{key}") for key in ("x", "y", "width", "height")]
        if None not in box:
            self.bounds = int(box[0]), int(box[1]), int(box[2]), int(box[3])
        if self._slide.color_profile is not None:
            self.profile = self._slide.color_profile.tobytes()

    def region(self, level: int, x: int, y: int, width: int, height: int) -> np.ndarray:
        corner = round(x * self.downsamples[level]), round(y * self.downsamples[level])
        picture = self._slide.read_region(corner, level, (width, height))
        canvas = Image.new("RGB", picture.size, "white")  # what was not scanned is transparent
        canvas.paste(picture, mask=picture)
        return np.asarray(canvas)

    def close(self) -> None:
        self._slide.close()


class FlatPyramid(Pyramid):
    """An ordinary image, decoded whole."""

    def __init__(
        self, path: Path, resolution: tuple[float, float] | None, profile: bytes | None, bits: int | None
    ) -> None:
        pixels, self.peak = read_whole(path, bits)
        self._pixels = pixels.permute(1, 2, 0).numpy()
        self.sizes, self.downsamples = [(self._pixels.shape[1], self._pixels.shape[0])], [1.0]
        self.resolution = resolution
        self.profile = profile

    def region(self, level: int, x: int, y: int, width: int, height: int) -> np.ndarray:
        return np.ascontiguousarray(self._pixels[y : y + height, x : x + width])

    def close(self) -> None:
        pass


# Slides in TIFF files, read by decoding the file's own tiles. That is quicker than OpenSlide's painting.

_GREY, _RGB, _YCBCR, _JPEG = 1, 2, 6, 7
_CACHE_BYTES = 192 * 2**20


def is_plain(page: TiffPage) -> bool:
    """Whether a page's decoded values are its upright colours."""
    colours = page.photometric in (_GREY, _RGB) or (page.photometric == _YCBCR and page.compression == _JPEG)
    return bool(colours and page.tags.valueof("Orientation", 1) == 1 and page.imagedepth == 1)


def scenes_of(tiff: TiffFile) -> list[Scene]:
    return [Scene(series, stated_resolution(tiff, number)) for number, series in enumerate(tiff.series)]


class TiffPyramid(Pyramid):
    """Tiled or striped, with the channels interleaved, in planes, or on one page each."""

    def __init__(self, tiff: TiffFile, scene: Scene, plane: int | None, bits: int | None) -> None:
        import_extra("imagecodecs", "slides", "reading this slide")
        self._tiff, self._lock = tiff, threading.Lock()
        series, self.resolution = scene
        self.profile = series.keyframe.iccprofile
        lengths = dict(zip(series.axes, series.shape))
        channels = lengths.get("C", 1) * lengths.get("S", 1)
        self._alpha = channels == 4 and series.keyframe.photometric == _RGB
        if channels > 3 and not self._alpha:
            raise InputError(f"has {channels} channels; export up to three of them as red, green and blue")
        self._levels = [plane_pages(level, plane) for level in series.levels]
        if len(self._levels[0]) * series.keyframe.samplesperpixel != channels:
            raise InputError(f"says that it has {channels} channels, but does not hold a picture of each")
        if len(series.levels) == len(series.pages) == 1 and series is tiff.series[0]:
            self._levels += _unlisted_levels(tiff, self.resolution)
        for page in (page for pages in self._levels for page in pages):
            check_pixel_count(*_chunk_shape(page))
            ends = np.add(page.dataoffsets, page.databytecounts)
            if ends.max() > tiff.filehandle.size:
                raise InputError("truncated slide: its pixels run past the end of the file")
        self.sizes = [(pages[0].imagewidth, pages[0].imagelength) for pages in self._levels]
        self.downsamples = [_downsample(self.sizes[0], size) for size in self.sizes]
        rows, columns = _chunk_shape(self._levels[0][0])
        self._chunk = lru_cache(max(2, _CACHE_BYTES // (3 * rows * columns)))(self._decode)
        self._white: int | None = None
        if series.dtype.kind == "u" and series.dtype.itemsize > 1:
            peak = self._brightest()
            declared = significant_bits(tiff)
            if declared is None or declared >= 8 * series.dtype.itemsize or peak >> declared:
                self.peak = peak
                declared = bits or depth_of(peak)
            if peak >> declared:
                raise InputError(f"its pixels reach {peak}, more than {declared} bits hold; check `bits`")
            self._white = 2**declared - 1

    def _brightest(self) -> int:
        """The highest value in a sample of the coarsest level."""
        level = len(self.sizes) - 1
        (width, height), (rows, columns) = self.sizes[level], _chunk_shape(self._levels[level][0])
        places = list(np.ndindex(-(-height // rows), -(-width // columns)))
        return max(int(self._values(level, *place).max()) for place in places[:: 1 + len(places) // 64])

    def _values(self, level: int, row: int, column: int) -> np.ndarray:
        planes = []
        for page in self._levels[level]:
            rows, columns = _chunk_shape(page)
            across, down = -(-page.imagewidth // columns), -(-page.imagelength // rows)
            separate = page.samplesperpixel if page.planarconfig == 2 else 1
            for plane in range(separate):
                index = (plane * down + row) * across + column
                with self._lock:
                    self._tiff.filehandle.seek(page.dataoffsets[index])
                    data = self._tiff.filehandle.read(page.databytecounts[index])
                    decode = page.decode
                if data:
                    planes.append(decode(data, index, jpegtables=page.jpegtables)[0][0])
                else:  # not scanned
                    blank = 255 if page.photometric != _GREY and page.dtype == np.uint8 else 0
                    planes.append(
                        np.full((rows, columns, page.samplesperpixel // separate), blank, page.dtype)
                    )
        return np.asarray(planes[0] if len(planes) == 1 else np.concatenate(planes, -1))

    def _decode(self, level: int, row: int, column: int) -> np.ndarray:
        values = self._values(level, row, column)
        values = to_8_bits(values if self._white is None else np.minimum(values / np.float32(self._white), 1))
        if self._alpha:
            return (255 - (255 - values[..., :3]) * (values[..., 3:] / np.float32(255))).astype(np.uint8)
        return np.pad(values, ((0, 0), (0, 0), (0, 1))) if values.shape[2] == 2 else values

    def region(self, level: int, x: int, y: int, width: int, height: int) -> np.ndarray:
        rows, columns = _chunk_shape(self._levels[level][0])
        out = np.empty((height, width, 3), np.uint8)
        for top in range(y - y % rows, y + height, rows):
            for left in range(x - x % columns, x + width, columns):
                chunk = self._chunk(level, top // rows, left // columns)
                y0, y1 = max(y, top), min(y + height, top + rows)
                x0, x1 = max(x, left), min(x + width, left + columns)
                out[y0 - y : y1 - y, x0 - x : x1 - x] = chunk[y0 - top : y1 - top, x0 - left : x1 - left]
        return out

    def close(self) -> None:
        self._chunk.cache_clear()
        self._tiff.close()


def _chunk_shape(page: TiffPage) -> tuple[int, int]:
    if page.is_tiled:
        return page.tilelength, page.tilewidth
    return min(page.rowsperstrip, page.imagelength), page.imagewidth


def _unlisted_levels(tiff: TiffFile, resolution: tuple[float, float] | None) -> list[list[TiffPage]]:
    """Tiled pages that show the first at a smaller size, which some writers do not mark as its levels."""
    levels = [tiff.pages.first]
    for series, stated in scenes_of(tiff)[1:]:
        page = series.keyframe
        alike = page.is_tiled and is_plain(page) and page.samplesperpixel == levels[0].samplesperpixel
        another_scene = tiff.is_ome and stated == resolution
        if alike and is_level_of(page, levels[-1]) and not another_scene:
            levels.append(page)
    return [[page] for page in levels[1:]]


def _downsample(full: tuple[int, int], size: tuple[int, int]) -> float:
    """A level's size is rounded, so a whole factor that explains it is the true one."""
    ratio = max(full) / max(size)
    return float(round(ratio)) if abs(max(full) / round(ratio) - max(size)) < 1 else ratio
