"""Dense maps of an image that need no download: colours, edges, ridges and spots at six scales."""

import torch
import torch.nn.functional as F
from torch import Tensor

CELL = 8  # pixels along the side of a cell
OWN_CHANNELS = 40  # of the first map
_LEVELS = 6
_FAINTEST = 0.004  # response that counts, on a scale of 0 to 1


def filter_maps(pixels: Tensor) -> list[Tensor]:
    """``(C, h, w)`` maps of a ``(3, H, W)`` image in 0..1, whose sides are multiples of a cell.

    The first has a value for each cell, and holds the strongest response in it too, so that a speck shows.
    The others describe what lies around the cell, and are coarser.

    >>> [tuple(each.shape) for each in filter_maps(torch.rand(3, 64, 64))][:3]
    [(40, 8, 8), (40, 8, 8), (40, 2, 2)]
    """
    red, green, blue = _halved(pixels)
    colours = torch.stack([(red + green + blue) / 3, red - green, (red + green) / 2 - blue])
    fine = _of_cells(_edges_and_ridges(_blurred(pixels.mean(0, keepdim=True))[0]), CELL)
    fine += [_maxima(colours, CELL // 2), -_maxima(-colours, CELL // 2)]
    coarse = []
    for level in range(1, _LEVELS):
        smooth = _blurred(colours)
        responses = torch.cat([_edges_and_ridges(smooth[0]), (colours[1:] - smooth[1:]).abs_()])
        if CELL >> level > 1:
            fine += _of_cells(responses, CELL >> level)
        else:
            coarse.append(torch.cat([_compressed(responses), colours]))
        colours = _halved(smooth)
    cells = torch.cat(fine)
    return [cells, _blurred(cells), _blurred(_halved(_halved(cells))), *coarse]


def _edges_and_ridges(grey: Tensor) -> Tensor:
    """``(6, H, W)``: the slopes across and down, and each sign of the Hessian's two eigenvalues."""
    padded = F.pad(grey[None], (1, 1, 1, 1), mode="replicate")[0]
    left, right, above, below = padded[1:-1, :-2], padded[1:-1, 2:], padded[:-2, 1:-1], padded[2:, 1:-1]
    slopes = padded[:, 2:] - padded[:, :-2]
    across = left + right
    down = above + below
    mean = (across + down).mul_(0.5).sub_(grey, alpha=2)
    gap = (across - down).square_().add_((slopes[2:] - slopes[:-2]).square_(), alpha=0.25).sqrt_().mul_(0.5)
    larger = mean + gap
    smaller = mean - gap
    ridges = [larger, -smaller, smaller, -larger]
    return torch.stack([slopes[1:-1].abs(), (below - above).abs_(), *ridges]).relu_()


def _blurred(planes: Tensor) -> Tensor:
    padded = F.pad(planes, (1, 1, 1, 1), mode="replicate")
    rows = (padded[:, :-2] + padded[:, 2:]).add_(padded[:, 1:-1], alpha=2)
    return (rows[..., :-2] + rows[..., 2:]).add_(rows[..., 1:-1], alpha=2).div_(16)


def _halved(planes: Tensor) -> Tensor:
    if planes.shape[1] % 2 or planes.shape[2] % 2:
        return F.avg_pool2d(planes, 2, ceil_mode=True)
    rows = planes[:, ::2] + planes[:, 1::2]  # several times as fast
    return (rows[..., ::2] + rows[..., 1::2]).div_(4)


def _of_cells(responses: Tensor, side: int) -> list[Tensor]:
    """Each cell's mean responses, and its strongest ridges."""
    sums = responses.unflatten(1, (-1, side)).sum(2).unflatten(2, (-1, side)).sum(3)
    return [_compressed(sums / side**2), _compressed(_maxima(responses[2:6], side))]


def _maxima(planes: Tensor, side: int) -> Tensor:
    return planes.unflatten(1, (-1, side)).amax(2).unflatten(2, (-1, side)).amax(3)


def _compressed(responses: Tensor) -> Tensor:
    return (responses + _FAINTEST).log_()
