"""Distances between instances, reduced by bag a tile at a time, so that the whole table never exists."""

import math
from dataclasses import dataclass
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from torchmil.core.bags import Bags, bag_max, bag_mean, bag_sum
from torchmil.core.devices import can_read, upload
from torchmil.core.memory import MIB, chunk_budget, spans
from torchmil.kernels.dispatch import kernel

# What the distance functions share: squared distances as one matrix product, over blocks of bags.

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
    return (lift(a, centre) @ lift(b, centre, right=True).mT).clamp_min_(0)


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


# The operations.

FADED = 30.0  # exp(-d^2) stops falling at this squared distance, short of the slow denormal numbers
WIDEST_FOR_POINTS = 64  # beyond this, a matrix product finds nearest instances as fast as a kernel

# float32 gets a squared distance wrong by about 3e-6 of the squared norm. Above this share of it,
# that leaves the distance within 5e-5 of the norm.
_TOO_CLOSE = 1e-3


@kernel
def bag_distances(a: Bags, b: Bags, likeness: bool = False, memory_budget: int | None = None) -> Tensor:
    """``(1, A, B)`` average Hausdorff distances, of one triangle and its mirror image if ``a is b``.

    With ``likeness``, a second layer holds the mean of exp(-d^2) over each pair of bags' instances.
    """
    if torch.compiler.is_compiling():
        return _untiled(a, b, likeness)
    double = torch.float64 in (a.instances.dtype, b.instances.dtype)
    result = a.instances.new_zeros(
        (1 + likeness, len(a), len(b)), dtype=torch.double if double else torch.float
    )
    cells = chunk_budget(memory_budget, a.device, cpu=10 * MIB) // 12
    if double or a.width <= NARROW or not can_read(a.instances):
        _sweep(a, b, result, cells, torch.float64)
        return result
    suspect = _sweep(a, b, result, cells, torch.float32)
    rows, columns = suspect.nonzero().cpu().numpy().T  # the one read: it sizes the second pass
    if len(rows):
        again = _paired(a, b, rows, columns, cells, torch.float64).float()
        first, second = upload(np.stack([rows, columns]), a.device)
        result[0, first, second] = again
        if a is b:
            result[0, second, first] = again
    return result


@kernel
def listed_distances(a: Bags, b: Bags, index: Tensor, memory_budget: int | None = None) -> Tensor:
    """``(A, K)`` average Hausdorff distances from each bag of ``a`` to those of ``b`` in its row of index."""
    cells = chunk_budget(memory_budget, a.device, cpu=10 * MIB) // 12
    rows = np.arange(len(a)).repeat(index.shape[1])
    columns = index.cpu().numpy().ravel()
    dtype = torch.promote_types(torch.promote_types(a.instances.dtype, b.instances.dtype), torch.float32)
    return _paired(a, b, rows, columns, cells, torch.float64).to(dtype).view(index.shape)


@kernel
def nearest_instances(bags: Bags, points: Tensor, memory_budget: int | None = None) -> Tensor:
    """``(B, P)``: the squared distance from each of ``points (P, D)`` to each bag's nearest instance."""
    dtype = torch.promote_types(points.dtype, bags.instances.dtype)
    if torch.compiler.is_compiling():
        return -bag_max(-_whole_table(bags.instances, points), bags.sizes).to(dtype)
    result = points.new_empty((len(bags), len(points)), dtype=dtype)
    centre = points.detach().mean(0).to(torch.float64 if bags.width <= NARROW else dtype)
    cells = chunk_budget(memory_budget, bags.device, cpu=6 * MIB) // (centre.element_size() * 3 // 2)
    columns = max(1, min(len(points), math.isqrt(cells)))
    right = lift(points, centre, right=True)
    tiles = Products()
    for block in plan_blocks(bags, cells // max(columns, bags.width)):
        lefts = lift_block(bags.instances, block, centre)
        for span in spans(len(points), columns):
            nearest = reduce(torch.minimum, (minimum(tiles.product(left, right[span]), 1) for left in lefts))
            result[:, span].index_copy_(0, block.members, nearest.clamp_min(0).to(dtype))
    return result


def _whole_table(x: Tensor, points: Tensor) -> Tensor:
    """Squared distances for a traced graph, which can neither plan tiles nor look again at near misses."""
    return squared_distance(x.double(), points.double()).to(torch.promote_types(x.dtype, torch.float32))


def _untiled(a: Bags, b: Bags, likeness: bool) -> Tensor:
    """`bag_distances` from the whole table."""
    squared = _whole_table(a.instances, b.instances)
    to_b = root(-bag_max(-squared.T, b.sizes).T)
    to_a = root(-bag_max(-squared, a.sizes).T)
    layers = [(bag_sum(to_b, a.sizes) + bag_sum(to_a, b.sizes).T) / (a.sizes[:, None] + b.sizes)]
    if likeness:
        alike = bag_mean((-squared.clamp_max(FADED)).exp(), a.sizes)
        layers.append(bag_mean(alike.T, b.sizes).T)
    return torch.stack(layers)


def _sweep(a: Bags, b: Bags, result: Tensor, cells: int, dtype: torch.dtype) -> Tensor:
    """Fill ``result`` by matrix products of about ``cells`` instance pairs each.

    In float32, returns which pairs of bags hold a distance too small to trust.
    """
    rows = math.isqrt(cells)
    tiles = Products()
    a_blocks = plan_blocks(a, rows)
    b_blocks = a_blocks if a is b else plan_blocks(b, rows)
    suspect = torch.zeros(
        result.shape[1:] if dtype == torch.float32 else 0, dtype=torch.bool, device=a.device
    )
    # Any point amid the data will do as the origin.
    centre = b.instances.detach()[:: math.ceil(len(b.instances) / 1024)].to(dtype).mean(0)
    # Lifting a block costs as much as a thin tile, so the right side is lifted once, a band at a time.
    for band in spans(len(b_blocks), 8 * cells // (rows * (b.width + 2) + 1)):
        rights = [
            (j, lift_block(b.instances, b_blocks[j], centre, right=True)) for j in range(len(b_blocks))[band]
        ]
        for i, left in enumerate(a_blocks[: band.stop] if a is b else a_blocks):
            lefts = lift_block(a.instances, left, centre)
            for j, lifted in rights:
                if a is b and j < i:
                    continue
                right = b_blocks[j]
                tile, close = _compare(left, lefts, right, lifted, tiles, len(result) > 1, result.dtype)
                if left is right:
                    tile = torch.cat([tile[:1].triu(1) + tile[:1].triu(1).mT, tile[1:]])
                    close = close.triu(1)
                result[:, left.members[:, None], right.members] = tile
                if a is b and left is not right:
                    result[:, right.members[:, None], left.members] = tile.mT
                if dtype == torch.float32:
                    suspect[left.members[:, None], right.members] = close
    return suspect


def _compare(
    a: Block,
    lefts: list[Tensor],
    b: Block,
    rights: list[Tensor],
    tiles: Products,
    likeness: bool,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """The layers of `bag_distances` for two blocks, and which of their pairs come very close."""
    to_b: dict[int, Tensor] = {}  # by piece: (a's bags, the piece's slots, b's bags)
    to_a: dict[int, Tensor] = {}
    alike = []
    for i, left in enumerate(lefts):
        for j, right in enumerate(rights):
            tile = tiles.product(left, right.flatten(0, 1)).unflatten(2, right.shape[:2])
            for found, piece, near in ((to_b, i, minimum(tile, 2)), (to_a, j, minimum(tile, 1))):
                found[piece] = torch.minimum(found[piece], near) if piece in found else near
            if likeness:
                by_slot = (tile.clamp(0, FADED).neg_().exp_() * b.real[j].T).sum(2)
                alike.append((by_slot * a.real[i][..., None]).sum(1).to(dtype))
    slacks = [(to_b[i] - _TOO_CLOSE * left[..., -2:-1]).detach().amin(1) for i, left in enumerate(lefts)]
    sums = [(root(to_b[i].to(dtype)) * real[..., None]).sum(1) for i, real in enumerate(a.real)]
    sums += [(root(to_a[j].to(dtype)) * real.T).sum(1) for j, real in enumerate(b.real)]
    layers = [reduce(torch.add, sums) / (a.sizes[:, None] + b.sizes)]
    if likeness:
        layers.append(reduce(torch.add, alike) / (a.sizes[:, None] * b.sizes))
    return torch.stack(layers), reduce(torch.minimum, slacks) <= 0


def _paired(
    a: Bags, b: Bags, rows: np.ndarray, columns: np.ndarray, cells: int, dtype: torch.dtype
) -> Tensor:
    """The average Hausdorff distance between ``a[rows[i]]`` and ``b[columns[i]]``, for each i."""
    result = a.instances.new_empty(len(rows), dtype=dtype)
    sizes = np.stack([a.host_sizes[rows], b.host_sizes[columns]], 1)
    starts = np.stack([a.host_starts[rows], b.host_starts[columns]], 1)
    # Pairs whose sizes are within a factor of two are padded together.
    classes = np.ceil(np.log2(sizes)).astype(np.int64) @ [64, 1]
    for kind in np.unique(classes):
        pairs = np.flatnonzero(classes == kind)
        slots = sizes[pairs].max(0).tolist()
        each = math.prod(slots) + sum(slots) * a.width
        if each > cells:
            for pair in pairs.tolist():
                one = result.new_zeros(1, 1, 1)
                _sweep(a[rows[pair : pair + 1]], b[columns[pair : pair + 1]], one, cells, dtype)
                result[pair] = one[0, 0, 0]
            continue
        for chunk in (pairs[span] for span in spans(len(pairs), cells // each)):
            first, count = upload(np.stack([starts[chunk].T, sizes[chunk].T]), a.device)
            (x, x_real), (y, y_real) = map(_padded, (a, b), first, count, slots)
            centre = y[:, :1].detach().to(dtype)
            tile = lift(x, centre) @ lift(y, centre, right=True).mT
            total = (root(minimum(tile, 2)) * x_real).sum(1) + (root(minimum(tile, 1)) * y_real).sum(1)
            result[upload(chunk, a.device)] = total / count.sum(0)
    return result


def _padded(bags: Bags, first: Tensor, count: Tensor, slots: int) -> tuple[Tensor, Tensor]:
    """``(n, slots, D)`` bags that repeat their last instance, and which slots are real."""
    slot = torch.arange(slots, device=bags.device)
    return bags.instances[first[:, None] + torch.minimum(slot, count[:, None] - 1)], slot < count[:, None]
