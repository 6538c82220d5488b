"""Recognise the bags that a model was trained on, whatever their names."""

import numpy as np
import torch
from torch import Tensor

from torchmil.bags import Bags
from torchmil.bags.segments import bag_mean


def signatures(scaled: Bags) -> Tensor:
    """``(B, 4)``: a fixed projection of each bag's mean instance, which rounding barely moves."""
    columns = torch.arange(1, 4 * scaled.width + 1, device=scaled.device, dtype=torch.float64)
    return bag_mean(scaled.instances, scaled.sizes) @ columns.square().sin().view(-1, 4).float()


def is_among(found: Tensor, known: Tensor) -> np.ndarray:
    """``(B,)`` booleans: whether each signature is one of the ``known`` ones."""
    nearest = torch.cdist(found, known, p=1).amin(1)
    return (nearest < 1e-3 * known.std(0, correction=0).sum()).cpu().numpy()
