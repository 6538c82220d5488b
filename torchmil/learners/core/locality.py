"""The locality matrix: medoids among the training bags, and a row of nearby bags for each.

On real bags, a query's rows must cover a fifth of the training set to hold 95% of its true neighbours. So
the distances to the medoids also give each bag a place, by landmark multidimensional scaling, and only the
bags of those rows that are nearest to the query's place are compared exactly.
"""

from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from torchmil.bags import Bags
from torchmil.functional.hausdorff import average_hausdorff
from torchmil.kernels.distances import listed_distances
from torchmil.kernels.tiles import lift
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
    return listed_distances(queries, bags, index, memory_budget).masked_fill_(
        estimate.isinf(), torch.inf
    ), index
