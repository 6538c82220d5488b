"""Tensors as NumPy arrays and as a module's state."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

Array = Tensor | np.ndarray


class TensorState(nn.Module):
    """A module that consists of some named tensors, and so is restored from its ``state_dict`` alone."""

    def __init__(self, state: dict[str, Tensor]) -> None:
        super().__init__()
        for name, values in state.items():
            self.register_buffer(name, values)


class HostReadable(Tensor):
    """A result on a GPU that NumPy can read, and so scikit-learn's scorers too.

    Indexing keeps the class, because scorers pick a column first. Everything else gives plain tensors.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.detach().cpu().numpy(), dtype)

    def __getitem__(self, key: Any) -> Tensor:
        return self.as_subclass(Tensor)[key].as_subclass(HostReadable)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()


def readable(result: Tensor) -> Tensor:
    """The same tensor, in a form that ``np.asarray`` accepts."""
    return result if result.is_cpu else result.as_subclass(HostReadable)


def to_numpy(values: Any) -> np.ndarray:
    """An array from a tensor on any device, a sparse matrix or a list."""
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        return (values.double() if values.is_floating_point() else values).numpy()
    return values.toarray() if hasattr(values, "toarray") else np.asarray(values)
