"""Checks of image batches as the stages take them."""

import torch
from torch import Tensor

from torchmil.errors import InputError
from torchmil.runtime import can_read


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
