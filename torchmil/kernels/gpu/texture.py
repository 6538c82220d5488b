"""The Haar transform, local binary patterns and dense SIFT."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchmil.core.devices import constant
from torchmil.kernels.gpu.launching import entries, for_any_size, for_each, launch, pixel
from torchmil.kernels.texture import ARCTANGENT, PATTERN_OF_CODE, SIFT_CLIP, SIFT_EPSILON, TIE_STEP, halved

# The Haar transform and the maps of its bands, each in one pass.


@triton.jit
def _block(plane: tl.tensor, cell: tl.tensor, height: tl.tensor, width: tl.tensor) -> tl.tensor:
    """The four values of a 2x2 block, with the plane's edge repeated."""
    y, x = cell // ((width + 1) // 2) * 2, cell % ((width + 1) // 2) * 2
    top, bottom, right = (
        plane + y * width,
        plane + tl.minimum(y + 1, height - 1) * width,
        tl.minimum(x + 1, width - 1),
    )
    return tl.load(top + x), tl.load(top + right), tl.load(bottom + x), tl.load(bottom + right)


def haar(planes: Tensor, channels: tuple[int, ...]) -> Tensor:
    bands, chosen = halved(planes, 4 * len(channels)), constant(channels, planes, torch.int32)
    for_each(
        _haar,
        bands.numel() // 4,
        planes,
        chosen,
        bands,
        len(channels),
        *planes.shape[1:],
        bands[0, 0].numel(),
    )
    return bands


@for_any_size
def _haar(
    total: tl.tensor,
    planes: tl.tensor,
    chosen: tl.tensor,
    bands: tl.tensor,
    count: tl.tensor,
    channels: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    cells: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    index, real = entries(total, BLOCK)
    number, cell = index // cells, index % cells
    plane = planes + (number // count * channels + tl.load(chosen + number % count)) * height * width
    a, b, c, d = _block(plane, cell, height, width)
    out = bands + 4 * number * cells + cell
    tl.store(out, ((a + c) + (b + d)) * 0.5, real)
    tl.store(out + cells, ((a - c) + (b - d)) * 0.5, real)
    tl.store(out + 2 * cells, ((a + c) - (b + d)) * 0.5, real)
    tl.store(out + 3 * cells, ((a - c) - (b - d)) * 0.5, real)


def block_energy(bands: Tensor) -> Tensor:
    energy = halved(bands, 3)
    for_each(_energy, energy.numel(), bands, energy, *bands.shape[2:], energy[0, 0].numel())
    return energy


@for_any_size
def _energy(
    total: tl.tensor,
    bands: tl.tensor,
    energy: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    cells: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    index, real = entries(total, BLOCK)
    number = index // cells
    a, b, c, d = _block(bands + (number + number // 3 + 1) * height * width, index % cells, height, width)
    tl.store(energy + index, tl.sqrt(a * a + b * b + c * c + d * d) * 0.5, real)


def edge_types(bands: Tensor, threshold: float) -> Tensor:
    types = bands.new_empty(len(bands), 5, *bands.shape[2:])
    for_each(
        _edges,
        types.numel() // 5,
        bands,
        types,
        bands.shape[1],
        bands[0, 0].numel(),
        float(threshold),
        TIE_STEP * threshold,
    )
    return types


@for_any_size
def _edges(
    total: tl.tensor,
    bands: tl.tensor,
    types: tl.tensor,
    channels: tl.tensor,
    cells: tl.tensor,
    threshold: tl.tensor,
    step: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    index, real = entries(total, BLOCK)
    at, out = (
        bands + index // cells * channels * cells + index % cells,
        types + index // cells * 5 * cells + index % cells,
    )
    lh, hl, hh = tl.load(at + cells), tl.load(at + 2 * cells), tl.load(at + 3 * cells)
    a, b, e = tl.abs(lh), tl.abs(hl) - step, 2 * tl.abs(hh) - 4 * step
    c, d = tl.abs(lh + hl) * 0.70710678 - 2 * step, tl.abs(lh - hl) * 0.70710678 - 3 * step
    best = tl.maximum(tl.maximum(tl.maximum(a, b), tl.maximum(c, d)), tl.maximum(e, threshold))
    tl.store(out, (a >= best).to(tl.float32), real)
    tl.store(out + cells, (b >= best).to(tl.float32), real)
    tl.store(out + 2 * cells, (c >= best).to(tl.float32), real)
    tl.store(out + 3 * cells, (d >= best).to(tl.float32), real)
    tl.store(out + 4 * cells, (e >= best).to(tl.float32), real)


# Local binary patterns in one pass, and dense SIFT in two.


def binary_patterns(planes: Tensor, margin: float) -> Tensor:
    patterns, table = (
        planes.new_empty(planes[:, 0].shape, dtype=torch.uint8),
        constant(PATTERN_OF_CODE, planes, torch.uint8),
    )
    for_each(_patterns, patterns.numel(), planes, table, patterns, *planes.shape[1:], float(margin))
    return patterns


@for_any_size
def _patterns(
    total: tl.tensor,
    planes: tl.tensor,
    table: tl.tensor,
    patterns: tl.tensor,
    channels: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    margin: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    index, real = entries(total, BLOCK)
    plane, y, x = (
        planes + index // (height * width) * channels * height * width,
        index // width % height,
        index % width,
    )
    bar, code = pixel(plane, y, x, height, width) + margin, tl.zeros_like(index)
    for i in tl.static_range(3):  # the top row is bits 0 to 2, and the bottom row bits 6 to 4
        code += (pixel(plane, y - 1, x + i - 1, height, width) > bar).to(tl.int32) << i
        code += (pixel(plane, y + 1, x + i - 1, height, width) > bar).to(tl.int32) << (6 - i)
    code += (pixel(plane, y, x + 1, height, width) > bar).to(tl.int32) << 3
    code += (pixel(plane, y, x - 1, height, width) > bar).to(tl.int32) << 7
    tl.store(patterns + index, tl.load(table + code), real)


def dense_sift(planes: Tensor, white: float) -> Tensor:
    rows, columns = (triton.cdiv(side, 4) for side in planes.shape[2:])
    cells = planes.new_empty(len(planes), 8, rows + 1, columns + 1)
    descriptors, series = (
        planes.new_empty(len(planes), 128, rows, columns),
        constant(ARCTANGENT, planes, torch.float32),
    )
    total = cells.numel() // 8
    launch(
        _sift_cells,
        triton.cdiv(total, 32),
        total,
        planes,
        series,
        cells,
        *planes.shape[1:],
        rows,
        columns,
        float(white),
        SIFT_EPSILON,
        BLOCK=32,
    )
    total = descriptors.numel() // 128
    launch(
        _sift_descriptors,
        triton.cdiv(total, 32),
        total,
        cells,
        descriptors,
        rows,
        columns,
        SIFT_CLIP,
        SIFT_EPSILON,
        BLOCK=32,
    )
    return descriptors


@triton.jit
def _direction(dy: tl.tensor, dx: tl.tensor, series: tl.tensor) -> tl.tensor:
    """atan2 in eighths of a turn, 0..8."""
    t = tl.minimum(tl.abs(dx), tl.abs(dy)) / tl.maximum(tl.maximum(tl.abs(dx), tl.abs(dy)), 1e-30)
    angle = tl.zeros_like(t)
    for i in tl.static_range(9):
        angle = angle * t * t + tl.load(series + i)
    angle *= t * 1.2732395447  # 4 / pi
    angle = tl.where(tl.abs(dy) > tl.abs(dx), 2 - angle, angle)
    angle = tl.where(dx < 0, 4 - angle, angle)
    return tl.where(dy < 0, 8 - angle, angle)


@for_any_size
def _sift_cells(
    total: tl.tensor,
    planes: tl.tensor,
    series: tl.tensor,
    cells: tl.tensor,
    channels: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    white: tl.tensor,
    epsilon: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    index, real = entries(total, BLOCK)
    size = (rows + 1) * (columns + 1)
    image, cell, i, j = (
        index // size,
        index % size,
        tl.arange(0, 16)[None, :] // 4,
        tl.arange(0, 16)[None, :] % 4,
    )
    y, x = (cell // (columns + 1) * 4 - 2)[:, None] + i, (cell % (columns + 1) * 4 - 2)[:, None] + j
    plane = planes + (image * channels * height * width)[:, None]
    dx = (pixel(plane, y, x + 1, height, width) - pixel(plane, y, x - 1, height, width)) / (2 * white)
    dy = (pixel(plane, y + 1, x, height, width) - pixel(plane, y - 1, x, height, width)) / (2 * white)
    squared, angle = dx * dx + dy * dy, _direction(dy, dx + epsilon, series)
    votes = (y >= 0) & (y < 4 * rows) & (x >= 0) & (x < 4 * columns) & (squared > 0)
    tent = tl.where((i == 0) | (i == 3), 0.25, 0.75) * tl.where((j == 0) | (j == 3), 0.25, 0.75)
    vote = tl.where(votes, tl.sqrt(squared + epsilon) * tent, 0.0)
    for o in tl.static_range(8):
        away = tl.abs(angle - o)
        share = tl.maximum(1 - tl.minimum(away, 8 - away), 0.0)
        tl.store(cells + (image * 8 + o) * size + cell, tl.sum(vote * share, 1), real)


@for_any_size
def _sift_descriptors(
    total: tl.tensor,
    cells: tl.tensor,
    descriptors: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    clip: tl.tensor,
    epsilon: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    index, real = entries(total, BLOCK)
    image, place, c = (
        (index // (rows * columns))[None, :],
        (index % (rows * columns))[None, :],
        tl.arange(0, 128)[:, None],
    )
    y, x = place // columns + c // 4 % 4 - 1, place % columns + c % 4 - 1
    inside = (y >= 0) & (y <= rows) & (x >= 0) & (x <= columns)
    values = tl.load(cells + ((image * 8 + c // 16) * (rows + 1) + y) * (columns + 1) + x, inside, 0.0)
    clipped = tl.minimum(values / tl.maximum(tl.sqrt(tl.sum(values * values, 0)), 1e-12)[None, :], clip)
    rooted = tl.sqrt(clipped / tl.maximum(tl.sum(clipped, 0), 1e-12)[None, :] + epsilon)
    tl.store(descriptors + (image * 128 + c) * rows * columns + place, rooted, real[None, :])
