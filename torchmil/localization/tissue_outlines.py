"""A folder of outlines that say where each slide's tissue is, as a `Tiling` takes it."""

import warnings
from pathlib import Path

import numpy as np

from torchmil.bags.geometry import SlideGeometry
from torchmil.errors import InputError, listing
from torchmil.io.folders import find_files
from torchmil.io.images.masks import read_mask
from torchmil.io.labels.marks import term_key
from torchmil.localization.drawn import Drawn, DrawnPicture, DrawnShapes
from torchmil.localization.mask_folder import (
    NO_TERM,
    SHAPE_SUFFIXES,
    fitting_masks,
    has_shapes,
    is_qupaths,
    read_named_shapes,
)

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
