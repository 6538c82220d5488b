"""Sources built on the Haar transform of lightness."""

import math

import torch
from torch import Tensor

from torchmil.features.maps import RegionMaps
from torchmil.features.shape import inertia
from torchmil.functional.wavelets import haar_dwt, pad_to_multiple


def dwt(maps: RegionMaps) -> Tensor:
    """9: mean L, u and v; the root mean square of LH, HL and HH per 4x4 block, averaged; the inertia."""
    energy = pad_to_multiple(maps.first_level[:, 1:].square(), 2)
    energy = energy[:, :, 0::2] + energy[:, :, 1::2]
    blocks = (energy[..., 0::2] + energy[..., 1::2]).sqrt() / 2
    return torch.cat([maps.mean_luv, maps.pool(blocks, 4), inertia(maps)], -1)


def _band_statistics(maps: RegionMaps, levels: list[Tensor]) -> Tensor:
    """For each level, the mean of every band's absolute coefficients, then their deviation."""
    columns = []
    for level, bands in enumerate(levels, 1):
        magnitude = bands.abs()
        # LL is large and nearly constant, and its raw second moment would cancel in float32.
        shift = magnitude.mean((2, 3), keepdim=True)
        centred = magnitude - shift
        mean, second = maps.pool(centred, 2**level), maps.pool(centred.square(), 2**level)
        columns += [mean + shift[:, None, :, 0, 0], (second - mean.square()).clamp_min(0).sqrt()]
    return torch.cat(columns, -1)


def pyramid_wavelet(maps: RegionMaps) -> Tensor:
    """24: 3 levels x mean and deviation x 4 bands."""
    return _band_statistics(maps, maps.pyramid)


def tree_wavelet(maps: RegionMaps) -> Tensor:
    """104: as `pyramid_wavelet`, but every band except HH is split again, giving 4 + 12 + 36 bands."""
    levels = [maps.first_level]
    for _ in range(2):
        parents = levels[-1].unflatten(1, (-1, 4))[:, :, :3].flatten(1, 2)
        levels.append(haar_dwt(parents).flatten(1, 2))
    return _band_statistics(maps, levels)


def edge_histogram(maps: RegionMaps) -> Tensor:
    """15: the root of the share of 2x2 blocks with each of MPEG-7's five edge types, at 3 scales.

    The types are horizontal, vertical, the two diagonals and undirected. Their filters are
    combinations of the Haar details. A block counts for its strongest type, if that is above 4 in L.
    """
    columns = []
    for level, bands in enumerate(maps.pyramid, 1):
        _, lh, hl, hh = bands.detach().unbind(1)
        filters = [lh, hl, (lh + hl) / math.sqrt(2), (lh - hl) / math.sqrt(2), 2 * hh]
        strength = torch.stack(filters, 1).abs_()
        # Ties are common in 8-bit images; this gives them to the earlier type, whatever the rounding.
        strength -= 0.001 * 2**level * maps.axis(5)[:, None, None]
        edges = strength.ge_(strength.amax(1, keepdim=True).clamp_min_(2.0**level))
        columns.append(maps.pool(edges, 2**level))
    return torch.cat(columns, -1).sqrt()
