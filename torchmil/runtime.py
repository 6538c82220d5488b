"""Where and how tensor code runs: the device, the chunk budget and the precision."""

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor

from torchmil.errors import InputError, check_positive, one_line

Device = str | torch.device | None
P = ParamSpec("P")
R = TypeVar("R")

MIB = 2**20


def resolve_device(device: Device) -> torch.device:
    """A usable device. ``"auto"`` and None give the current GPU if there is one."""
    if device is None or device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        resolved = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"device must be auto, cpu, cuda or cuda:N; got {device!r}") from error
    if resolved.type == "cpu":
        return torch.device("cpu")
    if resolved.type == "cuda" and (resolved.index or 0) >= torch.cuda.device_count():
        raise InputError(f"device {str(device)!r} is not available: {torch.cuda.device_count()} GPUs found")
    try:
        return torch.zeros(1, device=resolved, dtype=torch.float64).device
    except Exception as error:
        raise InputError(f"device {str(device)!r} cannot be used: {one_line(error)}") from error


def chunk_budget(memory_budget: int | None, device: torch.device, cpu: int = 64 * MIB) -> int:
    """Bytes of working memory for one chunk: the user's, or what suits the device.

    A CPU is fastest on chunks that stay in its cache (``cpu``); a GPU on few, large launches.
    """
    check_positive("memory_budget", memory_budget, optional=True)
    if memory_budget is not None:
        return int(memory_budget)
    return cpu if device.type == "cpu" else 1024 * MIB


def images_per_chunk(memory_budget: int | None, device: torch.device, bytes_per_image: int) -> int:
    """How many images a stage takes at once. By default, a CPU's budget grows with its threads."""
    threads = 2 if torch.compiler.is_compiling() else max(2, torch.get_num_threads())
    return max(1, chunk_budget(memory_budget, device, cpu=128 * MIB * threads) // bytes_per_image)


def spans(total: int, step: int) -> list[slice]:
    """Slices of ``step`` items, and at least one, that cover ``total``.

    >>> spans(5, 3)
    [slice(0, 3, None), slice(3, 5, None)]
    """
    step = max(1, step)
    return [slice(start, min(start + step, total)) for start in range(0, total, step)]


def at_least_float32(x: Tensor) -> Tensor:
    """Keep float64; make everything else float32."""
    return x if x.dtype == torch.float64 else x.float()


def can_read(x: Tensor) -> bool:
    """False while tracing or compiling, and for tensors that have no values."""
    return type(x) in (Tensor, torch.nn.Parameter) and not x.is_meta and not torch.compiler.is_compiling()


def upload(values: Tensor | np.ndarray, device: torch.device) -> Tensor:
    """Host values on a device. To a GPU they go through pinned memory, so that the host does not wait."""
    tensor = torch.as_tensor(values, device="cpu") if isinstance(values, np.ndarray) else values
    if device.type == "cuda" and tensor.is_cpu and can_read(tensor) and not tensor.requires_grad:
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


def full_precision(function: Callable[P, R]) -> Callable[P, R]:
    """Run with autocast and TF32 off, and put the caller's settings back."""

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        if torch.compiler.is_compiling():
            with torch.autocast("cpu", enabled=False):
                if not torch.is_autocast_enabled("cuda"):
                    return function(*args, **kwargs)
                with torch.autocast("cuda", enabled=False):
                    return function(*args, **kwargs)
        with ExitStack() as stack:
            for kind in ("cpu", "cuda"):
                if torch.is_autocast_enabled(kind):
                    stack.enter_context(torch.autocast(kind, enabled=False))
            stack.enter_context(_exact_products())
            return function(*args, **kwargs)

    return wrapper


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


def shrinking(attempt: Callable[[int], R], size: int, smallest: int = 1) -> tuple[R, int]:
    """Call ``attempt(size)``, halving the size while memory runs out. Returns the size that worked too."""
    while True:
        try:
            return attempt(size), size
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error) or size <= smallest:
                raise
        # Outside the handler, the traceback no longer holds the failed attempt's tensors.
        size = max(smallest, size // 2)
        gc.collect()
        torch.cuda.empty_cache()


def is_out_of_memory(error: BaseException) -> bool:
    """torch's CPU allocator and the CUDA libraries report it as a plain RuntimeError."""
    signs = ("out of memory", "can't allocate memory", "ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(s in str(error) for s in signs)
