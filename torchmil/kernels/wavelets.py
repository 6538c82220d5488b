"""The Haar transform, and the texture maps that are read off its bands."""

import math

import torch
from torch import Tensor

from torchmil.kernels.dispatch import kernel
from torchmil.runtime import constant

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
