"""How much to work on at once, what to do when memory runs out, and reading ahead."""

import gc
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from torchmil.core.devices import accelerator
from torchmil.core.errors import check_positive

# How much to work on at once, and what to do when memory runs out.

R = TypeVar("R")

MIB = 2**20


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
        if accelerator():
            torch.accelerator.empty_cache()


def is_out_of_memory(error: BaseException) -> bool:
    """torch's CPU allocator and the CUDA libraries report it as a plain RuntimeError."""
    signs = ("out of memory", "can't allocate memory", "ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(s in str(error) for s in signs)


# Room for large temporary matrices.

_HUGE = 2**22  # bytes


def empty_matrix(rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """As ``torch.empty``. NumPy asks Linux for huge pages, which are several times quicker to touch first."""
    size = rows * columns * dtype.itemsize
    if device.type != "cpu" or size < _HUGE:
        return torch.empty(rows, columns, dtype=dtype, device=device)
    memory = np.empty(size + 64, dtype=np.uint8)
    start = -memory.ctypes.data % 64  # aligned like torch's own, so that sums round alike
    return torch.from_numpy(memory[start : start + size]).view(dtype).view(rows, columns)


# Read the next items on other threads, while this one computes.

Job = TypeVar("Job")


def read_ahead(
    read: Callable[[Job], R], jobs: Iterable[Job], depth: int, threads: int = 1
) -> Generator[R, None, None]:
    """``map(read, jobs)``, with up to ``depth`` results made before they are asked for.

    Once the generator is closed, no thread is reading any more.

    >>> list(read_ahead(abs, [-1, -2, -3], depth=2))
    [1, 2, 3]
    """
    if not depth:
        yield from map(read, jobs)
        return
    readers = ThreadPoolExecutor(threads)
    begun = deque[Future[R]]()
    try:
        for job in jobs:
            begun.append(readers.submit(read, job))
            if len(begun) > depth:
                yield begun.popleft().result()
        while begun:
            yield begun.popleft().result()
    finally:
        readers.shutdown(cancel_futures=True)
