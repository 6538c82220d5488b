"""The rule for files whose names torchmil chooses: it replaces only what it wrote itself, and nobody changed.

Pictures and outlines carry a digest of themselves, so their folders hold nothing else. For the demo's other
files, a hidden list beside them has the digests. Any other file is refused, except that outlines, which are
there to be edited, are kept under a backup's name.
"""

import hashlib
import warnings
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from torchmil.errors import InputError, listing
from torchmil.io.atomic import write_bytes
from torchmil.io.geojson import is_own_export

_LIST_FILE = ".torchmil-files"
_END_MARKS = {".png": 12, ".jpg": 2}  # the bytes that close a picture, before which the seal goes


def check_own(paths: Iterable[Path]) -> None:
    """Refuse to go on if writing these would replace a file that is not torchmil's own."""
    if foreign := [path for path in paths if path.suffix != ".geojson" and is_foreign(path)]:
        raise InputError(
            f"{foreign[0].parent}: holds {listing((path.name for path in foreign), 3)}, which torchmil would "
            "replace but did not write as they are; choose another folder, or move or delete those files"
        )


def write_own(path: Path, content: bytes) -> None:
    """Write a file that `is_foreign` will recognise."""
    if path.suffix in _END_MARKS:
        check_own([path])
        write_bytes(path, _sealed(content, path.suffix))
    elif path.suffix == ".geojson":
        if is_foreign(path):
            warnings.warn(f"{path}: was edited, so it is kept as {back_up(path).name}", stacklevel=2)
        write_bytes(path, content)
    else:
        with writing_own(path):
            write_bytes(path, content)


@contextmanager
def writing_own(path: Path) -> Iterator[Path]:
    """For a ``with`` block that writes a file of a kind that cannot carry its own digest."""
    check_own([path])
    yield path
    with (path.parent / _LIST_FILE).open("a") as file:
        print(_digest(path.read_bytes()), file=file)


def is_foreign(path: Path) -> bool:
    """Whether a file is there that torchmil did not write, or that has been changed since."""
    if not path.is_file():
        return False
    if path.suffix == ".geojson":
        return not is_own_export(path)
    with suppress(OSError):
        content = path.read_bytes()
        if path.suffix not in _END_MARKS:
            return _digest(content) not in (path.parent / _LIST_FILE).read_text().split()
        end = _END_MARKS[path.suffix]
        bare = content[: -end - len(_seal(b"", path.suffix))] + content[-end:]
        return content != _sealed(bare, path.suffix)
    return True


def back_up(path: Path) -> Path:
    """Rename a file to the first free one of ``NAME.1.bak``, ``NAME.2.bak`` and so on."""
    names = (path.with_name(f"{path.name}.{number}.bak") for number in count(1))
    return path.rename(next(name for name in names if not name.exists()))


def _sealed(picture: bytes, suffix: str) -> bytes:
    end = _END_MARKS[suffix]
    return picture[:-end] + _seal(picture, suffix) + picture[-end:]


def _seal(picture: bytes, suffix: str) -> bytes:
    """A JPEG's comment or a PNG's text chunk, with the picture's digest."""
    text = f"torchmil\0{_digest(picture)}".encode()
    if suffix == ".jpg":
        return b"\xff\xfe" + (2 + len(text)).to_bytes(2) + text
    return len(text).to_bytes(4) + b"tEXt" + text + zlib.crc32(b"tEXt" + text).to_bytes(4)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
