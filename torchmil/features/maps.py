"""The maps that feature sources share, each computed once per batch, and their reduction by region."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchmil.functional.color import rgb_to_hsv, rgb_to_luv, unit_rgb
from torchmil.functional.wavelets import haar_dwt, pad_to_multiple


def _once(compute: Callable[["RegionMaps"], Any]) -> Any:
    """``functools.cached_property`` without its lock, at which ``torch.compile`` would stop fusing."""
    name = compute.__name__

    def get(maps: "RegionMaps") -> Any:
        if name not in maps._maps:
            maps._maps[name] = compute(maps)
        return maps._maps[name]

    return property(get, doc=compute.__doc__)


class RegionMaps:
    """Images ``(B, 3, H, W)`` with regions ``(B, H, W)`` numbered below ``count``.

    Reductions give ``(B, count, C)``. Regions that an image lacks get finite values of no meaning.
    """

    def __init__(self, images: Tensor, regions: Tensor, count: int) -> None:
        self.images, self.regions, self.count = images, regions, count
        self.batch, self.height, self.width = regions.shape
        self._maps: dict[str, Any] = {}
        self._coverage: dict[tuple[int, int, int], Tensor] = {}

    @_once
    def rgb(self) -> Tensor:
        return unit_rgb(self.images).float()

    @_once
    def luv(self) -> Tensor:
        return rgb_to_luv(self.images).float()

    @_once
    def hsv(self) -> Tensor:
        return rgb_to_hsv(self.rgb)

    @_once
    def pyramid(self) -> list[Tensor]:
        """Three Haar levels of lightness, each ``(B, 4, h, w)``."""
        levels = [self.first_level]
        for _ in range(2):
            levels.append(haar_dwt(levels[-1][:, :1])[:, 0])
        return levels

    @_once
    def first_level(self) -> Tensor:
        return haar_dwt(pad_to_multiple(self.luv[:, :1], 2))[:, 0]

    @_once
    def ones(self) -> Tensor:
        return torch.ones((), device=self.regions.device, dtype=torch.float32).expand_as(self.regions)

    def axis(self, length: int) -> Tensor:
        return torch.arange(length, device=self.regions.device, dtype=torch.float32)

    def column_sums(self, values: Tensor) -> Tensor:
        """``(B, C, H, W) -> (B, C, count, W)``. Short runs of additions keep float32 accurate."""
        sums = values.new_zeros(self.batch, values.shape[1], self.count, self.width)
        return sums.scatter_add_(2, self.regions[:, None].expand_as(values), values)

    @_once
    def column_areas(self) -> Tensor:
        return self.column_sums(self.ones[:, None])[:, 0]

    @_once
    def area(self) -> Tensor:
        """``(B, count, 1)`` pixels, and at least one."""
        return self.column_areas.sum(-1, keepdim=True).clamp_min(1)

    @_once
    def centroid(self) -> Tensor:
        """``(B, count, 2)`` mean row and column."""
        row = self.mean(self.axis(self.height)[:, None].expand_as(self.regions)[:, None])
        column = (self.column_areas * self.axis(self.width)).sum(-1, keepdim=True) / self.area
        return torch.cat([row, column], -1)

    @_once
    def mean_luv(self) -> Tensor:
        return self.mean(self.luv)

    def mean(self, values: Tensor) -> Tensor:
        """Each region's mean of a ``(B, C, H, W)`` map."""
        return self.column_sums(values).sum(-1).mT / self.area

    def paint(self, values: Tensor) -> Tensor:
        """``(B, count, C) -> (B, C, H, W)``: each pixel gets its region's value."""
        index = self.regions.flatten(1)[:, None].expand(-1, values.shape[-1], -1)
        return values.mT.contiguous().gather(2, index).unflatten(2, (self.height, self.width))

    def keys(self, bins: Tensor, size: int) -> Tensor:
        """``(B, H, W)`` int64 that tell apart every (region, bin)."""
        return bins.long().add_(self.regions, alpha=size)

    def tally(self, keys: Tensor, size: int, weights: Tensor | None = None) -> Tensor:
        """``(B, count, size)`` pixels, or summed weights, by key."""
        weights = self.ones if weights is None else weights
        totals = weights.new_zeros(self.batch, self.count * size)
        return totals.scatter_add_(1, keys.flatten(1), weights.flatten(1)).view(self.batch, self.count, size)

    def pool(self, cells: Tensor, stride: int = 0) -> Tensor:
        """Each region's mean of a coarse map ``(B, C, h, w)``, cells weighted by the region's pixels in them.

        Cells are ``stride`` pixels wide; without a stride the map is stretched over the image.
        """
        rows, columns = cells.shape[-2:]
        if (rows, columns) == (self.height, self.width):
            return self.mean(cells)
        if (rows, columns, stride) not in self._coverage:
            y, x = (torch.arange(n, device=cells.device) for n in (self.height, self.width))
            if stride:
                y, x = y // stride, x // stride
            else:
                y, x = (2 * y + 1) * rows // (2 * self.height), (2 * x + 1) * columns // (2 * self.width)
            keys = torch.add(y[:, None] * columns + x, self.regions, alpha=rows * columns)
            self._coverage[rows, columns, stride] = self.tally(keys, rows * columns)
        return self._coverage[rows, columns, stride].to(cells.dtype) @ cells.flatten(2).mT / self.area
