"""Any image that a user may hand us, as the upright RGB picture that a viewer shows."""

import io
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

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

from torchmil.errors import InputError, check_count, one_line
from torchmil.io.atomic import PathLike
from torchmil.io.images.pixels import check_pixel_count, from_array, upright
from torchmil.io.images.tiff import read_tiff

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


def read_image(path: PathLike, size: int | None = None) -> Tensor:
    """Read an image file as the RGB picture that a viewer would show.

    The picture is turned upright by its orientation tag, transparent parts are laid on white, and values
    of more than 8 bits are scaled to 0..255.

    Args:
        path: a JPEG, PNG, TIFF, BMP, WebP or GIF file.
        size: for a pyramidal TIFF, read the smallest level whose longer side has at least this many
            pixels. By default, the largest level within the limit on pixels is read. Nothing is resized.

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
    return _to_tensor(_decode(path, size, draft=False)[0])


def load_image(image: Any, size: int | None) -> tuple[Tensor, tuple[int, int]]:
    """A path, PIL image, ``(H, W, C)`` array or ``(C, H, W)`` tensor, with its longer side at most ``size``.

    Returns the ``(3, h, w)`` uint8 tensor, and the image's own height and width.
    """
    if isinstance(image, str | os.PathLike | bytes):
        picture, original = _decode(image, size, draft=True)
    else:
        picture = _from_memory(image)
        original = picture.height, picture.width
    if size is not None and max(original) > size:
        height, width = (max(1, round(side * size / max(original))) for side in original)
        picture = picture.resize((width, height), Image.Resampling.BILINEAR, reducing_gap=3.0)
    return _to_tensor(picture), original


class Picture:
    """An image as it was read, kept in case someone looks at it: its file's bytes, or else its pixels."""

    def __init__(self, stored: bytes | Tensor, size: int) -> None:
        self._stored, self._size = stored, size

    def open(self) -> Image.Image:
        """The RGB picture, at the working size."""
        pixels = load_image(self._stored, self._size)[0] if isinstance(self._stored, bytes) else self._stored
        return Image.fromarray(pixels.permute(1, 2, 0).numpy())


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


def _from_memory(image: Any) -> Image.Image:
    if isinstance(image, Image.Image):
        try:
            return upright(_to_rgb(image), image.getexif().get(_ORIENTATION))
        except OSError as error:
            raise InputError(f"cannot decode the image: {one_line(error)}") from error
    if isinstance(image, Tensor):
        if image.ndim not in (2, 3) or (image.ndim == 3 and len(image) > 4):
            raise InputError(f"a tensor must be (C, H, W) with 1 to 4 channels, got {tuple(image.shape)}")
        image = image.detach().movedim(0, -1) if image.ndim == 3 else image.detach()
        image = (image.float() if image.is_floating_point() else image).cpu().numpy()
    if not isinstance(image, np.ndarray):
        raise InputError(f"expected a path, a PIL image, an array or a tensor, got {type(image).__name__}")
    return from_array(image)


def _decode(source: PathLike | bytes, size: int | None, draft: bool) -> tuple[Image.Image, tuple[int, int]]:
    path = "the bytes" if isinstance(source, bytes) else source
    try:
        with io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb") as file:
            start = file.read(4)
            file.seek(0)
            if start in _TIFF_MARKS:
                picture = read_tiff(file, size)
                return picture, (picture.height, picture.width)
            decoder = next((cls for mark, cls in _DECODERS.items() if start.startswith(mark)), None)
            if decoder is None:
                raise InputError(
                    "not a JPEG, PNG, TIFF, BMP, WebP or GIF image" if start else "the file is empty"
                )
            picture = decoder(file)
            width, height = picture.size
            check_pixel_count(height, width)
            if draft and size is not None:
                # JPEG decodes at 1/2, 1/4 or 1/8 scale for a fraction of the cost.
                scale = 2 * size / max(width, height)
                picture.draft(None, (int(width * scale) + 1, int(height * scale) + 1))
            rgb = _to_rgb(picture)
            orientation = picture.getexif().get(_ORIENTATION)
            turned = orientation in (5, 6, 7, 8)
            return upright(rgb, orientation), (width, height) if turned else (height, width)
    except InputError as error:
        raise type(error)(f"{path}: {error}") from error
    except MemoryError as error:
        raise InputError(f"{path}: not enough memory to decode it") from error
    except Exception as error:  # decoders raise every kind of error on damaged files
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"{path}: cannot read: {error.strerror}") from error
        raise InputError(f"{path}: truncated or damaged image: {one_line(error)}") from error


def _to_rgb(picture: Image.Image) -> Image.Image:
    # Pillow scales the pixels of 2-, 4- and 16-bit PNG to 8 bits, but not their transparent colour.
    tiles = getattr(picture, "tile", None)
    stored = tiles[0][3] if tiles and picture.format == "PNG" else None
    picture.load()
    key = picture.info.get("transparency")
    if picture.mode in ("I", "F") or picture.mode.startswith("I;16"):
        values = np.asarray(picture)
        if picture.mode == "I" and 255 < values.max() <= 65535 and values.min() >= 0:
            values = values.astype(np.uint16)
        return from_array(values if key is None else np.where(values == key, 65535, values))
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
        inks, screen = ImageCms.ImageCmsProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB")
        return ImageCms.profileToProfile(picture, inks, screen, outputMode="RGB") or picture.convert("RGB")
    return picture if picture.mode == "RGB" else picture.convert("RGB")
