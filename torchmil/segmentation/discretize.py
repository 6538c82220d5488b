"""From eigenvectors to labels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchmil.kernels.small_matrices import nearest_rotation


def discretize(vectors: Tensor, rounds: int = 4, exact_ties: bool = True) -> Tensor:
    """``(B, p, N)`` eigenvectors to ``(B, N)`` labels, by Yu and Shi's rotation.

    Column-pivoted QR picks p nodes whose embeddings are nearly orthogonal, to start from. Each round
    then rotates the embedding as close to the current labels as it can go, and labels it again.

    Nodes of well separated regions are all orthogonal to within float32's rounding, which varies with the
    batch. With ``exact_ties``, the pivots are chosen in float64, so that rounding does not choose them.
    """
    points = F.normalize(vectors, dim=1, eps=1e-30)
    target = _pivots(F.normalize(points.double(), dim=1)).to(points.dtype) if exact_ties else _pivots(points)
    for _ in range(rounds):
        scores = nearest_rotation(target) @ points
        target = scores.ge_(scores.amax(1, keepdim=True)) @ points.mT
    return (nearest_rotation(target) @ points).mT.argmax(-1)


def _pivots(points: Tensor) -> Tensor:
    """``(B, p, p)``: the columns that Gram-Schmidt with pivoting takes, as rows."""
    size = points.shape[1]
    # All columns have length one, so rounding would pick the first; take the most typical instead.
    strength = (points.mean(2)[:, None] @ points)[:, 0]
    rest, chosen = points, []
    for _ in range(size):
        pivot = strength.argmax(1).view(-1, 1, 1).expand(-1, size, 1)
        chosen.append(pivot)
        direction = F.normalize(rest.gather(2, pivot), dim=1)
        rest = torch.baddbmm(rest, direction, direction.mT @ rest, alpha=-1)
        strength = rest.square().sum(1)
    return points.gather(2, torch.cat(chosen, 2)).mT
