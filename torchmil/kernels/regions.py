"""Statistics of maps over each region of an image."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from torchmil.core.devices import constant
from torchmil.core.padding import is_padding
from torchmil.kernels.dispatch import kernel

R = TypeVar("R")
BANDS = 3


class Partition:
    """``(B, H, W)`` int64 region numbers below ``count``, with what kernels have worked out about them.

    Statistics have a row for each of the ``count`` regions. Those that an image lacks get finite values.

    Args:
        extents: for padded images, their own ``(B, 2)`` heights and widths. The padding then becomes one
            more region, the last.
    """

    def __init__(self, ids: Tensor, count: int, extents: Tensor | None = None) -> None:
        if extents is not None:
            ids = ids.masked_fill(is_padding(extents, ids.shape[1:]), count)
            count += 1
        self.ids, self.count = ids.contiguous(), count
        self._extents = extents
        self.batch, self.height, self.width = ids.shape
        self._derived: dict[Any, Any] = {}

    @property
    def extents(self) -> Tensor:
        """``(B, 2)``: each image's height and width, without any padding."""
        if self._extents is not None:
            return self._extents
        return constant((self.height, self.width), self.ids, torch.int64).expand(self.batch, -1)

    def derive(self, key: Any, compute: Callable[[], R]) -> R:
        """``compute()``, run once for each key."""
        if key not in self._derived:
            self._derived[key] = compute()
        return self._derived[key]


def without_gaps(ids: Tensor, count: int) -> Tensor:
    """``(B, H, W)`` regions below ``count``, numbered anew in the same order so that none is absent.

    >>> without_gaps(torch.tensor([[[0, 3], [3, 2]]]), 4).tolist()
    [[[0, 2], [2, 1]]]
    """
    flat = ids.flatten(1).long()
    is_present = flat.new_zeros(len(ids), count).scatter_(1, flat, 1)
    return (is_present.cumsum(1) - 1).gather(1, flat).view(ids.shape).to(ids.dtype)


def _counts(keys: Tensor, size: int, weights: Tensor | None = None) -> Tensor:
    """``(B, size)``: how many pixels have each key. Whole numbers add up alike in any order."""
    keys = keys.flatten(1)
    weights = (
        keys.new_ones((), dtype=torch.float32).expand_as(keys) if weights is None else weights.flatten(1)
    )
    return weights.new_zeros(keys.shape[0], size).scatter_add_(1, keys, weights)


def _sums(values: Tensor, regions: Partition) -> Tensor:
    """``(B, C, H, W)`` to ``(B, count, C)``.

    A GPU adds in no fixed order. In float64, what that changes is far below float32's rounding.
    """
    values = values.flatten(2).double()
    index = regions.ids.flatten(1)[:, None].expand_as(values)
    return values.new_zeros(*values.shape[:2], regions.count).scatter_add_(2, index, values).mT.float()


def _area(regions: Partition) -> Tensor:
    return regions.derive("area", lambda: _counts(regions.ids, regions.count)[..., None])


def _means(values: Tensor, regions: Partition) -> Tensor:
    return _sums(values, regions) / _area(regions).clamp_min(1)


def _paint(values: Tensor, regions: Partition) -> Tensor:
    """``(B, count, C)`` to ``(B, C, H, W)``: each pixel gets its region's value."""
    index = regions.ids.flatten(1)[:, None].expand(-1, values.shape[-1], -1)
    return values.mT.contiguous().gather(2, index).unflatten(2, (regions.height, regions.width))


def pool(cells: Tensor, regions: Partition, stride: int = 0) -> Tensor:
    """``(B, count, C)``: each region's mean of a map ``(B, C, h, w)``, a cell counting once for each pixel.

    Cells are ``stride`` pixels wide. Without a stride, the map is stretched over the image.
    """
    rows, columns = cells.shape[-2:]
    if (rows, columns) == (regions.height, regions.width):
        return _means(cells, regions)

    def coverage() -> Tensor:
        y, x = (torch.arange(n, device=cells.device) for n in (regions.height, regions.width))
        if stride:
            y, x = y // stride, x // stride
        else:
            y, x = (2 * y + 1) * rows // (2 * regions.height), (2 * x + 1) * columns // (2 * regions.width)
        keys = torch.add(y[:, None] * columns + x, regions.ids, alpha=rows * columns)
        return _counts(keys, regions.count * rows * columns).view(regions.batch, regions.count, -1)

    shared = regions.derive(("coverage", rows, columns, stride), coverage)
    return shared.to(cells.dtype) @ cells.flatten(2).mT / _area(regions).clamp_min(1)


@kernel
def region_moments(
    cells: Tensor, regions: Partition, stride: int = 1, order: int = 1, absolute: bool = False
) -> Tensor:
    """``(B, count, order, C)``: each region's mean of a map, then its central moments up to ``order``.

    Args:
        cells: ``(B, C, h, w)``, each cell ``stride`` pixels wide.
        order: 1 or 2; or 3, for a stride of 1.
        absolute: whether to take the moments of the absolute values.
    """
    cells = cells.abs() if absolute else cells
    moments = [pool(cells, regions, stride)]
    if order > 1 and stride == 1:
        centred = cells - _paint(moments[0], regions)
        moments += [_means(centred**power, regions) for power in range(2, order + 1)]
    elif order > 1:
        # A cell may lie in several regions, so it has no one mean to be centred on.
        shift = cells.mean((2, 3))[:, None]
        squares = pool((cells - shift.mT[..., None]).square(), regions, stride)
        moments.append((squares - (moments[0] - shift).square()).clamp_min(0) * (_area(regions) > 0))
    return torch.stack(moments, 2)


@kernel
def region_shapes(regions: Partition, radii: bool = False) -> Tensor:
    """``(B, count, 3)``: each region's pixels, mean row and mean column.

    With ``radii``, three more columns: the mean of |pixel - centroid|^g for g = 1, 2 and 3.
    """
    axes = [torch.arange(n, device=regions.ids.device).float() for n in (regions.height, regions.width)]
    place = torch.stack(torch.meshgrid(*axes, indexing="ij")).expand(regions.batch, -1, -1, -1)
    columns = [_area(regions), _means(place, regions)]
    if radii:
        squared = (place - _paint(columns[1], regions)).square().sum(1)
        columns.append(_means(torch.stack([squared.sqrt(), squared, squared.sqrt() * squared], 1), regions))
    return torch.cat(columns, -1)


@kernel
def region_histogram(cells: Tensor, regions: Partition, size: int, stride: int = 1) -> Tensor:
    """``(B, count, size)``: how many of each region's ``(B, h, w)`` uint8 cells hold each value.

    A cell is ``stride`` pixels wide, and belongs to the region of its first pixel.
    """
    keys = cells.long() + size * regions.ids[:, ::stride, ::stride]
    return _counts(keys, regions.count * size).view(regions.batch, regions.count, size)


@kernel
def region_matches(cells: Tensor, regions: Partition, size: int, distance: int) -> Tensor:
    """``(B, count, size)``: the pairs of a region's pixels that have the same value, by that value.

    The second pixel of a pair lies ``distance`` to the right of the first, or below it.
    """
    keys = cells.long() + size * regions.ids
    matches = torch.zeros_like(keys, dtype=torch.float32)
    matches[:, :, :-distance] += keys[:, :, :-distance] == keys[:, :, distance:]
    matches[:, :-distance] += keys[:, :-distance] == keys[:, distance:]
    return _counts(keys, regions.count * size, matches).view(regions.batch, regions.count, size)


def band_map(regions: Partition) -> Tensor:
    """``(B, H, W)`` uint8: the horizontal band of each pixel."""
    thirds = torch.arange(0, BANDS * regions.height, BANDS, device=regions.ids.device)
    bands = (thirds // regions.extents[:, :1]).clamp_max(BANDS - 1)
    return bands.to(torch.uint8)[..., None].expand_as(regions.ids)


@kernel
def region_bands(regions: Partition) -> Tensor:
    """``(B, count, 3)``: each region's pixels in the top, the middle and the bottom third of the image."""
    return _counts(band_map(regions) + BANDS * regions.ids, regions.count * BANDS).view(
        regions.batch, -1, BANDS
    )
