"""The forms that ``y`` may take, as one (bags, terms) matrix of 1, 0 and NaN for unknown."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from torchmil.errors import InputError, listing
from torchmil.io.folders import match_names
from torchmil.io.labels import Labels
from torchmil.runtime.arrays import to_numpy


def encode_targets(y: Any, count: int) -> tuple[np.ndarray, np.ndarray | None]:
    """The float32 matrix, and the classes if ``y`` is 1-D. Two classes make one term, the second.

    >>> encode_targets(["dog", "cat", "dog"], 3)[0].ravel().tolist()
    [1.0, 0.0, 1.0]
    """
    try:
        values = to_numpy(y)
    except ValueError as error:
        raise InputError("y must be one class per bag, or a (bags, terms) matrix of 0 and 1") from error
    if values.ndim not in (1, 2) or len(values) != count or values.size == 0:
        raise InputError(f"y must have the shape ({count},) or ({count}, terms), got {values.shape}")
    if values.ndim == 2:
        return indicator_matrix(values), None
    known = np.array([value is not None and value == value for value in values.tolist()])
    classes = np.unique(values[known])
    if len(classes) < 2:
        raise InputError(f"y needs at least two classes, but has only one class or none: {listing(classes)}")
    if classes.dtype.kind == "f" and (classes % 1).any():
        raise InputError(
            f"y must hold classes, not continuous values such as {classes[classes % 1 != 0][0]}; "
            'for numbers, pass task="regression"'
        )
    columns = classes[1:] if len(classes) == 2 else classes
    return np.where(known[:, None], values[:, None] == columns, np.nan).astype(np.float32), classes


def indicator_matrix(values: np.ndarray) -> np.ndarray:
    """Check a matrix of 0/1 or -1/+1, with NaN for unknown, and give it as 0/1."""
    try:
        matrix = values.astype(np.float32)
    except (TypeError, ValueError) as error:
        raise InputError("a 2-D y must hold 0 and 1, with NaN for unknown, not text") from error
    found = set(np.unique(matrix[~np.isnan(matrix)]).tolist())
    if not (found <= {0, 1} or found <= {-1, 1}):
        raise InputError(
            f"a 2-D y must hold 0/1 or -1/+1, with NaN for unknown; found {listing(sorted(found))}. "
            'For times and events, pass task="survival"'
        )
    return np.maximum(matrix, 0)


def label_rows(labels: Labels, names: Sequence[str] | None, count: int) -> np.ndarray:
    """Each bag's row of the labels: by name where both sides have names, and otherwise by position."""
    if names is not None and labels.named and list(names) != labels.images:
        return np.array(match_names(names, labels.images, labels.path or "the labels", "the bags"))
    if len(labels) != count:
        raise InputError(f"got {count} bags but labels for {len(labels)}")
    return np.arange(count)
