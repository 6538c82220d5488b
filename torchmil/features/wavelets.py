"""Sources built on the Haar transform of lightness."""

import torch
from torch import Tensor

from torchmil.features.maps import RegionMaps
from torchmil.features.shape import inertia
from torchmil.kernels.regions import region_moments
from torchmil.kernels.wavelets import block_energy, edge_types, haar


def dwt(maps: RegionMaps) -> Tensor:
    """9: mean L, u and v; the root mean square of LH, HL and HH per 4x4 block, averaged; the inertia."""
    return torch.cat([maps.mean(maps.luv), maps.mean(block_energy(maps.first_level), 4), inertia(maps)], -1)


def _band_statistics(maps: RegionMaps, levels: list[Tensor]) -> Tensor:
    """For each level, the mean of every band's absolute coefficients, then their deviation."""
    columns = []
    for level, bands in enumerate(levels, 1):
        mean, variance = region_moments(bands, maps.regions, 2**level, 2, True).unbind(2)
        columns += [mean, variance.sqrt()]
    return torch.cat(columns, -1)


def pyramid_wavelet(maps: RegionMaps) -> Tensor:
    """24: 3 levels x mean and deviation x 4 bands."""
    return _band_statistics(maps, maps.pyramid)


def tree_wavelet(maps: RegionMaps) -> Tensor:
    """104: as `pyramid_wavelet`, but every band except HH is split again, giving 4 + 12 + 36 bands."""
    levels = [maps.first_level]
    for _ in range(2):
        levels.append(haar(levels[-1], tuple(band for band in range(levels[-1].shape[1]) if band % 4 < 3)))
    return _band_statistics(maps, levels)


def edge_histogram(maps: RegionMaps) -> Tensor:
    """15: the root of the share of 2x2 blocks with each of MPEG-7's five edge types, at 3 scales.

    A block counts for its strongest type, if that is above 4 in L.
    """
    levels = enumerate(maps.pyramid, 1)
    return torch.cat([maps.mean(edge_types(b.detach(), 2.0**n), 2**n) for n, b in levels], -1).sqrt()
