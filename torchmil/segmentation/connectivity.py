"""Make regions connected, on any graph given as ``(B, N, K)`` lists of neighbours."""

import torch
from torch import Tensor

from torchmil.kernels.connectivity import components, join_strays
from torchmil.kernels.superpixels import Grid


def pixel_neighbours(batch: int, height: int, width: int, device: torch.device) -> Tensor:
    """``(B, H W, 4)``; at the border a pixel stands in for the missing neighbour."""
    return Grid(height, width, 1).window(1, device)[0][:, 1::2].expand(batch, -1, -1).contiguous()


def keep_largest(labels: Tensor, neighbours: Tensor, contrast: Tensor, pixels: Tensor, count: int) -> Tensor:
    """Keep the ``count`` largest connected pieces, numbered by size, and join the rest to them.

    A stray piece goes whole to the kept region across its border of lowest ``contrast (B, N, K)``.
    ``pixels (B, N)`` are whole numbers, which add up alike in any order.
    """
    piece = components(labels, neighbours)
    count = min(count, labels.shape[1])
    sizes, roots = torch.zeros_like(pixels).scatter_add_(1, piece, pixels).sort(descending=True, stable=True)
    ranks = torch.where(sizes[:, :count] > 0, torch.arange(count, device=labels.device), -1)
    region = torch.full_like(piece, -1).scatter_(1, roots[:, :count], ranks).gather(1, piece)
    return join_strays(region, piece, neighbours, (contrast * 64).round(), count).clamp_min(0)
