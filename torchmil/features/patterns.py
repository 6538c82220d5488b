"""Local binary patterns (Ojala et al.), a texture source that ignores contrast."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchmil.features.maps import RegionMaps

_RING = ((0, 0), (0, 1), (0, 2), (1, 2), (2, 2), (2, 1), (2, 0), (1, 0))


def _uniform_table() -> list[int]:
    """The 58 codes with at most two changes around the ring keep a bin each; the others share one."""
    uniform = [code for code in range(256) if (code ^ (code >> 1 | (code & 1) << 7)).bit_count() <= 2]
    return [uniform.index(code) if code in uniform else 58 for code in range(256)]


_TABLE = _uniform_table()


def lbp(maps: RegionMaps) -> Tensor:
    """177: the root of each region's shares of the 59 uniform patterns of lightness, at 3 scales.

    A neighbour counts as brighter when it is so by more than 1 in L, which ignores noise.
    """
    table = torch.tensor(_TABLE, device=maps.regions.device).expand(maps.batch, -1)
    scales = [maps.luv[:, :1], maps.pyramid[0][:, :1] / 2, maps.pyramid[1][:, :1] / 4]
    columns = []
    for level, light in enumerate(scales):
        height, width = light.shape[-2:]
        padded = F.pad(light.detach(), (1, 1, 1, 1), mode="replicate")[:, 0]
        bar = light.detach()[:, 0] + 1
        code = torch.zeros_like(bar)
        for bit, (y, x) in enumerate(_RING):
            code.add_(bar.clone().lt_(padded[:, y : y + height, x : x + width]), alpha=2**bit)
        bins = table.gather(1, code.flatten(1).long()).view_as(code)
        # A cell of a coarser scale belongs to the region of its first pixel.
        keys = bins.add_(maps.regions[:, :: 2**level, :: 2**level], alpha=59)
        counts = maps.tally(keys, 59, maps.ones[:, :height, :width])
        columns.append(counts / counts.sum(-1, keepdim=True).clamp_min(1))
    return torch.cat(columns, -1).sqrt()
