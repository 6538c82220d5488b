"""Steps that fit a picture's scores to its own colours, features and edges."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

_COLOUR_SCALE = 6.0  # in LUV
_COLOUR_POWER = 0.7
_COLOUR_STEPS = 3
_SAME_COLOUR = 12.0  # in LUV
_CLEAR = 0.3
_WHITE = 88.0  # lightness
_TEMPERATURE = 0.1  # of the cosine between two cells' features
_SMOOTHING_STEPS = 2


def weigh_by_colour(scores: Tensor, colour: Tensor, stride: int = 1) -> Tensor:
    """Rival ``(N, K)`` scores, each times how typical the place's colour is of that rival in this image.

    Places along a border share the texture of both sides, and their colour tells which they belong to.
    What is typical is judged from every ``stride``-th place.
    """
    likeness = (torch.cdist(colour, colour[::stride]) / -_COLOUR_SCALE).exp() + 1e-4
    prior = F.normalize(scores.clamp_min(1e-9), p=1)
    beliefs = prior
    for _ in range(_COLOUR_STEPS):
        sample = beliefs[::stride]
        typical = (likeness @ sample + 1e-3) / (sample.sum(0) + 1)
        beliefs = F.normalize(prior * typical**_COLOUR_POWER, p=1)
    return beliefs


def in_halo(found: Tensor, colour: Tensor) -> Tensor:
    """``(N,)`` booleans: the places around a clear lesion that have the very colour of a plain background.

    The background beside a lesion occurs only in images with the term, so it may be learned as the term too.
    A lesion is clear if much of what was ``found`` has another colour. White may be a lumen, and is left.
    """
    background = colour[~found & (colour[:, 0] < _WHITE)]
    if len(background) == 0:
        return torch.zeros_like(found)
    usual = background.median(0).values
    plain = (background - usual).norm(dim=1).median() < _SAME_COLOUR / 2
    distances = (colour - usual).norm(dim=1)
    clear = (found & (distances > 2 * _SAME_COLOUR)).sum() > _CLEAR * found.sum()
    return found & (distances < _SAME_COLOUR) & plain & clear


def smooth_by_features(scores: Tensor, maps: Tensor) -> Tensor:
    """``(K, h, w)`` scores, averaged among the cells whose ``(C, h, w)`` features are alike."""
    cells = F.normalize(maps.flatten(1), dim=0)
    weights = (cells.T @ cells / _TEMPERATURE).softmax(0)
    smooth = scores.flatten(1)
    for _ in range(_SMOOTHING_STEPS):
        smooth = smooth @ weights
    return smooth.view_as(scores)


def follow_edges(guide: Tensor, maps: Tensor, coarse_pixels: int) -> Tensor:
    """Move the borders in ``(1, K, H, W)`` maps to a picture's edges, by He et al.'s guided filter.

    The filter's coefficients are found on about ``coarse_pixels``.
    """
    from kornia.filters import guided_blur

    height, width = guide.shape[2:]
    step = max(1, round(math.sqrt(height * width / coarse_pixels)))
    guide, maps = (F.pad(x, (0, -width % step, 0, -height % step), mode="replicate") for x in (guide, maps))
    smooth = guided_blur(guide, maps, 4 * step + 1, 1e-3, border_type="replicate", subsample=step)
    return smooth[..., :height, :width].clamp(0, 1)
