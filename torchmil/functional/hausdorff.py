"""The average Hausdorff distance between bags."""

import math
from collections.abc import Container, Iterable
from typing import Any

import torch
from torch import Tensor

from torchmil.bags import Bags, as_bags
from torchmil.errors import InputError
from torchmil.functional.tiles import NARROW, Block, Tiles, lift_block, minimum, plan_blocks, root
from torchmil.runtime import MIB, can_read, chunk_budget, full_precision

# float32 gets a squared distance wrong by about 3e-6 of the squared norm. Above this share of it,
# that leaves the distance within 5e-5 of the norm.
_TOO_CLOSE = 1e-3


@full_precision
def average_hausdorff(
    a: Bags | Iterable[Any], b: Bags | Iterable[Any] | None = None, *, memory_budget: int | None = None
) -> Tensor:
    """AHD(A, B) = (sum_a min_b d(a, b) + sum_b min_a d(a, b)) / (|A| + |B|), for all pairs of bags.

    Near-duplicates and data far from the origin stay accurate: a tile that holds a distance too small
    for a float32 matrix product is computed in float64.

    Args:
        a, b: `Bags` or lists of matrices. Without ``b``, the bags of ``a`` against each other.
        memory_budget: bytes for one tile of instance distances.

    Returns:
        ``(len(a), len(b))``, float32 unless the input is float64. Differentiable.

    >>> average_hausdorff([torch.tensor([[0.0], [1.0]]), torch.tensor([[5.0]])]).round(decimals=2)
    tensor([[0.0000, 4.3300],
            [4.3300, 0.0000]])
    """
    a = as_bags(a)
    b = a if b is None else as_bags(b)
    double = torch.float64 in (a.instances.dtype, b.instances.dtype)
    result = a.instances.new_zeros((len(a), len(b)), dtype=torch.float64 if double else torch.float32)
    if not len(a) or not len(b):
        return result
    if a.width != b.width:
        raise InputError(f"a has {a.width} columns and b has {b.width}")
    sweep = _Sweep(a, b, result, chunk_budget(memory_budget, a.device, cpu=10 * MIB) // 12)
    if double or a.width <= NARROW or not can_read(a.instances):
        sweep.run(torch.float64)
    else:
        slack = sweep.run(torch.float32)
        safe = (torch.stack(list(slack.values())) > 0).tolist()  # the one read: it sizes the second sweep
        if again := {tile for tile, fine in zip(slack, safe) if not fine}:
            sweep.run(torch.float64, again)
    return result


class _Sweep:
    """Fills ``result`` a tile of about ``cells`` instance pairs at a time; one triangle if ``a is b``."""

    def __init__(self, a: Bags, b: Bags, result: Tensor, cells: int) -> None:
        self.a, self.b, self.result, rows = a, b, result, math.isqrt(cells)
        self.a_blocks = plan_blocks(a, rows)
        self.b_blocks = self.a_blocks if a is b else plan_blocks(b, rows)
        # Lifting a block costs as much as a thin tile, so the right side is lifted once, a band at a time.
        self.band = max(1, 8 * cells // (rows * (b.width + 2) + 1))

    def run(
        self, dtype: torch.dtype, only: Container[tuple[int, int]] | None = None
    ) -> dict[tuple[int, int], Tensor]:
        """In float32, returns for each tile a number that is positive if the tile can be trusted."""
        a, b, same, tiles, slack = self.a, self.b, self.a is self.b, Tiles(), {}
        # Any point amid the data will do as the origin.
        centre = b.instances.detach()[:: math.ceil(len(b.instances) / 1024)].to(dtype).mean(0)
        for first in range(0, len(self.b_blocks), self.band):
            band = range(first, min(first + self.band, len(self.b_blocks)))
            rights = {j: lift_block(b.instances, self.b_blocks[j], centre, right=True) for j in band}
            for i, a_block in enumerate(self.a_blocks):
                wanted = [j for j in band if not (same and j < i) and (only is None or (i, j) in only)]
                lefts = lift_block(a.instances, a_block, centre) if wanted else []
                for j in wanted:
                    to_b, to_a = _minima(lefts, rights[j], tiles)
                    if dtype == torch.float32:
                        slack[i, j] = _slack(to_b, lefts, diagonal=same and i == j)
                    self._store(to_b, a_block, to_a, self.b_blocks[j])
        return slack

    def _store(self, to_b: list[Tensor], a: Block, to_a: list[Tensor], b: Block) -> None:
        dtype = self.result.dtype
        sums = [(root(near.to(dtype)) * real[..., None]).sum(1) for near, real in zip(to_b, a.real)]
        sums += [(root(near.to(dtype)) * real.T).sum(1) for near, real in zip(to_a, b.real)]
        tile = sum(sums[1:], sums[0]) / (a.sizes[:, None] + b.sizes)
        if a is b:
            tile = tile.triu(1) + tile.triu(1).T
        self.result[a.members[:, None], b.members] = tile
        if self.a is self.b and a is not b:
            self.result[b.members[:, None], a.members] = tile.T


def _minima(lefts: list[Tensor], rights: list[Tensor], tiles: Tiles) -> tuple[list[Tensor], list[Tensor]]:
    """Squared distances from each piece's instances to the other block's bags, taken tile by tile.

    Each is ``(a's bags, the piece's slots, b's bags)``.
    """
    to_b: dict[int, Tensor] = {}
    to_a: dict[int, Tensor] = {}
    for i, left in enumerate(lefts):
        for j, right in enumerate(rights):
            tile = tiles.product(left, right.flatten(0, 1)).unflatten(2, right.shape[:2])
            for found, piece, near in ((to_b, i, minimum(tile, 2)), (to_a, j, minimum(tile, 1))):
                found[piece] = torch.minimum(found[piece], near) if piece in found else near
    return list(to_b.values()), list(to_a.values())


def _slack(to_b: list[Tensor], lefts: list[Tensor], diagonal: bool) -> Tensor:
    """How far the closest pair stays above `_TOO_CLOSE`. A bag against itself is set to zero anyway."""
    slacks = []
    for near, left in zip(to_b, lefts):
        near = near.detach()
        if diagonal:
            near = near.masked_fill(
                torch.eye(len(near), device=near.device, dtype=torch.bool)[:, None], torch.inf
            )
        slacks.append((near.amin(-1) - _TOO_CLOSE * left.detach()[..., -2]).amin())
    return torch.stack(slacks).amin()
