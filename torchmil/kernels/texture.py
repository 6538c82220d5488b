"""Texture maps of lightness: local binary patterns and dense SIFT."""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchmil.kernels.dispatch import kernel
from torchmil.kernels.wavelets import pad_to_multiple
from torchmil.runtime import constant, seeded

_RING = ((0, 0), (0, 1), (0, 2), (1, 2), (2, 2), (2, 1), (2, 0), (1, 0))
_UNIFORM = [code for code in range(256) if (code ^ (code >> 1 | (code & 1) << 7)).bit_count() <= 2]
PATTERNS = 59
PATTERN_OF_CODE = tuple(_UNIFORM.index(code) if code in _UNIFORM else PATTERNS - 1 for code in range(256))
"""The 58 codes with at most two changes around the ring keep a number each; the others share the last."""

SIFT_CLIP, SIFT_EPSILON = 0.2, 1e-10  # kornia's
ARCTANGENT = (
    *(0.0028662257, -0.0161657367, 0.0429096138, -0.0752896400, 0.1065626393),
    *(-0.1420889944, 0.1999355085, -0.3333314528, 1.0),
)
"""atan(t) / t on 0..1 in falling powers of t^2, within 2e-8 (Abramowitz and Stegun 4.4.49)."""


@kernel
def binary_patterns(planes: Tensor, margin: float) -> Tensor:
    """``(B, h, w)`` uint8: Ojala et al.'s uniform pattern around each pixel of the first of ``planes``.

    A neighbour counts as brighter when it is so by more than ``margin``.
    """
    height, width = planes.shape[-2:]
    padded, bar = F.pad(planes[:, :1], (1, 1, 1, 1), mode="replicate")[:, 0], planes[:, 0] + margin
    code = torch.zeros_like(bar, dtype=torch.uint8)
    for bit, (y, x) in enumerate(_RING):
        code.add_(padded[:, y : y + height, x : x + width] > bar, alpha=2**bit)
    return constant(PATTERN_OF_CODE, planes, torch.uint8)[code.long()]


@cache
def _descriptor(device: torch.device) -> Any:
    """kornia's module holds constants as parameters, so it is frozen and kept out of model files."""
    from kornia.feature import DenseSIFTDescriptor

    with seeded(0), torch.inference_mode(False):  # its layers draw weights that are then overwritten
        return DenseSIFTDescriptor().requires_grad_(False).eval().to(device, torch.float32)


@kernel
def dense_sift(planes: Tensor, white: float) -> Tensor:
    """``(B, 128, h/4, w/4)`` upright RootSIFT descriptors of the first of ``planes``, scaled by ``white``.

    Each has 8 orientations x 4 x 4 cells of 4 pixels, and is centred on its own 4x4 block.
    """
    grey = pad_to_multiple(planes[:, :1] / white, 4)
    dense = _descriptor(grey.device)
    # kornia's forward pools at every pixel, one orientation at a time; the grid needs a sixteenth of that.
    weights = dense.bin_pooling_kernel.weight.expand(8, -1, -1, -1)
    cells = F.conv2d(dense.get_gradient_histograms(grey), weights, stride=4, padding=2, groups=8)
    windows = F.pad(cells, (1, 1, 1, 1)).unfold(2, 4, 1).unfold(3, 4, 1)
    descriptors = windows.permute(0, 1, 4, 5, 2, 3).flatten(1, 3)
    length = descriptors.square().sum(1, keepdim=True).sqrt().clamp_min(1e-12)
    clipped = (descriptors / length).clamp_max(SIFT_CLIP)
    return (clipped / clipped.sum(1, keepdim=True).clamp_min(1e-12) + SIFT_EPSILON).sqrt()
