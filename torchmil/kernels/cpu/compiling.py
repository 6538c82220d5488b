"""How Numba's loops are compiled, cached, vectorised and spread over threads."""

import atexit
import ctypes
import inspect
import math
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.dispatcher import Dispatcher
from numba.extending import intrinsic
from numpy import float32 as f32
from torch import Tensor

# How loops are compiled and cached.

# Loops allocate nothing, so they need no reference counting.
_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}


def _compiler(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    def compile_(function: Callable[..., Any]) -> Any:
        # Python calls only the loops that begin with (start, stop). The rest are built into those.
        inner = "start" not in inspect.signature(function).parameters
        loop = numba.njit(function, no_cpython_wrapper=inner, **_OPTIONS, **options)
        if not inner:
            with suppress(RuntimeError):  # neither the install nor the user's cache folder can be written
                loop.enable_caching()
        return loop

    return compile_


exact = _compiler()
"""Rounds as written, so equal pixels give equal results wherever in a row they lie."""

reordered = _compiler(fastmath={"reassoc", "contract", "nsz"})
"""May reorder sums, so that they vectorise."""


@exact
def clear(matrix: np.ndarray) -> None:
    for i in range(matrix.shape[0]):
        for j in range(matrix.shape[1]):
            matrix[i, j] = 0


def compile_ahead(loop: Dispatcher) -> None:
    """If the cache is cold, have a second process compile the other loops while this one does its own."""
    if (folder := loop.stats.cache_path) and not getattr(sys, "frozen", False):
        _start_helper(folder)


@cache
def _start_helper(folder: str) -> None:
    installed = os.path.getmtime(__file__)
    with suppress(OSError):
        if not any(index.stat().st_mtime > installed for index in Path(folder).glob("*.nbi")):
            quiet: Any = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
            environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[3])}
            helper = subprocess.Popen([sys.executable, "-P", "-m", __package__], env=environment, **quiet)
            atexit.register(helper.wait)
            atexit.register(helper.kill)


# Share a compiled loop's iterations between threads.
# Numba's own thread pools are not used: they are unsafe after ``fork``, or when two threads call at once.

_WORTH_A_THREAD = 50_000  # elements; handing work to a thread takes about as long as touching this many
_FIRST_PROCESS = os.getpid()
Scratch = Sequence[tuple[int | tuple[int, ...], type]]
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


def in_parallel(
    loop: Dispatcher, count: int, elements: int, *arguments: object, scratch: Scratch = ()
) -> None:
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


def _share(loop: Dispatcher, count: int, elements: int, arrays: list[Any], scratch: Scratch) -> None:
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


# The innermost loops of the distances and the Cholesky solves, written as vector instructions.
# LLVM does not keep a block of sums in registers by itself. These vectors are generic, and it maps them to
# whatever the processor has. All arrays are contiguous float32, and places in them are flat offsets.

# Blocks of ten and twelve 256-bit sums, which leave AVX2 enough registers for the operands.
DISTANCE_ROWS, DISTANCE_LANES = 5, 16
PRODUCT_ROWS, PRODUCT_LANES = 4, 24


def _block(rows: int, lanes: int, update: Callable[[Any, Any, Any, Any], Any]) -> Any:
    """``block(out, left, right, steps)`` runs ``out[r, j] = update(out[r, j], left[r, k], right[k, j])``.

    It does so for r < rows, j < lanes and k < steps. Each operand is a tuple of an array, the offset of its
    first entry and the offset between its rows; ``left`` ends with the offset between its columns.
    """
    length, index = math.gcd(lanes, 16), ir.IntType(32)  # LLVM pads other lengths than powers of two
    vector, parts = ir.VectorType(ir.FloatType(), length), range(0, lanes, length)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def operand(number: int) -> Callable[..., Any]:
            kinds, values = signature.args[number], cgutils.unpack_tuple(builder, arguments[number])
            data = context.make_array(kinds[0])(context, builder, values[0]).data
            first, *strides = (context.cast(builder, v, k, types.intp) for v, k in zip(values[1:], kinds[1:]))

            def at(*place: Any) -> Any:
                offset = first
                for step, stride in zip(place, [*strides, first.type(1)]):
                    step = first.type(step) if isinstance(step, int) else step
                    offset = builder.add(offset, builder.mul(step, stride))
                pointer = builder.gep(data, [offset])
                return pointer if number == 1 else builder.bitcast(pointer, vector.as_pointer())

            return at

        out, left, right = map(operand, range(3))
        places = [(r, j) for r in range(rows) for j in parts]
        sums = {
            place: cgutils.alloca_once_value(builder, builder.load(out(*place), align=4)) for place in places
        }
        with cgutils.for_range(
            builder, context.cast(builder, arguments[3], signature.args[3], types.intp)
        ) as loop:
            theirs = {j: builder.load(right(loop.index, j), align=4) for j in parts}
            for r in range(rows):
                mine = builder.insert_element(
                    vector(ir.Undefined), builder.load(left(r, loop.index)), index(0)
                )
                mine = builder.shuffle_vector(mine, mine, ir.VectorType(index, length)([0] * length))
                for j in parts:
                    builder.store(update(builder, builder.load(sums[r, j]), mine, theirs[j]), sums[r, j])
        for place, total in sums.items():
            builder.store(builder.load(total), out(*place), align=4)

    @intrinsic
    def block(typing: Any, out: Any, left: Any, right: Any, steps: Any) -> Any:
        return types.void(out, left, right, steps), generate

    return block


def _add_square(builder: Any, total: Any, mine: Any, theirs: Any) -> Any:
    step = builder.fsub(mine, theirs)
    return builder.fadd(total, builder.fmul(step, step, flags=["contract"]), flags=["contract"])


def _subtract_product(builder: Any, total: Any, mine: Any, theirs: Any) -> Any:
    return builder.fsub(total, builder.fmul(mine, theirs, flags=["contract"]), flags=["contract"])


add_squared_distances = _block(DISTANCE_ROWS, DISTANCE_LANES, _add_square)
subtract_product = _block(PRODUCT_ROWS, PRODUCT_LANES, _subtract_product)


@reordered
def decay(x: Any) -> Any:
    """exp(-x) for x in 0..30, within 3e-6 of itself. Unlike the C library's, it vectorises."""
    t, value = x * f32(-1 / 32), f32(1)
    for n in range(11, 0, -1):
        value = f32(1) + value * (t * f32(1 / n))
    for _ in range(5):
        value *= value
    return value
