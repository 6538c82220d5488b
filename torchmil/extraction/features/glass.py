"""Bare glass in a stained section: lumina, gaps, and the slide around the tissue."""

import torch
from torch import Tensor

from torchmil.kernels.color import unit_rgb
from torchmil.kernels.regions import Partition

_SAMPLES = 32  # along the shorter side
_MOSTLY = 0.8
GLASS_WEIGHT = 1e-7  # not zero, so that the regions of a blank image keep their proportions


def glass(images: Tensor) -> Tensor:
    """``(B, H, W)`` booleans: the nearly white pixels of ``(B, 3, H, W)`` images that look stained."""
    white, stained = white_and_stained(images)
    return white & stained


def white_and_stained(images: Tensor) -> tuple[Tensor, Tensor]:
    """``(B, H, W)`` booleans for the nearly white pixels, and ``(B, 1, 1)`` for the stained images.

    H&E and PAS absorb green most, so an image counts as stained if nearly all its other pixels are pink or
    purple, or if it has no others. White in a photograph is therefore not glass.
    """
    rgb = unit_rgb(images)
    red, green, blue = rgb.unbind(1)
    low, high = rgb.amin(1), rgb.amax(1)
    white = (low > 0.8) & (high - low < 0.06)
    stained = (green <= low + 0.01) & ((red + blue).sub_(green, alpha=2) > 0.04)
    others = ~white
    return white, (stained & others).sum((1, 2), keepdim=True) >= 0.9 * others.sum((1, 2), keepdim=True)


def content_shares(images: Tensor, regions: Partition) -> Tensor:
    """``(B, count, 1)``: the share of each region that is not glass, or next to none if it is mostly so."""
    step = max(1, min(regions.height, regions.width) // _SAMPLES)
    marks = glass(images.detach()[..., ::step, ::step]).flatten(1).float()
    owners = regions.ids[:, ::step, ::step].flatten(1)
    empty = marks.new_zeros(regions.batch, regions.count)
    share = empty.scatter_add(1, owners, marks) / empty.scatter_add(
        1, owners, torch.ones_like(marks)
    ).clamp_min(1)
    return torch.where(share > _MOSTLY, GLASS_WEIGHT, 1 - share)[..., None]
