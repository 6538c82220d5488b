"""Statistics by region. Each tile of pixels writes its own sums, and torch adds them in a fixed order."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchmil.kernels.gpu.launching import entries, for_any_size, for_each, launch
from torchmil.kernels.regions import BANDS, Partition, band_map

_SIDE, _CHANNELS = 32, 4  # of a tile
_MOST_PARTS = 2**28


def _sums(
    regions: Partition, cells: Tensor | None, stride: int, absolute: bool, centre: Tensor | None
) -> Tensor:
    """``(B, count, 3, C)`` sums of 1, v and 0 for the values v; around a centre, of v^2, v^3 and 0.

    Without cells, the values are the row and the column; around a centre, the sums are of the radius,
    its square and its cube.
    """
    across, down = triton.cdiv(regions.width, _SIDE), triton.cdiv(regions.height, _SIDE)
    channels, rows, columns = (2, 0, 0) if cells is None else cells.shape[1:]
    shape = regions.batch, down * across, regions.count, 3, channels
    parts = regions.ids.new_zeros(shape, dtype=torch.float32)
    groups = triton.cdiv(channels, _CHANNELS)
    tensors = regions.ids, parts if cells is None else cells, parts if centre is None else centre, parts
    sizes = (
        regions.height,
        regions.width,
        regions.count,
        channels,
        rows,
        columns,
        stride,
        down,
        across,
        groups,
    )
    flags = {"PLACES": cells is None, "CENTRED": centre is not None, "ABSOLUTE": absolute}
    launch(
        _tile_sums,
        regions.batch * down * across * groups,
        *tensors,
        *sizes,
        SIDE=_SIDE,
        CHANNELS=_CHANNELS,
        **flags,
    )
    return parts.sum(1)


@for_any_size
def _tile_sums(
    ids: tl.tensor,
    cells: tl.tensor,
    centres: tl.tensor,
    parts: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    count: tl.tensor,
    channels: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    stride: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    groups: tl.tensor,
    PLACES: tl.constexpr,
    CENTRED: tl.constexpr,
    ABSOLUTE: tl.constexpr,
    SIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    tile, c = tl.program_id(0) // groups, tl.program_id(0) % groups * CHANNELS + tl.arange(0, CHANNELS)
    image, pixel = tile // (down * across), tl.arange(0, SIDE * SIDE)
    y, x = tile // across % down * SIDE + pixel // SIDE, tile % across * SIDE + pixel % SIDE
    inside, wanted = (y < height) & (x < width), c < channels
    owner = tl.load(ids + (image * height + y) * width + x, inside, count).to(tl.int32)
    if PLACES:
        values = tl.where(c[:, None] == 0, y[None, :], x[None, :]).to(tl.float32)
    else:
        at = ((image * channels + c[:, None]) * rows + (y // stride)[None, :]) * columns + (x // stride)[
            None, :
        ]
        values = tl.load(cells + at, wanted[:, None] & inside[None, :], 0.0)
    if ABSOLUTE:
        values = tl.abs(values)
    region = tl.min(owner, 0)
    while region < count:  # through the regions that the tile holds
        member = (owner == region)[None, :] & wanted[:, None]
        out = parts + (tile * count + region) * 3 * channels + c
        if CENTRED:
            centre = tl.load(centres + (image * count + region) * channels + c, wanted, 0.0)
            step = tl.where(member, values - centre[:, None], 0.0)
            if PLACES:
                squared = tl.sum(step * step, 0)
                tl.store(out, tl.sum(tl.sqrt(squared), 0), wanted)
                tl.store(out + channels, tl.sum(squared, 0), wanted)
                tl.store(out + 2 * channels, tl.sum(squared * tl.sqrt(squared), 0), wanted)
            else:
                tl.store(out, tl.sum(step * step, 1), wanted)
                tl.store(out + channels, tl.sum(step * step * step, 1), wanted)
        else:
            tl.store(out, tl.sum(member.to(tl.float32), 1), wanted)
            tl.store(out + channels, tl.sum(tl.where(member, values, 0.0), 1), wanted)
        region = tl.min(tl.where(owner > region, owner, count), 0)


def _too_many(regions: Partition, channels: int) -> bool:
    return regions.ids.numel() // _SIDE**2 * regions.count * 3 * channels > _MOST_PARTS


def region_moments(
    cells: Tensor, regions: Partition, stride: int = 1, order: int = 1, absolute: bool = False
) -> Tensor:
    if _too_many(regions, cells.shape[1]):
        return NotImplemented
    sums = _sums(regions, cells, stride, absolute, None)
    area = regions.derive("divisor", lambda: sums[:, :, :1, :1].clamp_min(1))
    mean = sums[:, :, 1:2] / area
    if order == 1:
        return mean
    return torch.cat([mean, _sums(regions, cells, stride, absolute, mean)[:, :, : order - 1] / area], 2)


def region_shapes(regions: Partition, radii: bool = False) -> Tensor:
    if _too_many(regions, 2):
        return NotImplemented
    sums = _sums(regions, None, 1, False, None)
    area = sums[:, :, 0, :1]
    columns = [area, sums[:, :, 1] / area.clamp_min(1)]
    if radii:
        columns.append(_sums(regions, None, 1, False, columns[1])[..., 0] / area.clamp_min(1))
    return torch.cat(columns, -1)


def _tally(cells: Tensor, regions: Partition, size: int, stride: int, distance: int) -> Tensor:
    counts = cells.new_zeros((regions.batch, regions.count, size), dtype=torch.int32)
    shape = *cells.shape[1:], regions.height, regions.width, regions.count, size, stride, distance
    for_each(_count, cells.numel(), cells, regions.ids, counts, *shape, PAIRS=distance > 0)
    return counts.float()


@for_any_size
def _count(
    total: tl.tensor,
    cells: tl.tensor,
    ids: tl.tensor,
    counts: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    count: tl.tensor,
    size: tl.tensor,
    stride: tl.tensor,
    distance: tl.tensor,
    PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index, real = entries(total, BLOCK)
    image, y, x = index // (rows * columns), index // columns % rows, index % columns
    value = tl.load(cells + index).to(tl.int32)
    owner = tl.load(ids + (image * height + y * stride) * width + x * stride).to(tl.int32)
    votes = real.to(tl.int32)
    if PAIRS:
        right, below = real & (x + distance < width), real & (y + distance < height)
        first, second = index + distance, index + distance * width
        right &= (tl.load(cells + first, right, 0) == value) & (tl.load(ids + first, right, 0) == owner)
        below &= (tl.load(cells + second, below, 0) == value) & (tl.load(ids + second, below, 0) == owner)
        votes = right.to(tl.int32) + below.to(tl.int32)
    tl.atomic_add(counts + (image * count + owner) * size + value, votes, votes > 0, sem="relaxed")


def region_histogram(cells: Tensor, regions: Partition, size: int, stride: int = 1) -> Tensor:
    return _tally(cells, regions, size, stride, 0)


def region_matches(cells: Tensor, regions: Partition, size: int, distance: int) -> Tensor:
    return _tally(cells, regions, size, 1, distance)


def region_bands(regions: Partition) -> Tensor:
    return _tally(band_map(regions), regions, BANDS, 1, 0)
