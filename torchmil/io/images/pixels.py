"""Arrays of any depth and channel count as 8-bit RGB pictures."""

import io

import numpy as np
from PIL import ExifTags, Image, ImageOps

from torchmil.errors import InputError
from torchmil.functional.checks import check_unit_range
from torchmil.limits import check_pixel_count


def upright(picture: Image.Image, orientation: object) -> Image.Image:
    """Apply an EXIF or TIFF orientation, whatever metadata the picture has."""
    if orientation not in range(2, 9):
        return picture
    bare = Image.frombytes(picture.mode, picture.size, picture.tobytes())
    bare.getexif()[ExifTags.Base.Orientation] = orientation
    return ImageOps.exif_transpose(bare)


def to_8_bits(values: np.ndarray) -> np.ndarray:
    """Scale, never clip: unsigned integers from their type's range, and floats from 0..1."""
    if values.dtype.kind == "b":
        return (values != 0) * np.uint8(255)
    if values.dtype.kind == "f":
        check_unit_range(float(values.min()), float(values.max()))
        return np.rint(values.clip(0, 1).astype(np.float32) * 255).astype(np.uint8)
    if values.dtype.kind == "u" and values.itemsize in (2, 4):
        return np.rint(values * np.float32(255 / np.iinfo(values.dtype).max)).astype(np.uint8)
    if values.dtype == np.uint8 or (values.dtype.kind in "iu" and values.min() >= 0 and values.max() <= 255):
        return values.astype(np.uint8, copy=False)
    raise InputError(
        f"pixels of type {values.dtype} have no known range; use uint8, uint16 or floats in 0..1"
    )


def from_array(values: np.ndarray, *, premultiplied: bool = False) -> Image.Image:
    """``(H, W)`` or ``(H, W, C)`` grey, grey and alpha, RGB or RGBA, composited on white."""
    if values.ndim not in (2, 3) or values.size == 0:
        raise InputError(f"an array must be (H, W) or (H, W, C) and not empty, got {values.shape}")
    values = np.atleast_3d(values)
    channels = values.shape[2]
    if channels > 4:
        raise InputError(f"the image has {channels} channels (shape {values.shape}); 1 to 4 can be shown")
    check_pixel_count(*values.shape[:2])
    values = to_8_bits(values)
    if channels in (2, 4):
        colour, alpha = values[..., :-1].astype(np.uint16), values[..., -1:]
        colour = colour if premultiplied else (colour * alpha + 127) // 255
        values = np.minimum(colour + (255 - alpha), 255).astype(np.uint8)
    return Image.fromarray(values) if values.shape[2] == 3 else Image.fromarray(values[..., 0]).convert("RGB")


def encode(picture: Image.Image, kind: str, **options: object) -> bytes:
    """A picture as the bytes of a file."""
    buffer = io.BytesIO()
    picture.save(buffer, kind, **options)
    return buffer.getvalue()
