"""Sources that depend on the region's outline alone."""

import math

import torch
from torch import Tensor

from torchmil.features.maps import RegionMaps


def inertia(maps: RegionMaps) -> Tensor:
    """3: sum |r - centroid|^g / area^(1 + g/2) for g = 1, 2, 3, divided by a disc's value."""
    rows, columns = maps.paint(maps.centroid).unbind(1)
    down, across = rows.sub_(maps.axis(maps.height)[:, None]), columns.sub_(maps.axis(maps.width))
    squared = down.square().addcmul_(across, across)[:, None]
    radius = squared.sqrt()
    orders = []
    for g, power in enumerate((radius, squared, radius * squared), 1):
        disc = 2 / ((g + 2) * math.pi ** (g / 2))
        orders.append(maps.mean(power) / (maps.area ** (g / 2) * disc))
    return torch.cat(orders, -1)


def size(maps: RegionMaps) -> Tensor:
    """1: the share of the image."""
    return maps.area / (maps.height * maps.width)


def position(maps: RegionMaps) -> Tensor:
    """2: the centroid's row and column, as shares of the height and the width."""
    row, column = (maps.centroid + 0.5).unbind(-1)
    return torch.stack([row / maps.height, column / maps.width], -1)
