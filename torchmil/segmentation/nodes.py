"""A batch of images as superpixels: the nodes of the graph that is cut, and of the masks."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchmil.kernels.regions import Partition, region_histogram, region_moments, region_shapes
from torchmil.kernels.superpixels import Grid, slic
from torchmil.kernels.texture import PATTERNS, binary_patterns
from torchmil.kernels.wavelets import haar
from torchmil.segmentation.base import shrink_to_luv


class Nodes(NamedTuple):
    """About as many superpixels as were asked for, on a small copy of each image."""

    grid: Grid
    luv: Tensor  # (B, 3, h, w)
    partition: Partition
    colour: Tensor  # (B, N, 3) mean LUV
    centre: Tensor  # (B, N, 2) row and column, in cells
    pixels: Tensor  # (B, N)

    @property
    def area(self) -> Tensor:
        """``(B, N)`` in cells."""
        return self.pixels / self.grid.cell**2

    def paint(self, labels: Tensor) -> Tensor:
        """``(B, N)`` to ``(B, h, w)``."""
        return labels.gather(1, self.partition.ids.flatten(1)).view_as(self.partition.ids)

    def sample(self, cells: Tensor) -> Tensor:
        """``(B, N, C)``: a ``(B, C, h, w)`` map that is stretched over the image, at each node's centre."""
        row, column = (self.centre + 0.5 / self.grid.cell).unbind(-1)
        places = torch.stack([column / self.grid.columns, row / self.grid.rows], -1)[:, None] * 2 - 1
        return F.grid_sample(cells.float(), places, padding_mode="border", align_corners=False)[:, :, 0].mT

    def texture(self) -> Tensor:
        """``(B, N, C)``: each node's colour, contrast at two scales, and local binary patterns."""
        first = haar(self.luv, (0, 1, 2))
        details = []
        for bands, stride in ((first, 2), (haar(first, (0,)), 4)):
            # A mean of logarithms, or one sharp border would make a ring of "texture" along itself.
            logs = bands.unflatten(1, (-1, 4))[:, :, 1:].abs().add_(0.5).log_().flatten(1, 2)
            details.append(region_moments(logs, self.partition, stride)[:, :, 0])
        patterns = region_histogram(binary_patterns(self.luv, 1.0), self.partition, PATTERNS)
        parts = [
            self.colour / 15,
            torch.cat(details, -1) / 1.3,
            2 * (patterns / self.pixels[..., None]).sqrt(),
        ]
        return torch.cat(parts, -1)


def find_nodes(images: Tensor, superpixels: int, compactness: float) -> Nodes:
    """From ``(B, 3, H, W)`` images."""
    grid = Grid.plan(images.shape[-2], images.shape[-1], superpixels)
    luv = shrink_to_luv(images, *grid.size)
    partition = Partition(slic(luv, grid, compactness), grid.nodes)
    colour, shapes = region_moments(luv, partition)[:, :, 0], region_shapes(partition)
    return Nodes(grid, luv, partition, colour, shapes[..., 1:] / grid.cell, shapes[..., 0])
