"""The locality matrix: medoids among the training bags, and a row of nearby bags for each."""

import numpy as np
import torch
from torch import Tensor

from torchmil.bags import Bags
from torchmil.functional.hausdorff import average_hausdorff
from torchmil.runtime import Draws

_SAMPLE = 2000  # bags among which the medoids are sought


def build_locality(bags: Bags, count: int, seed: int, memory_budget: int | None) -> tuple[Tensor, Tensor]:
    """``count`` medoids, and a ``(count, bags)`` mask of each one's row.

    A row holds the medoid's K nearest bags, K being twice the mean cluster, and also its own cluster,
    so that every bag is in some row.
    """
    count = min(count, len(bags))
    sample = Draws(seed, bags.device).subset(len(bags), max(_SAMPLE, 4 * count))
    some = bags[sample]
    medoids = sample[_k_medoids(average_hausdorff(some, some, memory_budget=memory_budget), count)]
    to_bags = average_hausdorff(bags[medoids], bags, memory_budget=memory_budget)
    nearest = to_bags.topk(min(len(bags), 2 * len(bags) // count), largest=False).indices
    rows = torch.zeros_like(to_bags, dtype=torch.bool).scatter_(1, nearest, True)
    return medoids, rows.scatter_(0, to_bags.argmin(0, keepdim=True), True)


def _k_medoids(between: Tensor, count: int, rounds: int = 5) -> Tensor:
    """Start from the first bags; move each medoid to the member closest to the rest of its cluster."""
    medoids = torch.arange(count, device=between.device)
    for _ in range(rounds):
        member = torch.zeros_like(between[:count]).scatter_(0, between[medoids].argmin(0, keepdim=True), 1.0)
        cost = (member @ between).masked_fill_(member == 0, torch.inf)
        medoids = torch.where(member.any(1), cost.argmin(1), medoids)
    return medoids


def search_locality(
    queries: Bags, bags: Bags, medoids: Tensor, rows: Tensor, probes: int, memory_budget: int | None
) -> Tensor:
    """``(queries, bags)`` distances within the rows of each query's nearest medoids; infinite elsewhere.

    All queries that probe a row are compared with it together, as one dense tile.
    """
    probed = average_hausdorff(queries, bags[medoids], memory_budget=memory_budget).topk(
        min(probes, len(medoids)), largest=False
    )
    plan, members = np.array(probed.indices.tolist()), rows.cpu().numpy()
    found = probed.values.new_full((len(queries), len(bags)), torch.inf)
    for row in np.unique(plan):
        asking, inside = np.flatnonzero((plan == row).any(1)), np.flatnonzero(members[row])
        cells = torch.as_tensor(asking[:, None] * len(bags) + inside, device=found.device)
        found.view(-1)[cells] = average_hausdorff(queries[asking], bags[inside], memory_budget=memory_budget)
    return found
