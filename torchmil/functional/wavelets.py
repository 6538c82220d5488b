"""The two-dimensional Haar transform."""

from torch import Tensor

from torchmil.errors import InputError
from torchmil.kernels.wavelets import haar
from torchmil.runtime import at_least_float32, full_precision


@full_precision
def haar_dwt(images: Tensor) -> Tensor:
    """Apply one level of the orthonormal Haar wavelet transform to each channel. It is differentiable.

    Args:
        images: ``(B, C, H, W)`` values in any range. An odd side is padded by repeating its last pixel.

    Returns:
        ``(B, C, 4, ceil(H / 2), ceil(W / 2))`` coefficients of the bands LL, LH, HL and HH, in that order.
        LH responds to horizontal edges, and is PyWavelets' cH.

    >>> import torch
    >>> haar_dwt(torch.tensor([[[[1.0, 1.0], [3.0, 3.0]]]])).flatten().tolist()
    [4.0, -2.0, 0.0, 0.0]
    """
    if images.ndim != 4:
        raise InputError(f"images must have the shape (B, C, H, W), got {tuple(images.shape)}")
    channels = images.shape[1]
    return haar(at_least_float32(images), tuple(range(channels))).unflatten(1, (channels, 4))
