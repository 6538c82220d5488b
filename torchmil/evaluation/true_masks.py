"""A folder of true masks: pictures of values, or outlines from QuPath."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from torchmil.annotation import Annotation
from torchmil.errors import InputError, listing
from torchmil.evaluation.masks import slide_shape
from torchmil.io.folders import IMAGE_SUFFIXES, find_files, match_names
from torchmil.io.geojson import GEOJSON_SUFFIXES, rasterize, read_outlines
from torchmil.io.images.masks import VALUES_FILE, read_mask, read_mask_values
from torchmil.io.labels.marks import term_key


class TrueMasks:
    """The masks of some named inputs.

    Args:
        folder: holds a picture or a GeoJSON file for each input, with the same stem.
        table: of ``value,term`` for the pictures. By default, the one that ``annotate --masks`` wrote there.
        names, terms: the inputs' names, and the model's terms.

    Attributes:
        values: mask value -> term.
    """

    def __init__(self, folder: Path, table: Path | None, names: Sequence[str], terms: Sequence[str]) -> None:
        pictures, shapes = (find_files(folder, suffixes) for suffixes in (IMAGE_SUFFIXES, GEOJSON_SUFFIXES))
        table = table or (folder / VALUES_FILE if (folder / VALUES_FILE).is_file() else None)
        self._outlined = bool(shapes) and not (pictures and table)
        if self._outlined:
            files = shapes
            self.values = dict(enumerate([*terms, "\0other"], 1))
        elif table is None:
            raise InputError(f"{folder}: masks that are pictures need --mask-values, a table of value,term")
        else:
            files = pictures
            self.values = read_mask_values(table)
        # Outlines are matched as the pictures that they stand for.
        listed = [f"{name.rpartition('.')[0]}.png" for name in files] if self._outlined else files
        advice = "give each input a file of the same stem there, even if it outlines nothing"
        matches = match_names(names, listed, folder, "the masks", advice)
        self._files = {name: folder / files[i] for name, i in zip(names, matches)}
        self._warned: set[str] = set()

    def read(self, annotation: Annotation) -> np.ndarray:
        """The values for one input, as a picture of its whole image or slide."""
        path = self._files[annotation.name]
        slide = annotation.slide_map
        if slide is not None and slide.tiles.in_microns:
            raise InputError(
                f"{annotation.name}: has coordinates in microns, and masks are in pixels; "
                "give --slide-folder or --slide-mpp"
            )
        if not self._outlined:
            return read_mask(path)
        value_of = {term_key(term): value for value, term in self.values.items()}
        shapes = read_outlines(path)
        if unknown := {kind for kind, _ in shapes if term_key(kind) not in value_of} - self._warned:
            self._warned |= unknown
            warnings.warn(
                f"{path}: outlines {listing(sorted(unknown))}, which the model does not know", stacklevel=2
            )
        valued = [(value_of.get(term_key(kind), len(value_of)), shape) for kind, shape in shapes]
        if slide is None:
            return rasterize(valued, *annotation.localizer.picture_shape)
        width, height = slide.grid.size
        rows, columns = slide_shape(slide)
        return rasterize(valued, rows, columns, (width / columns, height / rows))
