"""Train the head's first layer as if its pixels were uncorrelated.

Nearly all of a patch's variance is its brightness. The faint colours and textures that tell tissues apart
would take thousands of steps to find, and after whitening they count as much from the first step.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize

_PICTURES = 128  # that the covariance is found on
_FLOOR = 0.02  # of the mean variance, so that noise is not blown up


class _Times(nn.Module):
    def __init__(self, matrix: Tensor) -> None:
        super().__init__()
        self.matrix = matrix

    def forward(self, weight: Tensor) -> Tensor:
        return (weight.flatten(1) @ self.matrix).view(weight.shape)


@contextmanager
def whitened(layer: nn.Conv2d, pixels: Tensor) -> Iterator[None]:
    """Inside, the layer whitens patches like those of some uint8 pictures. Its weight then keeps that."""
    parametrize.register_parametrization(layer, "weight", _Times(_whitening(pixels, layer.kernel_size[0])))
    yield
    parametrize.remove_parametrizations(layer, "weight")


def _whitening(pixels: Tensor, side: int) -> Tensor:
    some = pixels[:: -(-len(pixels) // _PICTURES)].float() / 255
    patches = F.unfold(some, side, stride=side).transpose(0, 1).flatten(1)
    variances, axes = torch.linalg.eigh(torch.cov(patches).double())
    gains = (variances + _FLOOR * variances.mean()).clamp_min(1e-6).rsqrt()
    return (axes * gains @ axes.T).float()
