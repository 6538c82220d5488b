"""Share a compiled loop's iterations between threads.

Numba's own thread pools are not used: they are unsafe after ``fork``, or when two threads call at once.
"""

import ctypes
import os
import pickle
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchmil.kernels.cpu.compiling import compile_ahead

_WORTH_A_THREAD = 50_000  # elements; handing work to a thread takes about as long as touching this many
_FIRST_PROCESS = os.getpid()
Scratch = Sequence[tuple[Any, Any]]
_Task = ctypes.CFUNCTYPE(None, ctypes.c_void_p)

# glibc gives freed memory back to the system until it has seen one block this large come and go. Without
# that, every batch faults its maps in afresh, which takes as long as computing them.
np.empty(31 * 2**20, np.uint8)


@cache
def _openmp() -> Any:
    """The function with which torch starts its own team of threads, where that can be called.

    After each torch op that team spins for some milliseconds, and would take the cores from any other.
    """
    try:
        start = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return None
    start.argtypes, start.restype = (_Task, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint), None
    return start


def _on_threads(work: Callable[[], None], threads: int) -> None:
    if _openmp() is not None and os.getpid() == _FIRST_PROCESS:  # OpenMP's threads do not survive a fork
        # The whole team starts, even for less work: OpenMP would otherwise end its spare threads.
        _openmp()(_Task(lambda _: work()), None, torch.get_num_threads(), 0)
        return
    with ThreadPoolExecutor(threads - 1) as pool:
        for _ in range(threads - 1):
            pool.submit(work)
        work()


def in_parallel(loop: Any, count: int, elements: int, *arguments: Any, scratch: Scratch = ()) -> None:
    """Call ``loop(start, stop, *arguments)`` on even shares of ``range(count)``, with tensors as arrays.

    ``elements`` is about how much work there is in all. At most ``torch.get_num_threads()`` threads run.
    Each thread's last arguments are arrays of its own, zero at first, of the shapes and types in ``scratch``.
    """
    arrays = [x.detach().numpy() if isinstance(x, Tensor) else x for x in arguments]
    try:
        _share(loop, count, elements, arrays, scratch)
    except (EOFError, pickle.UnpicklingError):  # a file in Numba's cache is damaged, so nothing has run
        loop.recompile()
        _share(loop, count, elements, arrays, scratch)


def _share(loop: Any, count: int, elements: int, arrays: list[Any], scratch: Scratch) -> None:
    threads = min(torch.get_num_threads(), count, elements // _WORTH_A_THREAD)

    def fresh() -> list[np.ndarray]:
        return [np.zeros(shape, kind) for shape, kind in scratch]

    if not loop.signatures and torch.get_num_threads() > 1:
        compile_ahead(loop)
        loop(0, 0, *arrays, *fresh())  # compile here, where Ctrl-C works as usual
    if threads < 2:
        return loop(0, count, *arrays, *fresh())
    # More shares than threads, where they are large, lets one thread make up for another that is held up.
    parts = max(threads, min(count, 4 * threads, elements // (20 * _WORTH_A_THREAD)))
    shares, errors = iter(range(parts)), []

    def work() -> None:
        try:
            own = fresh()
            for share in shares:
                loop(count * share // parts, count * (share + 1) // parts, *arrays, *own)
        except BaseException as error:  # it cannot pass through OpenMP
            errors.append(error)

    _on_threads(work, threads)
    if errors:
        raise errors[0]
