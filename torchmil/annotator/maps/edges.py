"""Fit a picture's scores to its own edges."""

import math
import warnings
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from torchmil.annotator.maps.cells import resized
from torchmil.extraction.segmentation.base import bounded_size
from torchmil.kernels.color import rgb_to_luv

_REACH = 2  # places to each side, that the graph links
_TOLERANCE = 3.0  # times the picture's usual squared difference of colour, at which a link is weak
_STEPS = 30
_RESTART = 0.04
_LEVELS = torch.linspace(0.15, 0.65, 8, device="cpu", dtype=torch.float32)  # of the peak, where a cut may be
_FEATURE_TEMPERATURE = 0.1
_FEATURE_STEPS = 5
_MOST_SMOOTHED = 1200  # cells, since each is compared with every other
_SAME_COLOUR = 12.0  # in LUV
_CLEAR = 0.3
_WHITE = 88.0  # lightness
_COLOUR_SAMPLES = 128
_COLOUR_POWER = 0.7
_COLOUR_SCALE = 6.0  # in LUV
_COARSE_PIXELS = 4096  # at which the guided filter finds its coefficients
_FLAT = 1e-3  # a variance of the grey below this is no edge


class WalkGraph:
    """Links each place of a ``(3, h, w)`` picture in 0..255 to those nearby, by how alike they look."""

    def __init__(self, pixels: Tensor) -> None:
        self.shape = pixels.shape[1:]
        self.neighbours = _neighbours(*self.shape)
        padded = F.pad(pixels, (_REACH,) * 4, mode="replicate")
        around = padded.unfold(1, 2 * _REACH + 1, 1).unfold(2, 2 * _REACH + 1, 1)
        squared = (around - pixels[..., None, None]).square_().sum(0).reshape(self.neighbours.shape)
        self.distances = squared / squared.flatten()[::31].median().clamp_min(3)

    def walk(self, scores: Tensor) -> Tensor:
        """``(K, h, w)`` scores, spread by a random walk with restarts. It does not cross a strong edge."""
        weights = self.distances.div(-_TOLERANCE).clamp_min_(-30).exp_()
        weights *= (1 - _RESTART) / weights.sum(1, keepdim=True)
        count, degree = weights.shape
        starts = torch.arange(0, (count + 1) * degree, degree, dtype=torch.int32, device="cpu")
        with warnings.catch_warnings(action="ignore"):  # torch calls its sparse matrices a beta
            steps = torch.sparse_csr_tensor(
                starts, self.neighbours.flatten(), weights.flatten(), device="cpu"
            )
        first = spread = scores.flatten(1).T.contiguous()
        for _ in range(_STEPS):
            spread = torch.addmm(first, steps, spread, beta=_RESTART)
        return spread.T.reshape(scores.shape)

    def best_cut(self, scores: Tensor) -> Tensor:
        """The level of ``(h, w)`` scores whose contour cuts the weakest links, and so follows an edge."""
        levels = _LEVELS * scores.max()
        count = len(levels) + 1
        ranks = torch.bucketize(scores.flatten(), levels)
        near = ranks.nonzero()[:, 0]
        pairs = (ranks[near, None] * count + ranks[self.neighbours[near]]).flatten()
        links = pairs.bincount(minlength=count**2).view(count, count)
        weights = pairs.bincount(self.distances[near].flatten().neg().exp(), count**2).view(count, count)
        # The links from above each level to below it.
        links, weights = (each.cumsum(1).tril(-1).sum(0)[:-1] for each in (links, weights))
        return levels[(weights / links).nan_to_num(2).argmin()]


@lru_cache(16)
def _neighbours(height: int, width: int) -> Tensor:
    places = torch.arange(height * width, device="cpu", dtype=torch.float32).view(1, 1, height, width)
    return F.unfold(F.pad(places, (_REACH,) * 4, mode="replicate"), 2 * _REACH + 1)[0].T.int().contiguous()


def smooth_by_features(scores: Tensor, cells: Tensor) -> Tensor:
    """``(K, h, w)`` scores, averaged among those of a picture's ``(C, h', w')`` cells that are alike."""
    features = resized(cells, *bounded_size(cells.shape[1], cells.shape[2], _MOST_SMOOTHED))
    places = F.normalize(features.flatten(1), dim=0)
    weights = (places.T @ places / _FEATURE_TEMPERATURE).softmax(0)
    smooth = resized(scores, *features.shape[1:]).flatten(1)
    for _ in range(_FEATURE_STEPS):
        smooth = smooth @ weights
    return resized(smooth.unflatten(1, features.shape[1:]), *scores.shape[1:])


def halo(found: Tensor, pixels: Tensor) -> Tensor:
    """``(h, w)`` booleans: the places around a clear lesion that have the very colour of a plain background.

    A lesion is clear if much of what was ``found`` has another colour. White may be a lumen, and is left.
    """
    colours = rgb_to_luv(pixels[None] / 255)[0].movedim(0, -1)
    background = colours[~found & (colours[..., 0] < _WHITE)][::3]
    if len(background) == 0:
        return torch.zeros_like(found)
    usual = background.median(0).values
    plain = (background - usual).norm(dim=1).median() < _SAME_COLOUR / 2
    distances = (colours - usual).norm(dim=-1)
    clear = (found & (distances > 2 * _SAME_COLOUR)).sum() > _CLEAR * found.sum()
    return found & (distances < _SAME_COLOUR) & plain & clear


def weigh_by_colour(rivals: Tensor, pixels: Tensor) -> Tensor:
    """``(K, h, w)`` shares, each times how typical the place's colour is of that rival in this picture.

    Places along a border share the texture of both sides, and their colour tells which they belong to.
    """
    colours = rgb_to_luv(pixels[None] / 255)[0].flatten(1)
    stride = colours.shape[1] // _COLOUR_SAMPLES | 1  # odd, so that the sample keeps to no columns
    norms = colours.square().sum(0)
    squared = torch.addmm(norms, colours[:, ::stride].T, colours, alpha=-2).add_(norms[::stride, None])
    likeness = squared.clamp_min_(1e-6).sqrt_().div_(-_COLOUR_SCALE).exp_().add_(1e-4)
    prior = rivals.flatten(1).clamp_min(1e-9)
    beliefs = prior[:, ::stride]
    for places in (np.s_[::stride], np.s_[::stride], np.s_[:]):  # the sample settles first
        typical = (beliefs @ likeness[:, places] + 1e-3) / (beliefs.sum(1, keepdim=True) + 1)
        beliefs = typical.log_().mul_(_COLOUR_POWER).exp_().mul_(prior[:, places])
        beliefs /= beliefs.sum(0)
    return beliefs.view_as(rivals)


def follow_edges(grey: Tensor, scores: Tensor) -> Tensor:
    """Coarse ``(K, h, w)`` scores at the size of a ``(H, W)`` picture, with their borders at its edges.

    This is He and Sun's fast guided filter: around each place, a score is a linear function of the grey.
    """
    step = max(1, round(math.sqrt(grey.numel() / max(_COARSE_PIXELS, scores[0].numel()))))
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
