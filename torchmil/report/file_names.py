"""The names of the files that are written for each input."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from itertools import chain, count
from pathlib import PurePosixPath

_MOST_BYTES = 255  # in one part of a path, on the common file systems


def overlay_names(names: Sequence[str], suffix: str = ".png") -> list[str]:
    """A relative path for each input. None is too long, outside the output folder, or in another's way.

    >>> overlay_names(["a/x.jpg", "../y.jpg", "z.jpg", "z.png", "b.jpg", "b.png/c.jpg"])
    ['a/x.png', 'y.png', 'z.jpg.png', 'z.png.png', 'b.jpg.png', 'b.png/c.png']
    """
    paths = [_relative(name) for name in names]
    stems = Counter(_key(path.with_suffix("")) for path in paths)
    taken = {_key(folder) for path in paths for folder in path.parents}
    result = []
    for path in paths:
        alone = stems[_key(path.with_suffix(""))] == 1
        choices = chain(
            [(path.stem, suffix)] * alone,
            [(path.name, suffix)],
            ((path.name, f"-{number}{suffix}") for number in count(2)),
        )
        files = (path.parent / _fitted(*choice) for choice in choices)
        chosen = next(file for file in files if _key(file) not in taken)
        taken.add(_key(chosen))
        result.append(str(chosen))
    return result


def _relative(name: str) -> PurePosixPath:
    parts = re.split(r"[/\\]", name.replace("\0", "_"))
    *folders, file = [part for part in parts if part.strip(". ") and not part.endswith(":")] or ["image"]
    return PurePosixPath(*(() if name.startswith("/") else map(_fitted, folders)), file)


def _fitted(start: str, end: str = "") -> str:
    """The two joined, with as much of the start as there is room for."""
    start = start[:_MOST_BYTES]
    while len((start + end).encode(errors="replace")) > _MOST_BYTES:
        start = start[:-1]
    return start + end


def _key(path: PurePosixPath) -> str:
    """What two paths have in common if some file system takes them for the same."""
    return unicodedata.normalize("NFD", str(path)).casefold()
