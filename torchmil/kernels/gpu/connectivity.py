"""Connected pieces and the joining of strays. One program takes each image, and tests for the end itself."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchmil.kernels.connectivity import NO_OFFER
from torchmil.kernels.gpu.launching import for_any_size, launch


def _shape(neighbours: Tensor) -> dict[str, int]:
    links = triton.next_power_of_2(neighbours.shape[2])
    return {"LINKS": links, "BLOCK": max(1, 4096 // links), "num_warps": 8}


@triton.jit
def _linked(neighbours: tl.tensor, node: tl.tensor, links: tl.tensor, LINKS: tl.constexpr) -> Any:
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
