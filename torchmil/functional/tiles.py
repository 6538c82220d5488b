"""What the distance functions share: squared distances as one matrix product, over blocks of bags."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torchmil.bags import Bags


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


def root(squared: Tensor) -> Tensor:
    """A square root that is zero, with a zero gradient, at and below zero."""
    if not squared.requires_grad:
        return squared.clamp_min(0).sqrt_()
    zero = squared <= 0
    return squared.masked_fill(zero, 1).sqrt().masked_fill(zero, 0)


def minimum(x: Tensor, dim: int) -> Tensor:
    """``amin`` is faster, but its backward pass would keep every tile alive; ``min`` keeps indices."""
    return x.min(dim).values if x.requires_grad else x.amin(dim)


@dataclass
class Block:
    """Bags of similar size, padded by repeating their last instance, which changes no minimum.

    Rows go slot by slot, not bag by bag, so that minima run over an outer axis and vectorise.
    A bag too large for one tile is alone in its block, and is cut into several pieces.
    """

    span: slice  # the block's place in the order of sizes
    pieces: list[Tensor]  # (slots, bags) rows of the instance matrix
    real: list[Tensor]  # (slots, bags) false on padding


def plan_blocks(bags: Bags, rows: int) -> tuple[list[Block], Tensor]:
    """Blocks of at most ``rows`` padded instances, and each bag's place in their order."""
    rows = max(1, rows)
    order = np.argsort(bags.host_sizes, kind="stable")
    sizes = bags.host_sizes[order]
    first, count, place = torch.as_tensor(
        np.stack([bags.host_starts[order], sizes, np.argsort(order)]), device=bags.device
    )
    blocks, start = [], 0
    while start < len(sizes):
        ahead = sizes[start : start + rows]
        padded = ahead * np.arange(1, len(ahead) + 1)
        span = slice(start, start + max(1, int(np.searchsorted(padded, rows, side="right"))))
        slots = torch.arange(int(sizes[span.stop - 1]), device=bags.device)[:, None]
        index = first[span] + torch.minimum(slots, count[span] - 1)
        blocks.append(Block(span, list(index.split(rows)), list((slots < count[span]).split(rows))))
        start = span.stop
    return blocks, place


def lift_block(x: Tensor, block: Block, centre: Tensor, *, right: bool = False) -> list[Tensor]:
    """The lifted rows of each piece of a block."""
    return [lift(x.index_select(0, piece.flatten()), centre, right=right) for piece in block.pieces]
