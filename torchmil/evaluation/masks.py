"""How well region scores match pixel masks."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from torchmil.annotation import Annotation
from torchmil.errors import InputError
from torchmil.io.labels.layouts import term_key


class MaskScorer:
    """Accumulates how well annotations locate their terms, one image at a time.

    Purity: for each true (image, term) pair, the share of the top-scoring region's pixels that truly
    are that term, averaged. Unlabelled pixels count as wrong.

    Pixel accuracy, IoU and Dice compare the annotation's `mask` with the true one, over the labelled pixels
    of all images together.

    Args:
        terms: the model's terms.
        values: mask value -> term. Other values are unlabelled.
    """

    def __init__(self, terms: Sequence[str], values: Mapping[int, str]) -> None:
        self.terms = list(terms)
        column = {term_key(term): t for t, term in enumerate(terms)}
        # After the model's terms come two more columns: terms that it lacks, and unlabelled pixels.
        self._columns = {value: column.get(term_key(term), len(terms)) for value, term in values.items()}
        self._outlined = np.isin(np.arange(len(terms)), list(self._columns.values()))
        if not self._outlined.any():
            raise InputError("the mask values name none of the model's terms")
        self._purity, self._pairs = np.zeros(len(terms)), np.zeros(len(terms))
        self._confusion = np.zeros((len(terms) + 1, len(terms) + 1), dtype=np.int64)  # mask x truth

    def add(self, annotation: Annotation, mask: np.ndarray, truth: np.ndarray) -> None:
        """``mask`` is ``(H, W)`` integers at the image's size, and ``truth`` the image's row of labels."""
        regions, scores, width = annotation.regions, annotation.region_scores, len(self.terms) + 2
        if regions is None:
            raise InputError(
                f"{annotation.name} is a bag of features, so it has no pixels to compare with a mask"
            )
        if mask.shape != regions.shape:
            raise InputError(
                f"the mask of {annotation.name} is {mask.shape}, but the image is {regions.shape}"
            )
        values, inverse = np.unique(mask, return_inverse=True)
        columns = np.array([self._columns.get(value, width - 1) for value in values.tolist()])[
            inverse.ravel()
        ]
        overlap = np.bincount(regions.ravel() * width + columns, minlength=len(scores) * width).reshape(
            -1, width
        )
        present = np.flatnonzero((np.asarray(truth) == 1) & self._outlined)
        top = scores[:, present].argmax(0)
        self._purity[present] += overlap[top, present] / overlap[top].sum(1)
        self._pairs[present] += 1
        assert annotation.mask is not None
        pairs = annotation.mask.ravel().astype(np.int64) % (width - 1) * width + columns
        self._confusion += np.bincount(pairs, minlength=(width - 1) * width).reshape(-1, width)[:, :-1]

    def result(self) -> dict[str, Any]:
        """The keys are top_region_purity, pixel_accuracy, and per_term for the purity of each."""
        return {
            "top_region_purity": _share(self._purity.sum(), self._pairs.sum()),
            "pixel_accuracy": _share(self._confusion.diagonal()[:-1].sum(), self._confusion.sum()),
            "per_term": {
                t: _share(total, pairs) for t, total, pairs in zip(self.terms, self._purity, self._pairs)
            },
        }

    def overlaps(self) -> dict[str, Any]:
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


def _share(part: float, whole: float) -> float | None:
    return float(part / whole) if whole else None
