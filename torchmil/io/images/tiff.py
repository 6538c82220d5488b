"""TIFF files and slide pyramids."""

import logging
from importlib.util import find_spec
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from torchmil.errors import InputError, import_extra
from torchmil.io.images.pixels import check_pixel_count, from_array, to_8_bits, upright
from torchmil.io.limits import MAX_PIXELS

_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _PALETTE, _CMYK, _YCBCR = 0, 1, 2, 3, 5, 6
_JPEG = (6, 7, 33003, 33005, 34712)  # these codecs hand back RGB
_BUILT_IN = (1, 8, 32946, 32773)  # tifffile decodes these without imagecodecs

logging.getLogger("tifffile").addHandler(logging.NullHandler())  # our own error names the cause


def read_tiff(file: BinaryIO, size: int | None) -> Image.Image:
    """The first page, or the pyramid level that suits ``size``, as an upright RGB picture."""
    import tifffile

    with tifffile.TiffFile(file) as tiff:
        first = tiff.pages.first
        page = _choose_level(tiff, size)
        check_pixel_count(page.imagelength * page.imagedepth, page.imagewidth)
        check_pixel_count(page.tilelength * page.tiledepth, page.tilewidth)
        if page.samplesperpixel > 5 or (page.samplesperpixel == 5 and page.photometric != _CMYK):
            raise InputError(f"the image has {page.samplesperpixel} channels; 1 to 4 can be shown")
        if any(at + count > tiff.filehandle.size for at, count in zip(page.dataoffsets, page.databytecounts)):
            raise InputError("truncated image: its pixels run past the end of the file")
        plain = (
            page.compression in _BUILT_IN and page.bitspersample in (1, 8, 16, 32, 64) and page.predictor < 3
        )
        if not plain and find_spec("imagecodecs") is None:
            import_extra("imagecodecs", "formats", "this TIFF's compression")
        # (separate samples, depth, rows, columns, interleaved samples)
        values = page.asarray(squeeze=False)[:, 0]
        values = np.moveaxis(values, 0, -1).reshape(*values.shape[1:3], -1)
        return upright(_interpret(page, values), first.tags.valueof("Orientation"))


def _choose_level(tiff: Any, size: int | None) -> Any:
    first = tiff.pages.first
    # Plain pages of falling size are a document, not a pyramid, unless tiled or marked as reduced.
    reduced = [level.keyframe for level in tiff.series[0].levels[1:]]
    levels = [first, *(page for page in reduced if page.is_tiled or page.is_reduced or page.is_subifd)]
    allowed = [page for page in levels if page.imagelength * page.imagewidth <= MAX_PIXELS] or levels[-1:]
    covering = [page for page in allowed if size and max(page.imagelength, page.imagewidth) >= size]
    return covering[-1] if covering else allowed[0]


def _interpret(page: Any, values: np.ndarray) -> Image.Image:
    kind, bits = page.photometric, page.bitspersample
    if kind == _PALETTE:
        table = page.colormap.T
        table = (table >> 8 if table.max() > 255 else table).astype(np.uint8)
        return from_array(table[values[..., 0].astype(np.uint16)])
    if kind not in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _CMYK, _YCBCR):
        raise InputError(f"the TIFF colour model {getattr(kind, 'name', kind)} is not supported")
    if values.dtype.kind == "u" and bits not in (8, 16, 32):
        values = values / np.float32(2**bits - 1)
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
