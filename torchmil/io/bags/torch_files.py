"""Load a .pt file that holds tensors or plain NumPy arrays, and unpickle nothing else."""

import pickle
import re
import threading
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import serialization


class _Type:
    """Stands in for ``numpy.dtype``, for numbers only."""

    def __init__(self, code: Any, *_: Any) -> None:
        if not isinstance(code, str) or not re.fullmatch(r"[fiub][1248]", code):
            raise pickle.UnpicklingError(f"an array of {code!r}")
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    """Stands in for ``numpy.ndarray``, whose own constructor can make objects out of any bytes."""

    def __init__(self, *_: Any) -> None:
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
