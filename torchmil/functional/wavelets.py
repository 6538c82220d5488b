"""The two-dimensional Haar transform."""

import torch
from torch import Tensor

from torchmil.errors import InputError
from torchmil.runtime import at_least_float32


def haar_dwt(images: Tensor) -> Tensor:
    """One orthonormal level: ``(B, C, H, W) -> (B, C, 4, H/2, W/2)``, as LL, LH, HL, HH.

    LH is PyWavelets' cH, which answers to horizontal edges. Odd sizes repeat the edge. Differentiable.

    >>> haar_dwt(torch.tensor([[[[1.0, 1.0], [3.0, 3.0]]]])).flatten().tolist()
    [4.0, -2.0, 0.0, 0.0]
    """
    if images.ndim != 4:
        raise InputError(f"images must have the shape (B, C, H, W), got {tuple(images.shape)}")
    x = pad_to_multiple(at_least_float32(images), 2)
    top, bottom = x[..., 0::2, :], x[..., 1::2, :]
    rows = torch.stack([top + bottom, top - bottom], 2).mul_(0.5)
    left, right = rows[..., 0::2], rows[..., 1::2]
    return torch.cat([left + right, left - right], 2)


def pad_to_multiple(x: Tensor, multiple: int) -> Tensor:
    """Repeat the last row and column of ``(..., H, W)`` up to a multiple."""
    for dim in (-2, -1):
        if missing := -x.shape[dim] % multiple:
            shape = list(x.shape)
            shape[dim] = missing
            x = torch.cat([x, x.narrow(dim, -1, 1).expand(shape)], dim)
    return x
