"""The hot operations of the maps: the cells' filters, resampling, dilation and the random walk."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchmil.kernels.dispatch import kernel

CELL = 8  # pixels along the side of a cell
CHANNELS = 53  # of the `filter_pyramid`
OWN_CHANNELS = 42  # the first of them, which see little beyond their cell
LEVELS = 4
FAINTEST = 0.4  # response that counts, in LUV
COLOUR_WEIGHT = 0.1  # at which a colour varies about as much as the logarithm of a response
REACH = 2  # places to each side, that a walk can step


@kernel
def filter_pyramid(luv: Tensor) -> Tensor:
    """Colours, edges, ridges and spots by cell, for ``(B, 3, H, W)`` LUV with sides of whole cells.

    First come a cell's highest and lowest colours. Then each of four scales has six mean `_edges_and_ridges`
    and two mean details. The three finer ones add their four strongest ridges, so that a speck shows, and the
    coarsest adds its colours.

    >>> tuple(filter_pyramid(torch.rand(1, 3, 64, 64)).shape)
    (1, 53, 8, 8)
    """
    lightness = luv[:, :1]
    colours = halved(luv)
    extremes = torch.cat([F.max_pool2d(colours, CELL // 2), -F.max_pool2d(-colours, CELL // 2)], 1)
    responses = [_by_cell(_edges_and_ridges(blurred(lightness)), _grain(lightness), CELL)]
    for level in range(1, LEVELS):
        smooth = blurred(colours)
        responses.append(_by_cell(_edges_and_ridges(smooth[:, :1]), (colours - smooth)[:, 1:], CELL >> level))
        if level < LEVELS - 1:
            colours = halved(smooth)
    logarithms = (torch.cat(responses, 1) + FAINTEST).log()
    return torch.cat([COLOUR_WEIGHT * extremes, logarithms, COLOUR_WEIGHT * colours], 1)


def blurred(planes: Tensor) -> Tensor:
    """``(B, C, H, W)`` under a binomial filter of 3 x 3."""
    padded = F.pad(planes, (1, 1, 1, 1), mode="replicate")
    rows = (padded[:, :, :-2] + padded[:, :, 2:]).add_(padded[:, :, 1:-1], alpha=2)
    return (rows[..., :-2] + rows[..., 2:]).add_(rows[..., 1:-1], alpha=2).div_(16)


def halved(planes: Tensor) -> Tensor:
    return F.avg_pool2d(planes, 2, ceil_mode=True)


def _edges_and_ridges(grey: Tensor) -> Tensor:
    """``(B, 6, H, W)``: the slopes across and down, and each sign of the Hessian's two eigenvalues."""
    padded = F.pad(grey, (1, 1, 1, 1), mode="replicate")
    above, below = padded[:, :, :-2, 1:-1], padded[:, :, 2:, 1:-1]
    slopes = padded[..., 2:] - padded[..., :-2]
    across = padded[:, :, 1:-1, :-2] + padded[:, :, 1:-1, 2:]
    down = above + below
    mean = (across + down) / 2 - 2 * grey
    gap = ((across - down).square() + (slopes[:, :, 2:] - slopes[:, :, :-2]).square() / 4).sqrt() / 2
    larger = mean + gap
    smaller = mean - gap
    ridges = [larger, -smaller, smaller, -larger]
    return torch.cat([slopes[:, :, 1:-1].abs(), (below - above).abs(), *ridges], 1).relu()


def _grain(grey: Tensor) -> Tensor:
    """``(B, 2, H, W)``: the steps within pairs of pixels, across and down, which a blur would hide."""
    across = grey.unflatten(3, (-1, 2)).flip(4).flatten(3)
    down = grey.unflatten(2, (-1, 2)).flip(3).flatten(2, 3)
    return torch.cat([across, down], 1) - grey


def _by_cell(responses: Tensor, details: Tensor, side: int) -> Tensor:
    """Each cell's mean responses and details, and its strongest ridges if it has several places."""
    means = F.avg_pool2d(torch.cat([responses, details.abs()], 1), side)
    return means if side == 1 else torch.cat([means, F.max_pool2d(responses[:, 2:], side)], 1)


@kernel
def resample(planes: Tensor, height: int, width: int) -> Tensor:
    """``(B, C, H, W)`` floats or uint8, as floats of another size: bilinear, with antialiasing."""
    shrinks = height < planes.shape[2] or width < planes.shape[3]
    floats = planes.float() if planes.dtype == torch.uint8 else planes
    return F.interpolate(floats, (height, width), mode="bilinear", antialias=shrinks)


def resized(planes: Tensor, height: int, width: int) -> Tensor:
    """``(C, H, W)`` or ``(B, C, H, W)`` floats at another size."""
    if planes.shape[-2:] == (height, width):
        return planes
    return resample(planes[None], height, width)[0] if planes.ndim == 3 else resample(planes, height, width)


@kernel
def dilated(planes: Tensor, side: int) -> Tensor:
    """``(B, C, H, W)``: the highest value in the square of that odd side around each place."""
    across = F.max_pool2d(planes, (1, side), 1, (0, side // 2))
    return F.max_pool2d(across, (side, 1), 1, (side // 2, 0))


def neighbourhoods(planes: Tensor) -> Tensor:
    """``(B, C, h, w)`` to ``(B, C, 25, h, w)``: the values around each place, with the edges repeated."""
    height, width = planes.shape[2:]
    padded = F.pad(planes, (REACH,) * 4, mode="replicate")
    return padded.unfold(2, height, 1).unfold(3, width, 1).flatten(2, 3)


@kernel
def walk(scores: Tensor, weights: Tensor, steps: int, restart: float) -> Tensor:
    """Repeat x = W x + restart x ``scores``, from the ``(B, K, h, w)`` scores.

    W has the ``(B, 25, h, w)`` ``weights`` for the `neighbourhoods`.
    """
    spread = scores
    for _ in range(steps):
        spread = (neighbourhoods(spread) * weights[:, None]).sum(2).add(scores, alpha=restart)
    return spread
