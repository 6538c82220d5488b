"""Masks by fixed rules, for a model that has no `MaskModel`.

Those are the models of formats 1 and 2, whose masks must never change, and models with a user's own learner.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from torchmil.bags.layouts import RegionMap, enlarge
from torchmil.features.glass import glass
from torchmil.features.region_features import RegionFeatures
from torchmil.io.images.reading import Picture
from torchmil.localization.labelling import best_terms
from torchmil.localization.picture_map import MOST_PIXELS, PictureMap
from torchmil.localization.refining import weigh_by_colour
from torchmil.localization.region_model import RegionModel
from torchmil.runtime import full_precision, spans
from torchmil.segmentation.base import bounded_size
from torchmil.segmentation.ncut import NCut
from torchmil.segmentation.nodes import find_nodes

_COARSE_PIXELS = 2**14  # the guided filter's coefficients are found at about this size
_OUTSCORED = 0.3  # with a backbone, a pixel gets no term below this share of its best among all terms
_OF_TOP_REGION = 0.5  # without a vote, a region needs this share of a term's best score to have any term
_SMOOTHING_REACH = 2.0
_TEXTURE_STEPS, _BACKBONE_STEPS = 2, 8  # of smoothing; a backbone holds it within objects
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


class Localizer(PictureMap):
    """Gives a pixel the best of the image's terms there, by its regions' scores.

    It gets none if it is bare glass, if it lies in a region unlike any in training, or if by a backbone a
    term that the image lacks fits it far better.

    Args:
        vote: if given, it scores superpixels, which then stand in for the regions.
        glass_counts: whether bare glass may have a term.
    """

    def __init__(
        self,
        layout: RegionMap,
        region_scores: np.ndarray,
        earned: list[int],
        picture: Picture | None = None,
        original: Any = None,
        vote: Vote | None = None,
        glass_counts: bool = False,
    ) -> None:
        super().__init__(layout, region_scores, earned, picture, original)
        self.vote = vote
        self.glass_counts = glass_counts

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the vote's scores, without the networks that made them."""
        return super().__getstate__() | {"_pieces": self._pieces, "vote": None}

    @cached_property
    def _pieces(self) -> tuple[Tensor, Tensor]:
        """A map of pieces, and their scores, with a last column for having any of the image's terms."""
        if self.vote is not None and self.picture is not None:
            ids, scores, colour = self.vote(self.picture.pixels(), self.region_scores.shape[1])
            ours = scores[:, self.earned]
            any_term = scores[:, -1:]
            fits = (ours >= _OUTSCORED * bool(self.vote.cells) * scores[:, :-1].amax(1, keepdim=True)).any(1)
            rivals = torch.cat([F.normalize(ours, p=1) * any_term, 1 - any_term], 1)
            beliefs = weigh_by_colour(rivals, colour)
            scores[:, self.earned] = beliefs[:, :-1] * ours.sum(1, keepdim=True) / any_term.clamp_min(1e-6)
            scores[:, -1] = without_halo(1 - beliefs[:, -1], colour) * fits
            return ids, scores
        scores = torch.tensor(self.region_scores, dtype=torch.float32, device="cpu")
        ours = scores[:, self.earned]
        any_term = ((ours >= _OF_TOP_REGION * ours.amax(0)) & (ours > 0)).any(1, keepdim=True)
        return self.layout.ids.long(), torch.cat([scores, any_term], 1)

    def _maps(self, columns: list[int], height: int, width: int) -> Iterator[Tensor]:
        """Each column's ``(height, width)`` map. He et al.'s guided filter moves its borders to the edges."""
        ids, scores = self._pieces
        guide = None if self.picture is None else self._guide(self.picture.pixels(), height, width)
        ids = enlarge(ids, height, width)
        tissue = 1 if guide is None or self.glass_counts else ~_without_specks(glass(guide))[0]
        for span in spans(len(columns), MOST_PIXELS // (3 * height * width)):
            maps = scores[:, columns[span]].T[:, ids]
            yield from maps if guide is None else _guided(guide, maps[None])[0] * tissue

    @full_precision
    def term_map(self, column: int, height: int, width: int) -> np.ndarray:
        """``(height, width)`` float32 in 0..1."""
        (found,) = self._maps([column], *bounded_size(height, width, MOST_PIXELS))
        return enlarge(found, height, width).numpy()

    @full_precision
    def mask(self, height: int, width: int) -> np.ndarray:
        """``(height, width)`` int16: a term's column, or -1 for none."""
        if not self.earned:
            return np.full((height, width), -1, dtype=np.int16)
        maps = self._maps([-1, *self.earned], *bounded_size(height, width, MOST_PIXELS))
        floor = np.where(next(maps).numpy() >= 0.5, np.float32(-1), np.float32("inf"))
        labels = best_terms(zip(self.earned, map(Tensor.numpy, maps)), floor)
        return enlarge(torch.from_numpy(labels), height, width).numpy()


def _guided(guide: Tensor, maps: Tensor) -> Tensor:
    """Move the borders in ``(1, K, H, W)`` maps to a picture's edges, in colour."""
    from kornia.filters import guided_blur

    height, width = guide.shape[2:]
    step = max(1, round(math.sqrt(height * width / _COARSE_PIXELS)))
    guide, maps = (F.pad(x, (0, -width % step, 0, -height % step), mode="replicate") for x in (guide, maps))
    smooth = guided_blur(guide, maps, 4 * step + 1, 1e-3, border_type="replicate", subsample=step)
    return smooth[..., :height, :width].clamp(0, 1)


def without_halo(any_term: Tensor, colour: Tensor) -> Tensor:
    """``(N,)`` beliefs, less those in superpixels of just the colour that most of the bare background has.

    The background beside a lesion is found only in images with the term, so it is learned as the term too.
    This applies only where much of what was found has a colour of its own.
    """
    found, likeness = any_term >= 0.5, (torch.cdist(colour, colour) / -_SAME_COLOUR).exp()
    background = likeness @ (~found).float() / likeness.sum(1)
    distinct = (found & (background < 0.02)).sum() > 0.3 * found.sum()
    return torch.where(distinct & (background > 0.4), any_term * (1 - background) / 2, any_term)


def _without_specks(marks: Tensor) -> Tensor:
    """Keep the ``(B, H, W)`` marks that are the majority around them: a white speck in tissue is tissue."""
    if not marks.any():
        return marks
    side = 2 * max(2, min(marks.shape[1:]) // 100) + 1
    shares = marks[:, None].float()
    for window in ((side, 1), (1, side)):
        shares = F.avg_pool2d(shares, window, 1, (window[0] // 2, window[1] // 2), count_include_pad=False)
    return shares[:, 0] > 0.6
