"""Distances between bags. A program takes one bag against 32 others, and writes only the reductions.

They are sums of direct differences, which do not cancel as a matrix product does.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from torchmil.core.bags import Bags
from torchmil.kernels.distances import FADED, NARROW, WIDEST_FOR_POINTS
from torchmil.kernels.gpu.launching import for_any_size, launch

_OTHERS = 32
_LARGEST_BAG = 256  # a larger bag would keep one program busy, where a matrix product fills the GPU
_LARGEST_WIDE_BAG = 16  # beyond this, the kernel issues up to 11 times the instructions of a product


def bag_distances(a: Bags, b: Bags, likeness: bool = False, memory_budget: int | None = None) -> Tensor:
    found = _run(a, b, None, likeness, False)
    if a is b and found is not NotImplemented:
        return found.triu() + found.triu(1).mT
    return found


def listed_distances(a: Bags, b: Bags, index: Tensor, memory_budget: int | None = None) -> Tensor:
    found = _run(a, b, index, False, False)
    return found if found is NotImplemented else found[0]


def nearest_instances(bags: Bags, points: Tensor, memory_budget: int | None = None) -> Tensor:
    if bags.width > WIDEST_FOR_POINTS:
        return NotImplemented
    found = _run(bags, Bags.from_packed(points, np.ones(len(points), np.int64)), None, False, True)
    return found if found is NotImplemented else found[0]


def _run(a: Bags, b: Bags, index: Tensor | None, likeness: bool, nearest: bool) -> Tensor:
    columns = len(b) if index is None else index.shape[1]
    entries = max(a.instances.numel(), b.instances.numel(), 2 * len(a) * columns)
    largest = _LARGEST_BAG if a.width <= NARROW else _LARGEST_WIDE_BAG
    if max(a.host_sizes.max(), b.host_sizes.max()) > largest or entries >= 2**31:
        return NotImplemented
    out, blocks = (
        a.instances.new_empty((1 + likeness, len(a), columns), dtype=torch.float32),
        triton.cdiv(columns, _OTHERS),
    )
    sides = [part for bags in (a, b) for part in (bags.instances.float(), bags.sizes.cumsum(0), bags.sizes)]
    flags = {"LISTED": index is not None, "LIKENESS": likeness, "NEAREST": nearest}
    sizes = len(a), columns, blocks, a.width
    launch(
        _compare,
        len(a) * blocks,
        *sides,
        b.sizes if index is None else index,
        out,
        *sizes,
        FADED,
        OTHERS=_OTHERS,
        maxnreg=128,  # left to itself, the assembler saves registers by spilling them
        **flags,
    )
    return out


@triton.jit
def _squared(
    x: tl.tensor, rows: tl.tensor, y: tl.tensor, columns: tl.tensor, width: tl.tensor, OTHERS: tl.constexpr
) -> tl.tensor:
    """``(16, OTHERS)`` squared distances between some rows of x and of y."""
    total = tl.zeros((16, OTHERS, 8), tl.float32)
    for start in range(0, width, 8):
        k = start + tl.arange(0, 8)[None, :]
        mine = tl.load(x + rows[:, None] * width + k, k < width, 0.0)
        step = mine[:, None, :] - tl.load(y + columns[:, None] * width + k, k < width, 0.0)[None, :, :]
        total += step * step
    return tl.sum(total, 2)


@for_any_size
def _compare(
    x: tl.tensor,
    a_ends: tl.tensor,
    a_sizes: tl.tensor,
    y: tl.tensor,
    b_ends: tl.tensor,
    b_sizes: tl.tensor,
    index: tl.tensor,
    out: tl.tensor,
    bags: tl.tensor,
    columns: tl.tensor,
    blocks: tl.tensor,
    width: tl.tensor,
    faded: tl.tensor,
    LISTED: tl.constexpr,
    LIKENESS: tl.constexpr,
    NEAREST: tl.constexpr,
    OTHERS: tl.constexpr,
) -> None:
    """Past its end, a bag repeats its last instance, which changes no minimum."""
    bag, place = tl.program_id(0) // blocks, tl.program_id(0) % blocks * OTHERS + tl.arange(0, OTHERS)
    other = tl.minimum(place, columns - 1)
    if LISTED:
        other = tl.load(index + bag * columns + other).to(tl.int32)
    size, sizes = tl.load(a_sizes + bag).to(tl.int32), tl.load(b_sizes + other).to(tl.int32)
    first, firsts = tl.load(a_ends + bag).to(tl.int32) - size, tl.load(b_ends + other).to(tl.int32) - sizes
    longest, lane = tl.max(sizes, 0), tl.arange(0, 16)
    total, alike = tl.zeros((OTHERS,), tl.float32), tl.zeros((OTHERS,), tl.float32)
    if not NEAREST:
        for start in range(0, size, 16):
            rows, real = first + tl.minimum(start + lane, size - 1), (start + lane < size)[:, None]
            least = tl.full((16, OTHERS), float("inf"), tl.float32)
            for slot in range(longest):
                squared = _squared(x, rows, y, firsts + tl.minimum(slot, sizes - 1), width, OTHERS)
                least = tl.minimum(least, squared)
                total += tl.where((slot < sizes) & (size <= 16), tl.sqrt(tl.min(squared, 0)), 0.0)
                if LIKENESS:
                    alike += tl.sum(
                        tl.where(real & (slot < sizes)[None, :], tl.exp(-tl.minimum(squared, faded)), 0.0), 0
                    )
            total += tl.sum(tl.where(real, tl.sqrt(least), 0.0), 0)
    # The others' minima over a bag of more than 16 need the loops the other way round.
    if (size > 16) | NEAREST:
        for slot in range(longest):
            nearest = tl.full((OTHERS,), float("inf"), tl.float32)
            for start in range(0, size, 16):
                tile = _squared(
                    x,
                    first + tl.minimum(start + lane, size - 1),
                    y,
                    firsts + tl.minimum(slot, sizes - 1),
                    width,
                    OTHERS,
                )
                nearest = tl.minimum(nearest, tl.min(tile, 0))
            if NEAREST:
                total = nearest
            else:
                total += tl.where(slot < sizes, tl.sqrt(nearest), 0.0)
    if not NEAREST:
        total /= (size + sizes).to(tl.float32)
    tl.store(out + bag * columns + place, total, place < columns)
    if LIKENESS:
        tl.store(out + (bags + bag) * columns + place, alike / (size * sizes).to(tl.float32), place < columns)
