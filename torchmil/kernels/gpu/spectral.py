"""The superpixels' graph in one pass."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from torchmil.kernels.gpu.launching import entries, for_any_size, for_each
from torchmil.kernels.spectral import FAINTEST, FLOOR


def affinity(colour: Tensor, place: Tensor, area: Tensor) -> Tensor:
    weights = area.new_empty(*area.shape, area.shape[1])
    for_each(_affinity, weights.numel(), colour, place, area, weights, area.shape[1], FAINTEST, FLOOR)
    return weights


@triton.jit
def _squared(rows: tl.tensor, i: tl.tensor, j: tl.tensor, WIDTH: tl.constexpr) -> Any:
    total = tl.zeros_like(i).to(tl.float32)
    for c in tl.static_range(WIDTH):
        step = tl.load(rows + i * WIDTH + c) - tl.load(rows + j * WIDTH + c)
        total += step * step
    return total


@for_any_size
def _affinity(
    total: tl.tensor,
    colour: tl.tensor,
    place: tl.tensor,
    area: tl.tensor,
    weights: tl.tensor,
    nodes: tl.tensor,
    faintest: tl.tensor,
    floor: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    index, real = entries(total, BLOCK)
    i = index // nodes
    j = i - i % nodes + index % nodes
    likeness = tl.exp(-tl.minimum(tl.sqrt(_squared(colour, i, j, 3)), faintest)) + floor
    nearness = tl.exp(-tl.minimum(_squared(place, i, j, 2), faintest))
    tl.store(weights + index, likeness * nearness * (tl.load(area + i) * tl.load(area + j)), real)
