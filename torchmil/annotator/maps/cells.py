"""A picture as a grid of cells, each described by filters, by patterns and by a backbone's maps."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from torchmil.core.devices import TensorState, kept_table
from torchmil.extraction.filters import cell_grid, run_filters
from torchmil.kernels.cells import OWN_CHANNELS, blurred, halved, resample, resized
from torchmil.kernels.color import rgb_to_luv

OWN = 32  # the first components of a cell describe the cell itself
_AROUND = 72, 160  # the others what lies around it: a quarter of its channels, within these bounds
_WHITENING = 0.25  # the power of its variance by which a component is divided; 0.5 would whiten fully
_PATCH = 4  # places along the side of a pattern, on a picture that is shrunk to a quarter
_SAMPLED_CELLS = 128  # of each picture that the encoder is fitted on


class CellEncoder(TensorState):
    """Describes each cell by the leading principal components of many maps.

    Attributes:
        axes, offset: ``(components, channels of all maps)`` and ``(components,)``.
    """

    axes: Tensor
    offset: Tensor

    @classmethod
    def fit(cls, pictures: Sequence[tuple[Tensor, Sequence[Tensor]]], zoom: int) -> "CellEncoder":
        """From some pictures and their backbone's maps, each as `forward` takes them."""
        maps = (_all_maps(pixels, backbone, zoom) for pixels, backbone in pictures)
        sample = torch.cat([_sample(each.flatten(0, 2), _SAMPLED_CELLS) for each in maps])
        own, around = sample.tensor_split([OWN_CHANNELS], 1)
        count = min(max(around.shape[1] // 4, _AROUND[0]), _AROUND[1])
        axes = torch.block_diag(_principal_axes(own, OWN), _principal_axes(around, count))
        return cls({"axes": axes, "offset": -axes @ sample.mean(0)})

    def forward(
        self, pixels: Tensor, backbone: Sequence[Tensor], zoom: int, filters: Tensor | None = None
    ) -> Tensor:
        """``(B, rows, columns, components)`` for ``(B, 3, H, W)`` uint8 pictures, and their backbone's maps.

        The ``filters`` that the cut has left serve again, unless the pictures are to be enlarged.
        """
        maps = _all_maps(pixels, backbone, zoom, filters)
        axes = self.axes.T.expand(maps.shape[0], -1, -1)
        return torch.baddbmm(self.offset, maps.flatten(1, 2), axes).unflatten(1, maps.shape[1:3])


def _all_maps(pixels: Tensor, backbone: Sequence[Tensor], zoom: int, filters: Tensor | None = None) -> Tensor:
    """``(B, rows, columns, channels)``. The first describe the cell, and the others its surroundings."""
    if filters is None or zoom > 1:
        filters = run_filters(rgb_to_luv(pixels), zoom)
    own = filters[:, :OWN_CHANNELS]
    maps = [filters, blurred(own), blurred(halved(halved(own))), _patterns(pixels, zoom)]
    maps += [each.to(own) for each in backbone]
    return torch.cat([resized(each, *own.shape[2:]) for each in maps], 1).movedim(1, -1)


def _patterns(pixels: Tensor, zoom: int) -> Tensor:
    """How strong each of the cosine transform's patterns is around each block of 2 x 2 cells.

    They are taken from the logarithm of the optical density, to which a stronger stain only adds a constant.
    """
    rows, columns = cell_grid(pixels.shape[2:], zoom)
    grey = resample(pixels, 2 * rows, 2 * columns).mean(1, keepdim=True) / 255
    density = 0.1 - (grey + 0.01).log()
    wider = F.pad(density.log(), (1, _PATCH - 2, 1, _PATCH - 2), mode="replicate")
    strengths = F.conv2d(wider, _cosines(pixels.device)).abs()
    return (blurred(F.avg_pool2d(strengths, 4, ceil_mode=True)) + 0.02).log()


@kept_table
def _cosines(device: torch.device) -> Tensor:
    """``(15, 1, 4, 4)``: the patterns of the discrete cosine transform, but for the flat one."""
    places = torch.arange(_PATCH, device=device, dtype=torch.float32)
    waves = (places.outer(places + 0.5) * (math.pi / _PATCH)).cos()
    return (waves[:, None, :, None] * waves[None, :, None, :]).view(-1, 1, _PATCH, _PATCH)[1:]


def _sample(rows: Tensor, count: int) -> Tensor:
    """About that many of one picture's rows. The step is odd, so that the sample keeps to no columns."""
    return rows[:: len(rows) // count | 1].clone()


def _principal_axes(sample: Tensor, count: int) -> Tensor:
    """``(count, channels)``, scaled so that the components' mean variance is one."""
    spread, centre = torch.std_mean(sample, 0, correction=0)
    factor = 1 / (spread + 0.1 * spread.median()).clamp_min(1e-3)
    standard = (sample - centre) * factor
    variances, axes = torch.linalg.eigh((standard.T @ standard).double() / len(sample))
    variances = variances[-count:].clamp_min(0) + 1e-9
    gains = (variances + 0.02 * variances.mean()) ** -_WHITENING
    gains /= (variances * gains.square()).mean().sqrt().clamp_min(1e-2)
    return (axes[:, -count:] * gains).float().T * factor
