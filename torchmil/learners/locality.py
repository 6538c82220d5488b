"""The locality matrix: medoids among the training bags, and a row of nearby bags for each."""

from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from torchmil.bags import Bags
from torchmil.functional.hausdorff import average_hausdorff
from torchmil.functional.tiles import lift, root
from torchmil.runtime import MIB, Draws, chunk_budget, spans

_SAMPLE = 2000  # bags among which the medoids are sought


class Locality(NamedTuple):
    """The matrix, and a map of the bags on which to rank the members of its rows."""

    medoids: Tensor  # (s,) bag numbers
    rows: Tensor  # (s, bags) bool
    projection: Tensor  # (s, r): from squared distances to the medoids, to a place on the map
    places: Tensor  # (bags, r)


def build_locality(bags: Bags, count: int, seed: int, memory_budget: int | None) -> Locality:
    """A row holds the medoid's K nearest bags, K being twice the mean cluster, and also its own cluster,
    so that every bag is in some row.
    """
    count = min(count, len(bags))
    sample = Draws(seed, bags.device).subset(len(bags), max(_SAMPLE, 4 * count))
    some = bags[sample]
    medoids = sample[_k_medoids(average_hausdorff(some, some, memory_budget=memory_budget), count)]
    to_bags = average_hausdorff(bags[medoids], bags, memory_budget=memory_budget)
    nearest = to_bags.topk(min(len(bags), 2 * len(bags) // count), largest=False).indices
    rows = torch.zeros_like(to_bags, dtype=torch.bool).scatter_(1, nearest, True)
    rows.scatter_(0, to_bags.argmin(0, keepdim=True), True)
    projection = _landmark_scaling(to_bags[:, medoids].double().square()).float()
    return Locality(medoids, rows, projection, to_bags.square().T @ projection)


def _k_medoids(between: Tensor, count: int, rounds: int = 5) -> Tensor:
    """Start from the first bags; move each medoid to the member closest to the rest of its cluster."""
    medoids = torch.arange(count, device=between.device)
    for _ in range(rounds):
        member = torch.zeros_like(between[:count]).scatter_(0, between[medoids].argmin(0, keepdim=True), 1.0)
        cost = (member @ between).masked_fill_(member == 0, torch.inf)
        medoids = torch.where(member.any(1), cost.argmin(1), medoids)
    return medoids


def _landmark_scaling(squared: Tensor) -> Tensor:
    """De Silva and Tenenbaum's landmark MDS: distances on the map approximate those between the bags."""
    values, vectors = torch.linalg.eigh(
        squared.mean(0) + squared.mean(1, keepdim=True) - squared.mean() - squared
    )
    kept = max(1, int((values > 1e-3 * values[-1]).sum()))
    return vectors[:, -kept:] * values[-kept:].clamp_min(1e-12).rsqrt()


def search_locality(
    queries: Bags, bags: Bags, locality: Locality, probes: int, shortlist: int, memory_budget: int | None
) -> tuple[Tensor, Tensor]:
    """``(queries, shortlist)`` distances and bag numbers, from the rows of each query's nearest medoids.

    The shortlist is those of their bags that lie nearest on the map. Its spare places are infinitely far.
    """
    to_medoids = average_hausdorff(queries, bags[locality.medoids], memory_budget=memory_budget)
    nearest = to_medoids.topk(min(probes, len(locality.medoids)), largest=False).indices
    centre, rows = locality.places.mean(0), locality.rows.view(torch.uint8)
    left = lift(to_medoids.square() @ locality.projection, centre)
    right = lift(locality.places, centre, right=True)
    budget, parts = chunk_budget(memory_budget, bags.device, cpu=16 * MIB), []
    for span in spans(len(queries), budget // (8 * len(bags))):
        inside = reduce(torch.Tensor.bitwise_or_, (rows.index_select(0, row) for row in nearest[span].T))
        estimate = (left[span] @ right.T).clamp_min_(1e-30).div_(inside.float())  # infinite outside the rows
        parts.append(estimate.topk(min(shortlist, len(bags)), largest=False, sorted=False))
    estimate, index = map(torch.cat, zip(*parts))
    return _listed_distances(queries, bags, index, budget).masked_fill_(estimate.isinf(), torch.inf), index


def _listed_distances(queries: Bags, bags: Bags, index: Tensor, budget: int) -> Tensor:
    """`average_hausdorff` between each query and its own row of ``index``."""
    longest = int(bags.host_sizes.max())
    each = 4 * index.shape[1] * longest * (2 * bags.width + int(queries.host_sizes.max()))
    if each > 4 * budget or longest > 8 * bags.host_sizes.mean():  # too large, or too uneven, to pad
        pairs = ((queries[i : i + 1], bags[row]) for i, row in enumerate(index))
        return torch.cat([average_hausdorff(*pair, memory_budget=budget) for pair in pairs])
    slots, starts = torch.arange(longest, device=bags.device)[:, None], bags.sizes.cumsum(0) - bags.sizes
    padded, real = queries.padded()
    padded, parts = torch.where(real[..., None], padded, padded[:, :1]), []  # a repeat changes no minimum
    norms = bags.instances.square().sum(1)
    for span in spans(len(queries), budget // each):
        sizes = bags.sizes[index[span]][:, None]
        members = (starts[index[span]][:, None] + torch.minimum(slots, sizes - 1)).flatten(1)
        listed = bags.instances.index_select(0, members.flatten()).unflatten(0, members.shape)
        tile = torch.baddbmm(norms[members][:, None], padded[span], listed.mT, alpha=-2)
        tile = tile.add_(padded[span].square().sum(2, keepdim=True)).unflatten(2, (longest, -1))
        total = (root(tile.amin(2)) * real[span, :, None]).sum(1)
        total += (root(tile.amin(1)) * (slots < sizes)).sum(1)
        parts.append(total / (queries.sizes[span, None] + sizes[:, 0]))
    return torch.cat(parts)
