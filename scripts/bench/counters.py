"""Count, on any device, what decides speed on a GPU: dispatched ops, reads by the host, and memory."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import torchmil

_PACKAGE = str(Path(torchmil.__file__).parent)
_READS = {
    *("item", "__bool__", "__int__", "__float__", "__index__", "tolist", "numpy", "cpu", "nonzero", "unique"),
    *("bincount", "masked_select", "linalg_eigh", "linalg_svd", "linalg_cholesky", "equal", "allclose"),
}
_FACTORIES = {
    "zeros",
    "ones",
    "empty",
    "full",
    "arange",
    "eye",
    "tensor",
    "as_tensor",
    "rand",
    "randn",
    "randperm",
    "linspace",
}


class Ops(TorchDispatchMode):
    """Counts every dispatched op."""

    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += 1
        return func(*args, **(kwargs or {}))


class Allocations(TorchDispatchMode):
    """The most bytes that the tensors made inside it hold at one time."""

    def __init__(self) -> None:
        super().__init__()
        self.held: WeakSet[torch.UntypedStorage] = WeakSet()
        self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if all(returned.alias_info is None for returned in func._schema.returns):
            self.held.update(x.untyped_storage() for x in tree_leaves(result) if isinstance(x, torch.Tensor))
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self.held))
        return result


class Watch(TorchFunctionMode):
    """Lists what the code under ``root`` asks for that would be slow or wrong on a GPU.

    Attributes:
        reads: where the host would wait for a result.
        uploads: where it would wait to copy its own values to the device. `runtime.upload` does not.
        strays: tensors made without a device.
    """

    def __init__(self, root: str = _PACKAGE) -> None:
        super().__init__()
        self.root = root
        self.reads: list[str] = []
        self.uploads: list[str] = []
        self.strays: list[str] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name, frame = kwargs or {}, getattr(func, "__name__", ""), sys._getframe(1)
        while frame.f_back and frame.f_code.co_filename.endswith(
            ("torch/overrides.py", "torch/_tensor.py", "torch/functional.py")
        ):
            frame = frame.f_back
        if frame.f_code.co_filename.startswith(self.root) and not _is_cpu_kernel(frame.f_code.co_filename):
            place = f"{name} at {Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
            if _waits_for_device(name, args, kwargs):
                self.reads.append(place)
            if _copies_from_host(name, args, kwargs) and frame.f_code.co_name != "upload":
                self.uploads.append(place)
            if name in _FACTORIES and kwargs.get("device") is None:
                self.strays.append(place)
        return func(*args, **kwargs)


def _is_cpu_kernel(file: str) -> bool:
    return Path(file).parent == Path(_PACKAGE, "kernels", "cpu")


def _copies_from_host(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    """The text "cpu" marks a tensor that is meant for the host; a device object may be a GPU."""
    if name in ("__getitem__", "__setitem__"):
        keys = args[1] if isinstance(args[1], tuple) else (args[1],)
        return any(isinstance(key, list | np.ndarray) for key in keys)
    if name in ("tensor", "as_tensor"):
        return not isinstance(args[0], torch.Tensor) and kwargs.get("device") != "cpu"
    return name == "new_tensor"


def _waits_for_device(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    if name in ("__getitem__", "__setitem__"):
        keys = args[1] if isinstance(args[1], tuple) else (args[1],)
        return any(
            isinstance(key, torch.Tensor) and (key.dtype == torch.bool or key.ndim == 0) for key in keys
        )
    if name == "repeat_interleave":
        return "output_size" not in kwargs
    return name in _READS or (name == "segment_reduce" and not kwargs.get("unsafe"))


def count_ops(work: Callable[[], object]) -> int:
    with Ops() as ops:
        work()
    return ops.count


def watch(work: Callable[[], object]) -> Watch:
    with Watch() as seen:
        work()
    return seen


def peak_bytes(work: Callable[[], object]) -> int:
    with Allocations() as allocations:
        work()
    return allocations.peak
