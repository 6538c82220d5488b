"""The average Hausdorff distance between bags."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from torchmil.bags import Bags, as_bags
from torchmil.errors import InputError
from torchmil.functional.tiles import Block, lift_block, minimum, plan_blocks, root
from torchmil.runtime import MIB, chunk_budget, full_precision


@full_precision
def average_hausdorff(
    a: Bags | Iterable[Any],
    b: Bags | Iterable[Any] | None = None,
    *,
    exact: bool = True,
    memory_budget: int | None = None,
) -> Tensor:
    """AHD(A, B) = (sum_a min_b d(a, b) + sum_b min_a d(a, b)) / (|A| + |B|), for all pairs of bags.

    Args:
        a, b: `Bags` or lists of matrices. Without ``b``, the bags of ``a`` against each other.
        exact: multiply in float64, which keeps near-duplicates accurate. False uses float32: twice
            as fast on a CPU, far faster on a consumer GPU, and a distance between instances below
            about 0.2% of the data's spread may come out as zero.
        memory_budget: bytes for one tile of instance distances.

    Returns:
        ``(len(a), len(b))``, float32 unless the input is float64. Differentiable.

    >>> average_hausdorff([torch.tensor([[0.0], [1.0]]), torch.tensor([[5.0]])]).round(decimals=2)
    tensor([[0.0000, 4.3300],
            [4.3300, 0.0000]])
    """
    a = as_bags(a)
    b = a if b is None else as_bags(b)
    same = a is b
    dtype = torch.float64 if torch.float64 in (a.instances.dtype, b.instances.dtype) else torch.float32
    result = a.instances.new_zeros((len(a), len(b)), dtype=dtype)
    if not len(a) or not len(b):
        return result
    if a.width != b.width:
        raise InputError(f"a has {a.width} columns and b has {b.width}")
    # Any point amid the data will do as the origin.
    sample = b.instances.detach()[:: math.ceil(len(b.instances) / 1024)]
    centre = sample.to(torch.float64 if exact else dtype).mean(0)
    cells = chunk_budget(memory_budget, a.device, cpu=12 * MIB) // (centre.element_size() * 3 // 2)
    rows = math.isqrt(cells)
    a_blocks, a_place = plan_blocks(a, rows)
    b_blocks, b_place = (a_blocks, a_place) if same else plan_blocks(b, rows)
    a_order, b_order = a_place.argsort(), b_place.argsort()
    a_sizes, b_sizes = a.sizes[a_order], b.sizes[b_order]

    # Lifting a block costs as much as a thin tile, so the right side is lifted once, a band at a time.
    band = max(1, 8 * cells // (rows * (b.width + 2) + 1))
    for first in range(0, len(b_blocks), band):
        rights = [lift_block(b.instances, k, centre, right=True) for k in b_blocks[first : first + band]]
        for i, a_block in enumerate(a_blocks[: first + band] if same else a_blocks):
            left = lift_block(a.instances, a_block, centre)
            for j, right in enumerate(rights, first):
                if same and j < i:
                    continue
                b_block = b_blocks[j]
                tile = _nearest_sums(left, a_block, right, b_block)
                tile = (tile / (a_sizes[a_block.span, None] + b_sizes[b_block.span])).to(dtype)
                if same and i == j:
                    tile = tile.triu(1) + tile.triu(1).T
                row, column = a_order[a_block.span], b_order[b_block.span]
                result[row[:, None], column] = tile
                if same and i != j:
                    result[column[:, None], row] = tile.T
    return result


def _nearest_sums(lefts: list[Tensor], a: Block, rights: list[Tensor], b: Block) -> Tensor:
    """AHD's numerator for two blocks. Minima are taken while the tile is in cache, roots after."""
    sums = []
    to_a: dict[int, Tensor] = {}
    for left, a_real in zip(lefts, a.real):
        to_b = None
        for j, (right, b_real) in enumerate(zip(rights, b.real)):
            tile = (left @ right.T).view(*a_real.shape, *b_real.shape)
            over_b, over_a = minimum(tile, 2), minimum(tile, 0)
            to_b = over_b if to_b is None else torch.minimum(to_b, over_b)
            to_a[j] = torch.minimum(to_a[j], over_a) if j in to_a else over_a
        assert to_b is not None
        sums.append((root(to_b) * a_real[..., None]).sum(0))
    sums += [(root(to_a[j]) * b_real).sum(1) for j, b_real in enumerate(b.real)]
    return sum(sums[1:], sums[0])
