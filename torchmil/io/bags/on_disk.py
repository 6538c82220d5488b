"""Feature files and shards as `DiskBags`: each is checked once, and then read a part at a time."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from torchmil.bags import Bags
from torchmil.bags.disk import BagFile, DiskBags, Piece
from torchmil.bags.statistics import are_large, column_statistics
from torchmil.errors import InputError, OnError, one_line, reraise
from torchmil.io.atomic import PathLike
from torchmil.io.bags.feature_files import FeatureFile
from torchmil.io.bags.shards import ShardFolder, is_shard_folder
from torchmil.io.folders import find_feature_files
from torchmil.runtime.ahead import read_ahead
from torchmil.runtime.progress import Progress, progress_bar


def open_bags(path: PathLike) -> DiskBags:
    """Open bags that are too many for the memory. Learners take the result wherever they take `Bags`.

    Every file is read once, to check it. After that, only what a learner asks for is read.

    Args:
        path: a folder of feature files (.h5, .pt, .npy), or one that ``torchmil extract`` wrote.

    Returns:
        A store of B bags with ``names``, ``host_sizes`` and ``width``. An integer index reads one bag's
        ``(instances, D)`` matrix. A slice, indices or a mask give another store, and ``read_bags(index)``
        gives `Bags`.

    Raises:
        InputError: if the folder has no bags, or a file is damaged.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     np.save(Path(folder, "a.npy"), np.zeros((2, 4), np.float16))
    ...     np.save(Path(folder, "b.npy"), np.ones((3, 4), np.float16))
    ...     bags = open_bags(folder)
    ...     bags.names, bags[1].dtype
    (['a.npy', 'b.npy'], torch.float16)
    """
    path = Path(path)
    if not path.is_dir():
        raise InputError(f"{path}: not a folder; a single file of bags is read with read_bags")
    if is_shard_folder(path):
        folder = ShardFolder(path)
        bags = open_shards(folder, range(len(folder.names)), False)
    else:
        names = find_feature_files(path)
        bags = open_feature_files([path / name for name in names], names, None, False)[1]
    if not len(bags):
        raise InputError(f"{path}: holds no feature files or extracted bags")
    return bags


class _CheckedFile:
    """A file that was checked as a whole, which holds only for as long as it stays the same."""

    def __init__(self, path: Path) -> None:
        self.path, self._stamp = path, _stamp(path)

    @contextmanager
    def _unchanged(self) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError) as error:
            raise InputError(f"{self.path}: cannot be read any more: {one_line(error)}") from error
        if _stamp(self.path) != self._stamp:
            raise InputError(f"{self.path}: the file has changed since it was opened")


class _Features(_CheckedFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.file = FeatureFile(path)

    def read(self, name: str, rows: np.ndarray | slice) -> Tensor:
        with self._unchanged():
            if name == "instances":
                return self.file.read(rows)
            if (coords := self.file.coords()) is None:
                raise InputError(f"{self.path}: its coordinates have gone since it was opened")
            return coords[rows]


class _Shard(_CheckedFile):
    def __init__(self, folder: ShardFolder, file: str) -> None:
        super().__init__(folder.folder / file)
        self.folder, self.file = folder, file

    def read(self, name: str, rows: np.ndarray | slice) -> Tensor:
        with self._unchanged(), safe_open(self.path, "np") as archive:
            if name not in archive.keys():  # noqa: SIM118  # format 1 stored no areas
                return getattr(self.folder.read(self.file)[0], name)[rows]
            start, stop = (rows.start, rows.stop) if isinstance(rows, slice) else (rows[0], rows[-1] + 1)
            values = archive.get_slice(name)[int(start) : int(stop)]
            return torch.from_numpy(values if isinstance(rows, slice) else values[rows - start])


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        found = path.stat()
    except OSError:
        return None  # reading will name the cause
    return found.st_size, found.st_mtime_ns


def _common_types(found: list[dict[str, torch.dtype]]) -> dict[str, torch.dtype]:
    names = [name for name in ("instances", "coords", "areas") if all(name in each for each in found)]
    if not found:
        return {"instances": torch.float32}
    return {name: reduce(torch.promote_types, (each[name] for each in found)) for name in names}


def open_feature_files(
    paths: Sequence[Path], names: Sequence[str], on_error: OnError | None, progress: Progress
) -> tuple[list[int], DiskBags]:
    """The numbers of the files that can be used, and their bags."""
    failed, opened = on_error or reraise, {}
    for i, path in enumerate(paths):
        try:
            opened[i] = _Features(path)
        except InputError as error:
            failed(i, error)
    shapes = [each.file.shape for each in opened.values()]
    width = Counter(columns for _, columns in shapes).most_common(1)[0][0] if shapes else 0
    large = are_large(np.array([count for count, _ in shapes]))

    def read(each: _Features) -> tuple[Tensor, Tensor | None] | InputError:
        try:
            if (columns := each.file.shape[1]) != width:
                raise InputError(
                    f"{each.path}: has {columns} features per instance, where the other files have {width}"
                )
            return each.read("instances", slice(None)), each.file.coords()
        except InputError as error:
            return error

    kept: list[int] = []
    pieces, types, known = [], [], {}
    with progress_bar(len(opened), "checking", progress, "file") as bar:
        for i, found in zip(opened, read_ahead(read, opened.values(), 1)):
            bar.update()
            if isinstance(found, InputError):
                failed(i, found)
                continue
            x, coords = found
            bag: tuple[Piece, ...] = (Piece(len(kept), 0, len(x)),)
            types.append({"instances": x.dtype} | ({} if coords is None else {"coords": coords.dtype}))
            if large:
                known[bag] = column_statistics(x)
            kept.append(i)
            pieces.append(bag)
    files, sources = [opened[i] for i in kept], {"features": range(width)}
    return kept, DiskBags(files, pieces, [names[i] for i in kept], sources, _common_types(types), known=known)


def open_shards(folder: ShardFolder, positions: Sequence[int], progress: Progress) -> DiskBags:
    """The bags at some rising positions among the folder's names."""
    wanted, ends = np.array(positions, dtype=np.int64), np.cumsum([*map(len, folder.shards.values())])
    owners = np.searchsorted(ends, wanted, side="right")
    shards = [_Shard(folder, file) for file in folder.shards]
    used, pieces, types, known, bags = np.unique(owners).tolist(), [], [], {}, Bags([])
    with progress_bar(len(wanted), "checking", progress, "bag") as bar:
        for number, (bags, _) in zip(used, read_ahead(folder.read, [shards[i].file for i in used], 1)):
            parts = {name: getattr(bags, name) for name in ("instances", "coords", "areas")}
            types.append({name: part.dtype for name, part in parts.items() if part is not None})
            for i in (wanted[owners == number] - ends[number] + len(bags)).tolist():
                bag: tuple[Piece, ...] = (Piece(number, int(bags.host_starts[i]), int(bags.host_sizes[i])),)
                statistics = column_statistics(bags[i])
                if not statistics[2:].isfinite().all():
                    raise InputError(f"{folder.folder}: {bags.label(i)} contains NaN or infinite values")
                if are_large(bags.host_sizes):
                    known[bag] = statistics
                pieces.append(bag)
                bar.update()
    files: Sequence[BagFile] = shards
    names = [folder.names[i] for i in wanted]
    return DiskBags(files, pieces, names, bags.sources, _common_types(types), bags.shared_units, known=known)
