"""How well region scores match pixel masks."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from torchmil.annotation import Annotation
from torchmil.errors import InputError
from torchmil.io.labels.layouts import term_key


class MaskScorer:
    """Accumulates top-region purity and pixel accuracy, one image at a time.

    Purity: for each true (image, term) pair, the share of the top-scoring region's pixels that truly
    are that term, averaged. Unlabelled pixels count as wrong.

    Pixel accuracy: the share of labelled pixels whose region scores highest for their true term,
    among the terms predicted for the image, or among all if none was.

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
        self._right = self._labelled = 0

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
        allowed = np.flatnonzero(np.isin(self.terms, annotation.terms or self.terms))
        self._right += int(overlap[np.arange(len(scores)), allowed[scores[:, allowed].argmax(1)]].sum())
        self._labelled += int(overlap[:, :-1].sum())

    def result(self) -> dict[str, Any]:
        """The keys are top_region_purity, pixel_accuracy, and per_term for the purity of each."""
        return {
            "top_region_purity": _share(self._purity.sum(), self._pairs.sum()),
            "pixel_accuracy": _share(self._right, self._labelled),
            "per_term": {
                t: _share(total, pairs) for t, total, pairs in zip(self.terms, self._purity, self._pairs)
            },
        }


def _share(part: float, whole: float) -> float | None:
    return float(part / whole) if whole else None
