"""A report's pictures: where they wait, a slide's levels of zoom, and the file or folder that takes them."""

import base64
import io
import math
import os
import re
import secrets
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from torchmil.annotator.drawing import gradient
from torchmil.annotator.maps.slide_grid import reopened
from torchmil.core.errors import InputError
from torchmil.core.layouts import Tiles
from torchmil.core.style import Color
from torchmil.io.files import PathLike, check_writable
from torchmil.io.images.pixels import encode
from torchmil.io.slides.slide import Slide

# A report's pictures, which wait on disk until it is written.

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


# A slide's tissue as square pictures at several scales, for the viewer to zoom into.

SIDE = 512
_FINEST_MPP = 0.55  # a 20x objective, at which cells are plain to see
_SAMPLES = 6


class ZoomLevels:
    """At level k, a square has `SIDE` pixels of 2^k full-resolution ones. Glass gets no squares."""

    def __init__(self, tiles: Tiles, extent: float) -> None:
        self._tiles = replace(tiles, tissue=None, ink=None)  # which are large, and not needed
        self._extent = extent
        mpp = tiles.geometry.mpp or _FINEST_MPP
        self.finest = max(0, math.floor(math.log2(_FINEST_MPP / mpp)))
        self.coarsest = max(self.finest, math.ceil(math.log2(max(tiles.slide_size or (1,)) / SIDE)))

    def places(self, level: int) -> np.ndarray:
        """``(n, 2)``: the column and row of each square that a tile of tissue, or its margin, reaches."""
        side = SIDE << level
        reach = np.linspace(-0.25, 1.25, 2 + math.ceil(1.5 * self._extent / side)) * self._extent
        offsets = np.stack(np.meshgrid(reach, reach), -1).reshape(-1, 1, 2)
        last = np.subtract(self._tiles.slide_size or 1, 1)
        points = (self._tiles.coords + offsets).reshape(-1, 2).clip(0, last)
        return np.unique(points // side, axis=0).astype(int)

    def levels(self, most_squares: float) -> list[int]:
        """From the coarsest on, as many levels as fit in that number of squares."""
        levels = []
        for level in range(self.coarsest, self.finest - 1, -1):
            most_squares -= len(self.places(level))
            if most_squares < 0:
                break
            levels.append(level)
        return levels

    def estimated_bytes(self) -> int:
        """Of all the levels, judged by a few squares."""
        places = self.places(self.finest)
        sample = [(self.finest, *place) for place in places[:: 1 + len(places) // _SAMPLES].tolist()]
        sizes = [len(content) for _, content in self._read(sample)]
        count = sum(len(self.places(level)) for level in self.levels(math.inf))
        return count * sum(sizes) // max(1, len(sizes))

    def squares(self, levels: list[int]) -> Iterator[tuple[str, bytes]]:
        """Each square's "level/column/row", and its JPEG."""
        return self._read([(level, *place) for level in levels for place in self.places(level).tolist()])

    def _read(self, wanted: list[tuple[int, ...]]) -> Iterator[tuple[str, bytes]]:
        with reopened(self._tiles) as slide:
            if slide is None:
                return
            try:
                for level, column, row in wanted:
                    yield f"{level}/{column}/{row}", _square(slide, level, column, row)
            except InputError as error:
                warnings.warn(f"{error}; the report lacks some of its detail", stacklevel=2)


def _square(slide: Slide, level: int, column: int, row: int) -> bytes:
    side = SIDE << level
    return as_jpeg(Image.fromarray(slide.view((column * side, row * side, side, side), (SIDE, SIDE))))


# The two forms of a report: one file that holds its pictures, or a folder.

_SIGNATURE = b'<meta name="generator" content="torchmil'
_OWN_FOLDER = re.compile(r"torchmil-pictures-[0-9a-f]{8}")
_SIDES = ((100, LARGEST_SIDE), (500, 640), (2000, 384))  # in a file of up to so many inputs
_SMALLEST_SIDE = 256
_SQUARES = 1000  # of slides in one file: about 60 MB
_SQUARES_OF_ONE = 400


def is_folder(path: PathLike) -> bool:
    """Whether a report's path ends in a slash, or is a folder already."""
    return os.path.basename(path) in ("", ".", "..") or os.path.isdir(path)


def page_of(path: PathLike) -> Path:
    """The HTML file that a report at that path has."""
    return Path(path, "index.html") if is_folder(path) else Path(path)


def check_destination(path: PathLike) -> None:
    """Refuse a path that cannot be written, or a folder whose ``index.html`` is something else."""
    page = page_of(path)
    check_writable(page)
    if is_folder(path) and page.exists():
        with page.open("rb") as file:
            if _SIGNATURE not in file.read(1024):
                raise InputError(f"{page}: is no torchmil report, and would be replaced; name another folder")


def data_address(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


class OneFile:
    """Puts pictures into the page. The more inputs there are, the less detail each keeps."""

    def __init__(self, inputs: int, slides: int) -> None:
        self.side = next((side for most, side in _SIDES if inputs <= most), _SMALLEST_SIDE)
        self.most_squares: float = min(_SQUARES_OF_ONE, _SQUARES // max(1, slides))

    def address(self, content: bytes, kind: str) -> str:
        return data_address(shrunk(content, self.side) if kind == "jpeg" else content, kind)

    def square(self, jpeg: bytes) -> str:
        return data_address(jpeg, "jpeg")


class Folder:
    """Puts pictures into files beside the page, in all their detail."""

    side = LARGEST_SIDE
    most_squares = math.inf

    def __init__(self, pictures: Path) -> None:
        self._pictures = pictures
        self._numbers = count()

    def address(self, content: bytes, kind: str) -> str:
        part, number = divmod(next(self._numbers), 1000)
        path = self._pictures / str(part) / f"{number}.{kind}"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        return path.relative_to(self._pictures.parent).as_posix()

    def square(self, jpeg: bytes) -> str:
        return self.address(jpeg, "jpeg")


@contextmanager
def new_folder(path: Path, size: int) -> Iterator[Folder]:
    """Room for about ``size`` bytes of pictures. An earlier report's stay until the block has succeeded."""
    pictures = path / f"torchmil-pictures-{secrets.token_hex(4)}"
    try:
        pictures.mkdir(parents=True)
        if size > (free := shutil.disk_usage(path).free):
            raise InputError(f"{path}: the report needs {size_text(size)}, and {size_text(free)} is free")
        yield Folder(pictures)
    except BaseException as error:
        shutil.rmtree(pictures, ignore_errors=True)
        if isinstance(error, OSError):
            raise InputError(f"{path}: cannot write: {error.strerror or error}") from error
        raise
    for earlier in path.iterdir():
        if earlier != pictures and _OWN_FOLDER.fullmatch(earlier.name):
            shutil.rmtree(earlier, ignore_errors=True)


def size_text(size: int) -> str:
    """A number of bytes, roughly.

    >>> size_text(3_400_000_000), size_text(52_000)
    ('3.4 GB', '1 MB')
    """
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{math.ceil(size / 1e6)} MB"
