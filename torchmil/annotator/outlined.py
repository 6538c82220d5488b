"""Find the outlines of a fit's inputs, and name what is wrong with them before any long work."""

import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from torchmil.errors import InputError, listing
from torchmil.io.geojson import is_own_export
from torchmil.localization.drawn import Drawn
from torchmil.localization.mask_folder import MaskFolder
from torchmil.sources import Inputs


class Outlined:
    """The outlines that some of the inputs have. Each is read again when it is needed, to save memory.

    Args:
        parts: the files of a fit.
        labels: the row of labels for each position among those that has any.

    Attributes:
        paths: the file for each position that has outlines.
    """

    def __init__(
        self, masks: Any, table: Any, parts: Inputs, labels: dict[int, np.ndarray], terms: list[str]
    ) -> None:
        if not isinstance(masks, str | os.PathLike) or not os.path.isdir(masks):
            raise InputError(f"masks must be a folder of PNG, GeoJSON or ASAP XML files, got {masks!r:.200}")
        if not parts.has_places():
            raise InputError(f"{parts.where}: bags without coordinates have no masks; leave out `masks`")
        self.folder = MaskFolder(Path(masks), table and Path(table), terms)
        self.paths = self._corrected(self._matched(parts, list(labels)))
        shown = {position: self.folder.read(path, None).columns for position, path in self.paths.items()}
        self.paths = {
            i: path for i, path in self.paths.items() if min(shown[i], default=np.inf) <= len(terms)
        }
        self._check_classes(terms)
        contradictions = [
            f"{parts.names[position]} ({terms[column]})"
            for position in self.paths
            for column in sorted(shown[position])
            if column < len(terms) and labels[position][column] == 0
        ]
        if contradictions:
            warnings.warn(
                f"{masks}: outlines a term that the labels do not give to {listing(contradictions, 20)}; "
                "the masks follow the outlines, and the terms follow the labels, so correct one of the two",
                stacklevel=2,
            )

    def read(self, position: int, plane: int) -> Drawn | None:
        return self.folder.read(self.paths[position], plane) if position in self.paths else None

    def _matched(self, parts: Inputs, positions: list[int]) -> dict[int, Path]:
        folder = self.folder
        fits = folder.fitting([parts.names[position] for position in positions])
        used = {path for paths in fits for path in paths}
        if not used:
            raise InputError(
                f"{folder.folder}: nothing there is named like a labelled input; it has "
                f"{listing(folder.files, 2) or 'no masks'}, and the inputs are such as "
                f"{parts.names[positions[0]]!r}"
            )
        if unused := [name for name in folder.files if folder.folder / name not in used]:
            warnings.warn(
                f"{folder.folder}: {len(unused)} files fit no input that has labels, and are left out: "
                f"{listing(unused, 3)}",
                stacklevel=2,
            )
        return {position: paths[0] for position, paths in zip(positions, fits) if paths}

    def _corrected(self, paths: dict[int, Path]) -> dict[int, Path]:
        """Without the model's own outlines, whose mistakes would outvote the few corrections."""
        corrected = {position: path for position, path in paths.items() if not is_own_export(path)}
        if not corrected:
            warnings.warn(
                f"{self.folder.folder}: all these outlines are as annotate wrote them, so they teach a "
                "model's own answers; export the corrected ones from QuPath over them",
                stacklevel=2,
            )
        elif len(corrected) < len(paths):
            warnings.warn(
                f"{self.folder.folder}: learning from the files that were changed, {len(corrected)} of "
                f"{len(paths)}; those that are as annotate wrote them are left out",
                stacklevel=2,
            )
        return corrected or paths

    def _check_classes(self, terms: list[str]) -> None:
        foreign = self.folder.foreign
        advice = (
            f"the terms are {listing(terms)}. Say what each stands for in `mask_values`, a table of "
            f"value,term with rows such as '{next(iter(foreign), 1)},{terms[0]}', or with 'none' as the term"
        )
        if not self.paths:
            found = f"its classes are {listing(foreign)}" if foreign else "its masks are empty"
            raise InputError(f"{self.folder.folder}: outlines none of the terms; {found}, and {advice}")
        if foreign:
            warnings.warn(
                f"{next(iter(foreign.values()))}: the outlines of {listing(foreign)} are left out; {advice}",
                stacklevel=2,
            )
