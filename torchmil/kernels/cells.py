"""The hot operations of the maps: the cells' filters, resampling, dilation and the random walk."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from torchmil.kernels.dispatch import kernel

CELL = 8  # pixels along the side of a cell
OWN_CHANNELS = 40  # of the first of the `filter_pyramid`
LEVELS = 6
FAINTEST = 0.004  # response that counts, on a scale of 0 to 1
REACH = 2  # places to each side, that a walk can step


@kernel
def filter_pyramid(images: Tensor) -> list[Tensor]:
    """Colours, edges, ridges and spots at six scales, for ``(B, 3, H, W)`` in 0..1 with sides of whole cells.

    The first map holds the three finest scales by cell, with the strongest ridge in each, so that a speck
    shows. The three others hold one coarser scale each.

    >>> [tuple(each.shape[1:]) for each in filter_pyramid(torch.rand(1, 3, 64, 64))]
    [(40, 8, 8), (11, 8, 8), (11, 4, 4), (11, 2, 2)]
    """
    return pyramid_by(images, blurred, _edges_and_ridges, _by_cell)


def pyramid_by(
    images: Tensor,
    blur: Callable[[Tensor], Tensor],
    edges_and_ridges: Callable[[Tensor], Tensor],
    by_cell: Callable[[Tensor, int], Tensor],
) -> list[Tensor]:
    """`filter_pyramid`, with some version of its three filters."""
    red, green, blue = halved(images).unbind(1)
    colours = torch.stack([(red + green + blue) / 3, red - green, (red + green) / 2 - blue], 1)
    fine = [by_cell(edges_and_ridges(blur(images.mean(1, keepdim=True))), CELL)]
    fine += [F.max_pool2d(colours, CELL // 2), -F.max_pool2d(-colours, CELL // 2)]
    coarse = []
    for level in range(1, LEVELS):
        smooth = blur(colours)
        responses = torch.cat([edges_and_ridges(smooth[:, :1]), (colours - smooth)[:, 1:].abs()], 1)
        if CELL >> level > 1:
            fine.append(by_cell(responses, CELL >> level))
        else:
            coarse.append(torch.cat([_compressed(responses), colours], 1))
        colours = halved(smooth)
    return [torch.cat(fine, 1), *coarse]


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


def _by_cell(responses: Tensor, side: int) -> Tensor:
    """Each cell's mean responses, and its strongest ridges."""
    return _compressed(torch.cat([F.avg_pool2d(responses, side), F.max_pool2d(responses[:, 2:6], side)], 1))


def _compressed(responses: Tensor) -> Tensor:
    return (responses + FAINTEST).log()


@kernel
def resample(planes: Tensor, height: int, width: int) -> Tensor:
    """``(B, C, H, W)`` floats or uint8, as floats of another size: bilinear, with antialiasing."""
    shrinks = height < planes.shape[2] or width < planes.shape[3]
    floats = planes.float() if planes.dtype == torch.uint8 else planes
    return F.interpolate(floats, (height, width), mode="bilinear", antialias=shrinks)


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
