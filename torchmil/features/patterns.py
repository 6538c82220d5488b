"""Local binary patterns (Ojala et al.), a texture source that ignores contrast."""

import torch
from torch import Tensor

from torchmil.features.maps import RegionMaps
from torchmil.kernels.regions import region_histogram
from torchmil.kernels.texture import PATTERNS, binary_patterns


def lbp(maps: RegionMaps) -> Tensor:
    """177: the root of each region's shares of the 59 uniform patterns of lightness, at 3 scales.

    A neighbour counts as brighter when it is so by more than 1 in L, which ignores noise.
    """
    columns = []
    for level, planes in enumerate([maps.luv, *maps.pyramid[:2]]):
        patterns = binary_patterns(planes.detach(), 2.0**level)  # each level's LL is twice as large
        counts = region_histogram(patterns, maps.regions, PATTERNS, 2**level)
        columns.append(counts / counts.sum(-1, keepdim=True).clamp_min(1))
    return torch.cat(columns, -1).sqrt()
