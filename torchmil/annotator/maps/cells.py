"""A picture as a grid of cells, each described by filters and by a backbone's maps."""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Dense maps of an image that need no download: colours, edges, ridges and spots at six scales.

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


# From dense maps to the vectors of cells.

OWN = 32  # the first components of a cell describe the cell itself
_AROUND = 72, 160  # the others what lies around it: a quarter of its channels, within these bounds
_WHITENING = 0.25  # the power of its variance by which a component is divided; 0.5 would whiten fully


def resized(planes: Tensor, height: int, width: int) -> Tensor:
    """``(C, H, W)`` pixels or scores at another size."""
    if planes.shape[1:] == (height, width):
        return planes
    shrinks = height < planes.shape[1] or width < planes.shape[2]
    return F.interpolate(planes[None], (height, width), mode="bilinear", antialias=shrinks)[0]


def cell_grid(shape: Sequence[int], zoom: int) -> tuple[int, int]:
    """The rows and columns of the cells over a picture of that height and width."""
    rows, columns = (max(1, round(side * zoom / CELL)) for side in shape)
    return rows, columns


def dense_maps(pixels: Tensor, zoom: int, backbone: Mapping[str, Tensor] | None) -> list[Tensor]:
    """All the ``(C, h, w)`` maps of a ``(3, H, W)`` picture in 0..255. The first is on the cells' grid."""
    rows, columns = cell_grid(pixels.shape[1:], zoom)
    maps = filter_maps(resized(pixels.float(), CELL * rows, CELL * columns) / 255)
    return maps + [backbone[name].to(maps[0]) for name in sorted(backbone or {})] if backbone else maps


class CellProjection(nn.Module):
    """The leading principal components of the maps' standardised channels.

    Attributes:
        axes, offset: ``(components, channels of all maps)`` and ``(components,)``.
    """

    axes: Tensor
    offset: Tensor

    def __init__(self, axes: Tensor, offset: Tensor) -> None:
        super().__init__()
        self.register_buffer("axes", axes)
        self.register_buffer("offset", offset)

    @classmethod
    def fit(cls, sample: Tensor) -> "CellProjection":
        """From ``(N, channels)`` rows that `sample_cells` gave."""
        own, around = sample.tensor_split([OWN_CHANNELS], 1)
        count = min(max(around.shape[1] // 4, _AROUND[0]), _AROUND[1])
        axes = torch.block_diag(_principal_axes(own, OWN), _principal_axes(around, count))
        return cls(axes, -axes @ sample.mean(0))

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        """``(cells, components)``, row by row. A coarse map is projected before it is enlarged."""
        grid = maps[0].shape[1:]
        cells = self.offset.repeat(grid.numel(), 1)
        for planes, axes in zip(maps, self.axes.split([len(each) for each in maps], 1)):
            if len(planes) > len(axes) and planes[0].numel() < len(cells):
                projected = (planes.flatten(1).T @ axes.T).T.unflatten(1, planes.shape[1:])
                cells += resized(projected, *grid).flatten(1).T
            else:
                cells.addmm_(resized(planes, *grid).flatten(1).T, axes.T)
        return cells


def _principal_axes(sample: Tensor, count: int) -> Tensor:
    """``(count, channels)``, scaled so that the components' mean variance is one."""
    spread, centre = torch.std_mean(sample, 0, correction=0)
    factor = 1 / (spread + 0.1 * spread.median()).clamp_min(1e-3)
    standard = (sample - centre) * factor
    variances, axes = torch.linalg.eigh((standard.T @ standard).double() / len(sample))
    variances = variances[-count:].clamp_min(0) + 1e-9
    gains = (variances + 0.02 * variances.mean()) ** -_WHITENING
    gains /= (variances * gains.square()).mean().sqrt().clamp_min(1e-2)
    return (axes[:, -count:] * gains).float().T * factor


def sample_cells(maps: Sequence[Tensor], count: int) -> Tensor:
    """``(about count, channels)`` of a picture's cells."""
    grid = maps[0].shape[1:]
    stride = grid.numel() // count | 1  # odd, so that the sample keeps to no columns
    return torch.cat([resized(planes, *grid).flatten(1)[:, ::stride] for planes in maps]).T
