"""Dropout that leaves torch's global generator alone."""

import torch
from torch import Tensor


def drop(x: Tensor, share: float, generator: torch.Generator | None) -> Tensor:
    """Zero that share of the values, and scale up the rest."""
    if not share:
        return x
    return x * torch.empty_like(x).uniform_(generator=generator).ge_(share).div_(1 - share)
