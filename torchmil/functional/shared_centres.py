"""Cluster centres that a shared model may hold, because each averages the rows of several patients."""

import numpy as np
import torch
from torch import Tensor

from torchmil.functional.kmeans import kmeans
from torchmil.kernels.tiles import squared_distance
from torchmil.runtime import full_precision, upload

FEWEST_OWNERS = 4


def owners_of(bags: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """Whom each of some bags belongs to: its group, or itself if the groups are too few to average."""
    return bags if groups is None or len(np.unique(groups)) < FEWEST_OWNERS else groups[bags]


@full_precision
@torch.no_grad()
def shared_centres(points: Tensor, owners: np.ndarray, count: int, seed: int) -> Tensor:
    """Up to ``count`` k-means centres of ``(N, D)`` points, none of which gives away a point or an owner.

    A centre is a mean over at least four owners, who count alike. A cluster of fewer takes in the nearest
    point of the nearest others. Far points count less, so that no outlier shows through.

    >>> points = torch.tensor([[0.0], [1.0], [2.0], [3.0], [10.0], [11.0], [12.0], [13.0]])
    >>> shared_centres(points, np.arange(8), 2, seed=0).flatten().round().sort().values.tolist()
    [2.0, 11.0]
    """
    names, numbers = np.unique(owners, return_inverse=True)
    numbers = numbers if len(names) >= FEWEST_OWNERS else np.arange(len(points))
    owner = upload(numbers, points.device)
    count = min(count, max(2, len(points) // FEWEST_OWNERS))
    centres = kmeans(points, count, iterations=5, seed=seed)
    origin = points.mean(0)
    distances = squared_distance(centres - origin, points - origin)
    by_owner = distances.new_full((len(centres), int(numbers.max()) + 1), torch.inf)
    by_owner.scatter_reduce_(1, owner.expand_as(distances), distances, "amin")
    reach = by_owner.topk(min(FEWEST_OWNERS, by_owner.shape[1]), largest=False).values[:, -1:]
    taken_in = (distances <= reach) & (distances == by_owner[:, owner])
    members = (taken_in | (distances == distances.amin(0))).to(points.dtype)
    points_of_owner = torch.zeros_like(by_owner).index_add_(1, owner, members)[:, owner]
    lengths = (points - origin).norm(dim=1)
    weights = members / points_of_owner.clamp_min(1) / lengths.clamp_min(lengths.median() + 1e-12)
    return weights / weights.sum(1, keepdim=True) @ points
