"""Tell which kind of input a path or an object is."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import IterableDataset

from torchmil.bags import Bags
from torchmil.errors import InputError, listing
from torchmil.inputs.bags import FeatureFiles, PackedBags
from torchmil.inputs.base import Inputs, is_path
from torchmil.inputs.images import Images
from torchmil.inputs.shards import Shards
from torchmil.io.bags.reading import BAG_FILE_SUFFIXES, read_bags
from torchmil.io.bags.shards import is_shard_folder
from torchmil.io.folders import FEATURE_SUFFIXES, IMAGE_SUFFIXES, find_feature_files, find_files
from torchmil.io.labels import Labels


def as_inputs(source: Any) -> Inputs:
    """From what the Annotator's methods take."""
    if isinstance(source, Inputs):
        return source
    if isinstance(source, Bags):
        return PackedBags(source)
    if is_path(source):
        return open_inputs([Path(source)])
    if isinstance(source, Image.Image) or (isinstance(source, np.ndarray | Tensor) and _is_one_image(source)):
        raise InputError("expected a sequence of images, got a single image: pass [image]")
    indexed = all(hasattr(source, name) for name in ("__len__", "__getitem__"))
    if isinstance(source, Mapping) or not (indexed or isinstance(source, Iterable)):
        raise InputError(f"expected a sequence or a Dataset of images, got {type(source).__name__}")
    # A pandas column's index need not count from 0.
    if not indexed or isinstance(source, IterableDataset) or hasattr(source, "iloc"):
        source = list(source)
    names = [os.fspath(path) for path in takewhile(is_path, (source[i] for i in range(len(source))))]
    if not names or len(names) < len(source):
        return Images(source)
    return _files(list(map(Path, names)), names, "the files")


def _is_one_image(array: np.ndarray | Tensor) -> bool:
    channels = array.shape[0 if isinstance(array, Tensor) else -1] if array.ndim else 0
    return array.ndim == 2 or (array.ndim == 3 and channels in (1, 3, 4))


def open_inputs(paths: Sequence[Path]) -> Inputs:
    """Folders and files of images or of features; or one bag file, or one folder of shards."""
    for path in paths:
        if not path.exists():
            raise InputError(f"{path}: no such file or folder")
        if is_shard_folder(path) or (path.is_file() and path.suffix.lower() in BAG_FILE_SUFFIXES):
            if len(paths) > 1:
                raise InputError(f"{path}: a bag file or a folder of extracted bags must be the only input")
            return Shards(path) if path.is_dir() else _open_bag_file(path)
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


def _open_bag_file(path: Path) -> Inputs:
    bags, targets, terms = read_bags(path)
    inputs = PackedBags(bags, path)
    inputs.labels = None if targets is None else Labels(inputs.names, terms, targets)
    return inputs
