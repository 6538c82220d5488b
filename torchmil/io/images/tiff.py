"""TIFF files and slide pyramids."""

import logging
from importlib.util import find_spec
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from torchmil.errors import InputError, import_extra
from torchmil.io.images.channels import (
    channel_count,
    channel_pages,
    check_complete,
    compose,
    significant_bits,
)
from torchmil.io.images.pixels import apply_depth, from_array, to_8_bits, upright
from torchmil.limits import MAX_PIXELS, check_pixel_count

_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _PALETTE, _CMYK, _YCBCR = 0, 1, 2, 3, 5, 6
_JPEG = (6, 7, 33003, 33005, 34712)  # these codecs hand back RGB
_BUILT_IN = (1, 8, 32946, 32773)  # tifffile decodes these without imagecodecs
_SLIDE_PIXELS = 100_000_000
WHOLE_SLIDE = (
    "this slide or pyramid is read as one picture, which keeps little of its detail; "
    "give --mpp, such as --mpp 0.5, or a Tiling, to work tile by tile"
)

logging.getLogger("tifffile").addHandler(logging.NullHandler())  # our own error names the cause


def read_tiff(
    file: BinaryIO, size: int | None, bits: int | None = None, notes: list[str] | None = None
) -> Image.Image:
    """The first picture, or the pyramid level that suits ``size``, upright and in RGB.

    ``bits`` is the depth in use. What the user should be told is added to ``notes``.
    """
    import tifffile

    notes = [] if notes is None else notes
    with tifffile.TiffFile(file) as tiff:
        first, levels = tiff.pages.first, _levels(tiff)
        page, level = _choose_level(levels, size)
        if len(levels) > 1 or tiff.is_svs or page.imagelength * page.imagewidth > _SLIDE_PIXELS:
            notes.append(WHOLE_SLIDE)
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
            values = _scaled(values, planes is None and bool(page.extrasamples), tiff, bits, notes)
        elif values.dtype.kind == "u" and page.bitspersample != 8 and page.photometric != _PALETTE:
            values = values / np.float32(2**page.bitspersample - 1)
        if planes is None:
            picture = _interpret(page, values)
        else:
            picture = from_array(compose(tiff, to_8_bits(values), notes))
        return upright(picture, first.tags.valueof("Orientation"))


def _levels(tiff: Any) -> list[tuple[Any, Any]]:
    """From large to small, each level's first page, and its series if that page starts one."""
    first, series = tiff.pages.first, tiff.series[0]
    own = any(page is not None and page.parent is tiff and page.offset == first.offset for page in series[:1])
    # Plain pages of falling size are a document, not a pyramid, unless tiled or marked as reduced.
    reduced = [(level.keyframe, level) for level in series.levels[1:]]
    return [
        (first, series if own else None),
        *((page, level) for page, level in reduced if page.is_tiled or page.is_reduced or page.is_subifd),
    ]


def _choose_level(levels: list[tuple[Any, Any]], size: int | None) -> tuple[Any, Any]:
    allowed = [each for each in levels if each[0].imagelength * each[0].imagewidth <= MAX_PIXELS] or levels[
        -1:
    ]
    covering = [each for each in allowed if size and max(each[0].imagelength, each[0].imagewidth) >= size]
    return covering[-1] if covering else allowed[0]


def _samples(page: Any) -> np.ndarray:
    """``(H, W, samples)``."""
    end = page.parent.filehandle.size
    if any(at + count > end for at, count in zip(page.dataoffsets, page.databytecounts)):
        raise InputError("truncated image: its pixels run past the end of the file")
    # (separate samples, depth, rows, columns, interleaved samples)
    values = page.asarray(squeeze=False).reshape(page.keyframe.shaped)[:, 0]
    return np.moveaxis(values, 0, -1).reshape(*values.shape[1:3], -1)


def _channels(level: Any, notes: list[str]) -> np.ndarray | None:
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


def _scaled(values: np.ndarray, alpha: bool, tiff: Any, bits: int | None, notes: list[str]) -> np.ndarray:
    """Apply the depth that is given, or else the one that the file declares and its pixels bear out."""
    if values.dtype.kind != "u":
        return values
    alpha = alpha and values.shape[2] in (2, 4)
    colour = values[..., :-1] if alpha else values
    if bits is None and (declared := significant_bits(tiff)) and declared < 8 * values.itemsize:
        bits = None if int(colour.max()) >> declared else declared
    colour = apply_depth(colour, bits, notes)
    if not alpha or colour.dtype == values.dtype:
        return values if alpha else colour
    opacity = values[..., -1:]  # which may use the whole range even so
    opacity = to_8_bits(opacity) if int(opacity.max()) >> (bits or 0) else apply_depth(opacity, bits, notes)
    return np.concatenate([colour, opacity], -1)


def _interpret(page: Any, values: np.ndarray) -> Image.Image:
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
