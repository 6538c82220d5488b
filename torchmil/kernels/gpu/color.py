"""Colour conversion and binning, each in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchmil.core.devices import constant
from torchmil.kernels.color import KNEE, TO_UYD, WHITE_U, WHITE_V, ColorGrid
from torchmil.kernels.gpu.launching import entries, for_any_size, for_each


def rgb_to_luv(images: Tensor, halve: bool = False) -> Tensor:
    if images.dtype != torch.uint8:
        return NotImplemented
    height, width = (side // (1 + halve) for side in images.shape[2:])
    luv = images.new_empty((len(images), 3, height, width), dtype=torch.float32)
    matrix = constant(TO_UYD, images, torch.float32)
    for_each(
        _luv,
        luv.numel() // 3,
        images,
        matrix,
        luv,
        height * width,
        width,
        KNEE,
        WHITE_U,
        WHITE_V,
        HALVE=halve,
    )
    return luv


@triton.jit
def _linear(images: tl.tensor, at: tl.tensor, width: tl.tensor, HALVE: tl.constexpr) -> tl.tensor:
    if HALVE:
        corner = images + 4 * at - 2 * (at % width)
        total = tl.load(corner).to(tl.int32) + tl.load(corner + 1).to(tl.int32)
        total += tl.load(corner + 2 * width).to(tl.int32) + tl.load(corner + 2 * width + 1).to(tl.int32)
        value = ((total + 1 + ((total >> 2) & 1)) >> 2).to(tl.float32) / 255  # halves round to even
    else:
        value = tl.load(images + at).to(tl.float32) / 255
    return tl.where(value > 0.04045, tl.exp(2.4 * tl.log((value + 0.055) / 1.055)), value / 12.92)


@triton.jit
def _mix(row: tl.tensor, r: tl.tensor, g: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.load(row) * r + tl.load(row + 1) * g + tl.load(row + 2) * b


@for_any_size
def _luv(
    total: tl.tensor,
    images: tl.tensor,
    matrix: tl.tensor,
    luv: tl.tensor,
    plane: tl.tensor,
    width: tl.tensor,
    knee: tl.tensor,
    white_u: tl.tensor,
    white_v: tl.tensor,
    HALVE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index, real = entries(total, BLOCK)
    at = index // plane * 3 * plane + index % plane
    r, g = _linear(images, at, width, HALVE), _linear(images, at + plane, width, HALVE)
    b = _linear(images, at + 2 * plane, width, HALVE)
    y, denominator = _mix(matrix + 3, r, g, b), _mix(matrix + 6, r, g, b) + 1e-12
    light = tl.minimum(tl.exp(tl.log(tl.maximum(y, knee)) / 3) * 116 - 16, y * 903.3)
    tl.store(luv + at, light, real)
    tl.store(luv + at + plane, 13 * light * (_mix(matrix, r, g, b) / denominator - white_u), real)
    tl.store(luv + at + 2 * plane, 13 * light * (9 * y / denominator - white_v), real)


def color_cells(planes: Tensor, grid: ColorGrid) -> Tensor:
    cells = planes.new_empty(planes[:, 0].shape, dtype=torch.uint8)
    unit, steps = 255.0 if planes.dtype == torch.uint8 else 1.0, constant(grid.steps, planes, torch.float32)
    for_each(_cells, cells.numel(), planes, steps, cells, cells[0].numel(), unit, HSV=grid.hsv)
    return cells


@triton.jit
def _refine(cell: tl.tensor, value: tl.tensor, step: tl.tensor) -> tl.tensor:
    last = tl.load(step + 2)
    return cell * (last + 1) + tl.minimum(
        tl.maximum(tl.floor(value * tl.load(step) + tl.load(step + 1)), 0.0), last
    )


@for_any_size
def _cells(
    total: tl.tensor,
    planes: tl.tensor,
    steps: tl.tensor,
    cells: tl.tensor,
    plane: tl.tensor,
    unit: tl.tensor,
    HSV: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index, real = entries(total, BLOCK)
    at = planes + index // plane * 3 * plane + index % plane
    r, g = tl.load(at).to(tl.float32) / unit, tl.load(at + plane).to(tl.float32) / unit
    b = tl.load(at + 2 * plane).to(tl.float32) / unit
    if HSV:
        # Differences of the stored values are exact, so a fused multiply cannot push a hue below zero.
        red, green = tl.load(at).to(tl.float32), tl.load(at + plane).to(tl.float32)
        blue = tl.load(at + 2 * plane).to(tl.float32)
        value = tl.maximum(tl.maximum(red, green), blue)
        chroma = value - tl.minimum(tl.minimum(red, green), blue)
        other = tl.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
        hue = tl.where(value == red, green - blue, other) / tl.maximum(6 * chroma, 1e-12)
        r, g, b = hue - tl.floor(hue), chroma / tl.maximum(value, 1e-12), value / unit
    cell = _refine(_refine(_refine(0.0, r, steps), g, steps + 3), b, steps + 6)
    tl.store(cells + index, cell.to(tl.int32).to(tl.uint8), real)
