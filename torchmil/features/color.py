"""Colour sources. Histograms give the square roots of shares, so distances are Hellinger's."""

import torch
from torch import Tensor

from torchmil.features.maps import RegionMaps

# Moves the edges of the bins off the values that 8-bit colours hit exactly, where rounding would decide.
_NUDGE = 1e-4


def _bins(planes: Tensor, levels: tuple[int, ...], low: tuple[float, ...], high: tuple[float, ...]) -> Tensor:
    """``(B, H, W)`` cell of each pixel in an even grid over three channels. Outliers go to the end cells."""
    total = None
    for plane, count, start, stop in zip(planes.unbind(1), levels, low, high):
        scale = count / (stop - start)
        level = (plane * scale).add_(_NUDGE - start * scale).floor_().clamp_(0, count - 1)
        total = level if total is None else level.add_(total, alpha=count)
    assert total is not None
    return total


def _histogram(maps: RegionMaps, bins: Tensor) -> Tensor:
    return (maps.tally(maps.keys(bins, 64), 64) / maps.area).sqrt()


def hsv_histogram(maps: RegionMaps) -> Tensor:
    """64: 8 hues x 4 saturations x 2 values."""
    return _histogram(maps, _bins(maps.hsv.detach(), (8, 4, 2), (0, 0, 0), (1, 1, 1)))


def rgb_histogram(maps: RegionMaps) -> Tensor:
    """64: 4 levels of each channel."""
    return _histogram(maps, _bins(maps.rgb.detach(), (4, 4, 4), (0, 0, 0), (1, 1, 1)))


def luv_histogram(maps: RegionMaps) -> Tensor:
    """64: 4 levels each of L, u and v, with grey inside a bin and not on an edge."""
    return _histogram(maps, _bins(maps.luv.detach(), (4, 4, 4), (0, -30, -30), (100, 50, 50)))


def color_moments(maps: RegionMaps) -> Tensor:
    """9: the mean, the deviation and the cube root of the third central moment of L, u and v."""
    centred = maps.luv - maps.paint(maps.mean_luv)
    squared = centred.square()
    second, third = maps.mean(squared), maps.mean(squared * centred)
    return torch.cat([maps.mean_luv, second.sqrt(), third.sign() * third.abs().pow(1 / 3)], -1)


def correlogram(maps: RegionMaps) -> Tensor:
    """144: Huang's autocorrelogram, for 4 distances x 36 colours (6 hues x 3 saturations x 2 values).

    Each entry is the root of the share of a region's pixels that have the colour, and whose neighbour
    at that distance (to the right, or below) has it too and lies in the region.
    """
    keys = maps.keys(_bins(maps.hsv.detach(), (6, 3, 2), (0, 0, 0), (1, 1, 1)), 36)
    marks = keys.float()
    counts = []
    for distance in (1, 3, 5, 7):
        matches = torch.zeros_like(marks)
        matches[:, :, :-distance] = marks[:, :, :-distance].clone().eq_(marks[:, :, distance:])
        matches[:, :-distance] += marks[:, :-distance].clone().eq_(marks[:, distance:])
        counts.append(maps.tally(keys, 36, matches))
    return (torch.cat(counts, -1) / (2 * maps.area)).sqrt()
