"""A picture as a grid of cells, each described by filters and by a backbone's maps."""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchmil.features.filter_bank import CELL, OWN_CHANNELS, filter_maps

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
