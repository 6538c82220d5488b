"""One bag per file: CLAM's and TRIDENT's .h5, and plain .pt and .npy."""

import math
import pickle
import zipfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchmil.bags import Bags
from torchmil.errors import InputError, OnError, import_extra, one_line, reraise
from torchmil.io.limits import MAX_BAG_VALUES


@contextmanager
def _open(path: Path) -> Iterator[tuple[Any, Any]]:
    """The features and the coordinates, if any, with their shapes checked but their values not yet read."""
    try:
        if path.suffix.lower() == ".npy":
            yield _checked(np.load(path, mmap_mode="r", allow_pickle=False), None)
        elif path.suffix.lower() == ".pt":
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
            yield _checked(*_named(content)) if isinstance(content, dict) else _checked(content, None)
        else:
            with import_extra("h5py", "formats", "reading .h5").File(path, "r") as file:
                yield _checked(*_named(file))
    except InputError as error:
        raise type(error)(f"{path}: {error}") from error
    except pickle.UnpicklingError as error:
        raise InputError(f"{path}: damaged, or holds more than tensors, which is not safe to load") from error
    except Exception as error:
        raise InputError(f"{path}: not a readable feature file: {one_line(error)}") from error


def _named(content: Any) -> tuple[Any, Any]:
    if "features" not in content:
        raise InputError(f"has no 'features'; found {', '.join(map(str, content)) or 'nothing'}")
    return content["features"], content.get("coords")


def _checked(features: Any, coords: Any) -> tuple[Any, Any]:
    shape = tuple(getattr(features, "shape", ()))
    if shape[:1] == (0,):
        raise InputError("the bag is empty: the file has no instances")
    if len(shape) != 2 or not shape[1]:
        raise InputError(f"the features must have the shape (instances, D), got {shape}")
    if math.prod(shape) > MAX_BAG_VALUES:
        raise InputError(f"features of shape {shape} are over the limit of {MAX_BAG_VALUES:,} values")
    if coords is not None and tuple(coords.shape) != (shape[0], 2):
        raise InputError(f"coords of shape {tuple(coords.shape)} do not fit {shape[0]} instances")
    return features, coords


def _tensor(values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach()
    array = np.asarray(values)
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))


def read_feature_files(paths: Sequence[Path], names: Sequence[str], on_error: OnError | None = None) -> Bags:
    """Read the shapes first and then fill one matrix, so that the features are never held twice."""
    failed = on_error or reraise
    shapes, dtype = {}, None
    for i, path in enumerate(paths):
        try:
            with _open(path) as (features, _):
                kind = _tensor(features[:1]).dtype
                kind = kind if kind.is_floating_point else torch.float32
                shapes[i], dtype = tuple(features.shape), torch.promote_types(dtype or kind, kind)
        except InputError as error:
            failed(i, error)
    width = Counter(shape[1] for shape in shapes.values()).most_common(1)[0][0] if shapes else 0
    instances = torch.empty(
        sum(n for n, d in shapes.values() if d == width), width, dtype=dtype, device="cpu"
    )
    kept, positions, at = [], [], 0
    for i, (count, columns) in shapes.items():
        try:
            with _open(paths[i]) as (features, coords):
                if columns != width:
                    raise InputError(
                        f"has {columns} features per instance, where the other files have {width}"
                    )
                rows = instances[at : at + count].copy_(_tensor(features))
                if not torch.stack(rows.aminmax()).isfinite().all():
                    raise InputError("the features contain NaN or infinite values")
                if coords is not None:
                    place = _tensor(coords)
                    positions.append(
                        place.to(torch.float64 if place.is_floating_point() else torch.int64, copy=True)
                    )
            kept.append(i)
            at += count
        except InputError as error:
            failed(i, error)
    return Bags.from_packed(
        instances[:at],
        [shapes[i][0] for i in kept],
        names=[names[i] for i in kept],
        coords=torch.cat(positions) if kept and len(positions) == len(kept) else None,
    )
