"""Steps that fit a picture's scores to its own colours, features and edges."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

from torchmil.localization.mask_model import resized

_COLOUR_SCALE = 6.0  # in LUV
_COLOUR_POWER = 0.7
_COLOUR_STEPS = 3
_SAME_COLOUR = 12.0  # in LUV
_CLEAR = 0.3
_WHITE = 88.0  # lightness
_NECK = 3  # places: none does not spread through narrower glass
_LEAST_NONE = 0.1  # of a stretch of glass
_TEMPERATURE = 0.1  # of the cosine between two cells' features
_SMOOTHING_STEPS = 5
_COARSE_PIXELS = 4096  # at which the guided filter finds its coefficients
_FLAT = 1e-3  # a variance of the grey below this is no edge


def weigh_by_colour(scores: Tensor, colour: Tensor, stride: int = 1) -> Tensor:
    """Rival ``(N, K)`` scores, each times how typical the place's colour is of that rival in this image.

    Places along a border share the texture of both sides, and their colour tells which they belong to.
    What is typical is judged from every ``stride``-th place.
    """
    likeness = torch.cdist(colour, colour[::stride]).div_(-_COLOUR_SCALE).exp_().add_(1e-4)
    prior = scores.clamp_min(1e-9)
    prior /= prior.sum(1, keepdim=True)
    beliefs = prior
    for _ in range(_COLOUR_STEPS):
        sample = beliefs[::stride]
        typical = (likeness @ sample + 1e-3) / (sample.sum(0) + 1)
        beliefs = prior * typical**_COLOUR_POWER
        beliefs /= beliefs.sum(1, keepdim=True)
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


def bare_stretches(none: np.ndarray, glass: np.ndarray) -> np.ndarray:
    """Of ``(h, w)`` places of glass: each stretch that reaches the picture's edge and is partly ``none``.

    From close by, the glass beside a section looks like a lumen, so the head is sure only of its middle.
    """
    stretches, _ = ndimage.label(ndimage.binary_opening(glass, np.ones((_NECK, _NECK))))
    at_edge = np.unique(np.concatenate([stretches[[0, -1]], stretches[:, [0, -1]]], axis=None))
    at_edge = at_edge[at_edge > 0]
    bare = at_edge[ndimage.mean(none, stretches, at_edge) > _LEAST_NONE]
    return np.isin(stretches, bare)


def smooth_by_features(scores: Tensor, maps: Tensor) -> Tensor:
    """``(K, h, w)`` scores, averaged among the cells whose ``(C, h, w)`` features are alike."""
    cells = F.normalize(maps.flatten(1), dim=0)
    weights = (cells.T @ cells / _TEMPERATURE).softmax(0)
    smooth = scores.flatten(1)
    for _ in range(_SMOOTHING_STEPS):
        smooth = smooth @ weights
    return smooth.view_as(scores)


def follow_edges(grey: Tensor, scores: Tensor) -> Tensor:
    """Coarse ``(K, h, w)`` scores at the size of a ``(H, W)`` picture, with their borders at its edges.

    This is He and Sun's fast guided filter: around each place, a score is a linear function of the grey.
    """
    step = max(1, round(math.sqrt(grey.numel() / _COARSE_PIXELS)))
    coarse = [-(-side // step) for side in grey.shape]
    guide = F.interpolate(grey[None, None], coarse, mode="nearest-exact")[0]
    scores = resized(scores, *coarse)
    mean_grey = _local_mean(guide)
    mean_scores = _local_mean(scores)
    variance = _local_mean(guide * guide) - mean_grey * mean_grey
    slope = (_local_mean(guide * scores) - mean_grey * mean_scores) / (variance + _FLAT)
    offset = mean_scores - slope * mean_grey
    slope, offset = (resized(_local_mean(planes), *grey.shape) for planes in (slope, offset))
    return offset.addcmul_(slope, grey).clamp_(0, 1)


def _local_mean(planes: Tensor) -> Tensor:
    """``(K, h, w)`` means over 5 x 5 places."""
    padded = F.pad(planes, (2, 2, 2, 2), mode="replicate")
    return padded.unfold(1, 5, 1).sum(3).unfold(2, 5, 1).sum(3) / 25
