"""Colour conversion and binning, a row at a time."""

import numpy as np
import torch
from numpy import float32 as f32
from torch import Tensor

from torchmil.kernels.color import KNEE, TO_UYD, WHITE_U, WHITE_V, ColorGrid, linear_table
from torchmil.kernels.cpu.compiling import exact, in_parallel

_MATRIX = np.array(TO_UYD, dtype=f32)


def rgb_to_luv(images: Tensor, halve: bool = False) -> Tensor:
    if images.dtype != torch.uint8:
        return NotImplemented
    height, width = (side // (1 + halve) for side in images.shape[2:])
    luv = images.new_empty((len(images), 3, height, width), dtype=torch.float32)
    table = linear_table(images.device)
    scratch = [((3, width), f32), (width, np.uint8)]
    in_parallel(
        _luv, len(images) * height, images.numel(), images.contiguous(), halve, table, luv, scratch=scratch
    )
    return luv


@exact
def _cube_root(y: np.float32) -> np.float32:
    """On KNEE..1: a blend of the square and fourth roots, then two of Halley's steps."""
    half = np.sqrt(y)
    t = f32(0.42) * half + f32(0.58) * np.sqrt(half)
    for _ in range(2):
        cube = t * t * t
        t += t * (y - cube) / (cube + cube + y)
    return t


@exact
def _luv(
    start: int,
    stop: int,
    images: np.ndarray,
    halve: bool,
    table: np.ndarray,
    luv: np.ndarray,
    linear: np.ndarray,
    small: np.ndarray,
) -> None:
    height, width = luv.shape[2:]
    red, green, blue, m = linear[0], linear[1], linear[2], _MATRIX
    for task in range(start, stop):
        image, row = task // height, task % height
        for channel in range(3):
            values = images[image, channel, row]
            if halve:
                top, bottom = images[image, channel, 2 * row], images[image, channel, 2 * row + 1]
                for x in range(width):
                    total = top[2 * x] + top[2 * x + 1] + bottom[2 * x] + bottom[2 * x + 1]
                    small[x] = (total + 1 + (total >> 2 & 1)) >> 2  # halves round to even
                values = small
            for x in range(width):
                linear[channel, x] = table[values[x]]
        light, us, vs = luv[image, 0, row], luv[image, 1, row], luv[image, 2, row]
        for x in range(width):
            y = m[1, 0] * red[x] + m[1, 1] * green[x] + m[1, 2] * blue[x]
            us[x] = y
            light[x] = min(_cube_root(max(y, f32(KNEE))) * f32(116) - f32(16), y * f32(903.3))
        for x in range(width):
            inverse = f32(1) / (m[2, 0] * red[x] + m[2, 1] * green[x] + m[2, 2] * blue[x] + f32(1e-12))
            u = m[0, 0] * red[x] + m[0, 1] * green[x] + m[0, 2] * blue[x]
            vs[x] = (us[x] * inverse - f32(WHITE_V / 9)) * f32(13 * 9) * light[x]
            us[x] = (u * inverse - f32(WHITE_U)) * f32(13) * light[x]


def color_cells(planes: Tensor, grid: ColorGrid) -> Tensor:
    cells = planes.new_empty(planes[:, 0].shape, dtype=torch.uint8)
    unit = f32(1 / 255 if planes.dtype == torch.uint8 else 1)
    arguments = planes.contiguous(), unit, grid.hsv, np.array(grid.steps, dtype=f32), cells
    in_parallel(_cells, len(planes) * planes.shape[2], planes.numel(), *arguments)
    return cells


@exact
def _level(value: np.float32, scale: np.float32, offset: np.float32, last: np.float32) -> np.float32:
    return min(max(np.floor(value * scale + offset), f32(0)), last)


@exact
def _cells(
    start: int,
    stop: int,
    planes: np.ndarray,
    unit: np.float32,
    hsv: bool,
    steps: np.ndarray,
    cells: np.ndarray,
) -> None:
    height, width = planes.shape[2:]
    s0, o0, l0 = steps[0, 0], steps[0, 1], steps[0, 2]
    s1, o1, l1 = steps[1, 0], steps[1, 1], steps[1, 2]
    s2, o2, l2 = steps[2, 0], steps[2, 1], steps[2, 2]
    for task in range(start, stop):
        image, row = task // height, task % height
        first, second, third = planes[image, 0, row], planes[image, 1, row], planes[image, 2, row]
        out = cells[image, row]
        for x in range(width):
            r, g, b = f32(first[x]) * unit, f32(second[x]) * unit, f32(third[x]) * unit
            if hsv:
                value = max(r, g, b)
                chroma = value - min(r, g, b)
                other = b - r + f32(2) * chroma if value == g else r - g + f32(4) * chroma
                hue = (g - b if value == r else other) / max(f32(6) * chroma, f32(1e-12))
                r, g, b = hue - np.floor(hue), chroma / max(value, f32(1e-12)), value
            cell = _level(r, s0, o0, l0) * (l1 + f32(1)) + _level(g, s1, o1, l1)
            out[x] = np.int32(cell * (l2 + f32(1)) + _level(b, s2, o2, l2))
