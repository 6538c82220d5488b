"""TIFF files with one page per channel, as OME, ImageJ and QPTIFF have them."""

import math
import struct
from typing import Any
from xml.etree import ElementTree

import numpy as np

from torchmil.errors import InputError

_PRIMARIES = {"r": 0, "red": 0, "g": 1, "green": 1, "b": 2, "blue": 2}
_PACKED = {0xFF0000: 0, 0x00FF00: 1, 0x0000FF: 2}


def channel_count(level: Any) -> int:
    """How many grey pages make up one picture of a tifffile series. It is 1 for ordinary files."""
    count = dict(zip(level.axes, level.shape)).get("C", 1) if level.keyframe.samplesperpixel == 1 else 1
    if count > 4:
        raise InputError(
            f"the image has {count} channels, and 1 to 4 can be shown; save up to three of them as a picture"
        )
    return count


def check_complete(tiff: Any) -> None:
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


def channel_pages(level: Any) -> list[Any]:
    """Each channel's page at the first depth and time. One that this file lacks is None."""
    outer = level.shape[level.axes.index("C") + 1 :]
    step = math.prod(outer) // level.keyframe.size
    pages = [level[i] if i < len(level) else None for i in range(0, channel_count(level) * step, step)]
    return [page if page is not None and page.parent is level.parent else None for page in pages]


def compose(tiff: Any, planes: np.ndarray, notes: list[str]) -> np.ndarray:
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


def significant_bits(tiff: Any) -> int | None:
    """How many bits of each sample the file says that it uses."""
    for pixels in _ome(tiff, "Pixels"):
        if (bits := pixels.get("SignificantBits", "")).isdecimal():
            return int(bits)
    highest = int(np.max(tiff.pages.first.tags.valueof("MaxSampleValue", 0)))
    # Some programs write the brightest pixel there, which is no depth.
    return highest.bit_length() if highest and not highest & (highest + 1) else None


def _declared_order(tiff: Any) -> list[Any]:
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


def _ome(tiff: Any, tag: str) -> list[ElementTree.Element]:
    """The first image's elements of one kind."""
    try:
        image = ElementTree.fromstring(tiff.ome_metadata).find("{*}Image") if tiff.is_ome else None
    except ElementTree.ParseError:
        return []
    return [] if image is None else image.findall(f".//{{*}}{tag}")
