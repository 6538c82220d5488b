"""Folders of masks and outlines that are named like their inputs, and the tables of their values."""

import os
import re
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from torchmil.core.errors import InputError, listing, one_line
from torchmil.core.layouts import SlideGeometry
from torchmil.io.folders import IMAGE_SUFFIXES, NAME_SUFFIXES, find_files, fitting_files
from torchmil.io.images.pixels import encode
from torchmil.io.labels.cells import term_key
from torchmil.io.outlines.drawn import Drawn, DrawnPicture, DrawnShapes
from torchmil.io.outlines.shapes import GEOJSON_SUFFIXES, Shape, read_asap, read_shapes
from torchmil.io.tables import header_key, read_rows

# Pixel masks, and the table that says which term each value stands for.

VALUES_FILE = "mask_values.csv"


def encode_mask(mask: np.ndarray, colours: Sequence[tuple[int, int, int]]) -> bytes:
    """A palette PNG in which 0 is none and column t is t + 1. Over 255 terms, it is 16-bit grey."""
    picture = Image.fromarray((mask + 1).astype(np.uint8 if len(colours) < 256 else np.uint16))
    if len(colours) < 256:
        picture.putpalette([0, 0, 0, *(channel for colour in colours for channel in colour)])
    return encode(picture, "PNG", compress_level=3)


def read_mask(path: Path) -> np.ndarray:
    """``(H, W)`` values as they are stored: grey levels or palette indices, never scaled."""
    try:
        with Image.open(path) as picture:
            values = np.asarray(picture)
    except Exception as error:
        raise InputError(f"{path}: cannot read the mask: {one_line(error)}") from error
    if values.ndim == 3 and (values[..., :3] != values[..., :1]).any():
        raise InputError(f"{path}: a mask must have one value per pixel, but this one is in colour")
    return np.atleast_3d(values)[..., 0]


def read_mask_values(path: Path) -> dict[int, str]:
    """Of `read_mask_names`, the values that are numbers."""
    values = {value: term for value, term in read_mask_names(path).items() if isinstance(value, int)}
    if not values:
        raise InputError(f"{path}: expected a whole number and a term, under 'value,term'")
    return values


def read_mask_names(path: Path) -> dict[int | str, str]:
    """A table of ``value`` and ``term``. A value is a picture's number, or an outline's class."""
    rows = [row for row in read_rows(path) if sum(map(bool, row.cells)) > 1]
    value = 0
    term = 1
    for i, (_, cells) in enumerate(rows):
        if {"value", "term"} <= set(keys := [header_key(cell) for cell in cells]):
            value = keys.index("value")
            term = keys.index("term")
            rows = rows[i + 1 :]
            break
    values: dict[int | str, str] = {}
    for line, cells in rows:
        if len(cells) <= max(value, term):
            raise InputError(f"{path}, line {line}: expected a value and a term, under 'value,term'")
        number = re.fullmatch(r"([-+]?\d+)(\.0)?", cells[value])
        key = int(number[1]) if number else cells[value]
        if values.setdefault(key, cells[term]) != cells[term]:
            raise InputError(f"{path}, line {line}: the value {key} already stands for {values[key]!r}")
    if not values:
        raise InputError(f"{path}: expected rows of a value and a term")
    return values


# A folder of masks and outlines, as ``fit`` and ``evaluate`` take it.

SHAPE_SUFFIXES = GEOJSON_SUFFIXES | {".xml"}
NO_TERM = {"none", "background", "ignore", "ignore*", "glass", "exclude", "exclusion", "negative"}
UNLABELLED = {"unlabelled", "unlabeled", "void"}  # the names of pixels whose term nobody knows
_UNCLASSIFIED = "unclassified"


class MaskFolder:
    """Pictures, QuPath GeoJSON and ASAP XML, each named like its input.

    Args:
        table: of ``value,term``, where a value is a picture's number or an outline's class. By default, the
            one that ``annotate`` wrote in the folder.
        terms: the model's terms.

    Attributes:
        files: the masks and outlines in the folder, by their relative paths.
        values: a picture's value -> its term.
        unlabelled: the label of the pixels that are declared so. It comes after that of a foreign class.
        foreign: each class or term that was met and is no term of the model, with a file that has it.
    """

    def __init__(self, folder: Path, table: Path | None, terms: Sequence[str]) -> None:
        self.folder = folder
        self.none = len(terms)
        self.foreign: dict[str, Path] = {}
        self.unlabelled = self.none + 2
        self._columns = dict.fromkeys(NO_TERM, self.none) | dict.fromkeys(UNLABELLED, self.unlabelled)
        self._columns |= {_class_key(term): t for t, term in enumerate(terms)}
        if table is None and (folder / VALUES_FILE).is_file():
            table = folder / VALUES_FILE
        names = {} if table is None else read_mask_names(table)
        self._renamed = {_class_key(str(value)): term for value, term in names.items()}
        self.values = {value: term for value, term in names.items() if isinstance(value, int)}
        self.files = find_files(folder, SHAPE_SUFFIXES)
        pictures = find_files(folder, IMAGE_SUFFIXES)
        if self.values:
            self.files += pictures
        elif pictures and not self.files:
            raise InputError(f"{folder}: masks that are pictures need `mask_values`, a table of value,term")

    def fitting(self, names: Sequence[str]) -> list[list[Path]]:
        """For each input, its file of outlines and then its picture, as far as it has them."""
        return fitting_masks(self.folder, self.files, names)

    @property
    def unmarked(self) -> int:
        """The label of pixels that no shape or listed value marks: none, unless 0 is declared unlabelled."""
        declared = self._columns.get(_class_key(self.values.get(0, "")))
        return self.unlabelled if declared == self.unlabelled else self.none

    def read(self, path: Path, plane: int | None = 0) -> Drawn:
        """The marks on one focal plane, or with None on all."""
        if not has_shapes(path):
            values = read_mask(path)
            shown = [value for value in np.unique(values).tolist() if value in self.values]
            return DrawnPicture(
                path, values, {value: self._label([self.values[value]], path) for value in shown}
            )
        shapes = []
        unclassified = 0
        for classes, geometry, _ in read_named_shapes(path, plane):
            names = [self._renamed.get(_class_key(name), name) for name in classes or [_UNCLASSIFIED]]
            if names == [_UNCLASSIFIED] and _UNCLASSIFIED not in self._columns:
                unclassified += 1  # such a one is mostly a frame around the others
            else:
                shapes.append((self._label(names, path), geometry))
        if unclassified and not shapes:
            raise InputError(
                f"{path}: none of its {unclassified} outlines has a class; give them one, or say what they "
                f"stand for in `mask_values`, with a row such as '{_UNCLASSIFIED},tumour'"
            )
        if unclassified:
            warnings.warn(f"{path}: {unclassified} outlines have no class, and are left out", stacklevel=1)
        return DrawnShapes(path, shapes, is_qupaths(path))

    def _label(self, names: list[str], path: Path) -> int:
        """That of the first name that has one."""
        for key in map(_class_key, names):
            if key in self._columns:
                return self._columns[key]
        self.foreign.setdefault(names[0], path)
        return self.none + 1


def _class_key(name: str) -> str:
    """QuPath writes the class "1:DECEASED" back as "1: DECEASED"."""
    return re.sub(r" ?: ?", ":", term_key(name))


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


def read_named_shapes(path: Path, plane: int | None) -> list[Shape]:
    """Those on one focal plane, or with None on all. ASAP knows no planes."""
    if not is_qupaths(path):
        return read_asap(path)
    shapes = read_shapes(path)
    on_plane = [shape for shape in shapes if plane in (None, shape.plane)]
    if shapes and not on_plane:
        raise InputError(
            f"{path}: its outlines are on the focal plane {shapes[0].plane}, and plane {plane} is read; "
            "give that one as `plane`, or draw on this one"
        )
    return on_plane


def is_qupaths(path: Path) -> bool:
    return path.suffix.lower() in GEOJSON_SUFFIXES


def has_shapes(path: Path) -> bool:
    return path.suffix.lower() in SHAPE_SUFFIXES


def _as_picture(name: str) -> str:
    """The name to match a file by. QuPath offers to export ``a.svs`` as ``a.svs.geojson``."""
    stem = os.path.splitext(name)[0]
    if not has_shapes(Path(name)):
        return name
    return stem if os.path.splitext(stem)[1].lower() in NAME_SUFFIXES else f"{stem}.png"


# A folder of outlines that say where each slide's tissue is, as a `Tiling` takes it.

_NOT_TISSUE = NO_TERM - {"negative"}  # which in QuPath is a class of tissue


def find_tissue_outlines(folder: Path, names: list[str]) -> list[Path | None]:
    """Each slide's GeoJSON, ASAP XML or PNG, if it has one."""
    if not folder.is_dir():
        raise InputError(
            f"{folder}: `Tiling.tissue` must be a folder of outlines that are named like the slides"
        )
    files = find_files(folder, SHAPE_SUFFIXES | {".png"})
    fits = fitting_masks(folder, files, names)
    if missing := [name for name, paths in zip(names, fits) if not paths]:
        warnings.warn(
            f"{folder}: has no outlines for {listing(missing, 3)}, whose tissue is found by its colour; "
            "`Tiling.tissue` takes files that are named like their slides",
            stacklevel=2,
        )
    return [paths[0] if paths else None for paths in fits]


def outlined_tissue(path: Path, geometry: SlideGeometry, plane: int, found: np.ndarray) -> np.ndarray:
    """The tissue by one file, as a mask like ``found``. If the file only excludes, the rest of that stays."""
    assert geometry.size is not None
    drawn = _read(path, plane).on(geometry)
    drawn.check_fit(geometry.size)
    labels = drawn.draw((0, 0, *geometry.size), found.shape, geometry.size)
    if not drawn.columns:
        raise InputError(f"{path}: outlines nothing; draw the tissue, or remove the file to have it found")
    return labels == 1 if 1 in drawn.columns else found & (labels != 0)


def _read(path: Path, plane: int) -> Drawn:
    """Tissue has the label 1, and what is excluded 0."""
    if not has_shapes(path):
        return DrawnPicture(path, read_mask(path) > 0, {True: 1})
    shapes = [
        (int(_NOT_TISSUE.isdisjoint(map(term_key, shape.classes))), shape.geometry)
        for shape in read_named_shapes(path, plane)
    ]
    return DrawnShapes(path, shapes, is_qupaths(path))
