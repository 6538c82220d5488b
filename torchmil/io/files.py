"""Writing that loses nothing: each file is written whole or not at all, and replaces no file of a user's."""

import hashlib
import json
import os
import platform
import re
import secrets
import shutil
import time
import warnings
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import count
from pathlib import Path

from torchmil.core.errors import InputError, listing
from torchmil.core.types import Record

# Writes that finish whole or leave the existing file as it was.

PathLike = str | os.PathLike[str]
PARTIAL = ".partial"
# .NAME.MACHINE-PROCESS-TOKEN.partial; the first release wrote no machine or process.
_PARTIAL_NAME = re.compile(r"\.(?:.*\.)?(?:([0-9a-f]{8})-([0-9]{1,9})-)?[0-9a-f]{8}\.partial", re.DOTALL)
_ABANDONED_AFTER = 24 * 3600  # seconds, for a file whose process cannot be asked about
_next_sweep: dict[Path, float] = {}


@contextmanager
def atomic_path(path: PathLike) -> Iterator[Path]:
    """Write a file completely or not at all, in a ``with`` block.

    When the block succeeds, what it wrote replaces ``path``. When it fails, ``path`` stays as it was.
    Temporary files that killed runs left in that folder are removed.

    Args:
        path: the file to write. Missing folders are created. A pipe or a device is written to directly.

    Yields:
        The path of a hidden temporary file beside ``path``, for the block to write to.

    Raises:
        InputError: if the file cannot be written.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = Path(folder, "notes.txt")
    ...     with atomic_path(path) as partial:
    ...         _ = partial.write_text("done")
    ...         print(path.exists())
    ...     print(path.read_text())
    False
    done
    """
    _check_file_name(path)
    if _is_stream(Path(path)):
        yield Path(path)
        return
    target = Path(path).resolve()  # a link keeps pointing at the new file
    partial = target.with_name(_partial_name(target.name))
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        if time.monotonic() >= _next_sweep.get(target.parent, 0):
            _sweep(target.parent)
        partial.touch(exist_ok=False)
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, partial)
        os.replace(partial, target)
    except OSError as error:
        raise InputError(f"{path}: cannot write: {error.strerror or error}") from error
    finally:
        with suppress(OSError):
            partial.unlink()


def write_bytes(path: PathLike, content: bytes) -> None:
    """Write a whole file atomically."""
    with atomic_path(path) as partial:
        partial.write_bytes(content)


def check_writable(path: PathLike, *, folder: bool = False) -> None:
    """Check that a result can be written, before the long work that makes it. It leaves no file behind.

    Args:
        path: where the result will go. Neither it nor its folder has to exist yet.
        folder: whether the result is a folder instead of a file.

    Raises:
        InputError: if ``path`` cannot be written, or exists as the wrong kind.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     check_writable(Path(folder, "new", "model.safetensors"))
    ...     os.listdir(folder)
    []
    """
    if not folder:
        _check_file_name(path)
    path = Path(path)
    try:
        if _is_stream(path) and not folder:
            return
        if path.exists() and path.is_dir() != folder:
            raise InputError(f"{path}: cannot write: it is a {'file, not a folder' if folder else 'folder'}")
        home = next(
            parent for parent in (path.resolve() / "x").parents[0 if folder else 1 :] if parent.exists()
        )
        _sweep(home)
        probe = home / _partial_name("probe")
        probe.touch(exist_ok=False)
        probe.unlink()
    except OSError as error:
        raise InputError(f"{path}: cannot write: {error.strerror or error}") from error


def _check_file_name(path: PathLike) -> None:
    """Refuse ``results/`` as the name of a file. `Path` drops the slash, so this needs the text as typed."""
    text = os.fspath(path)
    if os.path.basename(text) in ("", ".", ".."):
        raise InputError(f"{text}: cannot write: that names a folder; add the name of a file")


@cache
def _machine() -> str:
    """Equal for processes that can see each other's ids, which containers with one host name cannot."""
    space = ""
    with suppress(OSError):
        space = os.readlink("/proc/self/ns/pid")
    return f"{zlib.crc32(os.fsencode(platform.node() + space)):08x}"


def _partial_name(name: str) -> str:
    return f".{name[:50]}.{_machine()}-{os.getpid()}-{secrets.token_hex(4)}{PARTIAL}"


def _sweep(folder: Path) -> None:
    """Remove the temporary files of runs that were killed, and never those of one that is running."""
    start = time.monotonic()
    with suppress(OSError):
        for name in os.listdir(folder):
            if name.endswith(PARTIAL) and (match := _PARTIAL_NAME.fullmatch(name)):
                with suppress(OSError):
                    if _is_abandoned(folder / name, match[1], match[2]):
                        (folder / name).unlink()
    now = time.monotonic()
    _next_sweep[folder] = now + 100 * (now - start)  # so that writing many files stays linear


def _is_abandoned(path: Path, machine: str | None, process: str) -> bool:
    if machine != _machine() or os.name != "posix":
        return time.time() - path.stat().st_mtime > _ABANDONED_AFTER
    try:
        os.kill(int(process), 0)  # sends nothing
    except ProcessLookupError:
        return True
    return False


def _is_stream(path: Path) -> bool:
    """A pipe or a device such as /dev/stdout, which must be written to and never replaced."""
    return path.is_char_device() or path.is_fifo()


# The rule for files whose names torchmil chooses: it replaces only what it wrote itself, and nobody changed.
# Pictures and outlines carry a digest of themselves, so their folders hold nothing else. For the demo's other
# files, a hidden list beside them has the digests. Any other file is refused, except that outlines, which are
# there to be edited, are kept under a backup's name.

_SHAPES_SEAL = "torchmil_digest"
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


def is_own_export(path: Path) -> bool:
    """Whether torchmil wrote these outlines, and nobody has changed them since."""
    if path.suffix.lower() not in (".geojson", ".json"):
        return False
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):  # reading it will give the cause
        return False
    return isinstance(content, dict) and content.get(_SHAPES_SEAL) == _shapes_digest(content.get("features"))


def sealed_collection(features: list[Record]) -> Record:
    """A FeatureCollection with a digest, which QuPath's export of it lacks."""
    return {"type": "FeatureCollection", "features": features, _SHAPES_SEAL: _shapes_digest(features)}


def _shapes_digest(features: object) -> str:
    return _digest(json.dumps(features, sort_keys=True).encode())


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
