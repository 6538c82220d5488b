"""Images of many shapes share batches, because each is padded to one of a few shapes.

The padding lies below and to the right, and mirrors the image, so that it adds no false edge. Its size
depends on that image alone, so no answer depends on the batch.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_STEPS = ((8, 1), (64, 8), (128, 16), (512, 32), (math.inf, 64))  # the longest side, and its multiple


def padded_shape(shape: Sequence[int]) -> tuple[int, int]:
    """The height and width in which an image joins a batch.

    >>> [padded_shape(shape) for shape in [(256, 384), (241, 384), (305, 221), (100, 100), (5, 700)]]
    [(256, 384), (256, 384), (320, 224), (112, 112), (5, 704)]
    """
    height, width = (side + -side % next(step for most, step in _STEPS if side <= most) for side in shape)
    return height, width


def padded(planes: Tensor, shape: Sequence[int], mode: str = "reflect") -> Tensor:
    """``(C, h, w)`` or ``(B, C, h, w)`` planes, padded to that height and width."""
    below, beside = shape[0] - planes.shape[-2], shape[1] - planes.shape[-1]
    return F.pad(planes, (0, beside, 0, below), mode) if below or beside else planes


def padded_array(values: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """`padded`, for a ``(..., h, w)`` array."""
    widths = [(0, 0)] * (values.ndim - 2) + [(0, new - old) for new, old in zip(shape, values.shape[-2:])]
    return values if values.shape[-2:] == tuple(shape) else np.pad(values, widths, "reflect")


def is_padding(extents: Tensor, shape: Sequence[int]) -> Tensor:
    """``(B, H, W)`` booleans, for images of those ``(B, 2)`` heights and widths in that shape."""
    down, across = (torch.arange(side, device=extents.device) for side in shape)
    return (down[:, None] >= extents[:, :1, None]) | (across >= extents[:, 1:, None])
