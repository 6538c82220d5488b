"""Choose a device, and put values on it."""

import os
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchmil.errors import InputError, one_line

Device = str | torch.device | None


def accelerator() -> str | None:
    """The type of this machine's GPUs, such as "cuda". Apple's do not count, since they lack float64."""
    found = torch.accelerator.current_accelerator(check_available=True)
    return None if found is None or found.type == "mps" else found.type


def is_accelerator(device: torch.device) -> bool:
    """Whether a device takes the GPU's path: pinned memory, a second stream and half precision."""
    return device.type != "cpu" and device.type == accelerator()


def on_device(device: torch.device) -> AbstractContextManager[Any]:
    """Make an accelerator the current one, for a ``with`` block."""
    return torch.accelerator.device_index(device.index) if is_accelerator(device) else nullcontext()


def resolve_device(device: Device) -> torch.device:
    """A usable device. ``"auto"`` and None give the current GPU if there is one."""
    if device is None or device == "auto":
        device = accelerator() or "cpu"
    try:
        resolved = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"device must be auto, cpu, cuda or cuda:N; got {device!r}") from error
    if resolved.type == "cpu":
        return torch.device("cpu")
    count = torch.accelerator.device_count() if is_accelerator(resolved) else 0
    if resolved.type in ("cuda", accelerator()) and (resolved.index or 0) >= count:
        raise InputError(f"device {str(device)!r} is not available: {count} GPUs found")
    try:
        return torch.zeros(1, device=resolved, dtype=torch.float64).device
    except Exception as error:
        raise InputError(f"device {str(device)!r} cannot be used: {one_line(error)}") from error


def can_read(x: Tensor) -> bool:
    """False while tracing or compiling, and for tensors that have no values."""
    return type(x) in (Tensor, torch.nn.Parameter) and not x.is_meta and not torch.compiler.is_compiling()


def upload(values: Tensor | np.ndarray, device: torch.device) -> Tensor:
    """Host values on a device. To a GPU they go through pinned memory, so that the host does not wait."""
    tensor = torch.as_tensor(values, device="cpu") if isinstance(values, np.ndarray) else values
    if can_read(tensor) and is_accelerator(device) and tensor.is_cpu and not tensor.requires_grad:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def constant(values: tuple[Any, ...], like: Tensor, dtype: torch.dtype) -> Tensor:
    """A table on the device of ``like``, uploaded once. It is shared, and must not be changed."""
    if not can_read(like):
        return torch.tensor(values, device=like.device, dtype=dtype)
    return _constant(values, like.device, dtype)


@cache
def _constant(values: tuple[Any, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):
        return upload(torch.tensor(values, device="cpu", dtype=dtype), device)


def local_device(device: Device = "auto") -> torch.device:
    """This process's device. Under ``torchrun``, "auto" and "cuda" mean the GPU of its local rank.

    That GPU becomes the current one before anything runs, so no other gets a context.

    >>> local_device("cpu")
    device(type='cpu')
    """
    kind = accelerator()
    if kind and device in (None, "auto", kind) and "LOCAL_RANK" in os.environ:
        device = torch.device(kind, int(os.environ["LOCAL_RANK"]) % torch.accelerator.device_count())
        torch.accelerator.set_device_index(device)
    return resolve_device(device)
