"""The one place where Triton programs start."""

import inspect
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

BLOCK = 512  # entries for each program of an element-wise kernel


def for_any_size(function: Callable[..., None]) -> Any:
    """Make a program whose one binary serves all sizes.

    Left to itself, Triton compiles again whenever a number is 1 or a multiple of 16, or a tensor starts at
    another alignment. That takes about a second each time.
    """
    parameters = inspect.signature(function).parameters
    variable = [name for name, parameter in parameters.items() if parameter.annotation is not tl.constexpr]
    return triton.jit(function, do_not_specialize=variable)


def launch(program: Any, programs: int, *arguments: Any, **constants: Any) -> None:
    """Run a row of programs. Tensors that are written to must already be contiguous."""
    packed = [x.detach().contiguous() if isinstance(x, Tensor) else x for x in arguments]
    if any(isinstance(x, Tensor) and x.numel() >= 2**31 for x in packed):
        raise MemoryError("a tensor is too large for 32-bit offsets")  # callers then halve the batch
    program[(programs,)](*packed, **constants)


def for_each(program: Any, total: int, *arguments: Any, **constants: Any) -> None:
    """Run ``program(total, *arguments)`` over ``total`` entries, which it gets from `entries`."""
    launch(program, triton.cdiv(total, BLOCK), total, *arguments, BLOCK=BLOCK, **constants)


@triton.jit
def entries(total: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """This program's entries, and which are real. The others repeat the last, so loads need no mask."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    return tl.minimum(index, total - 1), index < total


@triton.jit
def pixel(plane: tl.tensor, y: tl.tensor, x: tl.tensor, height: tl.tensor, width: tl.tensor) -> tl.tensor:
    """One value of a plane, with its edges repeated."""
    return tl.load(
        plane + tl.minimum(tl.maximum(y, 0), height - 1) * width + tl.minimum(tl.maximum(x, 0), width - 1)
    )
