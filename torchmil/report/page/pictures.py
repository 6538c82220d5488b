"""A report's pictures, which wait on disk until it is written."""

import io
import os
import tempfile
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from torchmil.colors import Color, gradient
from torchmil.io.images.pixels import encode

LARGEST_SIDE = 1024
_HEAT_LEVELS = 48


@dataclass(frozen=True)
class Kept:
    """Where in a `Spool` an encoded picture lies. ``kind`` is "jpeg" or "png"."""

    start: int
    length: int
    kind: str


def as_jpeg(picture: Image.Image) -> bytes:
    return encode(picture, "JPEG", quality=75, optimize=True)


def shrunk(jpeg: bytes, side: int) -> bytes:
    """The picture with no side longer than that."""
    picture = Image.open(io.BytesIO(jpeg))
    if max(picture.size) <= side:
        return jpeg
    picture.thumbnail((side, side))
    return as_jpeg(picture)


class Spool:
    """Encoded pictures in one temporary file, so that memory stays flat."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(2**24)  # noqa: SIM115  # it lives as long as the report

    def __del__(self) -> None:
        self._file.close()

    @property
    def size(self) -> int:
        return self._file.seek(0, os.SEEK_END)

    def _keep(self, content: bytes, kind: str) -> Kept:
        start = self.size
        self._file.write(content)
        return Kept(start, len(content), kind)

    def read(self, kept: Kept) -> bytes:
        self._file.seek(kept.start)
        return self._file.read(kept.length)

    def photograph(self, picture: Image.Image) -> Kept:
        return self._keep(as_jpeg(picture), "jpeg")

    def layer(self, indices: np.ndarray, colours: Any) -> Kept:
        """A picture in which 0 is clear, and i is ``colours[i - 1]``."""
        picture = Image.fromarray(indices.astype(np.uint8))
        picture.putpalette(np.vstack([(0, 0, 0), colours]).astype(np.uint8).tobytes())
        return self._keep(encode(picture, "PNG", transparency=0), "png")

    def heat(self, scores: np.ndarray, stops: tuple[Color, ...], inside: Any = True) -> Kept:
        """A `layer` of scores in 0..1, which is clear where ``inside`` is false."""
        ramp = gradient(stops, _HEAT_LEVELS + 1)
        return self.layer((1 + np.rint(_HEAT_LEVELS * scores.clip(0, 1))) * inside, ramp)
