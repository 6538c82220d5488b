"""How well a model's masks match the true ones."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from torchmil.annotator.annotation import Annotation
from torchmil.annotator.maps.score_map import Locator, SlideMap
from torchmil.core.errors import InputError, listing
from torchmil.core.layouts import nearest_indices
from torchmil.core.types import Record
from torchmil.extraction.segmentation.base import bounded_size
from torchmil.io.labels.cells import term_key
from torchmil.io.outlines.drawn import DrawnPicture
from torchmil.io.outlines.folders import UNLABELLED, MaskFolder, has_shapes

# How well region scores match pixel masks.

_SLIDE_PIXELS = 2**22  # slides are scored at about this size


class MaskScorer:
    """Accumulates how well annotations locate their terms, one image at a time.

    Purity: for each true (image, term) pair, the share of the top-scoring region's pixels that truly
    are that term, averaged. Unlabelled pixels count as wrong.

    Pixel accuracy, IoU and Dice compare the annotation's `mask` with the true one, over the pixels of all
    images together, apart from those that are declared unlabelled.

    Args:
        terms: the model's terms.
        values: mask value -> term. Any other value is no term, unless it is listed here as "unlabelled".
    """

    def __init__(self, terms: Sequence[str], values: Mapping[int, str]) -> None:
        self.terms = list(terms)
        # After the model's terms come two more columns: none of them, and unlabelled pixels.
        column = dict.fromkeys(UNLABELLED, len(terms) + 1)
        column |= {term_key(term): t for t, term in enumerate(terms)}
        self._columns = {value: column.get(term_key(term), len(terms)) for value, term in values.items()}
        self._outlined = np.isin(np.arange(len(terms)), list(self._columns.values()))
        if not self._outlined.any():
            raise InputError("the mask values name none of the model's terms")
        self._purity = np.zeros(len(terms))
        self._pairs = np.zeros(len(terms))
        self._confusion = np.zeros((len(terms) + 1, len(terms) + 1), dtype=np.int64)  # mask x truth

    def add(self, annotation: Annotation, mask: np.ndarray, truth: np.ndarray | None) -> None:
        """Score one image or slide.

        Args:
            annotation: what the model said of it.
            mask: ``(H, W)`` true values, at an image's own size. A slide's may be smaller than the slide.
            truth: its row of labels. With None, it has the terms that the mask shows.
        """
        found, mask, predicted = _aligned(annotation, mask)
        width = len(self.terms) + 2
        values, inverse = np.unique(mask, return_inverse=True)
        shown = [self._columns.get(value, len(self.terms)) for value in values.tolist()]
        columns = np.array(shown)[inverse.reshape(mask.shape)]
        true = np.isin(np.arange(len(self.terms)), shown) if truth is None else np.asarray(truth) == 1
        scored = np.flatnonzero(true & self._outlined)
        tops = annotation.region_scores.argmax(0)[scored]
        for term, inside in zip(scored, found.covered_by(tops, columns)):
            self._purity[term] += (inside == term).sum() / max(1, len(inside))
            self._pairs[term] += 1
        pairs = predicted.astype(np.int64) % (width - 1) * width + columns
        counts = np.bincount(pairs.ravel(), minlength=(width - 1) * width).reshape(-1, width)
        self._confusion += counts[:, :-1]

    def result(self) -> Record:
        """The keys are top_region_purity, pixel_accuracy, and per_term for the purity of each."""
        return {
            "top_region_purity": _share(self._purity.sum(), self._pairs.sum()),
            "pixel_accuracy": _share(self._confusion.trace(), self._confusion.sum()),
            "per_term": {
                t: _share(total, pairs) for t, total, pairs in zip(self.terms, self._purity, self._pairs)
            },
        }

    def overlaps(self) -> Record:
        """The keys are miou and dice, means over the terms that have true pixels, and per_term for each."""
        both, claimed, true = (
            counts[:-1]
            for counts in (self._confusion.diagonal(), self._confusion.sum(1), self._confusion.sum(0))
        )
        per_term = {
            term: {"iou": _share(b, c + t - b) if t else None, "dice": _share(2 * b, c + t) if t else None}
            for term, b, c, t in zip(self.terms, both, claimed, true)
        }
        scored = [row for row in per_term.values() if row["iou"] is not None]
        means = {
            name: _share(sum(row[key] or 0 for row in scored), len(scored))
            for name, key in (("miou", "iou"), ("dice", "dice"))
        }
        return {**means, "per_term": per_term}


def slide_shape(slide: SlideMap) -> tuple[int, int]:
    """The height and width at which a slide's outlines are scored."""
    return bounded_size(slide.grid.size[1], slide.grid.size[0], _SLIDE_PIXELS)


def _aligned(annotation: Annotation, mask: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray]:
    """The annotation's map, and the true mask and the predicted one at the same size."""
    found = annotation.slide_map
    if found is None:
        image = annotation.localizer
        if mask.shape != tuple(image.picture_shape):
            raise InputError(
                f"the mask of {annotation.name} is {mask.shape}, but the image is {image.picture_shape}"
            )
        return image, mask, image.full_mask
    size = mask.shape[1], mask.shape[0]
    if found.tiles.slide_size is None and mask.shape not in (found.picture_shape, slide_shape(found)):
        if (found.tiles.coords.max(0) >= size).any():
            raise InputError(
                f"{annotation.name}: does not state its slide's size, so its mask must have full size; "
                "or give `slide_folder`"
            )
        tiles = replace(found.tiles, geometry=replace(found.geometry, size=size))
        located = annotation.located
        located = (
            replace(located, view=located.view._replace(layout=tiles))
            if isinstance(located, Locator)
            else None
        )
        return _aligned(replace(annotation, layout=tiles, located=located), mask)
    if np.ptp(np.divide(size, found.grid.size)) > 2 / min(found.grid.size):
        raise InputError(
            f"the mask of {annotation.name} is {size[0]}x{size[1]}, which is not the shape of the slide, "
            f"{found.grid.size[0]}x{found.grid.size[1]}; it must show the whole slide"
        )
    shape = bounded_size(mask.shape[0], mask.shape[1], _SLIDE_PIXELS)
    rows, columns = (nearest_indices(old, new).numpy() for old, new in zip(mask.shape, shape))
    return found, mask[rows][:, columns], found.mask(*shape)


def _share(part: float, whole: float) -> float | None:
    return float(part / whole) if whole else None


# The true masks that ``evaluate`` scores against.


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
