"""What the distance functions share: squared distances as one matrix product, over blocks of bags."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torchmil.bags import Bags
from torchmil.runtime import upload

_GROUPS = 8
NARROW = 16  # in this few dimensions near misses are the rule, and float64 costs little


def lift(x: Tensor, centre: Tensor, *, right: bool = False) -> Tensor:
    """Add two columns so that ``lift(a) @ lift(b, right=True).T`` is the squared distance.

    The product cancels badly far from the origin, so ``centre`` (which sets the dtype) is taken off
    first. The norms are shrunk by their rounding error, so that equal rows never come out above zero.
    """
    x = (x - centre).to(centre.dtype)
    norm = x.square().sum(-1, keepdim=True) * (1 - 8 * torch.finfo(x.dtype).eps)
    one = torch.ones_like(norm)
    return torch.cat([-2 * x, one, norm] if right else [x, norm, one], -1)


def squared_distance(a: Tensor, b: Tensor) -> Tensor:
    """``(..., A, B)`` between the rows of two matrices that are small enough to need no tiles."""
    centre = b.detach().mean(-2, keepdim=True)
    return (lift(a, centre) @ lift(b, centre, right=True).mT).clamp_min(0)


class Products:
    """Squared distances between lifted rows, written into one reused buffer, which stays in cache."""

    def __init__(self) -> None:
        self._buffer: Tensor | None = None

    def product(self, left: Tensor, right: Tensor) -> Tensor:
        """``(bags, slots, D)`` and ``(N, D)`` to ``(bags, slots, N)``."""
        if left.requires_grad or right.requires_grad or torch.compiler.is_compiling():
            return left @ right.T
        cells = left.shape[0] * left.shape[1] * len(right)
        groups = math.gcd(len(left), _GROUPS)
        if self._buffer is None or len(self._buffer) < cells:
            self._buffer = left.new_empty(cells)
        # As a batch, threads divide the product by bags, just as they do the minima that follow. One
        # plain product was up to four times slower, with the tile passing between the cores' caches.
        out = self._buffer[:cells].view(groups, -1, len(right))
        torch.bmm(left.view(groups, -1, left.shape[2]), right.T.expand(groups, -1, -1), out=out)
        return out.view(*left.shape[:2], -1)


def root(squared: Tensor) -> Tensor:
    """A square root that is zero, with a zero gradient, at and below zero. It may work in place."""
    if not squared.requires_grad:
        return squared.clamp_min_(0).sqrt_()
    zero = squared <= 0
    return squared.masked_fill(zero, 1).sqrt().masked_fill(zero, 0)


def minimum(x: Tensor, dim: int) -> Tensor:
    """``amin`` is faster, but its backward pass would keep every tile alive; ``min`` keeps indices."""
    return x.min(dim).values if x.requires_grad else x.amin(dim)


@dataclass
class Block:
    """Bags of similar size, padded by repeating their last instance, which changes no minimum.

    A bag too large for one tile is alone in its block, and is cut into several pieces.
    """

    members: Tensor  # (bags,) their numbers
    sizes: Tensor  # (bags,)
    pieces: list[Tensor]  # (bags, slots) rows of the instance matrix
    real: list[Tensor]  # (bags, slots) 1, or 0 on padding


def plan_blocks(bags: Bags, rows: int) -> list[Block]:
    """Blocks of at most ``rows`` padded instances, from the smallest bags to the largest."""
    rows = max(1, rows)
    order = np.argsort(bags.host_sizes, kind="stable")
    sizes = bags.host_sizes[order]
    members, first, count = upload(np.stack([order, bags.host_starts[order], sizes]), bags.device)
    blocks = []
    start = 0
    while start < len(sizes):
        ahead = sizes[start : start + rows]
        padded = ahead * np.arange(1, len(ahead) + 1)
        fitting = max(1, int(np.searchsorted(padded, rows, side="right")))
        if _GROUPS < fitting < len(sizes) - start:
            fitting -= fitting % _GROUPS
        span = slice(start, start + fitting)
        slots = torch.arange(int(sizes[span.stop - 1]), device=bags.device)
        last = count[span, None] - 1
        index = first[span, None] + torch.minimum(slots, last)
        real = (slots <= last).float()
        blocks.append(
            Block(members[span], count[span], list(index.split(rows, 1)), list(real.split(rows, 1)))
        )
        start = span.stop
    return blocks


def lift_block(x: Tensor, block: Block, centre: Tensor, *, right: bool = False) -> list[Tensor]:
    """The lifted rows of each piece: ``(bags, slots, D + 2)``, or on the right ``(slots, bags, D + 2)``.

    On the right, slots come first so that the minimum over them runs along an outer axis and vectorises.
    """
    pieces = [piece.T if right else piece for piece in block.pieces]
    return [lift(x.index_select(0, p.flatten()), centre, right=right).unflatten(0, p.shape) for p in pieces]
