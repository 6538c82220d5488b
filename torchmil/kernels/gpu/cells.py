"""The cells' filters, in two passes for each scale."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchmil.kernels.cells import CELL, COLOUR_WEIGHT, FAINTEST, LEVELS, halved
from torchmil.kernels.gpu.launching import entries, for_any_size, for_each, pixel

_EXTREMES, _RESPONSES = 6, 12  # the channels that `_describe` writes


def filter_pyramid(luv: Tensor) -> Tensor:
    colours = luv
    extremes, responses = [], []
    for level in range(LEVELS):
        smooth = _blurred(colours)
        cells = _described(colours, smooth, CELL >> level)
        extremes.append(cells[:, :_EXTREMES])
        responses.append(cells[:, _EXTREMES:])
        if level < LEVELS - 1:
            colours = halved(smooth if level else luv)
    # At the coarsest scale a cell is one place, so its highest colours are its colours.
    return torch.cat([extremes[1], *responses[:-1], responses[-1][:, :8], extremes[-1][:, :3]], 1)


def _blurred(planes: Tensor) -> Tensor:
    smooth = planes.new_empty(planes.shape)
    for_each(_blur, planes.numel(), planes, smooth, *planes.shape[2:])
    return smooth


@for_any_size
def _blur(
    total: tl.tensor,
    planes: tl.tensor,
    smooth: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    index, real = entries(total, BLOCK)
    plane = planes + index // (height * width) * height * width
    y, x = index // width % height, index % width
    value = tl.zeros((BLOCK,), tl.float32)
    for i in tl.static_range(3):
        sides = pixel(plane, y - 1, x + i - 1, height, width) + pixel(plane, y + 1, x + i - 1, height, width)
        value += (sides + 2 * pixel(plane, y, x + i - 1, height, width)) * (1 + i % 2)
    tl.store(smooth + index, value / 16, real)


def _described(colours: Tensor, smooth: Tensor, side: int) -> Tensor:
    batch, _, height, width = colours.shape
    cells = colours.new_empty(batch, _EXTREMES + _RESPONSES, height // side, width // side)
    arguments = colours, smooth, cells, height, width, side, int(side == CELL), FAINTEST, COLOUR_WEIGHT
    for_each(_describe, cells[:, :3].numel(), *arguments)
    return cells


@triton.jit
def _edges_and_ridges(
    plane: tl.tensor, y: tl.tensor, x: tl.tensor, height: tl.tensor, width: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The slopes across and down, and the Hessian's larger and smaller eigenvalue."""
    left, right = pixel(plane, y, x - 1, height, width), pixel(plane, y, x + 1, height, width)
    above, below = pixel(plane, y - 1, x, height, width), pixel(plane, y + 1, x, height, width)
    slope_above = pixel(plane, y - 1, x + 1, height, width) - pixel(plane, y - 1, x - 1, height, width)
    slope_below = pixel(plane, y + 1, x + 1, height, width) - pixel(plane, y + 1, x - 1, height, width)
    mean = ((left + right) + (above + below)) / 2 - 2 * pixel(plane, y, x, height, width)
    stretch = (left + right) - (above + below)
    twist = slope_below - slope_above
    gap = tl.sqrt(stretch * stretch + twist * twist / 4) / 2
    return tl.abs(right - left), tl.abs(below - above), mean + gap, mean - gap


@for_any_size
def _describe(
    total: tl.tensor,
    colours: tl.tensor,
    smooth: tl.tensor,
    cells: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    side: tl.tensor,
    is_finest: tl.tensor,
    faintest: tl.tensor,
    colour_weight: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """An entry is one cell of one colour's plane. Lightness gives the ridges, and the others a detail."""
    index, real = entries(total, BLOCK)
    columns = width // side
    size = height // side * columns
    channel = index // size % 3
    start = index // size * height * width
    lightness = colours + start - channel * height * width
    top, left = index % size // columns * side, index % columns * side
    zero = tl.zeros((BLOCK,), tl.float32)
    across, down, detail = zero, zero, zero
    highest, lowest = zero - 1e9, zero + 1e9
    kind = tl.arange(0, 4)[None, :]  # of ridge: larger, -smaller, smaller, -larger
    ridges = tl.zeros((BLOCK, 4), tl.float32)
    strongest = tl.zeros((BLOCK, 4), tl.float32)
    i = 0
    while i < side * side:
        y, x = top + i // side, left + i % side
        colour = tl.load(colours + start + y * width + x)
        highest, lowest = tl.maximum(highest, colour), tl.minimum(lowest, colour)
        partner = pixel(lightness, y ^ (channel // 2), x ^ (channel % 2), height, width)
        grain = partner - tl.load(lightness + y * width + x)
        detail += tl.abs(tl.where(is_finest > 0, grain, colour - tl.load(smooth + start + y * width + x)))
        slope, rise, larger, smaller = _edges_and_ridges(smooth + start, y, x, height, width)
        across += slope
        down += rise
        ridge = tl.where((kind == 1) | (kind == 2), smaller[:, None], larger[:, None])
        ridge = tl.maximum(ridge * (1 - 2 * (kind % 2)), 0.0)
        ridges += ridge
        strongest = tl.maximum(strongest, ridge)
        i += 1
    is_lightness = real & (channel == 0)
    out = cells + index // (3 * size) * 18 * size + index % size
    area = side * side
    tl.store(out + channel * size, colour_weight * highest, real)
    tl.store(out + (3 + channel) * size, colour_weight * lowest, real)
    tl.store(out + 6 * size, tl.log(across / area + faintest), is_lightness)
    tl.store(out + 7 * size, tl.log(down / area + faintest), is_lightness)
    tl.store(out[:, None] + (8 + kind) * size, tl.log(ridges / area + faintest), is_lightness[:, None])
    tl.store(out + (11 + channel) * size, tl.log(detail / area + faintest), real & (channel > 0))
    tl.store(out[:, None] + (14 + kind) * size, tl.log(strongest + faintest), is_lightness[:, None])
