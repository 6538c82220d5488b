"""One bag per file: CLAM's, TRIDENT's and STAMP's .h5, and plain .pt and .npy."""

import math
import pickle
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchmil.errors import InputError, import_extra, one_line
from torchmil.io.atomic import PathLike
from torchmil.io.bags.geometry import TileGeometry, read_geometry, read_origin
from torchmil.io.bags.torch_files import load_arrays
from torchmil.io.folders import FEATURE_KEYS, coordinate_files
from torchmil.limits import MAX_BAG_VALUES


class _Content(NamedTuple):
    """An open file, whose values are not yet read. One vector for the ``whole_slide`` has no place."""

    features: Any
    coords: Any
    attributes: dict[str, Any]
    whole_slide: bool = False


def _content(features: Any, coords: Any, attributes: dict[str, Any]) -> _Content:
    """A slide encoder's ``(D,)`` is a bag of one. Coordinates beside it are its tiles', and not its own."""
    if len(getattr(features, "shape", None) or ()) == 1 and len(features):
        return _Content(features[:][None], None, attributes, whole_slide=True)
    return _Content(features, coords, attributes)


class FeatureFile:
    """One bag's file, read on demand. It holds no open handle, so any number can be kept, or pickled.

    Attributes:
        shape: ``(N, D)``.
        dtype: of what `read` returns: the file's own if that is floating point, and otherwise float32.

    Raises:
        InputError: if the file is damaged, empty, or has no matrix of features.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        with _open(self.path) as content:
            self.shape = _shape(content)
            kind = _tensor(content.features[:0]).dtype
            if kind.is_complex:
                raise InputError("the features are complex numbers")
        self.dtype = kind if kind.is_floating_point else torch.float32

    def read(self, rows: slice | Sequence[int] | np.ndarray | None = None) -> Tensor:
        """``(len(rows), D)`` on the CPU, or every row. Rows may come in any order, and more than once."""
        with _open(self.path) as content:
            if _shape(content) != self.shape:
                raise InputError("the file has changed since it was opened")
            chosen = slice(None) if rows is None else rows
            values = _tensor(_rows(content.features, chosen)).to(self.dtype)
            if len(values) and not torch.stack(values.aminmax()).isfinite().all():
                raise InputError("the features contain NaN or infinite values")
            return values

    def coords(self) -> Tensor | None:
        """``(N, 2)`` corners (x, y) in the file's own unit, as int64 or float64; None if there are none."""
        return self._placement()[0]

    @cached_property
    def geometry(self) -> TileGeometry:
        """The size and the scale of the tiles and of their slide, as far as they are recorded."""
        coords, attributes = self._placement()
        return read_geometry(attributes, None if coords is None else coords.numpy())

    @property
    def origin(self) -> dict[str, Any]:
        """How the features were made, as far as that is recorded."""
        return read_origin(self._placement()[1], self.geometry)

    def _placement(self) -> tuple[Tensor | None, dict[str, Any]]:
        """The coordinates and the attributes. CLAM keeps some or all of them in a file beside this one."""
        with _open(self.path) as content:
            coords = _coords(content.coords)
            attributes = content.attributes
            whole_slide = content.whole_slide
        if whole_slide or (coords is not None and read_geometry(attributes).extent):
            return coords, attributes
        for path in coordinate_files(self.path):
            try:
                with _open(path) as other:
                    if other.coords is None:
                        continue
                    if tuple(other.coords.shape) not in ((self.shape[0], 2), (1, self.shape[0], 2)):
                        raise InputError(f"coords of shape {other.coords.shape} do not fit {self.shape[0]}")
                    found = _coords(other.coords)
            except InputError as error:
                if coords is None:
                    warnings.warn(f"{self.path}: ignoring the coordinates in {error}", stacklevel=2)
                continue
            if found is not None and (coords is None or torch.equal(coords.double(), found.double())):
                coords = found
                attributes = other.attributes | attributes
        return coords, attributes


@contextmanager
def _open(path: Path) -> Iterator[_Content]:
    try:
        if path.suffix.lower() == ".npy":
            yield _content(np.load(path, mmap_mode="r", allow_pickle=False), None, {})
        elif path.suffix.lower() == ".pt":
            content = load_arrays(path)
            yield _named(content) if isinstance(content, dict) else _content(content, None, {})
        else:
            with import_extra("h5py", "formats", "reading .h5").File(path, "r") as file:
                yield _named(file)
    except InputError as error:
        raise type(error)(f"{path}: {error}") from error
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path}: damaged, or holds more than tensors and arrays of numbers, which is not safe to load"
        ) from error
    except Exception as error:
        raise InputError(f"{path}: not a readable feature file: {one_line(error)}") from error


def _named(content: Any) -> _Content:
    features = next((content[k] for k in FEATURE_KEYS if k in content), None)
    coords = content.get("coords")
    if features is None and coords is None:
        raise InputError(f"has no 'features' or 'feats'; found {', '.join(map(str, content)) or 'nothing'}")
    attributes = {"dataset": "feats"} if "feats" in content else {}
    for holder in (content, features, coords):
        stored = getattr(holder, "attrs", {})
        for key in stored:
            try:
                attributes[key] = stored[key]
            except (OSError, TypeError):  # of a type that h5py cannot read
                continue
    return _content(features, coords, attributes)


def _shape(content: _Content) -> tuple[int, int]:
    if content.features is None:
        raise InputError("has no 'features' or 'feats', only coords: extract this slide's features first")
    stored = tuple(getattr(content.features, "shape", None) or ())
    shape = _unbatched(stored)
    if shape[:1] == (0,):
        raise InputError("the bag is empty: the file has no instances")
    if len(shape) != 2 or not shape[1]:
        raise InputError(f"the features must have the shape (instances, D), got {stored}")
    if math.prod(shape) > MAX_BAG_VALUES:
        raise InputError(f"features of shape {shape} are over the limit of {MAX_BAG_VALUES:,} values")
    if content.coords is not None and _unbatched(tuple(content.coords.shape)) != (shape[0], 2):
        raise InputError(f"coords of shape {tuple(content.coords.shape)} do not fit {shape[0]} instances")
    return shape[0], shape[1]


def _unbatched(shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape[1:] if len(shape) == 3 and shape[0] == 1 else shape


def _rows(features: Any, rows: Any) -> Any:
    first = (0,) * (len(features.shape) - 2)
    if isinstance(rows, slice):
        return features[(*first, rows)]
    rows = np.asarray(rows, np.int64)
    if isinstance(features, Tensor | np.ndarray):
        return features[first][rows]
    # HDF5 takes rising rows only, and picks them slowly: where many are wanted, a whole block is quicker.
    count, width = features.shape[-2:]
    wanted, back = np.unique(rows, return_inverse=True)
    if len(wanted) and not 0 <= wanted[0] <= wanted[-1] < count:
        raise IndexError(f"rows {wanted[0]} to {wanted[-1]} of {count}")
    parts = [np.empty((0, width), features.dtype)]
    for block in np.split(wanted, np.flatnonzero(np.diff(wanted // 2048)) + 1) if len(wanted) else ():
        start = int(block[0])
        stop = int(block[-1]) + 1
        dense = 8 * len(block) > stop - start
        parts.append(
            features[(*first, slice(start, stop))][block - start] if dense else features[(*first, block)]
        )
    return np.concatenate(parts)[back]


def _coords(stored: Any) -> Tensor | None:
    if stored is None:
        return None
    coords = _tensor(stored).reshape(-1, 2)
    return coords.to(torch.float64 if coords.is_floating_point() else torch.int64, copy=True)


def _tensor(values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach()
    array = np.asarray(values)
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
