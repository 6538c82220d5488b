"""Colour spaces, and the cell of a colour grid that each pixel falls in.

The conversions equal kornia's, which the tests check.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torchmil.core.devices import at_least_float32, constant
from torchmil.kernels.dispatch import kernel

# Rows give 4X, Y and X + 15Y + 3Z from linear sRGB, so that u' and v' are one division away.
_X, _Y, _Z = (0.412453, 0.357580, 0.180423), (0.212671, 0.715160, 0.072169), (0.019334, 0.119193, 0.950227)
TO_UYD = (tuple(4 * x for x in _X), _Y, tuple(x + 15 * y + 3 * z for x, y, z in zip(_X, _Y, _Z)))
_WHITE = 0.95047 + 15 + 3 * 1.08883  # D65
WHITE_U, WHITE_V = 4 * 0.95047 / _WHITE, 9 / _WHITE
KNEE = 0.008856  # the Y below which lightness is a straight line

# Moves the edges of the cells off the values that 8-bit colours hit exactly, where rounding would decide.
_NUDGE = 1e-4


class ColorGrid(NamedTuple):
    """An even grid over three channels. With ``hsv``, RGB pixels are converted to HSV first."""

    levels: tuple[int, int, int]
    low: tuple[float, float, float] = (0, 0, 0)
    high: tuple[float, float, float] = (1, 1, 1)
    hsv: bool = False

    @property
    def size(self) -> int:
        return self.levels[0] * self.levels[1] * self.levels[2]

    @property
    def steps(self) -> tuple[tuple[float, float, float], ...]:
        """Per channel: a value's level is floor(value x scale + offset), and at most the last."""
        scales = [count / (stop - start) for count, start, stop in zip(self.levels, self.low, self.high)]
        return tuple((s, _NUDGE - start * s, n - 1.0) for s, start, n in zip(scales, self.low, self.levels))


def unit_rgb(images: Tensor) -> Tensor:
    """Floats in 0..1, at least float32."""
    if images.dtype == torch.uint8:
        return images.contiguous().float().div_(255)
    return at_least_float32(images).clamp(0, 1).contiguous()


def _power(x: Tensor, exponent: float) -> Tensor:
    return (x.log() * exponent).exp_()  # faster than pow on a CPU


def _linear(rgb: Tensor) -> Tensor:
    return torch.where(rgb > 0.04045, _power((rgb + 0.055) / 1.055, 2.4), rgb / 12.92)


def linear_table(device: torch.device) -> Tensor:
    """``(256,)``: the linear intensity of each 8-bit sRGB value."""
    return _linear(torch.arange(256, device=device, dtype=torch.float32) / 255)


@kernel
def rgb_to_luv(images: Tensor, halve: bool = False) -> Tensor:
    """``(B, 3, H, W)`` sRGB, uint8 or 0..1, to CIE L*u*v* with L in 0..100.

    With ``halve``, each 2x2 block of a uint8 image of even size first becomes its rounded mean.
    """
    if halve:
        rows = images[..., 0::2, :].to(torch.int16) + images[..., 1::2, :].to(torch.int16)
        images = (rows[..., 0::2] + rows[..., 1::2]).float().div_(4).round_().to(torch.uint8)
    batch, _, height, width = images.shape
    if images.dtype == torch.uint8:
        table = linear_table(images.device)
        linear = table.expand(batch * 3, -1).gather(1, images.reshape(batch * 3, -1).long())
    else:
        linear = _linear(unit_rgb(images))
    matrix = constant(TO_UYD, linear, linear.dtype)
    u, y, denominator = (matrix.expand(batch, 3, 3) @ linear.view(batch, 3, -1)).unbind(1)
    # The line below the knee is the cube root's tangent, so the lower of the two is the curve.
    light = torch.minimum(_power(y.clamp_min(KNEE), 1 / 3) * 116 - 16, y * 903.3)
    inverse = (denominator + 1e-12).reciprocal_()
    u = (u * inverse).sub_(WHITE_U).mul_(13) * light
    v = (y * inverse).sub_(WHITE_V / 9).mul_(13 * 9) * light
    return torch.stack([light, u, v], 1).view(batch, 3, height, width)


def rgb_to_hsv(rgb: Tensor) -> Tensor:
    """``(B, 3, H, W)`` floats to hue in turns, saturation in 0..1, and value in the input's unit."""
    r, g, b = rgb.unbind(1)
    value = torch.maximum(torch.maximum(r, g), b)
    chroma = value - torch.minimum(torch.minimum(r, g), b)
    sixths = torch.where(value == r, g - b, torch.where(value == g, b - r + 2 * chroma, r - g + 4 * chroma))
    hue = sixths / (6 * chroma).clamp_min(1e-12)
    return torch.stack([hue - hue.floor(), chroma / value.clamp_min(1e-12), value], 1)


@kernel
def color_cells(planes: Tensor, grid: ColorGrid) -> Tensor:
    """``(B, 3, H, W)`` to the ``(B, H, W)`` uint8 number of each pixel's cell.

    uint8 counts as 0..1, and values outside the grid go to its end cells.
    """
    planes = unit_rgb(planes) if planes.dtype == torch.uint8 else planes
    planes = rgb_to_hsv(planes) if grid.hsv else planes
    cell = torch.zeros_like(planes[:, 0])
    for plane, (scale, offset, last) in zip(planes.unbind(1), grid.steps):
        cell = cell * (last + 1) + (plane * scale + offset).floor().clamp(0, last)
    return cell.to(torch.uint8)
