"""The feature sources that need no download: colour, texture, SIFT and shape."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchmil.core.devices import seeded
from torchmil.kernels.color import ColorGrid, color_cells, rgb_to_luv, unit_rgb
from torchmil.kernels.regions import (
    Partition,
    region_histogram,
    region_matches,
    region_moments,
    region_shapes,
)
from torchmil.kernels.texture import PATTERNS, binary_patterns, block_energy, dense_sift, edge_types, haar

# The maps that feature sources share, each computed once per batch.


def _once(compute: Callable[["RegionMaps"], Any]) -> Any:
    """``functools.cached_property`` without its lock, at which ``torch.compile`` would stop fusing."""
    name = compute.__name__

    def get(maps: "RegionMaps") -> Any:
        if name not in maps.computed:
            maps.computed[name] = compute(maps)
        return maps.computed[name]

    return property(get, doc=compute.__doc__)


class RegionMaps:
    """Images ``(B, 3, H, W)`` with their regions. A feature source turns this into ``(B, count, C)``."""

    def __init__(self, images: Tensor, regions: Partition, luv: Tensor | None = None) -> None:
        self.images, self.regions = images, regions
        self.computed: dict[str, Tensor | list[Tensor]] = {} if luv is None else {"luv": luv}

    @_once
    def rgb(self) -> Tensor:
        """float32 in 0..1."""
        return unit_rgb(self.images).float()

    @property
    def pixels(self) -> Tensor:
        """The colours for binning: uint8 if they came so, and without gradients."""
        return self.images if self.images.dtype == torch.uint8 else self.rgb.detach()

    @_once
    def luv(self) -> Tensor:
        return rgb_to_luv(self.images).float()

    @_once
    def first_level(self) -> Tensor:
        """``(B, 4, H/2, W/2)``: the Haar bands of lightness."""
        return haar(self.luv, (0,))

    @_once
    def pyramid(self) -> list[Tensor]:
        """Three Haar levels of lightness, each ``(B, 4, h, w)``."""
        second = haar(self.first_level, (0,))
        return [self.first_level, second, haar(second, (0,))]

    @_once
    def shapes(self) -> Tensor:
        """``(B, count, 3)``: the pixels, the mean row and the mean column."""
        return region_shapes(self.regions)

    @_once
    def area(self) -> Tensor:
        """``(B, count, 1)`` pixels, and at least one."""
        return self.shapes[..., :1].clamp_min(1)

    def mean(self, cells: Tensor, stride: int = 1) -> Tensor:
        """Each region's mean of a ``(B, C, h, w)`` map whose cells are ``stride`` pixels wide."""
        return region_moments(cells, self.regions, stride)[:, :, 0]


# Colour sources. Histograms give the square roots of shares, so distances are Hellinger's.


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


# Sources built on the Haar transform of lightness.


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


# Local binary patterns (Ojala et al.), a texture source that ignores contrast.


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


# SIFT descriptors from kornia, pooled per region.

_KEYPOINTS = 256
_SMALLEST_FOR_KEYPOINTS = 48


@cache
def _detector(device: torch.device) -> nn.Module:
    """kornia's module holds constants as parameters, so it is frozen and kept out of model files."""
    from kornia.feature import SIFTFeatureScaleSpace

    with seeded(0), torch.inference_mode(False):  # its layers draw weights that are then overwritten
        module = SIFTFeatureScaleSpace(_KEYPOINTS, descriptor_backend="pyramid")
        return module.requires_grad_(False).eval().to(device, torch.float32)


def sift(maps: RegionMaps) -> Tensor:
    """128: the mean of upright RootSIFT descriptors 32 pixels wide, on a grid of 8 pixels."""
    return maps.mean(dense_sift(maps.first_level, 200.0), 8)  # white has an LL of 200


def sift_keypoints(maps: RegionMaps) -> Tensor:
    """128: the mean descriptor of the oriented keypoints in each region; `sift` where there are none."""
    dense, regions = sift(maps), maps.regions
    if min(regions.height, regions.width) < _SMALLEST_FOR_KEYPOINTS:
        return dense
    frames, responses, descriptors = _detector(dense.device)(maps.luv[:, :1] / 100)
    x, y = frames[..., 2].round().long().unbind(-1)
    pixel = y.clamp(0, regions.height - 1) * regions.width + x.clamp(0, regions.width - 1)
    found = responses.abs() > 1e-3  # kornia fills its quota with blanks, and with noise on flat ground
    member = F.one_hot(regions.ids.flatten(1).gather(1, pixel), regions.count).mT * found[:, None]
    count = member.sum(-1, keepdim=True)
    return torch.where(count > 0, member.float() @ descriptors.nan_to_num() / count.clamp_min(1), dense)


# Sources that depend on the region's outline alone.


def inertia(maps: RegionMaps) -> Tensor:
    """3: sum |r - centroid|^g / area^(1 + g/2) for g = 1, 2, 3, divided by a disc's value."""
    radii = region_shapes(maps.regions, True)[..., 3:].split(1, -1)
    discs = (2 / ((g + 2) * math.pi ** (g / 2)) * maps.area ** (g / 2) for g in (1, 2, 3))
    return torch.cat([mean / disc for mean, disc in zip(radii, discs)], -1)


def size(maps: RegionMaps) -> Tensor:
    """1: the share of the image."""
    return maps.area / maps.regions.extents.prod(1)[:, None, None]


def position(maps: RegionMaps) -> Tensor:
    """2: the centroid's row and column, as shares of the height and the width."""
    return (maps.shapes[..., 1:] + 0.5) / maps.regions.extents[:, None]
