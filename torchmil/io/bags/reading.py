"""Files of bags: the way in for every format."""

import math
from pathlib import Path
from typing import cast

import numpy as np

from torchmil.bags import Bags
from torchmil.bags.disk import DiskBags
from torchmil.errors import InputError, reraise
from torchmil.io.atomic import PathLike
from torchmil.io.bags.arff import read_arff
from torchmil.io.bags.on_disk import open_feature_files, open_shards
from torchmil.io.bags.shards import ShardFolder, is_shard_folder
from torchmil.io.bags.tables import read_instance_table, read_matlab
from torchmil.io.folders import FEATURE_SUFFIXES, find_feature_files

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
