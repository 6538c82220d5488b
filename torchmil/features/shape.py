"""Sources that depend on the region's outline alone."""

import math

import torch
from torch import Tensor

from torchmil.features.maps import RegionMaps
from torchmil.kernels.regions import region_shapes


def inertia(maps: RegionMaps) -> Tensor:
    """3: sum |r - centroid|^g / area^(1 + g/2) for g = 1, 2, 3, divided by a disc's value."""
    radii = region_shapes(maps.regions, True)[..., 3:].split(1, -1)
    discs = (2 / ((g + 2) * math.pi ** (g / 2)) * maps.area ** (g / 2) for g in (1, 2, 3))
    return torch.cat([mean / disc for mean, disc in zip(radii, discs)], -1)


def size(maps: RegionMaps) -> Tensor:
    """1: the share of the image."""
    return maps.area / (maps.regions.height * maps.regions.width)


def position(maps: RegionMaps) -> Tensor:
    """2: the centroid's row and column, as shares of the height and the width."""
    row, column = (maps.shapes[..., 1:] + 0.5).unbind(-1)
    return torch.stack([row / maps.regions.height, column / maps.regions.width], -1)
