"""Tell which kind of input a path or an object is."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import compress, takewhile
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from torchmil.core.bags import Bags
from torchmil.core.disk_bags import DiskBags
from torchmil.core.errors import InputError, listing
from torchmil.inputs.base import Inputs
from torchmil.inputs.feature_files import BagFile, FeatureFiles, PackedBags
from torchmil.inputs.images import Images
from torchmil.inputs.shards import Shards
from torchmil.io.files import PathLike
from torchmil.io.folders import (
    FEATURE_SUFFIXES,
    IMAGE_SUFFIXES,
    find_feature_files,
    find_files,
    fitting_files,
)
from torchmil.io.images.reading import ImageLike
from torchmil.io.labels import Labels

_KINDS = (Shards, BagFile)  # those that hold all the inputs under one path

InputsLike = Inputs | Bags | DiskBags | PathLike | Iterable[ImageLike] | Dataset[ImageLike]
"""Whatever the Annotator's methods take as ``images``."""


def as_inputs(inputs: InputsLike) -> Inputs:
    """Tell which kind of input it is."""
    if isinstance(inputs, Inputs):
        return inputs
    if isinstance(inputs, Bags | DiskBags):
        return PackedBags(inputs)
    if isinstance(inputs, str | os.PathLike):
        return open_paths([Path(inputs)])
    if isinstance(inputs, Image.Image) or (isinstance(inputs, np.ndarray | Tensor) and _is_one_image(inputs)):
        raise InputError("expected a sequence of images, got a single image: pass [image]")
    return _sequence(inputs)


def _sequence(inputs: Any) -> Inputs:
    """Images in memory, or the paths of files or folders."""
    indexed = all(hasattr(inputs, name) for name in ("__len__", "__getitem__"))
    if isinstance(inputs, Mapping) or not (indexed or isinstance(inputs, Iterable)):
        raise InputError(f"expected a sequence or a Dataset of images, got {type(inputs).__name__}")
    # A pandas column's index need not count from 0.
    if not indexed or isinstance(inputs, IterableDataset) or hasattr(inputs, "iloc"):
        inputs = list(inputs)
    names = [os.fspath(path) for path in takewhile(_is_path, (inputs[i] for i in range(len(inputs))))]
    if not names or len(names) < len(inputs):
        return Images(inputs)
    paths = list(map(Path, names))
    return open_paths(paths) if all(map(_is_folder_of_files, paths)) else _files(paths, names, "the files")


def _is_path(item: object) -> bool:
    return isinstance(item, str | os.PathLike)


def _is_folder_of_files(path: Path) -> bool:
    """A folder with DICOM files in it stands for one slide instead."""
    return path.is_dir() and not any(path.glob("*.[dD][cC][mM]"))


def _is_one_image(array: np.ndarray | Tensor) -> bool:
    channels = array.shape[0 if isinstance(array, Tensor) else -1] if array.ndim else 0
    return array.ndim == 2 or (array.ndim == 3 and channels in (1, 3, 4))


def open_paths(paths: Sequence[Path]) -> Inputs:
    """Folders and files of images or of features; or one path that holds all the inputs."""
    for path in paths:
        if not path.exists():
            raise InputError(f"{path}: no such file or folder")
        for kind in _KINDS:
            if not kind.recognises(path):
                continue
            if len(paths) > 1:
                raise InputError(f"{path}: holds a whole set of inputs, so it must be the only input")
            return kind(path)
    files: dict[str, Path] = {}
    for path in paths:
        if path.is_dir():
            files |= {
                name if len(paths) == 1 else (path / name).as_posix(): path / name for name in _list(path)
            }
        else:
            files[path.as_posix()] = path
    return _files(list(files.values()), list(files), ", ".join(map(str, paths[:3])))


def _files(paths: list[Path], names: list[str], where: str) -> Inputs:
    features = [name for name, path in zip(names, paths) if path.suffix.lower() in FEATURE_SUFFIXES]
    if not features:
        return Images(paths, names, where)
    if len(features) < len(paths):
        raise InputError(f"cannot mix images with feature files such as {listing(features, 3)}")
    return FeatureFiles(paths, names, where)


def _list(folder: Path) -> list[str]:
    """The images, or the feature files if there are more of those."""
    others, names = sorted([find_feature_files(folder), find_files(folder, IMAGE_SUFFIXES)], key=len)
    if not names:
        raise InputError(f"{folder}: no images or feature files in this folder")
    if others:
        warnings.warn(
            f"{folder}: holds both images and feature files; ignoring {listing(others, 3)}. "
            "To use those, give their own folder",
            stacklevel=2,
        )
    return names


def with_slides(
    features: InputsLike, slide_folder: PathLike | None = None, slide_mpp: float | None = None
) -> Inputs:
    """Feature files that know their slides, for an `Annotator` to take as its ``images``.

    Args:
        features: the files, or their folder.
        slide_folder: the slides that they came from, for their pixels and their size.
        slide_mpp: the slides' own microns per pixel, if the files lack that or get it wrong.
    """
    inputs = as_inputs(features)
    inputs.locate(None if slide_folder is None else Path(slide_folder), slide_mpp)
    return inputs


def skip_missing(images: InputsLike, labels: Labels) -> Labels:
    """The labels without the rows that fit none of ``images``, and without the terms that only those list.

    A warning counts the rows.
    """
    inputs = as_inputs(images)
    table = labels.path or "the labels"
    fits = fitting_files(labels.images, inputs.names) if inputs.named else [[0]] * len(labels)
    missing = [name for name, files in zip(labels.images, fits) if not files]
    if len(missing) == len(labels):
        raise InputError(
            f"{table}: nothing in {inputs.where} fits any row, such as {listing(missing, 3)}; "
            "check the folder, or name the column of files with `image_column`"
        )
    if missing:
        warnings.warn(
            f"{table}: left out {len(missing)} of {len(labels)} rows, which have no file in {inputs.where}: "
            f"{listing(missing)}",
            stacklevel=2,
        )
    kept = labels.select([row for row, files in enumerate(fits) if files])
    if labels.unmentioned != 0:  # each term has a column, whose zeros say something too
        return kept
    in_use = (kept.matrix == 1).any(0) | ~(labels.matrix == 1).any(0)
    return replace(kept, terms=list(compress(kept.terms, in_use)), matrix=kept.matrix[:, in_use])
