"""The two forms of a report: one file that holds its pictures, or a folder."""

import base64
import math
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from torchmil.errors import InputError
from torchmil.io.atomic import PathLike, check_writable
from torchmil.report.page.pictures import LARGEST_SIDE, shrunk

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
