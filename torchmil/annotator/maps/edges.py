"""Fit the ``(B, K, h, w)`` scores of some pictures to their own edges."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from torchmil.core.padding import padded
from torchmil.extraction.segmentation.base import bounded_size
from torchmil.kernels.cells import dilated, neighbourhoods, resized, walk
from torchmil.kernels.distances import squared_distance

_TOLERANCE = 3.0  # times the picture's usual squared difference of colour, at which a link is weak
_STEPS = 30
_RESTART = 0.04
_BORDER = 15  # places along the side of the square that tells how near the border a place is
_RING = 2  # places
_GAP = 15  # places between two spots of one texture
_FEATURE_TEMPERATURE = 0.1
_FEATURE_STEPS = 5
_MOST_SMOOTHED = 1200  # cells, since each is compared with every other
_SAME_COLOUR = 12.0  # in LUV
_CLEAR = 0.3
_WHITE = 88.0  # lightness
_MEDIAN_SAMPLES = 512
_COLOUR_SAMPLES = 128
_COLOUR_POWER = 0.7
_COLOUR_SCALE = 6.0  # in LUV
_FLAT = 3e-4  # a variance of the grey below this is no edge


def lowest(values: Tensor, share: float) -> Tensor:
    """Of each ``(B, ...)`` picture's values, the one that this share lies below, as ``(B, 1, 1, 1)``."""
    values = values.flatten(1)
    count = max(1, math.ceil(share * values.shape[1]))
    return values.topk(count, largest=False, sorted=False).values.amax(1)[:, None, None, None]


def highest(values: Tensor) -> Tensor:
    """Each ``(B, K, h, w)`` picture's highest value, as ``(B, 1, 1, 1)``."""
    return values.amax((1, 2, 3), keepdim=True)


def spread_by_walk(scores: Tensor, pixels: Tensor) -> Tensor:
    """The scores after a random walk with restarts that crosses no strong edge of ``pixels`` in 0..255."""
    squared = (neighbourhoods(pixels) - pixels[:, :, None]).square_().sum(1)
    usual = lowest(squared.flatten(1)[:, ::31], 0.5).clamp_min(3)
    weights = squared.div_(-_TOLERANCE * usual).clamp_min_(-30).exp_()
    return walk(scores, weights * ((1 - _RESTART) / weights.sum(1, keepdim=True)), _STEPS, _RESTART)


def inwardness(padding: Tensor) -> Tensor:
    """``(B, 1, h, w)``: the share of the square around each place that is picture, and not ``padding``."""
    inside = (~padding).float()
    down = F.avg_pool2d(inside[..., :1], (_BORDER, 1), 1, (_BORDER // 2, 0))
    across = F.avg_pool2d(inside[:, :, :1], (1, _BORDER), 1, (0, _BORDER // 2))
    return down * across * inside


def contrast(masks: Tensor, pixels: Tensor) -> Tensor:
    """``(B, N)``: how much each of the ``(B, N, h, w)`` masks differs in colour from the ring around it."""
    inside = masks.float()
    parts = torch.stack([inside, dilated(inside, 2 * _RING + 1) - inside]).flatten(3)
    areas = parts.sum(3)
    within, around = parts @ pixels.flatten(2).mT / areas[..., None].clamp_min(1)
    return (within - around).norm(dim=2) * (areas[1] > 0)


def fill_gaps(scores: Tensor) -> Tensor:
    """A morphological closing, which joins spots that lie near each other into an area."""
    return local_mean(-dilated(-dilated(scores, _GAP), _GAP))


def smooth_by_features(scores: Tensor, cells: Tensor) -> Tensor:
    """The scores, averaged among those of a picture's ``(B, C, h', w')`` cells that are alike."""
    grid = bounded_size(cells.shape[2], cells.shape[3], _MOST_SMOOTHED)
    places = F.normalize(resized(cells, *grid).flatten(2), dim=1)
    weights = (places.mT @ places / _FEATURE_TEMPERATURE).softmax(1)
    smooth = resized(scores, *grid).flatten(2)
    for _ in range(_FEATURE_STEPS):
        smooth = smooth @ weights
    return resized(smooth.unflatten(2, grid), *scores.shape[2:])


def halo(found: Tensor, luv: Tensor) -> Tensor:
    """``(B, 1, h, w)`` booleans: the places around a clear lesion with the very colour of a plain background.

    A lesion is clear if much of what was ``found`` has another colour. White may be a lumen, and is left.
    """
    is_background = ~found & (luv[:, :1] < _WHITE)
    distances = (luv - _median(luv, is_background)).square().sum(1, keepdim=True).sqrt()
    plain = _median(distances, is_background) < _SAME_COLOUR / 2
    apart = (found & (distances > 2 * _SAME_COLOUR)).sum((2, 3), keepdim=True)
    clear = apart > _CLEAR * found.sum((2, 3), keepdim=True)
    return found & (distances < _SAME_COLOUR) & plain & clear


def _median(planes: Tensor, among: Tensor) -> Tensor:
    """``(B, C, 1, 1)``: each plane's median over a sample of some places. Infinite if there are none."""
    stride = among[0].numel() // _MEDIAN_SAMPLES | 1
    among = among.flatten(2)[..., ::stride]
    ordered = planes.flatten(2)[..., ::stride].masked_fill(~among, torch.inf).sort().values
    middle = (among.sum(2, keepdim=True) - 1).clamp_min(0) // 2
    return ordered.gather(2, middle.expand(-1, planes.shape[1], -1))[..., None]


def weigh_by_colour(rivals: Tensor, luv: Tensor) -> Tensor:
    """The shares, each times how typical the place's colour is of that rival in this picture.

    Places along a border share the texture of both sides, and their colour tells which they belong to.
    """
    colours = luv.flatten(2).mT
    stride = colours.shape[1] // _COLOUR_SAMPLES | 1  # odd, so that the sample keeps to no columns
    distances = squared_distance(colours[:, ::stride], colours).sqrt_()
    likeness = distances.div_(-_COLOUR_SCALE).exp_()
    prior = rivals.flatten(2).clamp_min(1e-9)
    beliefs = prior[..., ::stride]
    for step in (stride, stride, 1):  # the sample settles first
        total = beliefs.sum(2, keepdim=True)
        typical = (beliefs @ likeness[..., ::step] + (1e-4 * total + 1e-3)) / (total + 1)
        beliefs = (_COLOUR_POWER * typical.log()).exp() * prior[..., ::step]
        beliefs = beliefs / beliefs.sum(1, keepdim=True)
    return beliefs.view_as(rivals)


def follow_edges(pixels: Tensor, scores: Tensor, covered: Sequence[float] = (1, 1)) -> Tensor:
    """Coarse scores at the size of ``(B, 3, H, W)`` pictures in 0..255, with their borders at the edges.

    As in He and Sun's guided filter, a score is a linear function of the grey around each place. That only
    adds the detail which the coarse map lacks, and smooths nothing, so a thin line stays. For scores that
    go on into padding, the pictures have ``covered`` these shares of their height and width.
    """
    height, width = pixels.shape[2:]
    grey = (pixels[:, :1].float() + pixels[:, 1:2]).add_(pixels[:, 2:]).div_(765)
    grey = padded(grey, (round(height / covered[0]), round(width / covered[1])), "replicate")
    guide, square = resized(torch.cat([grey, grey * grey], 1), *scores.shape[2:]).chunk(2, 1)
    means = local_mean(torch.cat([guide, square, scores, guide * scores], 1))
    mean_grey, mean_square, mean_scores, mean_product = means.split([1, 1, *[scores.shape[1]] * 2], 1)
    slope = (mean_product - mean_grey * mean_scores) / (mean_square - mean_grey * mean_grey + _FLAT)
    slope, offset = resized(torch.cat([slope, scores - slope * guide], 1), *grey.shape[2:]).chunk(2, 1)
    return offset.addcmul(slope, grey)[..., :height, :width].clamp(0, 1)


def local_mean(planes: Tensor) -> Tensor:
    """Means over 5 x 5 places."""
    wider = F.pad(planes, (2, 2, 2, 2), mode="replicate")
    return wider.unfold(2, 5, 1).sum(4).unfold(3, 5, 1).sum(4) / 25
