"""Tensors on any device: choosing it, moving values there and back, precision, and random numbers."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache, lru_cache, wraps
from itertools import chain
from typing import Any, ParamSpec, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from torchmil.core.errors import InputError, one_line

# Choose a device, and put values on it.

Device = str | torch.device | None
P = ParamSpec("P")
R = TypeVar("R")
M = TypeVar("M", bound=nn.Module)


def accelerator() -> str | None:
    """The type of this machine's GPUs, such as "cuda". Apple's do not count, since they lack float64."""
    found = torch.accelerator.current_accelerator(check_available=True)
    return None if found is None or found.type == "mps" else found.type


def is_accelerator(device: torch.device) -> bool:
    """Whether a device takes the GPU's path: pinned memory, a second stream and half precision."""
    return device.type != "cpu" and device.type == accelerator()


def on_device(device: torch.device) -> AbstractContextManager[object]:
    """Make an accelerator the current one, for a ``with`` block."""
    return torch.accelerator.device_index(device.index) if is_accelerator(device) else nullcontext()


def resolve_device(device: Device) -> torch.device:
    """A usable device. ``"auto"`` and None give the current GPU if there is one, as in `local_device`."""
    kind = accelerator()
    if kind and device in (None, "auto", kind) and "LOCAL_RANK" in os.environ:
        device = torch.device(kind, int(os.environ["LOCAL_RANK"]) % torch.accelerator.device_count())
        torch.accelerator.set_device_index(device)
    if device is None or device == "auto":
        device = kind or "cpu"
    try:
        resolved = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"device must be auto, cpu, cuda or cuda:N; got {device!r}") from error
    if resolved.type == "cpu":
        return torch.device("cpu")
    count = torch.accelerator.device_count() if is_accelerator(resolved) else 0
    if resolved.type in ("cuda", kind) and (resolved.index or 0) >= count:
        raise InputError(f"device {str(device)!r} is not available: {count} GPUs found")
    try:
        return torch.zeros(1, device=resolved, dtype=torch.float64).device
    except Exception as error:
        raise InputError(f"device {str(device)!r} cannot be used: {one_line(error)}") from error


def can_read(x: Tensor) -> bool:
    """False while tracing or compiling, and for tensors that have no values."""
    return type(x) in (Tensor, torch.nn.Parameter) and not x.is_meta and not torch.compiler.is_compiling()


def may_hold(condition: Tensor) -> bool:
    """False if no entry is true, and that is known without waiting for a device. It lets work be skipped."""
    return not (condition.is_cpu and can_read(condition)) or bool(condition.any())


def rows_that_may_hold(condition: Tensor) -> Tensor | slice:
    """An index of the true ones among ``(B,)`` booleans, or of all if a device would have to be asked."""
    return condition.nonzero()[:, 0] if condition.is_cpu and can_read(condition) else slice(None)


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


def kept_table(make: Callable[P, R]) -> Callable[P, R]:
    """Keep what a function makes from sizes and a device. It is shared, and must not be changed."""
    kept: Callable[..., R] = lru_cache(256)(torch.inference_mode(False)(make))

    @wraps(make)
    def table(*args: P.args, **kwargs: P.kwargs) -> R:
        is_traced = torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0  # noqa: SLF001
        return make(*args, **kwargs) if is_traced else kept(*args, **kwargs)

    return table


def kept_while_frozen(derive: Callable[[M], R]) -> Callable[[M], R]:
    """Keep what a method works out from a frozen module's weights, until those change or move."""
    kept = WeakKeyDictionary[M, tuple[list[tuple[int, int]], R]]()

    @wraps(derive)
    def method(module: M) -> R:
        if torch.compiler.is_compiling():
            return derive(module)
        versions = []
        for each in chain(module.parameters(), module.buffers()):
            if each.requires_grad or each.is_inference() or not can_read(each):
                return derive(module)
            versions.append((each.data_ptr(), each._version))  # noqa: SLF001
        if module not in kept or kept[module][0] != versions:
            with torch.inference_mode(False):
                kept[module] = versions, derive(module)
        return kept[module][1]

    return method


def local_device(device: Device = "auto") -> torch.device:
    """This process's device. Under ``torchrun``, "auto" and "cuda" mean the GPU of its local rank.

    That GPU becomes the current one before anything runs, so no other gets a context.

    >>> local_device("cpu")
    device(type='cpu')
    """
    return resolve_device(device)


# Tensors as NumPy arrays and as a module's state.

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


def to_numpy(values: object) -> np.ndarray:
    """An array from a tensor on any device, a sparse matrix or a list."""
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        return (values.double() if values.is_floating_point() else values).numpy()
    return values.toarray() if hasattr(values, "toarray") else np.asarray(values)


# Keep sensitive arithmetic in float32, whatever the caller has switched on.


def at_least_float32(x: Tensor) -> Tensor:
    """Keep float64; make everything else float32."""
    return x if x.dtype == torch.float64 else x.float()


@contextmanager
def _exact_products() -> Iterator[None]:
    """Switch matrix products and convolutions to IEEE float32."""
    backends: Any = torch.backends
    products = [backends.cuda.matmul, backends.mkldnn.matmul]
    switches = [*products, backends.mkldnn.conv, *([backends.cudnn.conv] * torch.cuda.is_available())]
    before = [switch.fp32_precision for switch in switches]
    with ExitStack() as stack:
        # From the top down: a switch that follows its parent is never set, so it goes on following.
        for switch in [backends, backends.cudnn, *switches] if set(before) - {"none", "ieee"} else []:
            if switch.fp32_precision == "ieee":
                continue
            stack.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
            if switch in products and (legacy := _legacy_precision()) != "highest":
                # torch has an old switch for both products too, and fails while old and new disagree.
                for product, found in zip(products, before):
                    follows = product.fp32_precision == "ieee" != found
                    stack.callback(setattr, product, "fp32_precision", "none" if follows else found)
                stack.callback(torch.set_float32_matmul_precision, legacy)
                torch.set_float32_matmul_precision("highest")
            switch.fp32_precision = "ieee"
        yield


def _legacy_precision() -> str:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # only the new switches are in use
        return "highest"


def _gpu_type() -> str:
    return accelerator() or "cpu"


def full_precision(function: Callable[P, R]) -> Callable[P, R]:
    """Run with autocast and TF32 off, and put the caller's settings back."""

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        if torch.compiler.is_compiling():
            with torch.autocast("cpu", enabled=False):
                if not torch.is_autocast_enabled(_gpu_type()):
                    return function(*args, **kwargs)
                with torch.autocast(_gpu_type(), enabled=False):
                    return function(*args, **kwargs)
        with ExitStack() as stack:
            for kind in ("cpu", _gpu_type()):
                if torch.is_autocast_enabled(kind):
                    stack.enter_context(torch.autocast(kind, enabled=False))
            stack.enter_context(_exact_products())
            return function(*args, **kwargs)

    return wrapper


# Random numbers that leave torch's global generator alone.


class Draws:
    """Random numbers from a private CPU generator, moved to a device: the same on every device."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self.generator = torch.Generator().manual_seed(int(seed))
        self.device = device

    def normal(self, *shape: int) -> Tensor:
        return upload(
            torch.randn(shape, generator=self.generator, device="cpu", dtype=torch.float32), self.device
        )

    def uniform(self, *shape: int) -> Tensor:
        return upload(
            torch.rand(shape, generator=self.generator, device="cpu", dtype=torch.float32), self.device
        )

    def subset(self, total: int, count: int) -> Tensor:
        """Up to ``count`` different indices below ``total``."""
        return upload(torch.randperm(total, generator=self.generator, device="cpu")[:count], self.device)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global CPU generator for libraries that draw from it, and restore it afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(seed))
        yield
