"""A picture as a grid of cells, each described by filters and by a backbone's maps."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from torchmil.kernels.cells import CELL, OWN_CHANNELS, blurred, filter_pyramid, halved, resample

OWN = 32  # the first components of a cell describe the cell itself
_AROUND = 72, 160  # the others what lies around it: a quarter of its channels, within these bounds
_WHITENING = 0.25  # the power of its variance by which a component is divided; 0.5 would whiten fully


def resized(planes: Tensor, height: int, width: int) -> Tensor:
    """``(C, H, W)`` or ``(B, C, H, W)`` floats at another size."""
    if planes.shape[-2:] == (height, width):
        return planes
    return resample(planes[None], height, width)[0] if planes.ndim == 3 else resample(planes, height, width)


def cell_grid(shape: Sequence[int], zoom: int) -> tuple[int, int]:
    """The rows and columns of the cells over a picture of that height and width."""
    rows, columns = (max(1, round(side * zoom / CELL)) for side in shape)
    return rows, columns


def dense_maps(pixels: Tensor, zoom: int, backbone: Sequence[Tensor]) -> Tensor:
    """``(B, rows, columns, channels)`` for ``(B, 3, H, W)`` pictures in 0..255, and their backbone's maps.

    The first channels describe the cell itself, and the others what lies around it.
    """
    rows, columns = cell_grid(pixels.shape[2:], zoom)
    own, *coarse = filter_pyramid(
        resized(pixels.to(torch.float32, copy=True).div_(255), CELL * rows, CELL * columns)
    )
    maps = [own, blurred(own), blurred(halved(halved(own))), *coarse, *(each.to(own) for each in backbone)]
    return torch.cat([resized(each, rows, columns) for each in maps], 1).movedim(1, -1)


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

    def forward(self, maps: Tensor) -> Tensor:
        """``(B, rows, columns, components)`` from `dense_maps`."""
        return torch.baddbmm(
            self.offset, maps.flatten(1, 2), self.axes.T.expand(maps.shape[0], -1, -1)
        ).unflatten(1, maps.shape[1:3])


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


def sample_cells(maps: Tensor, count: int) -> Tensor:
    """``(about count, channels)`` of one picture's `dense_maps`."""
    cells = maps.flatten(0, -2)
    return cells[:: len(cells) // count | 1].clone()  # an odd step, so that the sample keeps to no columns
