"""Colour sources. Histograms give the square roots of shares, so distances are Hellinger's."""

import torch
from torch import Tensor

from torchmil.features.maps import RegionMaps
from torchmil.kernels.color import ColorGrid, color_cells
from torchmil.kernels.regions import region_histogram, region_matches, region_moments


def _histogram(maps: RegionMaps, planes: Tensor, grid: ColorGrid) -> Tensor:
    return (region_histogram(color_cells(planes, grid), maps.regions, grid.size) / maps.area).sqrt()


def hsv_histogram(maps: RegionMaps) -> Tensor:
    """64: 8 hues x 4 saturations x 2 values."""
    return _histogram(maps, maps.pixels, ColorGrid((8, 4, 2), hsv=True))


def rgb_histogram(maps: RegionMaps) -> Tensor:
    """64: 4 levels of each channel."""
    return _histogram(maps, maps.pixels, ColorGrid((4, 4, 4)))


def luv_histogram(maps: RegionMaps) -> Tensor:
    """64: 4 levels each of L, u and v, with grey inside a bin and not on an edge."""
    return _histogram(maps, maps.luv.detach(), ColorGrid((4, 4, 4), (0, -30, -30), (100, 50, 50)))


def color_moments(maps: RegionMaps) -> Tensor:
    """9: the mean, the deviation and the cube root of the third central moment of L, u and v."""
    mean, second, third = region_moments(maps.luv, maps.regions, 1, 3).unbind(2)
    return torch.cat([mean, second.sqrt(), third.sign() * third.abs().pow(1 / 3)], -1)


def correlogram(maps: RegionMaps) -> Tensor:
    """144: Huang's autocorrelogram, for 4 distances x 36 colours (6 hues x 3 saturations x 2 values).

    Each entry is the root of the share of a region's pixels that have the colour, and whose neighbour
    at that distance (to the right, or below) has it too and lies in the region.
    """
    grid = ColorGrid((6, 3, 2), hsv=True)
    cells = color_cells(maps.pixels, grid)
    counts = [region_matches(cells, maps.regions, grid.size, distance) for distance in (1, 3, 5, 7)]
    return (torch.cat(counts, -1) / (2 * maps.area)).sqrt()
