"""TIFF files: their scenes, their channels and their pyramids."""

from __future__ import annotations

import logging
import math
import re
import struct
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple
from xml.etree import ElementTree

import numpy as np
from PIL import Image

from torchmil.core.errors import MAX_PIXELS, InputError, check_pixel_count, import_extra
from torchmil.io.images.pixels import Decoding, from_array, to_8_bits, upright

if TYPE_CHECKING:
    from tifffile import TiffFile, TiffPage, TiffPageSeries

# Choose among the images and the focal planes that one TIFF file can hold.

_COMPANION = re.compile(r"\b(label|macro|thumbnail|overview|preview)\b", re.IGNORECASE)
_OVERVIEW = 3  # an image that is this many times coarser than the scan only shows where the scan lies


class Scene(NamedTuple):
    """One of tifffile's series, and the microns per pixel across and down that the file states for it."""

    series: TiffPageSeries
    resolution: tuple[float, float] | None

    @property
    def mpp(self) -> float:
        return self.resolution[0] if self.resolution else math.inf

    def __str__(self) -> str:
        page = self.series.keyframe
        return f"{page.imagewidth}x{page.imagelength} {self.series.name}".strip()


def choose_scene(scenes: Sequence[Scene], number: int | None) -> Scene:
    """The scene with that number, or else the only one that is a scan of its own."""
    listed = ", ".join(f"{i} is {scene}" for i, scene in enumerate(scenes[:12]))
    if number is not None:
        if number >= len(scenes):
            raise InputError(f"has no image {number} for `scene`; {listed}")
        return scenes[number]
    scans = [each for each in scenes if not _COMPANION.search(each.series.name.replace("_", " "))] or scenes
    main = max(scans, key=lambda each: each.series.keyframe.size)
    if main.series.kind == "ome":
        main = min(main, *scans, key=lambda each: each.mpp)
    if not all(each is main or _accompanies(each, main) for each in scans):
        raise InputError(f"holds several images ({listed}); choose one with `scene`, or export each alone")
    return main


def _accompanies(other: Scene, main: Scene) -> bool:
    """Whether an image without a telling name is only a coarser level of the scan, or its overview."""
    page = other.series.keyframe
    same_shape = is_level_of(page, main.series.keyframe)
    if other.series.kind != "ome":  # only OME states a trustworthy resolution for each image
        return same_shape or not page.is_tiled
    coarser = other.mpp / main.mpp
    return coarser >= _OVERVIEW or (same_shape and coarser > 1.4)


def is_level_of(page: TiffPage, finer: TiffPage) -> bool:
    """Whether a page has the shape of another at a smaller size."""
    ratio = finer.imagewidth / page.imagewidth
    return bool(ratio > 1.4 and abs(finer.imagelength / ratio - page.imagelength) <= 2)


def plane_count(series: TiffPageSeries) -> int:
    """How many pictures a series stacks, such as focal planes or times."""
    return math.prod(length for axis, length in zip(series.axes, series.shape) if axis not in "YXSC")


def plane_pages(series: TiffPageSeries, plane: int | None) -> list[TiffPage]:
    """The pages that hold the channels of one plane, at one level."""
    count = plane_count(series)
    if plane is None and count > 1:
        raise InputError(
            f"holds {count} focal planes or times; choose one with `plane`, from 0 to {count - 1}"
        )
    if (plane or 0) >= count:
        raise InputError(f"has no plane {plane} for `plane`, but only {count}, counted from 0")
    pages = [page.aspage() for page in series.pages]
    if count == 1:
        return pages
    axes = series.axes[: -len(series.keyframe.axes)]  # those that run across pages
    numbers = np.arange(len(pages)).reshape(series.shape[: len(axes)])
    if "C" in axes:
        numbers = np.moveaxis(numbers, axes.index("C"), -1)
    return [pages[i] for i in numbers.reshape(count, -1)[plane or 0]]


# TIFF files with one page per channel, as OME, ImageJ and QPTIFF have them.

_PRIMARIES = {"r": 0, "red": 0, "g": 1, "green": 1, "b": 2, "blue": 2}
_PACKED = {0xFF0000: 0, 0x00FF00: 1, 0x0000FF: 2}


def channel_count(level: TiffPageSeries) -> int:
    """How many grey pages make up one picture of a tifffile series. It is 1 for ordinary files."""
    count = dict(zip(level.axes, level.shape)).get("C", 1) if level.keyframe.samplesperpixel == 1 else 1
    if count > 4:
        raise InputError(
            f"the image has {count} channels, and 1 to 4 can be shown; save up to three of them as a picture"
        )
    return count


def check_complete(tiff: TiffFile) -> None:
    """Cut short, such a file passes for one grey picture: it has lost its other pages, or its description."""
    first, layout, handle = tiff.pages.first, tiff.tiff, tiff.filehandle
    if first.samplesperpixel > 1 or "C" in tiff.series[0].axes:
        return
    handle.seek(first.offset)
    (tags,) = struct.unpack(layout.tagnoformat, handle.read(layout.tagnosize))
    handle.seek(tags * layout.tagsize, 1)
    (following,) = struct.unpack(layout.offsetformat, handle.read(layout.offsetsize).ljust(layout.offsetsize))
    declared = (tiff.imagej_metadata or {}).get("channels", 1) if tiff.is_imagej else 1
    if declared > 1 or (following >= handle.size and len(first.tags) < tags):
        raise InputError("truncated image: it lacks some of its pages")


def channel_pages(level: TiffPageSeries) -> list[TiffPage]:
    """Each channel's page at the first depth and time. One that this file lacks is None."""
    outer = level.shape[level.axes.index("C") + 1 :]
    step = math.prod(outer) // level.keyframe.size
    pages = [level[i] if i < len(level) else None for i in range(0, channel_count(level) * step, step)]
    return [page if page is not None and page.parent is level.parent else None for page in pages]


def compose(tiff: TiffFile, planes: np.ndarray, notes: list[str]) -> np.ndarray:
    """``(H, W, 2 to 4)`` uint8 channels as RGB or RGBA."""
    count = planes.shape[2]
    order = _declared_order(tiff)[: min(count, 3)]
    if None in order or len(set(order)) != min(count, 3):
        order = [0, 1, 2][:count]
    rgb = np.zeros((*planes.shape[:2], 3), np.uint8)
    rgb[..., order] = planes[..., :3]
    shown = ", ".join(("red", "green", "blue")[place] for place in order)
    if count == 4:
        names = [channel.get("Name", "").lower() for channel in _ome(tiff, "Channel")]
        if names[3:4] in (["a"], ["alpha"]) or planes[..., 3].min() == 255:
            return np.dstack([rgb, planes[..., 3]])
        rgb, shown = rgb + np.minimum(planes[..., 3:], 255 - rgb), f"{shown}, grey"
    if count != 3:
        notes.append(f"its {count} channels are shown as {shown}; for other colours, save it as RGB")
    return rgb


def significant_bits(tiff: TiffFile) -> int | None:
    """How many bits of each sample the file says that it uses."""
    for pixels in _ome(tiff, "Pixels"):
        if (bits := pixels.get("SignificantBits", "")).isdecimal():
            return int(bits)
    highest = int(np.max(tiff.pages.first.tags.valueof("MaxSampleValue", 0)))
    # Some programs write the brightest pixel there, which is no depth.
    return highest.bit_length() if highest and not highest & (highest + 1) else None


def _declared_order(tiff: TiffFile) -> list[Any]:
    """For each channel, 0, 1 or 2 if the file names or colours it red, green or blue, and otherwise None."""
    if tiff.is_imagej:
        tables = np.asarray((tiff.imagej_metadata or {}).get("LUTs", ()))
        brightest = tables[:, :, -1].tolist() if tables.ndim == 3 else []
        return [_PACKED.get(red << 16 | green << 8 | blue) for red, green, blue in brightest]
    order = []
    for channel in _ome(tiff, "Channel"):
        colour = channel.get("Color", "")  # RGBA as one signed number
        packed = int(colour) >> 8 & 0xFFFFFF if colour.removeprefix("-").isdecimal() else 0
        order.append(_PRIMARIES.get(channel.get("Name", "").lower(), _PACKED.get(packed)))
    return order


def _ome(tiff: TiffFile, tag: str) -> list[ElementTree.Element]:
    """The first image's elements of one kind."""
    try:
        image = ElementTree.fromstring(tiff.ome_metadata).find("{*}Image") if tiff.is_ome else None
    except ElementTree.ParseError:
        return []
    return [] if image is None else image.findall(f".//{{*}}{tag}")


# TIFF files and slide pyramids.

_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _PALETTE, _CMYK, _YCBCR = 0, 1, 2, 3, 5, 6
_JPEG = (6, 7, 33003, 33005, 34712)  # these codecs hand back RGB
_BUILT_IN = (1, 8, 32946, 32773)  # tifffile decodes these without imagecodecs
_SLIDE_PIXELS = 100_000_000
_SMALLEST_SCAN = 2048  # pixels along a tiled picture, beyond which it is no single field
_MOST_SHRUNK = 2  # times, that a slide may be for one picture
_MICRONS = {"µm": 1.0, "μm": 1.0, "um": 1.0, "nm": 1e-3, "mm": 1e3, "cm": 1e4, "m": 1e6}

logging.getLogger("tifffile").addHandler(logging.NullHandler())  # our own error names the cause


def stated_resolution(tiff: TiffFile, number: int) -> tuple[float, float] | None:
    """One series' microns per pixel across and down, from OME's, Aperio's, ImageJ's or TIFF's own fields."""
    page = tiff.series[number].keyframe
    if tiff.is_ome:
        images = ElementTree.fromstring(tiff.ome_metadata).findall(".//{*}Pixels")
        if number < len(images) and (pixels := images[number]).get("PhysicalSizeX"):
            across, down = (
                float(pixels.get(key, 0)) * _MICRONS.get(pixels.get(f"{key}Unit", "µm"), 0)
                for key in ("PhysicalSizeX", "PhysicalSizeY")
            )
            return across, down or across
    if found := re.search(r"\|\s*MPP\s*=\s*(\d*[.,]?\d+)", page.description):
        return (float(found[1].replace(",", ".")),) * 2
    if "XResolution" not in page.tags:
        return None
    unit = {2: 25400.0, 3: 1e4, 4: 1e3, 5: 1.0}.get(int(page.resolutionunit))
    if tiff.is_imagej and tiff.imagej_metadata.get("unit") in ("micron", "um", "µm", "\\u00B5m"):
        unit = 1.0
    across, down = page.resolution
    return (unit / across, unit / down) if unit and across and down else None


def look_at_tiff(tiff: TiffFile, decoding: Decoding) -> int:
    """Note what an open file's header says, and return the longer side of its picture."""
    first = tiff.pages.first
    with suppress(ValueError, ElementTree.ParseError):  # a picture can do without
        decoding.state_resolution(*stated_resolution(tiff, 0) or (0, 0))
    side = int(max(first.imagelength, first.imagewidth))
    is_scan = first.is_tiled and decoding.mpp is not None and side > _SMALLEST_SCAN
    is_huge = first.imagelength * first.imagewidth > _SLIDE_PIXELS
    decoding.is_slide |= len(_levels(tiff)) > 1 or tiff.is_svs or is_scan or is_huge
    return side


def read_tiff(file: BinaryIO, size: int | None, decoding: Decoding, *, shrinks: bool) -> Image.Image:
    """The first picture, or the pyramid level that suits ``size``, upright and in RGB.

    ``shrinks`` says that a model will work on it at that size, which would leave nothing of a slide.
    """
    import tifffile

    notes = decoding.notes
    with tifffile.TiffFile(file) as tiff:
        first, levels = tiff.pages.first, _levels(tiff)
        side = look_at_tiff(tiff, decoding)
        if shrinks and size and decoding.is_slide and side > _MOST_SHRUNK * size:
            raise InputError(
                f"is a slide of {side} pixels, and would lose its cells as one picture of {size}; give "
                "`Tiling.mpp`, such as `Tiling.mpp=0.5`, to work tile by tile"
            )
        page, level = _choose_level(levels, None if shrinks else size)
        check_pixel_count(page.imagelength * page.imagedepth, page.imagewidth)
        check_pixel_count(page.tilelength * page.tiledepth, page.tilewidth)
        if page.samplesperpixel > 5 or (page.samplesperpixel == 5 and page.photometric != _CMYK):
            raise InputError(f"the image has {page.samplesperpixel} channels; 1 to 4 can be shown")
        plain = (
            page.compression in _BUILT_IN and page.bitspersample in (1, 8, 16, 32, 64) and page.predictor < 3
        )
        if not plain and find_spec("imagecodecs") is None:
            import_extra("imagecodecs", "formats", "this TIFF's compression")
        check_complete(tiff)
        planes = _channels(level, notes) if level is not None and channel_count(level) > 1 else None
        values = _samples(page) if planes is None else planes
        if page.bitspersample in (16, 32) and (planes is not None or page.photometric != _PALETTE):
            values = _scaled(values, planes is None and bool(page.extrasamples), tiff, decoding)
        elif values.dtype.kind == "u" and page.bitspersample != 8 and page.photometric != _PALETTE:
            values = values / np.float32(2**page.bitspersample - 1)
        if planes is None:
            picture = _interpret(page, values)
        else:
            picture = from_array(compose(tiff, to_8_bits(values), notes))
        return upright(picture, first.tags.valueof("Orientation"))


def _levels(tiff: TiffFile) -> list[tuple[TiffPageSeries, TiffPage]]:
    """From large to small, each level's first page, and its series if that page starts one."""
    first, series = tiff.pages.first, tiff.series[0]
    own = any(page is not None and page.parent is tiff and page.offset == first.offset for page in series[:1])
    # Plain pages of falling size are a document, not a pyramid, unless tiled or marked as reduced.
    reduced = [(level.keyframe, level) for level in series.levels[1:]]
    return [
        (first, series if own else None),
        *((page, level) for page, level in reduced if page.is_tiled or page.is_reduced or page.is_subifd),
    ]


def _choose_level(
    levels: list[tuple[TiffPageSeries, TiffPage]], size: int | None
) -> tuple[TiffPageSeries, TiffPage]:
    allowed = [each for each in levels if each[0].imagelength * each[0].imagewidth <= MAX_PIXELS] or levels[
        -1:
    ]
    covering = [each for each in allowed if size and max(each[0].imagelength, each[0].imagewidth) >= size]
    return covering[-1] if covering else allowed[0]


def _samples(page: TiffPage) -> np.ndarray:
    """``(H, W, samples)``."""
    end = page.parent.filehandle.size
    if any(at + count > end for at, count in zip(page.dataoffsets, page.databytecounts)):
        raise InputError("truncated image: its pixels run past the end of the file")
    # (separate samples, depth, rows, columns, interleaved samples)
    values = page.asarray(squeeze=False).reshape(page.keyframe.shaped)[:, 0]
    return np.moveaxis(values, 0, -1).reshape(*values.shape[1:3], -1)


def _channels(level: TiffPageSeries, notes: list[str]) -> np.ndarray | None:
    """``(H, W, channels)``, or None if the others are in other files."""
    pages = channel_pages(level)
    if all(page is not None for page in pages):
        return np.concatenate([_samples(page) for page in pages], -1)
    if len(level) == 1 and level.dataoffset is not None:  # ImageJ may describe only the first page
        check_pixel_count(level.size // len(pages) // level.keyframe.imagewidth, level.keyframe.imagewidth)
        first = tuple(slice(None) if axis in "CYX" else 0 for axis in level.axes)
        return np.moveaxis(level.asarray()[first], 0, -1)
    if "FileName" not in (level.parent.ome_metadata or ""):
        raise InputError(f"truncated image: it lacks some of its {len(pages)} channels")
    notes.append(
        f"it holds one of {len(pages)} channels, which is shown as grey; for colour, save them as RGB"
    )
    return None


def _scaled(values: np.ndarray, alpha: bool, tiff: TiffFile, decoding: Decoding) -> np.ndarray:
    if values.dtype.kind != "u":
        return values
    alpha = alpha and values.shape[2] in (2, 4)
    colour = values[..., :-1] if alpha else values
    declared = significant_bits(tiff)
    colour = decoding.scaled(colour, declared)
    if not alpha or colour.dtype == values.dtype:
        return values if alpha else colour
    opacity = values[..., -1:]  # which may use the whole range even so
    bits = decoding.bits or declared or decoding.assumed or 0
    opacity = to_8_bits(opacity if int(opacity.max()) >> bits else Decoding(bits).scaled(opacity))
    return np.concatenate([colour, opacity], -1)


def _interpret(page: TiffPage, values: np.ndarray) -> Image.Image:
    kind = page.photometric
    if kind == _PALETTE:
        table = page.colormap.T
        table = (table >> 8 if table.max() > 255 else table).astype(np.uint8)
        return from_array(table[values[..., 0].astype(np.uint16)])
    if kind not in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _CMYK, _YCBCR):
        raise InputError(f"the TIFF colour model {getattr(kind, 'name', kind)} is not supported")
    values = to_8_bits(values)
    channels = 1 if kind in (_WHITE_IS_ZERO, _BLACK_IS_ZERO) else 4 if kind == _CMYK else 3
    colour, extra = values[..., :channels], values[..., channels:]
    has_alpha = extra.shape[2] == 1 and (kind == _RGB or tuple(page.extrasamples) in ((1,), (2,)))
    if extra.shape[2] and not has_alpha:
        raise InputError(f"the image has {values.shape[2]} channels that are neither colour nor transparency")
    if kind == _WHITE_IS_ZERO:
        colour = 255 - colour
    elif kind == _CMYK or (kind == _YCBCR and page.compression not in _JPEG):
        mode = "CMYK" if kind == _CMYK else "YCbCr"
        colour = np.asarray(Image.frombytes(mode, colour.shape[1::-1], colour.tobytes()).convert("RGB"))
    return from_array(np.concatenate([colour, extra], -1), premultiplied=tuple(page.extrasamples) == (1,))
