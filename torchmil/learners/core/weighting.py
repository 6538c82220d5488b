"""How much each label counts in the loss."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from torchmil.errors import InputError, listing
from torchmil.runtime.arrays import to_numpy
from torchmil.tasks import Task

ClassWeight = Mapping[Any, float] | str | None


def as_sample_weights(sample_weight: Any, count: int) -> np.ndarray:
    weights = to_numpy(sample_weight)
    if weights.shape != (count,) or weights.dtype.kind not in "biuf":
        raise InputError(
            f"sample_weight must be {count} numbers, one for each bag; got the shape {weights.shape}"
        )
    if not (np.isfinite(weights) & (weights >= 0)).all() or not weights.any():
        raise InputError("sample_weight must be finite and at least 0, and above 0 for some bag")
    return weights.astype(np.float32)


def class_weights(class_weight: ClassWeight, y: np.ndarray, terms: list[str], task: Task) -> np.ndarray:
    """``(B, T)`` for labels of 1, 0 and NaN. Among terms, a given weight is that of the term's positives."""
    task.require_terms("class_weight")
    names = terms if task.classes is None else list(map(str, task.classes))
    if class_weight == "balanced":
        shares = np.nanmean(y, 0).clip(1e-6, 1 - 1e-6)
        present = 1 / (shares * (y.shape[1] if task.coupled else 2))
        absent = 1 / (2 * (1 - shares))
    elif isinstance(class_weight, Mapping):
        given = {str(name): weight for name, weight in class_weight.items()}
        if unknown := set(given) - set(names):
            raise InputError(f"class_weight names {listing(sorted(unknown))}, but there are {listing(names)}")
        weights = np.array([given.get(name, 1.0) for name in names], dtype=float)
        if not (np.isfinite(weights) & (weights > 0)).all():
            raise InputError(f"class_weight must hold positive numbers, got {class_weight!r}")
        present = weights[-y.shape[1] :]
        absent = weights[:1] if len(names) > y.shape[1] else np.ones(1)  # two classes make one column
    else:
        raise InputError(f'class_weight must be "balanced" or a dict by class or term, got {class_weight!r}')
    by_label = ((y == 1) @ present)[:, None] if task.coupled else np.where(y == 1, present, absent)
    return np.broadcast_to(by_label, y.shape).astype(np.float32)
