"""Texture maps of lightness: the Haar transform and its bands, local binary patterns, and dense SIFT."""

import math
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchmil.core.devices import constant, seeded
from torchmil.kernels.dispatch import kernel

# The Haar transform, and the texture maps that are read off its bands.

# Each row weighs a 2x2 block's top left, top right, bottom left and bottom right.
_HAAR = ((0.5, 0.5, 0.5, 0.5), (0.5, 0.5, -0.5, -0.5), (0.5, -0.5, 0.5, -0.5), (0.5, -0.5, -0.5, 0.5))
TIE_STEP = 0.001  # ties between edge types are common in 8-bit images; this gives them to the earlier type


def pad_to_multiple(x: Tensor, multiple: int) -> Tensor:
    """Repeat the last row and column of ``(..., H, W)`` up to a multiple."""
    for dim in (-2, -1):
        if missing := -x.shape[dim] % multiple:
            shape = list(x.shape)
            shape[dim] = missing
            x = torch.cat([x, x.narrow(dim, -1, 1).expand(shape)], dim)
    return x


def halved(planes: Tensor, channels: int) -> Tensor:
    """An empty map with a cell for each 2x2 block of ``(B, C, H, W)``."""
    return planes.new_empty(len(planes), channels, (planes.shape[2] + 1) // 2, (planes.shape[3] + 1) // 2)


@kernel
def haar(planes: Tensor, channels: tuple[int, ...]) -> Tensor:
    """Some channels of ``(B, C, H, W)`` to ``(B, 4 x channels, H/2, W/2)``: LL, LH, HL and HH of each."""
    from kornia.contrib import extract_tensor_patches

    x = pad_to_multiple(planes.index_select(1, constant(channels, planes, torch.int64)), 2)
    blocks = extract_tensor_patches(x, window_size=2, stride=2).flatten(3)  # (B, blocks, channels, 4)
    bands = blocks @ constant(_HAAR, x, x.dtype).T
    return bands.flatten(2).mT.unflatten(2, (x.shape[2] // 2, x.shape[3] // 2)).contiguous()


@kernel
def block_energy(bands: Tensor) -> Tensor:
    """``(B, 4, h, w)`` to ``(B, 3, h/2, w/2)``: the root mean square of LH, HL and HH in 2x2 blocks."""
    energy = pad_to_multiple(bands[:, 1:].square(), 2)
    energy = energy[:, :, 0::2] + energy[:, :, 1::2]
    return (energy[..., 0::2] + energy[..., 1::2]).sqrt() / 2


@kernel
def edge_types(bands: Tensor, threshold: float) -> Tensor:
    """``(B, 5, h, w)``: 1 for each cell's strongest edge type, if that reaches ``threshold``, and else 0.

    The types are MPEG-7's: horizontal, vertical, the two diagonals and undirected. Their filters are
    combinations of LH, HL and HH, which are channels 1 to 3 of ``bands``.
    """
    lh, hl, hh = bands[:, 1:4].unbind(1)
    strength = torch.stack([lh, hl, (lh + hl) / math.sqrt(2), (lh - hl) / math.sqrt(2), 2 * hh], 1).abs()
    strength -= TIE_STEP * threshold * torch.arange(5, device=bands.device)[:, None, None]
    return (strength >= strength.amax(1, keepdim=True).clamp_min(threshold)).float()


# Texture maps of lightness: local binary patterns and dense SIFT.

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
