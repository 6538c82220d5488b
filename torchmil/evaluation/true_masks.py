"""The true masks that ``evaluate`` scores against."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from torchmil.annotation import Annotation
from torchmil.errors import InputError, listing
from torchmil.evaluation.masks import slide_shape
from torchmil.io.labels.marks import term_key
from torchmil.localization.drawn import DrawnPicture
from torchmil.localization.mask_folder import MaskFolder, has_shapes


class TrueMasks:
    """The masks of some named inputs, each of which must have one.

    Args:
        folder, table: as `MaskFolder` takes them.
        names, terms: the inputs' names, and the model's terms.

    Attributes:
        values: a value in what `read` gives -> its term.
    """

    def __init__(self, folder: Path, table: Path | None, names: Sequence[str], terms: Sequence[str]) -> None:
        self._folder = MaskFolder(folder, table, terms)
        fits = self._folder.fitting(names)
        if missing := [name for name, paths in zip(names, fits) if not paths]:
            raise InputError(
                f"the masks: nothing in {folder} fits {listing(missing)}; "
                "give each input a file of the same stem there, even if it outlines nothing"
            )
        self._files = {name: paths[-1] for name, paths in zip(names, fits)}
        self._warned: set[str] = set()
        named = set(map(term_key, self._folder.values.values()))
        any_term = any(map(has_shapes, self._files.values()))
        self.values = {t: term for t, term in enumerate(terms) if any_term or term_key(term) in named}
        self.values[self._folder.unlabelled] = "unlabelled"

    def read(self, annotation: Annotation) -> np.ndarray:
        """The values for one input, as a picture of its whole image or slide."""
        marked = self._marked(annotation)
        return np.where(marked < 0, self._folder.unmarked, marked)

    def _marked(self, annotation: Annotation) -> np.ndarray:
        slide = annotation.slide_map
        drawn = self._folder.read(self._files[annotation.name], 0 if slide is None else slide.tiles.plane)
        if slide is not None:
            slide.geometry.require_pixels(annotation.name, "masks")
            drawn = drawn.on(slide.geometry)
        if isinstance(drawn, DrawnPicture) and drawn.frame is None:
            return drawn.labels
        if unknown := self._folder.foreign.keys() - self._warned:
            self._warned |= unknown
            warnings.warn(
                f"{drawn.path}: outlines {listing(sorted(unknown))}, which the model does not know",
                stacklevel=2,
            )
        if slide is None:
            shape = annotation.localizer.picture_shape
            size = shape[1], shape[0]
            drawn.check_fit(size)
        else:
            shape = slide_shape(slide)
            size = slide.grid.size
            drawn.slide_size(slide.tiles)
        return drawn.draw((0, 0, *size), shape, size)
