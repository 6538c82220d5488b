"""Where and how tensor code runs: the device, the chunk budget and the precision."""

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any, ParamSpec, TypeVar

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


@contextmanager
def _exact_matmul() -> Iterator[None]:
    backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
    found = [backend.fp32_precision for backend in backends]
    if all(setting in ("none", "ieee") for setting in found):
        yield
        return
    # torch has an old and a new switch, and refuses to read the old one while they disagree.
    try:
        legacy = torch.get_float32_matmul_precision()
    except RuntimeError:
        legacy = "highest"
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(legacy)
        for backend, setting in zip(backends, found):
            backend.fp32_precision = setting


def full_precision(function: Callable[P, R]) -> Callable[P, R]:
    """Run with autocast and TF32 matrix products off, and put the caller's settings back."""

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
            stack.enter_context(_exact_matmul())
            return function(*args, **kwargs)

    return wrapper


class Draws:
    """Random numbers from a private CPU generator, moved to a device: the same on every device."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self.generator = torch.Generator().manual_seed(int(seed))
        self.device = device

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, device="cpu", dtype=torch.float32).to(self.device)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator, device="cpu", dtype=torch.float32).to(self.device)

    def subset(self, total: int, count: int) -> Tensor:
        """Up to ``count`` different indices below ``total``."""
        return torch.randperm(total, generator=self.generator, device="cpu")[:count].to(self.device)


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
