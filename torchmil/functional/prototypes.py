"""Bags against prototypes: the feature mapping of EBMIL and MILES."""

import math
from collections.abc import Iterable
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from torchmil.bags import Bags, as_bags
from torchmil.errors import InputError, check_positive
from torchmil.functional.tiles import NARROW, Tiles, lift, lift_block, minimum, plan_blocks, root
from torchmil.runtime import MIB, at_least_float32, chunk_budget, full_precision, spans


def prototype_distance(
    bags: Bags | Iterable[Any], prototypes: Tensor, *, memory_budget: int | None = None
) -> Tensor:
    """``(B, P)``: the distance from each of ``prototypes (P, D)`` to each bag's nearest instance.

    Differentiable. Above 16 dimensions it multiplies in the input's precision, so in float32 a
    distance below about 0.2% of the prototypes' spread may come out as zero.

    >>> prototype_distance([torch.tensor([[0.0, 0.0], [3.0, 0.0]])], torch.tensor([[3.0, 4.0]]))
    tensor([[4.]])
    """
    return root(nearest_squared(as_bags(bags), prototypes, memory_budget))


def prototype_similarity(
    bags: Bags | Iterable[Any],
    prototypes: Tensor,
    delta2: float | Tensor,
    *,
    memory_budget: int | None = None,
) -> Tensor:
    """``(B, P)``: exp(-d^2 / delta2), with d as in `prototype_distance`. Differentiable."""
    if not isinstance(delta2, Tensor):
        check_positive("delta2", delta2)
    return torch.exp(-nearest_squared(as_bags(bags), prototypes, memory_budget) / delta2)


@full_precision
def nearest_squared(bags: Bags, prototypes: Tensor, memory_budget: int | None = None) -> Tensor:
    """The square of `prototype_distance`."""
    prototypes = at_least_float32(torch.as_tensor(prototypes, device=bags.device))
    if prototypes.ndim != 2 or prototypes.shape[1] != bags.width:
        raise InputError(f"prototypes must have the shape (P, {bags.width}), got {tuple(prototypes.shape)}")
    dtype = torch.promote_types(prototypes.dtype, bags.instances.dtype)
    result = prototypes.new_empty((len(bags), len(prototypes)), dtype=dtype)
    if result.numel() == 0:
        return result
    centre = prototypes.detach().mean(0).to(torch.float64 if bags.width <= NARROW else dtype)
    cells = chunk_budget(memory_budget, bags.device, cpu=6 * MIB) // (centre.element_size() * 3 // 2)
    columns = max(1, min(len(prototypes), math.isqrt(cells)))
    right = lift(prototypes, centre, right=True)
    tiles = Tiles()
    for block in plan_blocks(bags, cells // max(columns, bags.width)):
        lefts = lift_block(bags.instances, block, centre)
        for span in spans(len(prototypes), columns):
            nearest = reduce(torch.minimum, (minimum(tiles.product(left, right[span]), 1) for left in lefts))
            result[:, span].index_copy_(0, block.members, nearest.clamp_min(0).to(dtype))
    return result
