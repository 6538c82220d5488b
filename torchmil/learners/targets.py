"""The forms that ``y`` may take, as one (bags, terms) matrix of 1, 0 and NaN for unknown."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchmil.errors import InputError, listing


class HostReadable(Tensor):
    """A result on a GPU that NumPy can read, and so scikit-learn's scorers too.

    Indexing keeps the class, because scorers pick a column first. Everything else gives plain tensors.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.detach().cpu().numpy(), dtype)

    def __getitem__(self, key: Any) -> Tensor:
        return self.as_subclass(Tensor)[key].as_subclass(HostReadable)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()


def readable(result: Tensor) -> Tensor:
    """The same tensor, in a form that ``np.asarray`` accepts."""
    return result if result.is_cpu else result.as_subclass(HostReadable)


def to_numpy(values: Any) -> np.ndarray:
    """An array from a tensor on any device, a sparse matrix or a list."""
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        return (values.double() if values.is_floating_point() else values).numpy()
    return values.toarray() if hasattr(values, "toarray") else np.asarray(values)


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
        raise InputError(f"y must hold classes, not continuous values such as {classes[classes % 1 != 0][0]}")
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
            f"a 2-D y must hold 0/1 or -1/+1, with NaN for unknown; found {listing(sorted(found))}"
        )
    return np.maximum(matrix, 0)


def encode_groups(groups: Any, count: int) -> np.ndarray | None:
    """Group names as numbers from 0."""
    if groups is None:
        return None
    values = to_numpy(groups)
    if values.shape != (count,):
        raise InputError(f"groups must have one entry for each of the {count} bags, got shape {values.shape}")
    return np.unique(values.astype(str), return_inverse=True)[1]


def assign_folds(y: np.ndarray, groups: np.ndarray | None, folds: int, seed: int) -> np.ndarray:
    """A fold number per bag that keeps groups together and spreads each term, the rarest first.

    scikit-learn's stratified splitters take one class per sample; this is the multi-label kind
    (iterative stratification, Sechidis et al.). With fewer groups than folds, each is a fold.
    """
    groups = np.arange(len(y)) if groups is None else groups
    # Both the presence and the absence of a term can be what is rare.
    marks = np.concatenate([y == 1, y == 0], axis=1).astype(np.float64)
    shares = np.zeros((groups.max() + 1, marks.shape[1]))
    np.add.at(shares, groups, marks / np.maximum(marks.sum(0), 1))
    order = np.random.default_rng(seed).permutation(len(shares))
    order = order[np.argsort(-shares[order].max(1), kind="stable")]
    held = np.zeros((min(folds, len(shares)), marks.shape[1]))
    sizes, fold_of = np.zeros(len(held)), np.zeros(len(shares), dtype=np.int64)
    for group in order:
        fold = fold_of[group] = np.lexsort((sizes, (held @ shares[group]).round(12)))[0]
        held[fold] += shares[group]
        sizes[fold] += 1
    return fold_of[groups]
