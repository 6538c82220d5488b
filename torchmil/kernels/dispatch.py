"""The choice between an operation's reference and its compiled versions."""

import os
import warnings
from collections.abc import Callable, Iterator
from functools import wraps
from importlib import import_module
from importlib.util import find_spec
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from torchmil.core.devices import can_read, on_device
from torchmil.core.errors import check_choice, one_line
from torchmil.core.memory import is_out_of_memory

P = ParamSpec("P")
R = TypeVar("R")

REFERENCES: dict[str, Callable[..., Any]] = {}
"""Every operation's reference, by the operation's name."""

_versions: dict[tuple[str, str, torch.device], Callable[..., Any] | None] = {}


def kernel(reference: Callable[P, R]) -> Callable[P, R]:
    """Run the compiled version of ``reference`` wherever there is one that can serve the call.

    A compiled version returns ``NotImplemented`` for arguments that it leaves to the reference. One that
    fails gives one warning, and is not tried again.
    """
    name = reference.__name__
    REFERENCES[name] = reference

    @wraps(reference)
    def choose(*args: P.args, **kwargs: P.kwargs) -> R:
        if torch.compiler.is_compiling():
            return reference(*args, **kwargs)
        tensors = list(_tensors([*args, *kwargs.values()]))
        backend, device = _backend(tensors), tensors[0].device
        if backend is not None:
            key = name, backend, device
            try:
                # Triton launches on the current GPU, wherever the tensors are.
                with on_device(device):
                    if key not in _versions:
                        _versions[key] = _first_use(name, backend, device)
                    version = _versions[key]
                    result = NotImplemented if version is None else version(*args, **kwargs)
                if result is not NotImplemented:
                    return result
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                _versions[key] = None
                warnings.warn(
                    f"the {name} kernel cannot be used on {device}, so slower tensor code takes over: "
                    f"{one_line(error)}",
                    RuntimeWarning,
                    stacklevel=2,
                )
        return reference(*args, **kwargs)

    return choose


def compiled_version(name: str, backend: str) -> Callable[..., Any] | None:
    """An operation's function in the package "cpu" or "gpu", or None if the reference is the best there."""
    module = REFERENCES[name].__module__.replace(".kernels.", f".kernels.{backend}.")
    return getattr(import_module(module), name, None) if find_spec(module) else None


def _first_use(name: str, backend: str, device: torch.device) -> Callable[..., Any] | None:
    """GPUs, drivers and Triton's releases vary, so a Triton version must first pass a small probe."""
    version = compiled_version(name, backend)
    if version is not None and backend == "gpu":
        import_module("torchmil.kernels.probes").check(name, REFERENCES[name], version, device)
    return version


def _tensors(arguments: list[Any]) -> Iterator[Tensor]:
    for argument in arguments:
        held = getattr(argument, "instances", getattr(argument, "ids", argument))  # of Bags, of a Partition
        if isinstance(held, Tensor):
            yield held


def _backend(tensors: list[Tensor]) -> str | None:
    mode = os.environ.get("TORCHMIL_KERNELS") or "auto"
    check_choice("TORCHMIL_KERNELS", mode, ("auto", "reference", "triton"))
    device = tensors[0].device
    if mode == "reference" or torch.jit.is_tracing() or not all(_is_plain(x, device) for x in tensors):
        return None
    if mode == "triton" or device.type == "cuda":  # the kernels are compiled for no other accelerator
        return "gpu"
    return "cpu" if device.type == "cpu" else None


def _is_plain(x: Tensor, device: torch.device) -> bool:
    """Whether a tensor is only its values, with no gradient of any kind to carry through."""
    if x.device != device or not can_read(x) or x.dtype == torch.float64:
        return False
    if x.requires_grad and torch.is_grad_enabled():
        return False
    wrapped = torch._C._functorch.is_functorch_wrapped_tensor(x)  # by vmap, grad or jvp
    return not wrapped and unpack_dual(x).tangent is None
