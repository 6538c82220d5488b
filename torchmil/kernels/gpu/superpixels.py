"""SLIC, and the connected pieces of a graph."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from torchmil.kernels.gpu.launching import entries, for_any_size, for_each, launch
from torchmil.kernels.superpixels import NO_OFFER, ROUNDS, Grid, move_centres, pixels_by_cell

# Connected pieces and the joining of strays. One program takes each image, and tests for the end itself.


def _shape(neighbours: Tensor) -> dict[str, int]:
    links = triton.next_power_of_2(neighbours.shape[2])
    return {"LINKS": links, "BLOCK": max(1, 4096 // links), "num_warps": 8}


@triton.jit
def _linked(neighbours: tl.tensor, node: tl.tensor, links: tl.tensor, LINKS: tl.constexpr) -> tl.tensor:
    """The places of some nodes' links, and the nodes at their ends. Spare places repeat the last."""
    at = node[:, None] * links + tl.minimum(tl.arange(0, LINKS), links - 1)[None, :]
    return at, tl.load(neighbours + at)


def components(labels: Tensor, neighbours: Tensor) -> Tensor:
    piece = torch.arange(labels.shape[1], device=labels.device).repeat(len(labels), 1)
    launch(_components, len(labels), labels, neighbours, piece, *neighbours.shape[1:], **_shape(neighbours))
    return piece


@for_any_size
def _components(
    labels: tl.tensor,
    neighbours: tl.tensor,
    piece: tl.tensor,
    nodes: tl.tensor,
    links: tl.tensor,
    LINKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A node points at ever lower nodes of its own piece, so every order of updates ends alike."""
    first = tl.program_id(0) * nodes
    labels, piece, neighbours = labels + first, piece + first, neighbours + first * links
    changed = tl.full((), 1, tl.int32)
    while changed > 0:
        changed = tl.full((), 0, tl.int32)
        for start in range(0, nodes, BLOCK):
            node = tl.minimum(start + tl.arange(0, BLOCK), nodes - 1)
            _, other = _linked(neighbours, node, links, LINKS)
            other = tl.where(tl.load(labels + other) == tl.load(labels + node)[:, None], other, node[:, None])
            lowest = tl.min(tl.load(piece + tl.load(piece + other, volatile=True), volatile=True), 1)
            before = tl.atomic_min(piece + node, lowest)
            changed = tl.maximum(changed, tl.max((lowest < before).to(tl.int32), 0))
        tl.debug_barrier()


def join_strays(region: Tensor, piece: Tensor, neighbours: Tensor, price: Tensor, count: int) -> Tensor:
    joined = region.clone(memory_format=torch.contiguous_format)
    best = torch.full_like(joined, NO_OFFER)
    launch(
        _join,
        len(region),
        joined,
        piece,
        neighbours,
        price,
        best,
        *neighbours.shape[1:],
        count,
        NO_OFFER,
        **_shape(neighbours),
    )
    return joined


@for_any_size
def _join(
    region: tl.tensor,
    piece: tl.tensor,
    neighbours: tl.tensor,
    price: tl.tensor,
    best: tl.tensor,
    nodes: tl.tensor,
    links: tl.tensor,
    count: tl.tensor,
    no_offer: tl.tensor,
    LINKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    first = tl.program_id(0) * nodes
    region, piece, best = region + first, piece + first, best + first
    neighbours, price = neighbours + first * links, price + first * links
    changed = tl.full((), 1, tl.int32)
    while changed > 0:
        changed = tl.full((), 0, tl.int32)
        for start in range(0, nodes, BLOCK):
            node = tl.minimum(start + tl.arange(0, BLOCK), nodes - 1)
            at, other = _linked(neighbours, node, links, LINKS)
            theirs = tl.load(region + other, volatile=True)
            offer = tl.min(
                tl.where(theirs >= 0, tl.load(price + at).to(tl.int64) * count + theirs, no_offer), 1
            )
            tl.atomic_min(best + tl.load(piece + node), offer, tl.load(region + node, volatile=True) < 0)
        tl.debug_barrier()
        for start in range(0, nodes, BLOCK):
            node = tl.minimum(start + tl.arange(0, BLOCK), nodes - 1)
            offer = tl.load(best + tl.load(piece + node), volatile=True)
            taken = (offer < no_offer) & (tl.load(region + node, volatile=True) < 0)
            changed = tl.maximum(changed, tl.max(taken.to(tl.int32), 0))
            tl.debug_barrier()
            tl.store(region + node, offer % count, offer < no_offer)
        tl.debug_barrier()


# SLIC: a launch for each round, then one program for each image to connect its superpixels.


def slic(luv: Tensor, grid: Grid, compactness: float) -> Tensor:
    pixels = pixels_by_cell(luv, grid, compactness).contiguous()
    centres, cells, (height, width) = pixels.mean(-1), len(luv) * grid.nodes, grid.size
    parts = luv.new_empty(len(luv), grid.nodes, 9, 6)
    marks = luv.new_empty((len(luv), grid.nodes, grid.cell**2), dtype=torch.int32)
    for step in range(ROUNDS):
        sizes, last = (grid.rows, grid.columns, grid.cell**2), step == ROUNDS - 1
        launch(
            _choose, triton.cdiv(cells, 8), cells, pixels, centres, parts, marks, *sizes, LAST=last, BLOCK=8
        )
        if not last:
            centres = move_centres(centres, parts, grid)
    pair = F.pad(grid.to_image(marks), (0, 1, 1, 1))[:, None].repeat(1, 2, 1, 1)
    launch(_connect, len(luv), pair, height, width + 1, grid.cell, BLOCK=4096, num_warps=16)
    return pair[:, 0, 1:-1, :width].long() - 1


@for_any_size
def _choose(
    total: tl.tensor,
    pixels: tl.tensor,
    centres: tl.tensor,
    parts: tl.tensor,
    marks: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    size: tl.tensor,
    LAST: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """For cells of up to 64 pixels: the sums by chosen centre; or in the last round, the marks."""
    cell, real = entries(total, BLOCK)
    slot, c = tl.arange(0, 64)[None, :], tl.arange(0, 8)[None, :]
    node = cell % (rows * columns)
    at = (cell[:, None] * 6 + c)[:, :, None] * size + slot[:, None, :]
    values = tl.load(pixels + at, (c < 6)[:, :, None] & (slot < size)[:, None, :], 0.0)  # (cells, 8, 64)
    least, choice = tl.full((BLOCK, 64), float("inf"), tl.float32), tl.zeros((BLOCK, 64), tl.int32)
    for k in range(9):
        row, column = node // columns + k // 3 - 1, node % columns + k % 3 - 1
        inside = ((row >= 0) & (row < rows) & (column >= 0) & (column < columns))[:, None]
        rival = cell - node + row * columns + column
        step = values - tl.load(centres + rival[:, None] * 6 + c, inside & (c < 6), 0.0)[:, :, None]
        cost = tl.sum(step * step, 1)
        better = inside & (cost <= least)
        least, choice = tl.where(better, cost, least), tl.where(better, k, choice)
    if LAST:
        placed = (c == 3) | (c == 4)
        away = values - tl.load(centres + cell[:, None] * 6 + c, placed, 0.0)[:, :, None]
        offset = tl.sum(tl.where(placed[:, :, None], away * away, 0.0), 1) + tl.where(choice == 4, 0.0, 1e8)
        seed = tl.argmin(tl.where(slot < size, offset, float("inf")), 1)
        chosen = node[:, None] + (choice // 3 - 1) * columns + choice % 3 - 1
        mark = tl.where(slot == seed[:, None], node[:, None] + 1, -1 - chosen)
        tl.store(marks + cell[:, None] * size + slot, mark, real[:, None] & (slot < size))
    else:
        for k in range(9):
            sums = tl.sum(tl.where((choice == k)[:, None, :], values, 0.0), 2)
            tl.store(parts + (cell[:, None] * 9 + k) * 6 + c, sums, real[:, None] & (c < 6))


@for_any_size
def _connect(
    pairs: tl.tensor, height: tl.tensor, line: tl.tensor, cell: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """The reference's moves, back and forth between two copies of the marks inside a border of zeros."""
    size = (height + 2) * line
    first = pairs + tl.program_id(0) * 2 * size + line
    for step in range(4 * (2 * cell + 1)):
        shift = (1 + step // 2 % 2 * (line - 1)) * (step % 2 * 2 - 1)
        before, after = first + step % 2 * size, first + (1 - step % 2) * size
        for start in range(0, height * line, BLOCK):
            i = start + tl.arange(0, BLOCK)
            real = i < height * line
            mine, other = (
                tl.load(before + i, real, 0, volatile=True),
                tl.load(before + i + shift, real, 0, volatile=True),
            )
            offered = (other > 0) & ((other + mine == 0) | (step >= 4 * (cell + 2)))
            tl.store(after + i, tl.where(offered & (mine < 0), other, mine), real)
        tl.debug_barrier()


def touching(labels: Tensor, grid: Grid) -> Tensor:
    neighbours = torch.arange(grid.nodes, device=labels.device)[:, None].repeat(len(labels), 1, 25)
    for_each(_touching, labels.numel(), labels, neighbours, *grid.size, grid.nodes, grid.columns)
    return neighbours


@triton.jit
def _link(lists: tl.tensor, a: tl.tensor, b: tl.tensor, columns: tl.tensor) -> None:
    """All the pixels of one border store the same two values, so their order does not matter."""
    dy, dx = b // columns - a // columns, b % columns - a % columns
    near = (a != b) & (tl.abs(dy) <= 2) & (tl.abs(dx) <= 2)
    tl.store(lists + a * 25 + 12 + 5 * dy + dx, b, near)
    tl.store(lists + b * 25 + 12 - 5 * dy - dx, a, near)


@for_any_size
def _touching(
    total: tl.tensor,
    labels: tl.tensor,
    neighbours: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    nodes: tl.tensor,
    columns: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    index, _ = entries(total, BLOCK)
    lists, mine = neighbours + index // (height * width) * nodes * 25, tl.load(labels + index)
    _link(lists, mine, tl.load(labels + index + tl.where(index % width < width - 1, 1, 0)), columns)
    _link(
        lists,
        mine,
        tl.load(labels + index + tl.where(index // width % height < height - 1, width, 0)),
        columns,
    )
