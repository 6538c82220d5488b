"""A folder of true masks: pictures of values, or outlines from QuPath."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from torchmil.errors import InputError, listing
from torchmil.io.folders import IMAGE_SUFFIXES, find_files, match_names
from torchmil.io.geojson import GEOJSON_SUFFIXES, rasterize, read_outlines
from torchmil.io.images.masks import VALUES_FILE, read_mask, read_mask_values
from torchmil.io.labels.layouts import term_key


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
            files, self.values = shapes, dict(enumerate([*terms, "\0other"], 1))
        elif table is None:
            raise InputError(f"{folder}: masks that are pictures need --mask-values, a table of value,term")
        else:
            files, self.values = pictures, read_mask_values(table)
        # Outlines are matched as the pictures that they stand for.
        listed = [f"{name.rpartition('.')[0]}.png" for name in files] if self._outlined else files
        self._files = {
            name: folder / files[i] for name, i in zip(names, match_names(names, listed, folder, "the masks"))
        }
        self._warned: set[str] = set()

    def read(self, name: str, height: int, width: int) -> np.ndarray:
        """The values for one input, whose image has that size."""
        path = self._files[name]
        if not self._outlined:
            return read_mask(path)
        value_of, shapes = {term_key(term): value for value, term in self.values.items()}, read_outlines(path)
        if unknown := {kind for kind, _ in shapes if term_key(kind) not in value_of} - self._warned:
            self._warned |= unknown
            warnings.warn(
                f"{path}: outlines {listing(sorted(unknown))}, which the model does not know", stacklevel=2
            )
        return rasterize(
            [(value_of.get(term_key(kind), len(value_of)), shape) for kind, shape in shapes], height, width
        )
