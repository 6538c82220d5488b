"""Read folds as CLAM, HIPT and TRIDENT's benchmarks publish them."""

import re
from pathlib import Path
from typing import NamedTuple

from torchmil.errors import InputError, listing
from torchmil.io.tables import header_key, read_rows

_ROLES = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_ROLES |= dict.fromkeys(("val", "valid", "validation"), "val")
_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx")


class NamedSplit(NamedTuple):
    """One fold: where it came from, and the names of the slides or patients on each side."""

    where: str
    train: list[str]
    test: list[str]


def read_splits(path: Path) -> list[NamedSplit]:
    """The folds in a table, or in a folder of tables.

    A fold is scored on its ``test`` names, or on ``val`` if it has none. It trains on ``train`` alone.
    """
    if not path.exists():
        raise InputError(f"{path}: no such file or folder for `splits`")
    files = split_files(path)
    if not files:
        raise InputError(f"{path}: holds no tables for `splits`, such as splits_0.csv")
    return [_split(where, roles) for file in files for where, roles in _read_file(file).items()]


def split_files(folder: Path) -> list[Path]:
    """A table, or a folder's tables by their numbers. CLAM writes each fold twice, and a table of counts."""
    if not folder.is_dir():
        return [folder]
    files = [path for path in folder.iterdir() if path.suffix.lower() in _SUFFIXES and path.name[0] != "."]
    repeats = {f"{path.stem}_bool" for path in files}
    kept = [path for path in files if path.stem not in repeats and not path.stem.endswith("_descriptor")]
    return sorted(kept, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(9), path.name))


def _read_file(path: Path) -> dict[str, dict[str, list[str]]]:
    """For each of its folds, the names that have each role."""
    header, *body = [row.cells for row in read_rows(path)] or [[]]
    columns = [[row[i] if i < len(row) else "" for row in body] for i in range(len(header))]
    by_role = {_ROLES[key]: cells for key, cells in zip(map(header_key, header), columns) if key in _ROLES}
    if "train" in by_role:
        marked = {cell.casefold() for cells in by_role.values() for cell in cells} <= {"true", "false", ""}
        return {str(path): {role: _names(cells, columns[0], marked) for role, cells in by_role.items()}}
    roles = [[_ROLES.get(cell.casefold(), cell) for cell in cells] for cells in columns]
    folds = [i for i, cells in enumerate(roles) if "train" in cells and set(cells) <= {*_ROLES, ""}]
    others = [i for i, cell in enumerate(header) if i not in folds and header_key(cell)]
    if not folds or not others:
        raise InputError(
            f"{path}: has the columns {listing(header)}; `splits` needs the columns train and test or val, "
            "or else a column of names and, for each fold, one that says train, val or test"
        )
    names = columns[next((i for i in others if "slide" in header_key(header[i])), others[0])]
    return {
        f"{path}, {header[i]!r}": {
            role: [name for name, cell in zip(names, roles[i]) if cell == role] for role in set(roles[i])
        }
        for i in folds
    }


def _names(cells: list[str], index: list[str], marked: bool) -> list[str]:
    if marked:
        return [name for name, cell in zip(index, cells) if cell.casefold() == "true"]
    return list(filter(None, cells))


def _split(where: str, roles: dict[str, list[str]]) -> NamedSplit:
    test = roles.get("test") or roles.get("val")
    if not roles["train"] or not test:
        raise InputError(f"{where}: a fold needs names under train, and under test or val")
    return NamedSplit(where, roles["train"], test)
