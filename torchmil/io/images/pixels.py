"""Pixels of any depth as 8-bit RGB, and what their numbers stand for: their bits and their width."""

import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from torchmil.core.errors import InputError, check_pixel_count
from torchmil.functional import check_unit_range

_PLAUSIBLE_MPP = (0.02, 20.0)  # a screen's or a printer's dots per inch come out far above this

# Arrays of any depth and channel count as 8-bit RGB pictures.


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


# What the numbers in an image stand for: how many of their bits are in use, and how wide a pixel is.

_DEPTHS = (8, 10, 12, 14, 16, 32)
_SAME_SCALE = 1.15
_USUAL_ASPECT = 1.5
_MOST_ENLARGED = 4  # times the image's own size, and times the working size


@dataclass
class Decoding:
    """What the decoders are told of one image, and what they find.

    Attributes:
        bits: how many bits of deep pixels are in use, whatever the file says.
        assumed: the same, for a file that does not say.
        peak, stored: the brightest of deep pixels whose depth was not declared, and the bits they lie in.
        mpp: the microns per pixel that the file states, if they are those of a microscope.
        is_slide: whether the file is a scanner's.
        notes: what the user should be told.
    """

    bits: int | None = None
    assumed: int | None = None
    peak: int | None = None
    stored: int = 16
    mpp: float | None = None
    is_slide: bool = False
    notes: list[str] = field(default_factory=list)

    def scaled(self, values: np.ndarray, declared: int | None = None) -> np.ndarray:
        """Unsigned integers of which only some bits are in use, as 8 bits. Others come back as they are."""
        if values.dtype.kind != "u" or values.itemsize not in (2, 4) or not values.size:
            return values
        top = int(values.max())
        self.stored = 8 * values.itemsize
        if declared is None or declared >= self.stored or top >> declared:
            declared = None
            self.peak = top
        bits = self.bits or declared or self.assumed or self.stored
        if top >> bits:
            raise InputError(f"its pixels reach {top}, which is more than {bits} bits hold; check `bits`")
        if bits >= self.stored:
            return values
        return np.rint(values * np.float32(255 / (2**bits - 1))).astype(np.uint8)

    def is_dim(self, dimmest: int | None = None) -> bool:
        """Whether the pixels may be of a lower depth than they were read at."""
        least = 2 ** (self.stored - 2) if dimmest is None else dimmest
        return self.bits is None and self.peak is not None and 0 < self.peak < least

    def state_resolution(self, across: float, down: float) -> None:
        self.mpp = believable_mpp((across, down))[0]


def depth_of(peak: int) -> int:
    """The least depth of a camera that can give that value.

    >>> depth_of(3900), depth_of(255)
    (12, 8)
    """
    return next(bits for bits in _DEPTHS if not peak >> bits)


def stretched(size: int, shape: tuple[int, int]) -> int:
    """The longer side for an image of that shape. An oblong one keeps the shorter side of a usual one.

    >>> stretched(384, (400, 600)), stretched(384, (400, 1200)), stretched(384, (400, 9000))
    (384, 768, 1536)
    """
    return round(size * min(max(1, max(shape) / min(shape) / _USUAL_ASPECT), _MOST_ENLARGED))


class PixelScale(NamedTuple):
    """The one scale on which a model reads all its images. ``fit`` settles it from the training images.

    Attributes:
        bits: how many bits are in use in deep files that do not declare it.
        dimmest: the least that such a file's brightest pixel may be. Below it, its depth is in doubt.
        mpp: the finest and the coarsest microns per pixel at which the training images were worked on.
    """

    bits: int | None = None
    dimmest: int | None = None
    mpp: tuple[float, float] | None = None

    @classmethod
    def of(cls, peaks: Sequence[int], scales: Sequence[float | None]) -> "PixelScale":
        """From the training images' `Decoding.peak`, and their working scales if most state theirs."""
        known = [scale for scale in scales if scale is not None]
        mpp = (min(known), max(known)) if 2 * len(known) > len(scales) else None
        lit = [peak for peak in peaks if peak]
        return cls(depth_of(max(lit)), min(lit) // 3, mpp) if lit else cls(mpp=mpp)

    def told(self, bits: int | None) -> "PixelScale":
        """With the depth that the user gave, if any. No image is then too dim."""
        return self if bits is None else self._replace(bits=bits, dimmest=0)

    def nearest_mpp(self, mpp: float) -> float:
        """The working scale itself if the model has learned about that one, and else the nearest."""
        if self.mpp is None or self.mpp[0] / _SAME_SCALE <= mpp <= self.mpp[1] * _SAME_SCALE:
            return mpp
        return min(max(mpp, self.mpp[0]), self.mpp[1])

    def working_shape(
        self, shape: tuple[int, int], mpp: float | None, size: int, adapts_shapes: bool
    ) -> tuple[int, int]:
        """The height and width at which to work on an image."""
        longer = self.working_side(max(shape), mpp, stretched(size, shape) if adapts_shapes else size)
        height, width = (max(1, round(side * longer / max(shape))) for side in shape)
        return height, width

    def working_side(self, side: int, mpp: float | None, size: int) -> int:
        """The longer side at which to work on an image. That is ``size`` at most, unless its scale says so.

        >>> PixelScale(mpp=(0.5, 0.5)).working_side(200, 0.25, 384), PixelScale().working_side(900, 0.25, 384)
        (100, 384)
        """
        usual = min(side, size)
        if mpp is None:
            return usual
        wanted = self.nearest_mpp(mpp * side / usual)
        working = max(1, round(side * mpp / wanted))
        if working > _MOST_ENLARGED * min(side, size):
            advice = (
                "it lacks the detail" if working > side else f"go across it with `Tiling.mpp={wanted:.3g}`"
            )
            raise InputError(
                f"has {side} pixels of {mpp:.3g} microns, and the model works at {wanted:.3g} microns per "
                f"pixel on fields of up to {size}; {advice}"
            )
        return working


def believable_mpp(resolution: tuple[float, float] | None) -> tuple[float | None, str]:
    """The microns per pixel to believe, or why there are none."""
    if resolution is None:
        return None, "the file does not state its resolution"
    across, down = resolution
    if not _PLAUSIBLE_MPP[0] <= across <= _PLAUSIBLE_MPP[1]:
        return None, f"the file states {across:.4g} microns per pixel, which no slide scanner gives"
    if abs(down / across - 1) > 0.02:
        return None, f"the file states pixels of {across:.4g} by {down:.4g} microns, which are not square"
    return (across + down) / 2, ""
