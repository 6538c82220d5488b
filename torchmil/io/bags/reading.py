"""Files of bags: the way in for every format."""

from pathlib import Path

import numpy as np

from torchmil.bags import Bags
from torchmil.errors import InputError
from torchmil.io.atomic import PathLike
from torchmil.io.bags.arff import read_arff
from torchmil.io.bags.feature_files import read_feature_files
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
    if is_shard_folder(path):
        return ShardFolder(path).bags(), None, []
    if path.is_dir():
        names = find_feature_files(path)
        if not names:
            raise InputError(
                f"{path}: no feature files ({', '.join(sorted(FEATURE_SUFFIXES))}) in this folder"
            )
        return read_feature_files([path / name for name in names], names), None, []
    suffix = path.suffix.lower()
    if suffix in FEATURE_SUFFIXES:
        return read_feature_files([path], [path.name]), None, []
    if suffix not in _READERS:
        raise InputError(
            f"{path}: not a bag file; known kinds: {', '.join(sorted({*_READERS, *FEATURE_SUFFIXES}))}"
        )
    return _READERS[suffix](path)
