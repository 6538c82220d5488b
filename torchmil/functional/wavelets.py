"""The two-dimensional Haar transform."""

from torch import Tensor

from torchmil.errors import InputError
from torchmil.kernels.wavelets import haar
from torchmil.runtime import at_least_float32, full_precision


@full_precision
def haar_dwt(images: Tensor) -> Tensor:
    """One orthonormal level: ``(B, C, H, W) -> (B, C, 4, H/2, W/2)``, as LL, LH, HL, HH.

    LH is PyWavelets' cH, which answers to horizontal edges. Odd sizes repeat the edge. Differentiable.

    >>> import torch
    >>> haar_dwt(torch.tensor([[[[1.0, 1.0], [3.0, 3.0]]]])).flatten().tolist()
    [4.0, -2.0, 0.0, 0.0]
    """
    if images.ndim != 4:
        raise InputError(f"images must have the shape (B, C, H, W), got {tuple(images.shape)}")
    channels = images.shape[1]
    return haar(at_least_float32(images), tuple(range(channels))).unflatten(1, (channels, 4))
