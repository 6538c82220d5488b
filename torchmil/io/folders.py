"""Find the files in a folder, and match a table's names to them."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

from torchmil.errors import InputError, listing
from torchmil.io.atomic import PathLike

TIFF_SUFFIXES = frozenset({".tif", ".tiff", ".svs"})
IMAGE_SUFFIXES = TIFF_SUFFIXES | {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".webp", ".gif"}
FEATURE_SUFFIXES = frozenset({".h5", ".hdf5", ".pt", ".npy"})


def find_files(folder: PathLike, suffixes: Collection[str]) -> list[str]:
    """Sorted paths below a folder, relative to it and with forward slashes. Hidden entries are ignored."""

    def fail(error: OSError) -> None:
        raise InputError(f"{error.filename}: cannot read the folder: {error.strerror}")

    names, above = [], {os.fspath(folder): {os.path.realpath(folder)}}
    for home, folders, files in os.walk(folder, onerror=fail, followlinks=True):
        ancestors = above.pop(home)
        real = {name: os.path.realpath(os.path.join(home, name)) for name in folders}
        # A link back to a folder above would never end.
        folders[:] = [n for n in folders if not n.startswith((".", "__MACOSX")) and real[n] not in ancestors]
        above.update({os.path.join(home, name): ancestors | {real[name]} for name in folders})
        inside = Path(home).relative_to(folder)
        names += [
            (inside / name).as_posix()
            for name in files
            if not name.startswith(".") and os.path.splitext(name)[1].lower() in suffixes
        ]
    return sorted(names)


def find_images(folder: PathLike) -> list[Path]:
    """Every image in a folder and its subfolders, sorted."""
    return [Path(folder, name) for name in find_files(folder, IMAGE_SUFFIXES)]


def find_feature_files(folder: PathLike) -> list[str]:
    """As `find_files`. CLAM writes each slide twice; the .h5, which has the coordinates, stands for both."""
    names = find_files(folder, FEATURE_SUFFIXES)
    with_coords = {Path(name).stem for name in names if Path(name).suffix.lower() == ".h5"}
    return [
        name for name in names if Path(name).suffix.lower() != ".pt" or Path(name).stem not in with_coords
    ]


def _normal(name: str) -> str:
    name = unicodedata.normalize("NFC", name.strip()).replace("\\", "/")
    return "/".join(part for part in name.split("/") if part not in ("", "."))


def _bare(name: str) -> str:
    stem, suffix = os.path.splitext(name)
    return (
        stem if suffix.lower() in IMAGE_SUFFIXES | FEATURE_SUFFIXES | {".ndpi", ".mrxs"} else name
    ).casefold()


def _unpadded(name: str) -> str:
    """Spreadsheets turn the name 007 into 7, or 7.0."""
    return re.sub(r"(?<![^/])0*(\d+)(\.0)?$", r"\1", _bare(name))


def match_names(wanted: Sequence[str], available: Sequence[str], where: object, table: object) -> list[int]:
    """For each name of a table, the position of its file among ``available``.

    The strictest reading that fits anything decides: as written, then in any letter case, then without
    the suffix, then without leading zeros. Either side may have leading folders that the other lacks.
    """
    readings = (str, str.casefold, _bare, _unpadded)
    normal = [_normal(name) for name in available]
    indexes: dict[int, dict[str, list[tuple[int, list[str]]]]] = {}

    def candidates(name: str) -> list[int]:
        for level, read in enumerate(readings):
            if level not in indexes:
                indexes[level] = defaultdict(list)
                for position, file in enumerate(normal):
                    parts = read(file).split("/")
                    indexes[level][parts[-1]].append((position, parts))
                    if len(parts) > 1:
                        indexes[level]["/" + "/".join(parts)].append((position, parts))
            parts = read(name).split("/")
            if whole := indexes[level].get("/" + "/".join(parts)):
                return [position for position, _ in whole]
            fits = [
                (min(len(other), len(parts)), position)
                for position, other in indexes[level].get(parts[-1], ())
                if all(mine == theirs for mine, theirs in zip(parts[::-1], other[::-1]))
            ]
            if fits:
                return [position for shared, position in fits if shared == max(fits)[0]]
        return []

    found = [candidates(_normal(name)) for name in wanted]
    if missing := [name for name, fits in zip(wanted, found) if not fits]:
        raise InputError(f"{table}: nothing in {where} fits {listing(missing)}")
    claimed: dict[int, str] = {}
    for name, fits in zip(wanted, found):
        if len(fits) > 1:
            raise InputError(
                f"{table}: {name!r} fits several in {where}: {listing(available[i] for i in fits)}"
            )
        if claimed.setdefault(fits[0], name) != name:
            raise InputError(f"{table}: {claimed[fits[0]]!r} and {name!r} both mean {available[fits[0]]!r}")
    return [fits[0] for fits in found]
