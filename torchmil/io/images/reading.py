"""Any image that a user may hand us, as the upright RGB picture that a viewer shows."""

import io
import os
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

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

from torchmil.errors import InputError, check_count, import_extra, one_line
from torchmil.io.atomic import PathLike
from torchmil.io.folders import SLIDE_SUFFIXES
from torchmil.io.images.pixels import apply_depth, dimness, from_array, to_8_bits, upright
from torchmil.io.images.png import without_large_metadata
from torchmil.io.images.tiff import WHOLE_SLIDE, read_tiff
from torchmil.limits import check_pixel_count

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
    return _to_tensor(_decode(path, size, draft=False, bits=bits)[0])


def colour_profile(path: Path) -> bytes | None:
    """The ICC profile of a JPEG, PNG or WebP file, if it has one that Pillow reads."""
    for decoder in _DECODERS.values():
        with suppress(SyntaxError, OSError, ValueError), decoder(path) as picture:
            return picture.info.get("icc_profile")
    return None


def load_image(image: Any, size: int | None) -> tuple[Tensor, tuple[int, int]]:
    """A path, PIL image, ``(H, W, C)`` array or ``(C, H, W)`` tensor, with its longer side at most ``size``.

    Returns the ``(3, h, w)`` uint8 tensor, and the image's own height and width.
    """
    if isinstance(image, str | os.PathLike | bytes):
        picture, original = _decode(image, size, draft=True)
    else:
        notes: list[str] = []
        picture = _from_memory(image, notes)
        for note in notes:
            warnings.warn(f"an image in memory: {note}", stacklevel=2)
        original = picture.height, picture.width
    if size is not None and max(original) > size:
        height, width = (max(1, round(side * size / max(original))) for side in original)
        picture = picture.resize((width, height), Image.Resampling.BILINEAR, reducing_gap=3.0)
    return _to_tensor(picture), original


class Picture:
    """An image as it was read, kept in case someone looks at it: its file's bytes, or else its pixels."""

    def __init__(self, stored: bytes | Tensor, size: int) -> None:
        self._stored = stored
        self._size = size

    def pixels(self) -> Tensor:
        """``(3, h, w)`` uint8, at the working size."""
        return load_image(self._stored, self._size)[0] if isinstance(self._stored, bytes) else self._stored

    def open(self) -> Image.Image:
        """The RGB picture, at the working size."""
        return Image.fromarray(self.pixels().permute(1, 2, 0).numpy())


def load_with_picture(image: Any, size: int) -> tuple[Tensor, tuple[int, int], Picture]:
    """`load_image`, and whichever is the smaller of the file and the pixels, as a `Picture`."""
    pixels, original = load_image(image, size)
    stored: bytes | Tensor = pixels
    if isinstance(image, str | os.PathLike):
        with suppress(OSError):
            stored = Path(image).read_bytes() if 0 < os.path.getsize(image) < pixels.numel() else pixels
    return pixels, original, Picture(stored, size)


def _to_tensor(picture: Image.Image) -> Tensor:
    planes = bytearray().join(picture.tobytes("raw", band) for band in "RGB")
    return torch.from_numpy(np.frombuffer(planes, np.uint8).reshape(3, picture.height, picture.width))


def _from_memory(image: Any, notes: list[str]) -> Image.Image:
    if isinstance(image, Image.Image):
        try:
            return upright(_to_rgb(image, None, notes), image.getexif().get(_ORIENTATION))
        except OSError as error:
            raise InputError(f"cannot decode the image: {one_line(error)}") from error
    if isinstance(image, Tensor):
        if image.ndim not in (2, 3) or (image.ndim == 3 and len(image) > 4):
            raise InputError(f"a tensor must be (C, H, W) with 1 to 4 channels, got {tuple(image.shape)}")
        image = image.detach().movedim(0, -1) if image.ndim == 3 else image.detach()
        image = (image.float() if image.is_floating_point() else image).cpu().numpy()
    if not isinstance(image, np.ndarray):
        raise InputError(f"expected a path, a PIL image, an array or a tensor, got {type(image).__name__}")
    picture = from_array(image)
    apply_depth(image[..., :-1] if image.shape[2:] in ((2,), (4,)) else image, None, notes)
    return picture


def _decode(
    source: PathLike | bytes, size: int | None, draft: bool, bits: int | None = None
) -> tuple[Image.Image, tuple[int, int]]:
    path = "the bytes" if isinstance(source, bytes) else source
    slide = os.path.splitext(path)[1].lower() in SLIDE_SUFFIXES
    notes = [WHOLE_SLIDE] * slide
    try:
        with io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb") as file:
            start = file.read(4)
            file.seek(0)
            decoder = next((cls for mark, cls in _DECODERS.items() if start.startswith(mark)), None)
            if start in _TIFF_MARKS:
                picture = read_tiff(file, size, bits, notes)
                result = picture, (picture.height, picture.width)
            elif decoder is not None:
                result = _with_pillow(decoder, file, size if draft else None, bits, notes)
            else:
                raise InputError(
                    "not a JPEG, PNG, TIFF, BMP, WebP or GIF image" if start else "the file is empty"
                )
    except Exception as error:  # decoders raise every kind of error on damaged files
        kind, cause = InputError, f"truncated or damaged image: {one_line(error)}"
        if isinstance(error, InputError):
            kind, cause = type(error), str(error)
        elif isinstance(error, MemoryError):
            cause = "not enough memory to decode it"
        elif isinstance(error, OSError) and error.strerror:
            slide, cause = False, f"cannot read: {error.strerror}"
        if slide and "--mpp" not in cause:
            cause += "; a slide is read tile by tile, with --mpp or a Tiling"
        raise kind(f"{path}: {cause}") from error
    if not isinstance(source, bytes):  # bytes are a file that was read before
        for note in dict.fromkeys(notes):
            warnings.warn(f"{path}: {note}", stacklevel=3)
    return result


def _with_pillow(
    decoder: Any, file: BinaryIO, size: int | None, bits: int | None, notes: list[str]
) -> tuple[Image.Image, tuple[int, int]]:
    def decode(file: BinaryIO) -> tuple[Image.Image, tuple[int, int]]:
        picture = decoder(file)
        width, height = picture.size
        check_pixel_count(height, width)
        if size is not None:
            # JPEG decodes at 1/2, 1/4 or 1/8 scale for a fraction of the cost.
            scale = 2 * size / max(width, height)
            picture.draft(None, (int(width * scale) + 1, int(height * scale) + 1))
        # Of 16-bit colour, Pillow keeps the high bytes only.
        deep = picture.format == "PNG" and picture.tile[0][3] in ("RGB;16B", "RGBA;16B", "LA;16B")
        if deep and bits is not None and bits < 16:
            file.seek(0)
            values = import_extra("imagecodecs", "formats", "bits= for colour PNG").png_decode(file.read())
            colour, alpha = np.split(values, [1 if values.shape[2] == 2 else 3], -1)
            rgb = from_array(np.dstack([apply_depth(colour, bits, notes), to_8_bits(alpha)]))
        else:
            rgb = _to_rgb(picture, bits, notes)
            if deep and bits is None and (top := int(np.asarray(picture)[..., :3].max())) < 64:
                notes.append(dimness(256 * top + 255, 16))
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


def _to_rgb(picture: Image.Image, bits: int | None, notes: list[str]) -> Image.Image:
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
            return from_array(apply_depth(values, bits, notes))
        scaled = to_8_bits(apply_depth(np.where(values == key, 0, values), bits, notes))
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
            notes.append("its colour profile does not describe CMYK, so its colours are approximate")
    return picture if picture.mode == "RGB" else picture.convert("RGB")
