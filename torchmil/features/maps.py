"""The maps that feature sources share, each computed once per batch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchmil.kernels.color import rgb_to_luv, unit_rgb
from torchmil.kernels.regions import Partition, region_moments, region_shapes
from torchmil.kernels.wavelets import haar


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

    def __init__(self, images: Tensor, regions: Partition) -> None:
        self.images, self.regions = images, regions
        self.computed: dict[str, Any] = {}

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
