"""Whatever is to be fitted or annotated (images, bags, feature files, shards) behind one interface."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import IterableDataset

from torchmil.bags import Bags, bag_spans
from torchmil.errors import InputError, OnError, listing, reraise
from torchmil.extraction import Batch, Extractor
from torchmil.io.bag_files import BAG_FILE_SUFFIXES, read_bags
from torchmil.io.feature_files import read_feature_files
from torchmil.io.folders import FEATURE_SUFFIXES, IMAGE_SUFFIXES, find_feature_files, find_files, match_names
from torchmil.io.labels import Labels, read_labels
from torchmil.io.shards import ShardFolder, is_shard_folder
from torchmil.learners.targets import encode_groups
from torchmil.progress import Progress, progress_bar
from torchmil.runtime import spans


class Labelled(NamedTuple):
    """The positions of the inputs that have labels, rising, with their labels and groups in that order."""

    positions: list[int]
    labels: Labels
    groups: np.ndarray | None

    def only(self, positions: list[int]) -> "Labelled":
        """Those that could be read."""
        if not positions:
            raise InputError("there is no labelled input that could be read")
        rows = np.searchsorted(self.positions, positions)
        return Labelled(
            positions, self.labels.select(rows), None if self.groups is None else self.groups[rows]
        )


class Inputs:
    """Numbered inputs that come out as bags.

    Attributes:
        names: one per input, as outputs show it.
        where: how messages refer to the whole.
        labels: those that came in the same file, if any.
    """

    names: list[str]
    where: object = "the inputs"
    labels: Labels | None = None
    named = True  # false where the names are only positions

    def __len__(self) -> int:
        return len(self.names)

    def batches(
        self, extractor: Extractor | None, positions: Sequence[int], on_error: OnError | None
    ) -> Iterator[Batch]:
        """The inputs at ``positions``, in that order and in bounded batches, without those that fail."""
        raise NotImplementedError

    def blocks(
        self, extractor: Extractor | None, blocks: Iterable[Sequence[int]], on_error: OnError | None
    ) -> Iterator[list[Batch]]:
        """The batches of each block of positions. They do not depend on the other blocks."""
        return (list(self.batches(extractor, block, on_error)) for block in blocks)

    def load(
        self,
        extractor: Extractor | None,
        positions: Sequence[int],
        on_error: OnError | None,
        progress: Progress,
    ) -> Batch:
        """The same as one batch, without regions or pictures."""
        kept, parts = [], []
        with progress_bar(len(positions), "extracting", progress) as bar:
            for batch in self.batches(extractor, positions, on_error):
                kept += batch.positions
                parts.append(batch.bags)
                bar.update(len(batch.positions))
        return Batch(kept, Bags.cat(parts) if parts else Bags([]))

    def pair(self, terms: Any, groups: Any = None) -> Labelled:
        """Join `Labels` by name, where both sides have names; lists of terms go by position."""
        labels = _as_labels(terms)
        groups = encode_groups(groups, len(labels))
        numbered = labels.path is None and labels.images == [str(i) for i in range(len(labels))]
        if self.named and not numbered and labels.images != self.names:
            positions = match_names(labels.images, self.names, self.where, labels.path or "the labels")
            order = np.argsort(positions)
            return Labelled(
                sorted(positions), labels.select(order), None if groups is None else groups[order]
            )
        if len(labels) != len(self):
            raise InputError(f"got {len(self)} images but terms for {len(labels)}")
        return Labelled(list(range(len(self))), labels, groups)


class Images(Inputs):
    """Paths, PIL images, arrays or tensors, in a sequence or a Dataset."""

    def __init__(self, items: Any, names: list[str] | None = None, where: object = "the images") -> None:
        self.items, self.where = items, where
        self.named = names is not None
        self.names = [str(i) for i in range(len(items))] if names is None else names

    def batches(
        self, extractor: Extractor | None, positions: Sequence[int], on_error: OnError | None
    ) -> Iterator[Batch]:
        windows = [positions[span] for span in spans(len(positions), extractor.window if extractor else 1)]
        return chain.from_iterable(self.blocks(extractor, windows, on_error))

    def blocks(
        self, extractor: Extractor | None, blocks: Iterable[Sequence[int]], on_error: OnError | None
    ) -> Iterator[list[Batch]]:
        if extractor is None:
            raise InputError("this model was fitted on bags of features, so it cannot read images")
        return extractor.stream(self.items, blocks, on_error)


class PackedBags(Inputs):
    """Bags that are already in memory."""

    def __init__(self, bags: Bags, where: object = "the bags") -> None:
        self.bags, self.where, self.named = bags, where, bags.names is not None
        self.names = bags.names or [str(i) for i in range(len(bags))]

    def _take(self, positions: Sequence[int]) -> Batch:
        run = len(positions) and list(positions) == list(range(positions[0], positions[-1] + 1))
        key = slice(positions[0], positions[-1] + 1) if run else np.array(positions, dtype=np.int64)
        return Batch(list(positions), self.bags[key])  # a slice copies nothing

    def batches(
        self, extractor: Extractor | None, positions: Sequence[int], on_error: OnError | None
    ) -> Iterator[Batch]:
        return (
            self._take(positions[span]) for span in bag_spans(self.bags.host_sizes[list(positions)], 16384)
        )

    def load(
        self,
        extractor: Extractor | None,
        positions: Sequence[int],
        on_error: OnError | None,
        progress: Progress,
    ) -> Batch:
        return self._take(positions)


class FeatureFiles(Inputs):
    """One bag per file."""

    def __init__(self, paths: list[Path], names: list[str], where: object) -> None:
        self.paths, self.names, self.where = paths, names, where

    def batches(
        self, extractor: Extractor | None, positions: Sequence[int], on_error: OnError | None
    ) -> Iterator[Batch]:
        return (batch for i in positions if (batch := self.load(None, [i], on_error, False)).positions)

    def load(
        self,
        extractor: Extractor | None,
        positions: Sequence[int],
        on_error: OnError | None,
        progress: Progress,
    ) -> Batch:
        report = on_error and (lambda i, error: on_error(positions[i], error))
        bags = read_feature_files(
            [self.paths[i] for i in positions], [self.names[i] for i in positions], report
        )
        read = set(bags.names or ())
        return Batch([i for i in positions if self.names[i] in read], bags)


class Shards(Inputs):
    """A folder that ``torchmil extract`` wrote."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.where = ShardFolder(folder), folder
        self.names = self.folder.names + self.folder.unreadable
        self._checked: Extractor | None = None

    def batches(
        self, extractor: Extractor | None, positions: Sequence[int], on_error: OnError | None
    ) -> Iterator[Batch]:
        if extractor not in (None, self._checked) and extractor.fingerprint() != self.folder.fingerprint:  # type: ignore[union-attr]
            raise InputError(
                f"{self.where}: extracted with another segmenter, features or size than the model's"
            )
        self._checked, start, wanted = extractor, 0, np.array(positions, dtype=np.int64)
        for file, names in self.folder.shards.items():
            mine = wanted[(wanted >= start) & (wanted < start + len(names))]
            if len(mine):
                bags, cuts = self.folder.read(file)
                yield Batch(mine.tolist(), bags[mine - start], [cuts[i] for i in mine - start])
            start += len(names)
        for position in wanted[wanted >= start].tolist():
            error = InputError(f"{self.where}: {self.names[position]!r} could not be read for extraction")
            (on_error or reraise)(position, error)


def _is_path(item: object) -> bool:
    return isinstance(item, str | os.PathLike)


def as_inputs(source: Any) -> Inputs:
    """From what the Annotator's methods take."""
    if isinstance(source, Inputs):
        return source
    if isinstance(source, Bags):
        return PackedBags(source)
    if _is_path(source):
        return open_inputs([Path(source)])
    if isinstance(source, Image.Image) or (isinstance(source, np.ndarray | Tensor) and _is_one_image(source)):
        raise InputError("expected a sequence of images, got a single image: pass [image]")
    indexed = all(hasattr(source, name) for name in ("__len__", "__getitem__"))
    if isinstance(source, Mapping) or not (indexed or isinstance(source, Iterable)):
        raise InputError(f"expected a sequence or a Dataset of images, got {type(source).__name__}")
    # A pandas column's index need not count from 0.
    if not indexed or isinstance(source, IterableDataset) or hasattr(source, "iloc"):
        source = list(source)
    names = [os.fspath(path) for path in takewhile(_is_path, (source[i] for i in range(len(source))))]
    if not names or len(names) < len(source):
        return Images(source)
    return _files(list(map(Path, names)), names, "the files")


def _as_labels(terms: Any) -> Labels:
    if _is_path(terms):
        return read_labels(terms)
    if isinstance(terms, Mapping):
        return Labels.from_terms(terms.values(), list(map(str, terms)))
    return terms if isinstance(terms, Labels) else Labels.from_terms(terms)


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
