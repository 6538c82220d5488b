"""Writes that finish whole or leave the existing file as it was."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from torchmil.errors import InputError

PathLike = str | os.PathLike[str]
PARTIAL = ".partial"


@contextmanager
def atomic_path(path: PathLike) -> Iterator[Path]:
    """Write a file completely or not at all, in a ``with`` block.

    When the block succeeds, what it wrote replaces ``path``. When it fails, ``path`` stays as it was.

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
    if _is_stream(Path(path)):
        yield Path(path)
        return
    target = Path(path).resolve()  # a link keeps pointing at the new file
    partial = target.with_name(f".{target.name[:60]}.{secrets.token_hex(4)}{PARTIAL}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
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
    path = Path(path)
    try:
        if _is_stream(path) and not folder:
            return
        if path.exists() and path.is_dir() != folder:
            raise InputError(f"{path}: cannot write: it is a {'file, not a folder' if folder else 'folder'}")
        home = next(
            parent for parent in (path.resolve() / "x").parents[0 if folder else 1 :] if parent.exists()
        )
        probe = home / f".{secrets.token_hex(4)}{PARTIAL}"
        probe.touch(exist_ok=False)
        probe.unlink()
    except OSError as error:
        raise InputError(f"{path}: cannot write: {error.strerror or error}") from error


def _is_stream(path: Path) -> bool:
    """A pipe or a device such as /dev/stdout, which must be written to and never replaced."""
    return path.is_char_device() or path.is_fifo()
