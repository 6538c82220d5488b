"""Scores for an image's superpixels, from cuts into fewer and more regions than the model's own."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from torchmil.bags.layouts import enlarge
from torchmil.features.region_features import RegionFeatures
from torchmil.localization.region_model import RegionModel
from torchmil.runtime import full_precision
from torchmil.segmentation.ncut import NCut
from torchmil.segmentation.nodes import find_nodes

_SMOOTHING_REACH = 2.0
_TEXTURE_STEPS, _BACKBONE_STEPS = 2, 8  # of smoothing; a backbone holds it within objects
_COLOUR_SCALE, _COLOUR_POWER, _COLOUR_STEPS = 6.0, 0.7, 3
_SAME_COLOUR = 1.5  # in LUV: about the least difference that can be seen


@dataclass(frozen=True)
class Vote:
    """Scores one image's superpixels. ``cells`` are its networks' maps, so that none runs again."""

    cut: NCut
    features: RegionFeatures
    model: RegionModel
    cells: dict[str, Tensor]

    @full_precision
    @torch.no_grad()
    def __call__(self, pixels: Tensor, terms: int) -> tuple[Tensor, Tensor, Tensor]:
        """The ``(h, w)`` superpixels of a ``(3, H, W)`` image, their ``(N, terms + 1)`` scores and colours.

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
        weights = F.normalize(self.cut.graph(nodes, first, _SMOOTHING_REACH)[0], p=1, eps=1e-30)
        for _ in range(_BACKBONE_STEPS if cells else _TEXTURE_STEPS):
            scores = weights @ scores
        return nodes.partition.ids[0].cpu(), scores.cpu(), nodes.colour[0].cpu()


def weigh_by_colour(scores: Tensor, colour: Tensor) -> Tensor:
    """Rival ``(N, K)`` scores, each times how typical the superpixel's colour is of that rival in this image.

    Regions along a border share the texture of both sides, and their colour tells which they belong to.
    """
    likeness = (torch.cdist(colour, colour) / -_COLOUR_SCALE).exp() + 1e-4
    beliefs = prior = F.normalize(scores.clamp_min(1e-9), p=1)
    for _ in range(_COLOUR_STEPS):
        beliefs = F.normalize(
            prior * ((likeness @ beliefs + 1e-3) / (beliefs.sum(0) + 1)) ** _COLOUR_POWER, p=1
        )
    return beliefs


def without_halo(any_term: Tensor, colour: Tensor) -> Tensor:
    """``(N,)`` beliefs, less those in superpixels of just the colour that most of the bare background has.

    The background beside a lesion is found only in images with the term, so it is learned as the term too.
    This applies only where much of what was found has a colour of its own.
    """
    found, likeness = any_term >= 0.5, (torch.cdist(colour, colour) / -_SAME_COLOUR).exp()
    background = likeness @ (~found).float() / likeness.sum(1)
    distinct = (found & (background < 0.02)).sum() > 0.3 * found.sum()
    return torch.where(distinct & (background > 0.4), any_term * (1 - background) / 2, any_term)
