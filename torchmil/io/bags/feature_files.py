"""One bag per file: CLAM's, TRIDENT's and STAMP's .h5, and plain .pt and .npy."""

import json
import math
import pickle
import re
import threading
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, serialization

from torchmil.core.errors import MAX_BAG_VALUES, InputError, import_extra, one_line
from torchmil.core.layouts import MPP_AT_1X, Bounds, SlideGeometry
from torchmil.core.types import Record
from torchmil.io.files import PathLike
from torchmil.io.folders import FEATURE_KEYS, coordinate_files

# What the attributes of CLAM's, TRIDENT's and STAMP's files say about their tiles.

_FIRST_STAMP = 256.0, 224  # STAMP 1's tiles, in microns and in the pixels that its coordinates count


@dataclass(frozen=True)
class TileGeometry:
    """Where a feature file's tiles lie. What the file does not say is None.

    Attributes:
        extent: the side of a tile on the slide, in the unit of the coordinates.
        size: the side of a tile in pixels, as it was cut for the encoder.
        mpp: microns per pixel of those tiles.
        slide: the slide, as far as the file describes it.
        microns: the unit of the coordinates, unless that is a full-resolution pixel.
    """

    extent: float | None = None
    size: int | None = None
    mpp: float | None = None
    slide: SlideGeometry = SlideGeometry()  # noqa: RUF009  # it is frozen
    microns: float | None = None


def _numbers(attributes: Record, *keys: str) -> list[float]:
    found = []
    for key in keys:
        try:
            values = np.asarray(attributes.get(key, ()), np.float64).ravel()
        except (TypeError, ValueError):
            continue
        found += values.tolist() if (np.isfinite(values) & (values > 0)).all() else []
    return found


def _number(attributes: Record, *keys: str) -> float | None:
    return next(iter(_numbers(attributes, *keys)), None)


def _text(attributes: Record, *keys: str) -> str | None:
    for value in map(attributes.get, keys):
        if isinstance(value, str | bytes) and value:
            return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    return None


def read_geometry(attributes: Record, coords: np.ndarray | None = None) -> TileGeometry:
    """From the attributes of a file's root, features and coordinates, taken together."""
    stated_size = _number(attributes, "tile_size_px", "patch_size")
    size = round(stated_size) if stated_size else None
    bounds: Any = tuple(map(int, attributes.get("level0_bounds", ()))) or None
    unit = _text(attributes, "unit")
    if unit in ("um", "µm", "μm") or (unit is None and _number(attributes, "tile_size_um")):
        side = _number(attributes, "tile_size_um", "tile_size")  # the second is its name before STAMP 2.1
        mpp = side / size if side and size else None
        return TileGeometry(side, size, mpp, SlideGeometry(bounds=bounds), microns=1.0)
    may_be_stamp = attributes.get("dataset") == "feats" and size is None
    if may_be_stamp and _is_first_stamp(_number(attributes, "tile_size"), coords):
        side, size = _FIRST_STAMP
        return TileGeometry(size, size, side / size, microns=side / size)
    return _in_pixels(attributes, size, bounds)


def _in_pixels(attributes: Record, size: int | None, bounds: Bounds | None) -> TileGeometry:
    """CLAM describes the level that it cut from, and TRIDENT the magnifications."""
    downsample = _number(attributes, "downsample") or (None if _number(attributes, "patch_level") else 1.0)
    full = _number(attributes, "level0_magnification")
    target = _number(attributes, "target_magnification")
    if full and target:
        downsample = full / target
    extent = _number(attributes, "patch_size_level0") or (size * downsample if size and downsample else None)
    true_mpp = _number(attributes, "level0_mpp")
    slide_mpp = true_mpp or (MPP_AT_1X / full if full else None)
    mpp = MPP_AT_1X / target if target else None
    if slide_mpp and extent and size:
        mpp = slide_mpp * extent / size
    slide = SlideGeometry(_slide_size(attributes, downsample), slide_mpp, slide_mpp != true_mpp, bounds)
    return TileGeometry(extent, size, mpp, slide)


def _slide_size(attributes: Record, downsample: float | None) -> tuple[int, int] | None:
    sides = _numbers(attributes, "level0_width", "level0_height")
    if not sides and downsample:
        factors = (_numbers(attributes, "downsample") or [downsample]) * 2
        sides = [side * factor for side, factor in zip(_numbers(attributes, "level_dim"), factors)]
    return (round(sides[0]), round(sides[1])) if len(sides) == 2 else None


def _is_first_stamp(tile_size: float | None, coords: np.ndarray | None) -> bool:
    """STAMP 1 names no unit. Later releases know its files by their stride, and so do we."""
    if tile_size is not None or coords is None:
        return tile_size == _FIRST_STAMP[1]
    steps = np.rint(coords - coords.min(0)).astype(np.int64)
    return int(np.gcd.reduce(steps, None)) in (_FIRST_STAMP[1], 0)


def read_origin(attributes: Record, geometry: TileGeometry) -> Record:
    """How the features were made. Only torchmil's own files say all of it."""
    stated = {
        "instances": geometry.extent and "tiles",
        "encoder": _text(attributes, "encoder", "extractor"),
        "mpp": geometry.mpp,
        "size": geometry.size,
        "fingerprint": (_text(attributes, "torchmil_extractor") or "").rpartition(" ")[2],
    }
    return json.loads(_text(attributes, "torchmil_origin") or "{}") | {k: v for k, v in stated.items() if v}


# Load a .pt file that holds tensors or plain NumPy arrays, and unpickle nothing else.


class _Type:
    """Stands in for ``numpy.dtype``, for numbers only."""

    def __init__(self, code: Any, *_: object) -> None:
        if not isinstance(code, str) or not re.fullmatch(r"[fiub][1248]", code):
            raise pickle.UnpicklingError(f"an array of {code!r}")
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    """Stands in for ``numpy.ndarray``, whose own constructor can make objects out of any bytes."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: tuple) -> None:
        _, shape, kind, by_column, data = state
        self.values = np.frombuffer(data, kind.dtype).reshape(shape, order="F" if by_column else "C")


def _no_bytes() -> bytes:
    return b""


_STAND_INS: list[Any] = [
    (_Array, "numpy.core.multiarray._reconstruct"),  # NumPy 1
    (_Array, "numpy._core.multiarray._reconstruct"),
    (_Array, "numpy.ndarray"),
    (_Type, "numpy.dtype"),
    (_no_bytes, "builtins.bytes"),  # the data of an empty array
]
_LOCK = threading.Lock()  # torch has one list of allowed names per process


def load_arrays(path: Path) -> Any:
    """A tensor, an array, or a dict of them. Tensors are mapped, and not read until they are used.

    Raises:
        pickle.UnpicklingError: if the file holds anything else.
    """
    mapped = zipfile.is_zipfile(path)
    with _LOCK:
        allowed = serialization.get_safe_globals()
        serialization.clear_safe_globals()
        try:
            serialization.add_safe_globals(_STAND_INS)
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
        finally:
            serialization.clear_safe_globals()
            serialization.add_safe_globals(allowed)
    if isinstance(content, dict):
        return {key: value.values if isinstance(value, _Array) else value for key, value in content.items()}
    return content.values if isinstance(content, _Array) else content


class _Content(NamedTuple):
    """An open file, whose values are not yet read. One vector for the ``whole_slide`` has no place."""

    features: Any
    coords: Any
    attributes: Record
    whole_slide: bool = False


def _content(features: Any, coords: Any, attributes: Record) -> _Content:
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
    def origin(self) -> Record:
        """How the features were made, as far as that is recorded."""
        return read_origin(self._placement()[1], self.geometry)

    def _placement(self) -> tuple[Tensor | None, Record]:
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
