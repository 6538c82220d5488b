"""Files of bags: the way in for every format."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from torchmil.core.bags import Bags
from torchmil.core.disk_bags import DiskBags, Piece, are_large, column_statistics
from torchmil.core.errors import InputError, OnError, one_line, reporting, reraise
from torchmil.core.memory import read_ahead
from torchmil.core.progress import Progress, progress_bar
from torchmil.io.bags.feature_files import FeatureFile
from torchmil.io.bags.shards import ShardFolder, is_shard_folder
from torchmil.io.bags.tables import read_arff, read_instance_table, read_matlab
from torchmil.io.files import PathLike
from torchmil.io.folders import FEATURE_SUFFIXES, find_feature_files

# Check feature files and shards. Their bags are kept in memory if they fit, and else left in the files.

_SMALL_BAGS = 4  # small bags are slow to read from files, so their limit on memory is this much higher


class Gathered(NamedTuple):
    """The positions of the inputs that could be read, and their bags."""

    positions: list[int]
    bags: Bags | DiskBags


class _CheckedFile:
    """A file that was checked when it was opened. Reading it after it has changed is an error."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._stamp = _stamp(path)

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
        self.folder = folder
        self.file = file

    def read(self, name: str, rows: np.ndarray | slice) -> Tensor:
        with self._unchanged(), safe_open(self.path, "np") as archive:
            if name not in archive.keys():  # noqa: SIM118  # then a migration makes it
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


def _fits(size: float, bag_sizes: np.ndarray, memory: float) -> bool:
    return size <= memory * (1 if are_large(bag_sizes) else _SMALL_BAGS)


def open_feature_files(
    paths: Mapping[int, Path], names: Sequence[str], memory: float, on_error: OnError, progress: Progress
) -> Gathered:
    """Read every file once, and report those that cannot be used.

    Args:
        paths: the files, by their positions among ``names``.
        memory: the bags are left on disk if their instances take more bytes than this.
    """
    opened = {}
    for position, path in paths.items():
        with reporting(position, on_error):
            opened[position] = _Features(path)
    if not opened:
        return Gathered([], Bags([]))
    files = [each.file for each in opened.values()]
    width = Counter(file.shape[1] for file in files).most_common(1)[0][0]
    dtype = reduce(torch.promote_types, (file.dtype for file in files))
    sizes = np.array([file.shape[0] for file in files])
    in_memory = _fits(sizes.sum() * width * dtype.itemsize, sizes, memory)
    # One matrix is filled in place, so that the features are never held twice.
    instances = torch.empty(sizes.sum() if in_memory else 0, width, dtype=dtype, device="cpu")

    def read(file: FeatureFile) -> tuple[Tensor, Tensor | None] | InputError:
        if file.shape[1] != width:
            return InputError(
                f"{file.path}: has {file.shape[1]} features per instance, where the other files have {width}"
            )
        try:
            return file.read(), file.coords()
        except InputError as error:
            return error

    pieces: dict[int, Piece] = {}
    places = []
    statistics: dict[tuple[Piece, ...], Tensor] = {}
    filled = 0
    with progress_bar(len(files), "checking", progress, "file") as bar:
        for position, found in zip(opened, read_ahead(read, files, depth=0 if in_memory else 1)):
            bar.update()
            if isinstance(found, InputError):
                on_error(position, found)
                continue
            x, coords = found
            piece = pieces[position] = Piece(len(pieces), 0, len(x))
            if coords is not None:
                places.append(coords if in_memory else coords.new_empty(0, 2))
            if in_memory:
                instances[filled : filled + len(x)] = x
                filled += len(x)
            elif are_large(sizes):
                statistics[piece,] = column_statistics(x)
    kept = list(pieces)
    kept_names = [names[position] for position in kept]
    coords = torch.cat(places) if kept and len(places) == len(kept) else None
    if in_memory:
        counts = [piece.size for piece in pieces.values()]
        return Gathered(kept, Bags.from_packed(instances[:filled], counts, names=kept_names, coords=coords))
    store = DiskBags(
        files=[opened[position] for position in kept],
        pieces=[(piece,) for piece in pieces.values()],
        names=kept_names,
        sources={"features": range(width)},
        dtypes={"instances": dtype} | ({} if coords is None else {"coords": coords.dtype}),
        known=statistics,
    )
    return Gathered(kept, store)


def open_shards(folder: ShardFolder, positions: Sequence[int], memory: float, progress: Progress) -> Gathered:
    """As `open_feature_files`, for the bags at some rising positions among the folder's names."""
    chosen = folder.rows(positions)
    if not chosen:
        return Gathered([], Bags([]))
    shards = [_Shard(folder, file) for file in chosen]
    file_sizes = [shard.path.stat().st_size if shard.path.exists() else 0 for shard in shards]
    parts = []
    pieces: list[tuple[Piece, ...]] = []
    statistics: dict[tuple[Piece, ...], Tensor] = {}
    with progress_bar(len(positions), "checking", progress, "bag") as bar:
        for number, (bags, _) in enumerate(read_ahead(folder.read, chosen, depth=1)):
            rows = chosen[shards[number].file]
            if number == 0:  # it shows which share of the files is instances
                size = bags.instances.nbytes / file_sizes[0] * sum(file_sizes)
                in_memory = _fits(size, bags.host_sizes, memory)
            if in_memory:
                parts.append(bags[rows])
            for row in () if in_memory else rows.tolist():
                piece = Piece(number, int(bags.host_starts[row]), int(bags.host_sizes[row]))
                columns = column_statistics(bags[row])
                if not columns[2:].isfinite().all():
                    raise InputError(f"{folder.folder}: {bags.label(row)} contains NaN or infinite values")
                if are_large(bags.host_sizes):
                    statistics[piece,] = columns
                pieces.append((piece,))
            bar.update(len(rows))
    if in_memory:
        return Gathered(list(positions), Bags.cat(parts))
    stored = {name: getattr(bags, name) for name in ("instances", "coords", "areas")}
    dtypes = {name: values.dtype for name, values in stored.items() if values is not None}
    names = [folder.names[position] for position in positions]
    store = DiskBags(shards, pieces, names, bags.sources, dtypes, bags.shared_units, known=statistics)
    return Gathered(list(positions), store)


# Any format.

_READERS = {".arff": read_arff, ".mat": read_matlab} | dict.fromkeys(
    (".csv", ".tsv", ".txt", ".data"), read_instance_table
)
BAG_FILE_SUFFIXES = frozenset(_READERS)


def read_bags(path: PathLike) -> tuple[Bags, np.ndarray | None, list[str]]:
    """Read bags, and their labels if the file has any.

    Args:
        path: a Weka ARFF, UCI MUSK, CSV or MATLAB file, a feature file (.h5, .pt, .npy), a folder of
            feature files, or a folder that ``torchmil extract`` wrote.

    Returns:
        The B bags as `Bags`, a ``(B, T)`` array of labels (1, 0, or NaN for unknown), and the names of the
        T terms. Two classes give one term. Without labels, the last two are ``None`` and ``[]``.

    Raises:
        InputError: if the path is missing, damaged or of another format.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     np.save(Path(folder, "a.npy"), np.zeros((2, 4), np.float32))
    ...     np.save(Path(folder, "b.npy"), np.ones((3, 4), np.float32))
    ...     bags, y, terms = read_bags(folder)
    >>> bags.sizes.tolist(), bags.width, y, terms
    ([2, 3], 4, None, [])
    """
    path = Path(path)
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    if path.is_dir():
        return cast(Bags, _open_folder(path, memory=math.inf)), None, []
    suffix = path.suffix.lower()
    if suffix in FEATURE_SUFFIXES:
        return cast(Bags, open_feature_files({0: path}, [path.name], math.inf, reraise, False).bags), None, []
    if suffix not in _READERS:
        raise InputError(
            f"{path}: not a bag file; known kinds: {', '.join(sorted({*_READERS, *FEATURE_SUFFIXES}))}"
        )
    return _READERS[suffix](path)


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
    return cast(DiskBags, _open_folder(path, memory=0))


def _open_folder(path: Path, memory: float) -> Bags | DiskBags:
    if is_shard_folder(path):
        folder = ShardFolder(path)
        bags = open_shards(folder, range(len(folder.names)), memory, False).bags
    else:
        names = find_feature_files(path)
        paths = {position: path / name for position, name in enumerate(names)}
        bags = open_feature_files(paths, names, memory, reraise, False).bags
    if not len(bags):
        kinds = ", ".join(sorted(FEATURE_SUFFIXES))
        raise InputError(f"{path}: no feature files ({kinds}) or extracted bags in this folder")
    return bags
