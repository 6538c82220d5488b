"""Scores for an image's superpixels, from cuts into fewer and more regions than the model's own."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchmil.bags.layouts import enlarge
from torchmil.features.region_features import RegionFeatures
from torchmil.localization.region_model import RegionModel
from torchmil.runtime import full_precision
from torchmil.segmentation.ncut import NCut
from torchmil.segmentation.nodes import find_nodes

_SMOOTHING_REACH, _SMOOTHING_STEPS = 2.0, 2


@dataclass(frozen=True)
class Vote:
    """Scores one image's superpixels. ``cells`` are its networks' maps, so that none runs again."""

    cut: NCut
    features: RegionFeatures
    model: RegionModel
    cells: dict[str, Tensor]

    @full_precision
    @torch.no_grad()
    def __call__(self, pixels: Tensor, terms: int) -> tuple[Tensor, Tensor]:
        """The ``(h, w)`` superpixels of a ``(3, H, W)`` image, and their ``(N, terms + 1)`` scores.

        The last column is how surely a superpixel has any term at all.
        """
        device, count = self.model.centre.device, self.cut.regions
        images, cells = (
            pixels[None].to(device),
            {name: each[None].to(device, torch.float32) for name, each in self.cells.items()},
        )
        nodes, first = (
            find_nodes(images, self.cut.superpixels, self.cut.compactness),
            next(iter(cells.values()), None),
        )
        cuts = self.cut.cut_nodes(
            nodes, self.cut.graph(nodes, first, self.cut.reach), [max(1, count // 2), count, 2 * count]
        )
        regions = enlarge(torch.cat([nodes.paint(cut) for cut in cuts]), *images.shape[2:])
        thrice = {name: each.expand(3, -1, -1, -1) for name, each in cells.items()}
        bags = self.model.scaled(self.features(images.expand(3, -1, -1, -1), regions, thrice))
        shares = self.model.shares(bags)[:, :terms] * self.model.familiar(bags)
        by_cut = bags.split(torch.cat([shares, shares.sum(1, keepdim=True)], 1))
        scores = torch.stack([part[cut[0]] for part, cut in zip(by_cut, cuts)]).mean(0)
        weights = self.cut.graph(nodes, first, _SMOOTHING_REACH)[0]
        for _ in range(_SMOOTHING_STEPS):
            scores = weights @ scores / weights.sum(1, keepdim=True)
        return nodes.partition.ids[0].cpu(), scores.cpu()
