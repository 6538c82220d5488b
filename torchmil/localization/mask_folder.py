"""A folder of masks and outlines, as ``fit --masks`` and ``evaluate --masks`` take it."""

import json
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from torchmil.errors import InputError, listing
from torchmil.io.asap import read_asap
from torchmil.io.folders import IMAGE_SUFFIXES, NAME_SUFFIXES, find_files, fitting_files
from torchmil.io.geojson import GEOJSON_SUFFIXES, read_shapes
from torchmil.io.images.masks import VALUES_FILE, read_mask, read_mask_names
from torchmil.io.labels.marks import term_key
from torchmil.localization.drawn import Drawn, DrawnPicture, DrawnShapes
from torchmil.localization.outlines import is_untouched

SHAPE_SUFFIXES = GEOJSON_SUFFIXES | {".xml"}
NO_TERM = {"none", "background", "ignore", "ignore*", "glass", "exclude", "exclusion", "negative"}
_UNCLASSIFIED = "unclassified"


class MaskFolder:
    """Pictures, QuPath GeoJSON and ASAP XML, each named like its input.

    Args:
        table: of ``value,term``, where a value is a picture's number or an outline's class. By default, the
            one that ``annotate --masks`` wrote in the folder.
        terms: the model's terms.

    Attributes:
        files: the masks and outlines in the folder, by their relative paths.
        values: a picture's value -> its term.
        foreign: each class or term that was met and is no term of the model, with a file that has it.
    """

    def __init__(self, folder: Path, table: Path | None, terms: Sequence[str]) -> None:
        self.folder = folder
        self.none = len(terms)
        self.foreign: dict[str, Path] = {}
        self._columns = dict.fromkeys(NO_TERM, self.none) | {
            term_key(term): t for t, term in enumerate(terms)
        }
        if table is None and (folder / VALUES_FILE).is_file():
            table = folder / VALUES_FILE
        names = {} if table is None else read_mask_names(table)
        self._renamed = {term_key(str(value)): term for value, term in names.items()}
        self.values = {value: term for value, term in names.items() if isinstance(value, int)}
        self.files = find_files(folder, SHAPE_SUFFIXES)
        pictures = find_files(folder, IMAGE_SUFFIXES)
        if self.values:
            self.files += pictures
        elif pictures and not self.files:
            raise InputError(f"{folder}: masks that are pictures need --mask-values, a table of value,term")

    def fitting(self, names: Sequence[str]) -> list[list[Path]]:
        """For each input, its file of outlines and then its picture, as far as it has them."""
        return fitting_masks(self.folder, self.files, names)

    def read(self, path: Path) -> Drawn:
        if not has_shapes(path):
            values = read_mask(path)
            shown = [value for value in np.unique(values).tolist() if value in self.values]
            return DrawnPicture(
                path, values, {value: self._label(self.values[value], path) for value in shown}
            )
        shapes = []
        unclassified = 0
        for name, geometry in read_named_shapes(path):
            name = name or _UNCLASSIFIED
            key = term_key(self._renamed.get(term_key(name), name))
            if name == _UNCLASSIFIED and key not in self._columns:
                unclassified += 1  # such a one is mostly a frame around the others
            else:
                shapes.append((self._label(self._renamed.get(term_key(name), name), path), geometry))
        if unclassified and not shapes:
            raise InputError(
                f"{path}: none of its {unclassified} outlines has a class; give them one, or say what they "
                f"stand for in --mask-values, with a row such as '{_UNCLASSIFIED},tumour'"
            )
        if unclassified:
            warnings.warn(f"{path}: {unclassified} outlines have no class, and are left out", stacklevel=1)
        return DrawnShapes(path, shapes, is_qupaths(path))

    def _label(self, name: str, path: Path) -> int:
        if term_key(name) not in self._columns:
            self.foreign.setdefault(name, path)
        return self._columns.get(term_key(name), self.none + 1)


def fitting_masks(folder: Path, all_files: Sequence[str], names: Sequence[str]) -> list[list[Path]]:
    """For each name, its file of outlines and then its picture, among a folder's files."""
    found: list[list[Path]] = [[] for _ in names]
    for shapes in (True, False):
        files = [name for name in all_files if has_shapes(Path(name)) == shapes]
        fits = fitting_files(names, [_as_picture(name) for name in files])
        owners: dict[int, str] = {}
        for name, paths, matches in zip(names, found, fits):
            if len(matches) > 1:
                several = listing(files[i] for i in matches)
                raise InputError(f"{folder}: {name!r} fits several files, {several}; keep one")
            if matches and owners.setdefault(matches[0], name) != name:
                raise InputError(
                    f"{folder}: {files[matches[0]]!r} fits {owners[matches[0]]!r} and {name!r}; "
                    "give it the subfolder and the name of the one that it was drawn on"
                )
            paths += [folder / files[i] for i in matches]
    return found


def read_named_shapes(path: Path) -> list[tuple[str, Any]]:
    return read_shapes(path) if is_qupaths(path) else read_asap(path)


def is_qupaths(path: Path) -> bool:
    return path.suffix.lower() in GEOJSON_SUFFIXES


def has_shapes(path: Path) -> bool:
    return path.suffix.lower() in SHAPE_SUFFIXES


def is_own_export(path: Path) -> bool:
    """Whether ``annotate --outlines`` wrote this file, and nobody has changed it since."""
    if not is_qupaths(path):
        return False
    try:
        return is_untouched(json.loads(path.read_bytes()))
    except (OSError, ValueError):  # reading it will give the cause
        return False


def _as_picture(name: str) -> str:
    """The name to match a file by. QuPath offers to export ``a.svs`` as ``a.svs.geojson``."""
    stem = os.path.splitext(name)[0]
    if not has_shapes(Path(name)):
        return name
    return stem if os.path.splitext(stem)[1].lower() in NAME_SUFFIXES else f"{stem}.png"
