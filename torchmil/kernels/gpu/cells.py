"""The cells' filters, each in one pass."""

import triton.language as tl
from torch import Tensor

from torchmil.kernels.cells import FAINTEST, pyramid_by
from torchmil.kernels.gpu.launching import entries, for_any_size, for_each, pixel


def filter_pyramid(images: Tensor) -> list[Tensor]:
    return pyramid_by(images, _blurred, _edges_and_ridges, _by_cell)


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


def _edges_and_ridges(grey: Tensor) -> Tensor:
    responses = grey.new_empty(len(grey), 6, *grey.shape[2:])
    for_each(_respond, grey.numel(), grey, responses, *grey.shape[2:])
    return responses


@for_any_size
def _respond(
    total: tl.tensor,
    grey: tl.tensor,
    responses: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    index, real = entries(total, BLOCK)
    size = height * width
    plane = grey + index // size * size
    y, x = index // width % height, index % width
    left, right = pixel(plane, y, x - 1, height, width), pixel(plane, y, x + 1, height, width)
    above, below = pixel(plane, y - 1, x, height, width), pixel(plane, y + 1, x, height, width)
    slope_above = pixel(plane, y - 1, x + 1, height, width) - pixel(plane, y - 1, x - 1, height, width)
    slope_below = pixel(plane, y + 1, x + 1, height, width) - pixel(plane, y + 1, x - 1, height, width)
    mean = ((left + right) + (above + below)) / 2 - 2 * pixel(plane, y, x, height, width)
    stretch = (left + right) - (above + below)
    twist = slope_below - slope_above
    gap = tl.sqrt(stretch * stretch + twist * twist / 4) / 2
    out = responses + index // size * 6 * size + index % size
    tl.store(out, tl.abs(right - left), real)
    tl.store(out + size, tl.abs(below - above), real)
    tl.store(out + 2 * size, tl.maximum(mean + gap, 0.0), real)
    tl.store(out + 3 * size, tl.maximum(gap - mean, 0.0), real)
    tl.store(out + 4 * size, tl.maximum(mean - gap, 0.0), real)
    tl.store(out + 5 * size, tl.maximum(-mean - gap, 0.0), real)


def _by_cell(responses: Tensor, side: int) -> Tensor:
    batch, channels, height, width = responses.shape
    cells = responses.new_empty(batch, channels + 4, height // side, width // side)
    for_each(_pool, cells.numel(), responses, cells, channels, *cells.shape[2:], side, FAINTEST)
    return cells


@for_any_size
def _pool(
    total: tl.tensor,
    responses: tl.tensor,
    cells: tl.tensor,
    channels: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    side: tl.tensor,
    faintest: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    index, real = entries(total, BLOCK)
    image = index // (rows * columns * (channels + 4))
    channel = index // (rows * columns) % (channels + 4)
    is_mean = channel < channels  # the last four are the strongest ridges, which start at channel 2
    plane = image * channels + tl.where(is_mean, channel, channel - channels + 2)
    corner = ((plane * rows + index // columns % rows) * side * columns + index % columns) * side
    added = tl.zeros((BLOCK,), tl.float32)
    strongest = tl.zeros((BLOCK,), tl.float32)
    i = 0
    while i < side * side:
        value = tl.load(responses + corner + i // side * side * columns + i % side)
        added += value
        strongest = tl.maximum(strongest, value)
        i += 1
    tl.store(cells + index, tl.log(tl.where(is_mean, added / (side * side), strongest) + faintest), real)
