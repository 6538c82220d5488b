"""Distances from many instances to a few points, without a copy of the instances."""

import torch
from torch import Tensor


def centred_squared_distance(x: Tensor, points: Tensor) -> Tensor:
    """``(n, M)`` between rows that lie around the origin, as scaled instances do. Elsewhere it cancels."""
    squared = torch.addmm(points.square().sum(1), x, points.T, alpha=-2)
    return squared.add_(torch.linalg.vector_norm(x, dim=1, keepdim=True).square()).clamp_min(0)
