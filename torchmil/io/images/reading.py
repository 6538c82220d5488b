"""Any image that a user may hand us, as the upright RGB picture that a viewer shows."""

import io
import os
import struct
import sys
import warnings
import weakref
import zlib
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import numpy as np
import torch
from PIL import (
    BmpImagePlugin,
    GifImagePlugin,
    Image,
    ImageCms,
    JpegImagePlugin,
    PngImagePlugin,
    WebPImagePlugin,
)
from torch import Tensor

from torchmil.core.errors import InputError, check_count, check_pixel_count, import_extra, one_line
from torchmil.core.types import Record
from torchmil.io.files import PathLike
from torchmil.io.folders import SLIDE_SUFFIXES
from torchmil.io.images.pixels import (
    Decoding,
    PixelScale,
    depth_of,
    from_array,
    stretched,
    to_8_bits,
    upright,
)
from torchmil.io.images.tiff import look_at_tiff, read_tiff

ImageLike = PathLike | Image.Image | np.ndarray | Tensor
"""A path, a PIL image, an ``(H, W, C)`` array or a ``(C, H, W)`` tensor."""


class ImageSequence(Protocol):
    """A list or a Dataset, whose items are images or pairs of an image and its label."""

    def __len__(self) -> int: ...

    def __getitem__(self, position: int, /) -> Any: ...


# PNG files that Pillow refuses for the size of their metadata.

_METADATA = (b"iCCP", b"zTXt", b"iTXt", b"tEXt")
_BUDGET = 2**20 - 1024  # for all of it, unpacked


def without_large_metadata(content: bytes) -> bytes:
    """The same picture, without its colour profile and large texts. Small ones may hold its orientation."""
    kept, at, left = [content[:8]], 8, _BUDGET
    while at + 8 <= len(content):
        length, kind = struct.unpack_from(">I4s", content, at)
        chunk = content[at : at + length + 12]
        at += length + 12
        if kind in _METADATA:
            if kind == b"iCCP" or (size := _unpacked_size(kind, chunk[8:-4])) > left:
                continue
            left -= size
        kept.append(chunk)
    return b"".join(kept)


def _unpacked_size(kind: bytes, data: bytes) -> int:
    rest = data.partition(b"\0")[2]  # after the keyword
    if kind == b"tEXt" or (kind == b"iTXt" and rest[:1] == b"\0"):
        return len(data)
    packed = rest[1:] if kind == b"zTXt" else rest[2:].split(b"\0", 2)[-1]
    with suppress(zlib.error):
        return len(zlib.decompressobj().decompress(packed, _BUDGET + 1))
    return _BUDGET + 1


# Any image.

# Opened by class, since Image.open applies Pillow's own, lower, global limit on pixels.
_DECODERS: dict[bytes, Any] = {
    b"\xff\xd8\xff": JpegImagePlugin.JpegImageFile,
    b"\x89PNG": PngImagePlugin.PngImageFile,
    b"BM": BmpImagePlugin.BmpImageFile,
    b"RIFF": WebPImagePlugin.WebPImageFile,
    b"GIF8": GifImagePlugin.GifImageFile,
}
_TIFF_MARKS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_ORIENTATION = 274


def read_image(path: PathLike, size: int | None = None, *, bits: int | None = None) -> Tensor:
    """Read an image file as the RGB picture that a viewer would show.

    The picture is turned upright by its orientation tag, transparent parts are laid on white, and values
    of more than 8 bits are scaled to 0..255. A TIFF with one page per channel gives the colour picture.

    Args:
        path: a JPEG, PNG, TIFF, BMP, WebP or GIF file.
        size: for a pyramidal TIFF, read the smallest level whose longer side has at least this many
            pixels. By default, the largest level within the limit on pixels is read. Nothing is resized.
        bits: how many bits of a 16- or 32-bit file are in use, such as 12 for a 12-bit camera. By default,
            what the file declares, or else all of them, with a warning if the picture then comes out dim.

    Returns:
        A ``(3, H, W)`` uint8 tensor on the CPU.

    Raises:
        InputError: if the file is missing, damaged, too large or of another format.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     Image.new("RGB", (4, 2), "red").save(Path(folder, "red.png"))
    ...     image = read_image(Path(folder, "red.png"))
    >>> tuple(image.shape), image[:, 0, 0].tolist()
    ((3, 2, 4), [255, 0, 0])
    """
    check_count("size", size, optional=True)
    check_count("bits", bits, optional=True)
    decoding = Decoding(bits)
    picture, _ = _decode(path, size, decoding, shrinks=False)
    if decoding.is_dim():
        bits = depth_of(decoding.peak or 0)
        decoding.notes.append(
            f"{_dimness(decoding)}, so it is nearly black; give its depth, as in bits={bits}"
        )
    _warn(path, decoding)
    return _to_tensor(picture)


def read_whole(path: PathLike, bits: int | None) -> tuple[Tensor, int | None]:
    """A picture that is taken as a slide, and its `Decoding.peak`. Without ``bits``, that gives its depth."""
    decoding = Decoding(assumed=bits)
    picture, _ = _decode(path, None, decoding, shrinks=False)
    if bits is None and decoding.peak is not None:
        return read_whole(path, depth_of(decoding.peak))
    _warn(path, decoding)
    return _to_tensor(picture), decoding.peak


def read_header(path: PathLike) -> tuple[float | None, int, bool]:
    """A file's microns per pixel, its longer side, and whether it has more than 8 bits, without decoding."""
    decoding = Decoding()
    # Whatever is wrong with the file is reported when it is decoded.
    with suppress(Exception), Path(path).open("rb") as file:
        start = file.read(4)
        file.seek(0)
        if start in _TIFF_MARKS:
            import tifffile

            with tifffile.TiffFile(file) as tiff:
                side = look_at_tiff(tiff, decoding)
                return decoding.mpp, side, tiff.pages.first.bitspersample > 8
        picture = _decoder_for(start)(file)
        _look_at_picture(picture, decoding)
        return decoding.mpp, max(picture.size), picture.format == "PNG" and ";16" in picture.tile[0][3]
    return None, 0, False


def has_deep_pixels(image: ImageLike) -> bool:
    """Whether an image in memory holds integers of more than 8 bits."""
    if isinstance(image, Image.Image):
        return image.mode.startswith("I")
    return str(getattr(image, "dtype", "")).endswith(("uint16", "uint32"))


def read_peak(image: ImageLike, size: int) -> int | None:
    """The `Decoding.peak` of anything that `load_image` takes."""
    decoding = Decoding()
    with suppress(InputError):
        _open(image, size, decoding)
    return decoding.peak


def _dimness(decoding: Decoding) -> str:
    return f"its {decoding.stored}-bit pixels stay under {2 ** depth_of(decoding.peak or 0)}"


def _warn(name: object, decoding: Decoding) -> None:
    for note in dict.fromkeys(decoding.notes):
        warnings.warn(f"{name}: {note}", stacklevel=3)


def colour_profile(path: Path) -> bytes | None:
    """The ICC profile of a JPEG, PNG or WebP file, if it has one that Pillow reads."""
    for decoder in _DECODERS.values():
        with suppress(SyntaxError, OSError, ValueError), decoder(path) as picture:
            return picture.info.get("icc_profile")
    return None


def load_image(image: ImageLike | bytes, size: int | None) -> tuple[Tensor, tuple[int, int]]:
    """A path, PIL image, ``(H, W, C)`` array or ``(C, H, W)`` tensor, with its longer side at most ``size``.

    Returns the ``(3, h, w)`` uint8 tensor, and the image's own height and width.
    """
    return _load(image, size or sys.maxsize, PixelScale(), Decoding())


def _load(
    image: ImageLike | bytes, size: int, scale: PixelScale, decoding: Decoding, adapts_shapes: bool = False
) -> tuple[Tensor, tuple[int, int]]:
    # A JPEG is not decoded at a reduced size if its resolution may call for more.
    picture, original = _open(image, size, decoding, draft=scale.mpp is None)
    where = f"{image}: " if isinstance(image, str | os.PathLike) else ""
    if decoding.is_dim(scale.dimmest):
        raise InputError(
            f"{where}{_dimness(decoding)}, unlike those of the training images, and it does not declare its "
            f"depth; give that as `bits`, such as `bits={depth_of(decoding.peak or 0)}`"
        )
    try:
        height, width = scale.working_shape(original, decoding.mpp, size, adapts_shapes)
    except InputError as error:
        raise InputError(f"{where}{error}") from error
    if (height, width) != original:
        picture = picture.resize((width, height), Image.Resampling.BILINEAR, reducing_gap=3.0)
    return _to_tensor(picture), original


def _open(
    image: ImageLike | bytes, size: int, decoding: Decoding, draft: bool = True
) -> tuple[Image.Image, tuple[int, int]]:
    if isinstance(image, str | os.PathLike | bytes):
        return _decode(image, size, decoding, shrinks=True, draft=draft)
    picture = _from_memory(image, decoding)
    return picture, (picture.height, picture.width)


_SMALL_PICTURE = 2**19  # bytes
_recent_small = deque[Tensor](maxlen=256)
_recent_large = deque[Tensor](maxlen=1)


class Picture:
    """An image as it was read, kept in case someone looks at it.

    Args:
        pixels: ``(3, h, w)`` uint8.
        decode: what gives them again, from something that takes less memory. With it, only the most recent
            pictures keep their pixels, for the maps that usually follow.
    """

    def __init__(self, pixels: Tensor, decode: Callable[[], Tensor] | None = None) -> None:
        self._decode = decode
        self._kept = pixels if decode is None else None
        self._remember(pixels)

    def __getstate__(self) -> Record:
        return vars(self) | {"_recent": None}

    def _remember(self, pixels: Tensor) -> Tensor:
        self._recent: Callable[[], Tensor | None] | None = weakref.ref(pixels)
        (_recent_small if pixels.numel() <= _SMALL_PICTURE else _recent_large).append(pixels)
        return pixels

    def pixels(self) -> Tensor:
        """``(3, h, w)`` uint8, at the working size."""
        pixels = self._kept if self._recent is None else self._recent()
        if pixels is not None:
            return pixels
        assert self._decode is not None
        return self._remember(self._decode())

    def open(self) -> Image.Image:
        """The RGB picture, at the working size."""
        return Image.fromarray(self.pixels().permute(1, 2, 0).numpy())


def load_with_picture(
    image: ImageLike, size: int, scale: PixelScale, adapts_shapes: bool
) -> tuple[Tensor, tuple[int, int], Picture]:
    """`load_image` on a model's scale, and the smaller of the file and the pixels as a `Picture`."""
    decoding = Decoding(assumed=scale.bits)
    pixels, original = _load(image, size, scale, decoding, adapts_shapes)
    _warn(image if isinstance(image, str | os.PathLike) else "an image in memory", decoding)
    decode = None
    if isinstance(image, str | os.PathLike) and scale == PixelScale():
        with suppress(OSError):
            if 0 < os.path.getsize(image) < pixels.numel():
                decode = partial(working_pixels, Path(image).read_bytes(), size, adapts_shapes)
    return pixels, original, Picture(pixels, decode)


def working_pixels(image: ImageLike | bytes, size: int, adapts_shapes: bool) -> Tensor:
    """The ``(3, h, w)`` uint8 pixels that a model works on, for an image that states no scale."""
    return _load(image, size, PixelScale(), Decoding(), adapts_shapes)[0]


def _to_tensor(picture: Image.Image) -> Tensor:
    planes = bytearray().join(picture.tobytes("raw", band) for band in "RGB")
    return torch.from_numpy(np.frombuffer(planes, np.uint8).reshape(3, picture.height, picture.width))


def _from_memory(image: ImageLike, decoding: Decoding) -> Image.Image:
    if isinstance(image, Image.Image):
        try:
            return upright(_to_rgb(image, decoding), image.getexif().get(_ORIENTATION))
        except OSError as error:
            raise InputError(f"cannot decode the image: {one_line(error)}") from error
    if isinstance(image, Tensor):
        if image.ndim not in (2, 3) or (image.ndim == 3 and len(image) > 4):
            raise InputError(f"a tensor must be (C, H, W) with 1 to 4 channels, got {tuple(image.shape)}")
        image = image.detach().movedim(0, -1) if image.ndim == 3 else image.detach()
        image = (image.float() if image.is_floating_point() else image).cpu().numpy()
    if not isinstance(image, np.ndarray):
        raise InputError(f"expected a path, a PIL image, an array or a tensor, got {type(image).__name__}")
    if image.shape[2:] in ((2,), (4,)) and image.dtype.kind == "u":
        return from_array(
            np.dstack([to_8_bits(decoding.scaled(image[..., :-1])), to_8_bits(image[..., -1:])])
        )
    return from_array(decoding.scaled(image))


def _decoder_for(start: bytes) -> Any:
    for mark, decoder in _DECODERS.items():
        if start.startswith(mark):
            return decoder
    raise InputError("not a JPEG, PNG, TIFF, BMP, WebP or GIF image" if start else "the file is empty")


def _decode(
    source: PathLike | bytes, size: int | None, decoding: Decoding, *, shrinks: bool, draft: bool = False
) -> tuple[Image.Image, tuple[int, int]]:
    """The picture, and its own height and width. With ``draft``, a JPEG may come at a reduced size."""
    path = "the bytes" if isinstance(source, bytes) else source
    slide = decoding.is_slide = os.path.splitext(path)[1].lower() in SLIDE_SUFFIXES
    try:
        with io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb") as file:
            start = file.read(4)
            file.seek(0)
            if start in _TIFF_MARKS:
                picture = read_tiff(file, size, decoding, shrinks=shrinks)
                return picture, (picture.height, picture.width)
            if slide and shrinks:
                raise InputError("is a slide, and not one picture")
            return _with_pillow(_decoder_for(start), file, size if draft else None, decoding)
    except Exception as error:  # decoders raise every kind of error on damaged files
        kind, cause = InputError, f"truncated or damaged image: {one_line(error)}"
        if isinstance(error, InputError):
            kind, cause = type(error), str(error)
        elif isinstance(error, MemoryError):
            cause = "not enough memory to decode it"
        elif isinstance(error, OSError) and error.strerror:
            slide, cause = False, f"cannot read: {error.strerror}"
        if slide and "Tiling.mpp" not in cause:
            cause += "; a slide is read tile by tile, with `Tiling.mpp`"
        raise kind(f"{path}: {cause}") from error


def _look_at_picture(picture: Image.Image, decoding: Decoding) -> None:
    across, down = picture.info.get("dpi", (0, 0))
    if across > 0 and down > 0:
        decoding.state_resolution(25400 / float(across), 25400 / float(down))


def _with_pillow(
    decoder: Any, file: BinaryIO, size: int | None, decoding: Decoding
) -> tuple[Image.Image, tuple[int, int]]:
    def decode(file: BinaryIO) -> tuple[Image.Image, tuple[int, int]]:
        picture = decoder(file)
        width, height = picture.size
        check_pixel_count(height, width)
        _look_at_picture(picture, decoding)
        if size is not None:
            # JPEG decodes at 1/2, 1/4 or 1/8 scale for a fraction of the cost.
            scale = 2 * stretched(size, (height, width)) / max(width, height)
            picture.draft(None, (int(width * scale) + 1, int(height * scale) + 1))
        # Of 16-bit colour, Pillow keeps the high bytes only.
        deep = picture.format == "PNG" and picture.tile[0][3] in ("RGB;16B", "RGBA;16B", "LA;16B")
        if deep and (decoding.bits or decoding.assumed or 16) < 16:
            file.seek(0)
            values = import_extra("imagecodecs", "formats", "a colour PNG of under 16 bits").png_decode(
                file.read()
            )
            colour, alpha = np.split(values, [1 if values.shape[2] == 2 else 3], -1)
            rgb = from_array(np.dstack([decoding.scaled(colour), to_8_bits(alpha)]))
        else:
            rgb = _to_rgb(picture, decoding)
            if deep:
                decoding.peak = 256 * int(np.asarray(picture)[..., :3].max()) + 255
        orientation = picture.getexif().get(_ORIENTATION)
        turned = orientation in (5, 6, 7, 8)
        return upright(rgb, orientation), (width, height) if turned else (height, width)

    try:
        return decode(file)
    except ValueError as error:
        if decoder is not PngImagePlugin.PngImageFile or isinstance(error, InputError):
            raise
        file.seek(0)
        return decode(io.BytesIO(without_large_metadata(file.read())))


def _to_rgb(picture: Image.Image, decoding: Decoding) -> Image.Image:
    # Pillow scales the pixels of 2-, 4- and 16-bit PNG to 8 bits, but not their transparent colour.
    tiles = getattr(picture, "tile", None)
    stored = tiles[0][3] if tiles and picture.format == "PNG" else None
    picture.load()
    key = picture.info.get("transparency")
    if picture.mode in ("I", "F") or picture.mode.startswith("I;16"):
        values = np.asarray(picture)
        if picture.mode == "I" and 255 < values.max() <= 65535 and values.min() >= 0:
            values = values.astype(np.uint16)
        if key is None:
            return from_array(decoding.scaled(values))
        scaled = to_8_bits(decoding.scaled(np.where(values == key, 0, values)))
        return from_array(np.where(values == key, 255, scaled))
    if key is not None and stored in ("L;2", "L;4", "RGB;16B"):
        picture = picture.copy()
        if stored == "RGB;16B":
            picture.info["transparency"] = tuple(value >> 8 for value in key)
        elif key < (16 if stored == "L;4" else 4):
            picture.info["transparency"] = key * (17 if stored == "L;4" else 85)
    if picture.has_transparency_data:
        return from_array(np.asarray(picture.convert("RGBA")))
    if picture.mode == "CMYK" and (profile := picture.info.get("icc_profile")):
        # Inks mean little without their profile.
        try:
            inks, screen = ImageCms.ImageCmsProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(picture, inks, screen, outputMode="RGB") or picture.convert(
                "RGB"
            )
        except (OSError, ImageCms.PyCMSError):
            decoding.notes.append("its colour profile does not describe CMYK, so its colours are approximate")
    return picture if picture.mode == "RGB" else picture.convert("RGB")
