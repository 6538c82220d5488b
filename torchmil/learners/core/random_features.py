"""Vectors whose products approximate a Gaussian kernel, so that a kernel machine needs only weights."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from torchmil.runtime import Draws

_SIDE = 64
WAVES = _SIDE**2


def random_signs(width: int, draws: Draws) -> Tensor:
    """``(rows, 64, 64)``: all that is random in `gaussian_features` of up to that many columns."""
    return draws.normal(1 + math.ceil(width / WAVES), WAVES).sign().view(-1, _SIDE, _SIDE)


def hadamard(device: torch.device) -> Tensor:
    """The orthogonal ``(64, 64)`` matrix that mixes the columns."""
    from scipy import linalg

    return torch.tensor(linalg.hadamard(_SIDE) / math.sqrt(_SIDE), dtype=torch.float32, device=device)


def gaussian_features(z: Tensor, signs: Tensor, mixing: Tensor) -> Tensor:
    """``(B, 1 + D + WAVES)`` for ``(B, D)``. The product of two rows is about exp(-|z - z'|^2).

    That kernel is a(z) a(z') exp(2 z.z'), with a(z) = exp(-|z|^2). The first two terms of its Taylor series
    are exact here. Random Fourier features (Rahimi and Recht) stand in only for the rest, so they err little.

    >>> z = torch.tensor([[0.5, 0.0, 0.1, 0.3], [0.0, 0.5, 0.3, 0.1]])
    >>> features = gaussian_features(z, random_signs(4, Draws(0, z.device)), hadamard(z.device))
    >>> round(float(features[0] @ features[1]), 1), round(math.exp(-0.58), 1)
    (0.6, 0.6)
    """
    envelope = z.square().sum(1, keepdim=True).neg().exp()
    phases = _project(z, signs, mixing)
    rest = phases.cos() + phases.sin() - envelope * (1 + phases)
    return torch.cat([envelope, math.sqrt(2) * envelope * z, rest / _SIDE], 1)


def _project(z: Tensor, signs: Tensor, mixing: Tensor) -> Tensor:
    """Products with directions whose entries have a variance of two, by structured orthogonal matrices.

    The method is that of Yu et al.'s orthogonal random features. No large matrix is stored or multiplied.
    """
    pieces = math.ceil(z.shape[1] / WAVES)
    squares = F.pad(z, (0, pieces * WAVES - z.shape[1])).unflatten(1, (pieces, _SIDE, _SIDE))
    mixed = mixing @ (squares * signs[1 : 1 + pieces]).sum(1) @ mixing
    return (mixing @ (mixed * signs[0]) @ mixing).flatten(1) * math.sqrt(2 * WAVES)
