"""Make regions connected, on any graph given as ``(B, N, K)`` lists of neighbours."""

import torch
from torch import Tensor

from torchmil.segmentation.superpixels import Grid


def _at(values: Tensor, neighbours: Tensor) -> Tensor:
    return values.gather(1, neighbours.flatten(1)).view_as(neighbours)


def pixel_neighbours(batch: int, height: int, width: int, device: torch.device) -> Tensor:
    """``(B, H W, 4)``; at the border a pixel stands in for the missing neighbour."""
    return Grid(height, width, 1).window(1, device)[0][:, 1::2].expand(batch, -1, -1).contiguous()


def components(labels: Tensor, neighbours: Tensor) -> Tensor:
    """``(B, N)``: the lowest node of each node's connected piece of equal labels."""
    parent = torch.arange(labels.shape[1], device=labels.device).expand_as(labels)
    links = torch.where(_at(labels, neighbours) == labels[..., None], neighbours, parent[..., None])
    while True:
        for _ in range(6):  # nearly always enough, so that one test is all that the host reads
            before = parent
            lowest = _at(parent.float(), links).amin(-1).long()  # float minima vectorise
            parent = torch.minimum(parent.scatter_reduce(1, parent, lowest, "amin"), lowest)
            for _ in range(3):
                parent = parent.gather(1, parent)
        if (parent == before).all():
            return parent


def keep_largest(labels: Tensor, neighbours: Tensor, contrast: Tensor, area: Tensor, count: int) -> Tensor:
    """Keep the ``count`` largest connected pieces, numbered by size, and join the rest to them.

    A stray piece goes whole to the kept region across its border of lowest ``contrast (B, N, K)``.
    """
    piece = components(labels, neighbours)
    count = min(count, labels.shape[1])
    sizes, roots = torch.zeros_like(area).scatter_add_(1, piece, area).sort(descending=True, stable=True)
    ranks = torch.arange(count, device=labels.device)
    region = torch.full_like(piece, -1).scatter_(
        1, roots[:, :count], torch.where(sizes[:, :count] > 0, ranks, -1)
    )
    region = region.gather(1, piece).double()
    # An offer is contrast x count + region, so the lowest offer names its own region.
    price = (contrast * 64).round().double() * count
    never = 2.0**50
    while True:
        for _ in range(3):
            before = region
            offers = _at(region.masked_fill(region < 0, never), neighbours).add_(price).amin(-1)
            best = torch.full_like(offers, never).scatter_reduce_(1, piece, offers, "amin").gather(1, piece)
            region = torch.where((region < 0) & (best < never), best % count, region)
        if ((region >= 0).all(1) | (region == before).all(1)).all():
            return region.clamp_min(0).long()
