"""Connected pieces of a graph that is given as ``(B, N, K)`` lists of neighbours, each link both ways."""

import torch
from torch import Tensor

from torchmil.kernels.dispatch import kernel

NO_OFFER = 2**50


def _at(values: Tensor, neighbours: Tensor) -> Tensor:
    return values.gather(1, neighbours.flatten(1)).view_as(neighbours)


@kernel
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


@kernel
def join_strays(region: Tensor, piece: Tensor, neighbours: Tensor, price: Tensor, count: int) -> Tensor:
    """Give each piece whose ``region (B, N)`` is -1 to the region across its cheapest link, in rounds.

    ``price (B, N, K)`` holds whole numbers, and regions are numbered below ``count``. A piece that no
    region can reach stays -1.
    """
    # An offer is price x count + region, so the lowest offer names its own region.
    region, price = region.double(), price.double() * count
    while True:
        for _ in range(3):
            before = region
            offers = _at(region.masked_fill(region < 0, NO_OFFER), neighbours).add_(price).amin(-1)
            best = (
                torch.full_like(offers, NO_OFFER).scatter_reduce_(1, piece, offers, "amin").gather(1, piece)
            )
            region = torch.where((region < 0) & (best < NO_OFFER), best % count, region)
        if ((region >= 0).all(1) | (region == before).all(1)).all():
            return region.long()
