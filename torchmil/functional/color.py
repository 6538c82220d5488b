"""Image batches as the stages take them, and their colour spaces.

The conversions equal kornia's, which the tests check, in a third of the passes over memory.
"""

import torch
from torch import Tensor

from torchmil.errors import InputError
from torchmil.runtime import at_least_float32, can_read

# Rows give 4X, Y and X + 15Y + 3Z from linear sRGB, so that u' and v' are one division away.
_X, _Y, _Z = (0.412453, 0.357580, 0.180423), (0.212671, 0.715160, 0.072169), (0.019334, 0.119193, 0.950227)
_TO_UYD = [[4 * x for x in _X], list(_Y), [x + 15 * y + 3 * z for x, y, z in zip(_X, _Y, _Z)]]
_WHITE = 0.95047 + 15 + 3 * 1.08883  # D65
_WHITE_U, _WHITE_V = 4 * 0.95047 / _WHITE, 9 / _WHITE


def check_images(images: Tensor) -> None:
    """Require ``(B, 3, H, W)``, uint8 or float in 0..1. Floats cost one read from the device."""
    if not isinstance(images, Tensor) or images.ndim != 4 or images.shape[1] != 3 or images.numel() == 0:
        found = tuple(images.shape) if isinstance(images, Tensor) else type(images).__name__
        raise InputError(f"images must be a tensor of shape (B, 3, H, W), got {found}")
    if images.dtype == torch.uint8:
        return
    if not images.is_floating_point():
        raise InputError(f"images must be uint8, or float in 0..1; got {images.dtype}")
    if can_read(images):
        check_unit_range(*torch.stack(images.detach().aminmax()).tolist())


def check_unit_range(low: float, high: float) -> None:
    """Require float pixels in 0..1, give or take the overshoot of a resampling filter."""
    if low != low or high != high:
        raise InputError("the image has NaN pixels")
    if low < -0.25 or high > 1.25:
        hint = "; divide by 255 or pass uint8" if low >= 0 and high <= 255 else ""
        raise InputError(f"float pixels must lie in 0..1, but these span {low:g}..{high:g}{hint}")


def unit_rgb(images: Tensor) -> Tensor:
    """Floats in 0..1, at least float32."""
    if images.dtype == torch.uint8:
        return images.contiguous().float().div_(255)
    return at_least_float32(images).clamp(0, 1).contiguous()


def _power(x: Tensor, exponent: float) -> Tensor:
    return (x.log() * exponent).exp_()  # faster than pow on a CPU


def _linear(rgb: Tensor) -> Tensor:
    return torch.where(rgb > 0.04045, _power((rgb + 0.055) / 1.055, 2.4), rgb / 12.92)


def rgb_to_luv(images: Tensor) -> Tensor:
    """``(B, 3, H, W)`` sRGB, uint8 or 0..1, to CIE L*u*v* with L in 0..100."""
    batch, _, height, width = images.shape
    if images.dtype == torch.uint8:
        table = _linear(torch.arange(256, device=images.device, dtype=torch.float32) / 255)
        linear = table.expand(batch * 3, -1).gather(1, images.reshape(batch * 3, -1).long())
    else:
        linear = _linear(unit_rgb(images))
    matrix = torch.tensor(_TO_UYD, device=images.device, dtype=linear.dtype)
    u, y, denominator = (matrix.expand(batch, 3, 3) @ linear.view(batch, 3, -1)).unbind(1)
    # The line below the knee is the cube root's tangent, so the lower of the two is the curve.
    light = torch.minimum(_power(y.clamp_min(0.008856), 1 / 3) * 116 - 16, y * 903.3)
    inverse = (denominator + 1e-12).reciprocal_()
    u = (u * inverse).sub_(_WHITE_U).mul_(13) * light
    v = (y * inverse).sub_(_WHITE_V / 9).mul_(13 * 9) * light
    return torch.stack([light, u, v], 1).view(batch, 3, height, width)


def rgb_to_hsv(rgb: Tensor) -> Tensor:
    """``(B, 3, H, W)`` floats to hue in turns, saturation in 0..1, and value in the input's unit."""
    r, g, b = rgb.unbind(1)
    value = torch.maximum(torch.maximum(r, g), b)
    chroma = value - torch.minimum(torch.minimum(r, g), b)
    # Float masks: arithmetic vectorises on a CPU, where torch.where does not.
    not_red, not_green = (value - r).sign_(), (value - g).sign_()
    by_green = torch.add(b - r, chroma, alpha=2)
    by_blue = torch.add(r - g, chroma, alpha=4)
    sixths = torch.lerp(g - b, torch.lerp(by_green, by_blue, not_green), not_red)
    hue = sixths / (6 * chroma).clamp_min_(1e-12)
    return torch.stack([hue - hue.floor(), chroma / value.clamp_min(1e-12), value], 1)
