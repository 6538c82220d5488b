"""A picture as a grid of cells, each described by filters, by textons and by a backbone's maps."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from torchmil.core.devices import TensorState
from torchmil.extraction.filters import in_cells, run_filters
from torchmil.kernels.cells import OWN_CHANNELS, blurred, halved, resized
from torchmil.kernels.color import rgb_to_luv, unit_rgb

OWN = 32  # the first components of a cell describe the cell itself
_AROUND = 72, 160  # the others what lies around it: a quarter of its channels, within these bounds
_WHITENING = 0.25  # the power of its variance by which a component is divided; 0.5 would whiten fully
_TEXTONS = 48
_PATCH = 4  # places along the side of a texton, on a picture that is shrunk to a quarter
_SAMPLED_PATCHES, _SAMPLED_CELLS = 200, 128  # of each picture that the encoder is fitted on
_ROUNDS = 8  # of k-means
_THRESHOLD = 0.5  # of a texton's response, in deviations


class CellEncoder(TensorState):
    """Describes each cell by the leading principal components of many maps.

    Attributes:
        textons, thresholds: ``(textons, 3, side, side)`` filters for patches that are common in the training
            pictures, and the ``(textons,)`` responses from which on they count.
        axes, offset: ``(components, channels of all maps)`` and ``(components,)``.
    """

    textons: Tensor
    thresholds: Tensor
    axes: Tensor
    offset: Tensor

    @classmethod
    def fit(cls, pictures: Sequence[tuple[Tensor, Sequence[Tensor]]], zoom: int) -> "CellEncoder":
        """From some pictures and their backbone's maps, each as `forward` takes them."""
        patches = [
            _sample(F.unfold(_densities(pixels, zoom), _PATCH)[0].T, _SAMPLED_PATCHES)
            for pixels, _ in pictures
        ]
        encoder = cls(_find_textons(torch.cat(patches)))
        maps = (encoder.maps(pixels, backbone, zoom) for pixels, backbone in pictures)
        sample = torch.cat([_sample(each.flatten(0, 2), _SAMPLED_CELLS) for each in maps])
        own, around = sample.tensor_split([OWN_CHANNELS], 1)
        count = min(max(around.shape[1] // 4, _AROUND[0]), _AROUND[1])
        axes = torch.block_diag(_principal_axes(own, OWN), _principal_axes(around, count))
        return cls(encoder.state_dict() | {"axes": axes, "offset": -axes @ sample.mean(0)})

    def forward(
        self, pixels: Tensor, backbone: Sequence[Tensor], zoom: int, filters: Tensor | None = None
    ) -> Tensor:
        """``(B, rows, columns, components)`` for ``(B, 3, H, W)`` uint8 pictures, and their backbone's maps.

        The ``filters`` that the cut has left serve again, unless the pictures are to be enlarged.
        """
        maps = self.maps(pixels, backbone, zoom, filters)
        axes = self.axes.T.expand(maps.shape[0], -1, -1)
        return torch.baddbmm(self.offset, maps.flatten(1, 2), axes).unflatten(1, maps.shape[1:3])

    def maps(
        self, pixels: Tensor, backbone: Sequence[Tensor], zoom: int, filters: Tensor | None = None
    ) -> Tensor:
        """``(B, rows, columns, channels)``. The first describe the cell, and the others its surroundings."""
        if filters is None or zoom > 1:
            filters = run_filters(rgb_to_luv(pixels), zoom)
        own = filters[:, :OWN_CHANNELS]
        responses = F.conv2d(_densities(pixels, zoom), self.textons, -self.thresholds).relu()
        textures = (blurred(F.avg_pool2d(responses, 4, ceil_mode=True)) + 0.02).log()
        maps = [filters, blurred(own), blurred(halved(halved(own))), textures]
        maps += [each.to(own) for each in backbone]
        return torch.cat([resized(each, *own.shape[2:]) for each in maps], 1).movedim(1, -1)


def _densities(pixels: Tensor, zoom: int) -> Tensor:
    """The logarithm of the optical density, to which a stronger stain only adds a constant.

    The pictures are shrunk to a quarter, and padded so that a patch fits around every place.
    """
    density = 0.1 - (F.avg_pool2d(in_cells(unit_rgb(pixels), zoom), 4) + 0.01).log()
    return F.pad(density.log(), (1, _PATCH - 2, 1, _PATCH - 2), mode="replicate")


def _find_textons(patches: Tensor) -> dict[str, Tensor]:
    """Spherical k-means on whitened ``(N, 3 * side * side)`` patches (Coates and Ng).

    The filters ignore each channel's mean, and with it the strength of the stain.
    """
    patches = _without_means(patches)
    centre = patches.mean(0)
    variances, axes = torch.linalg.eigh(torch.cov(patches.T.double(), correction=0))
    gains = (variances.clamp_min(0) + 0.01 * variances.mean() + 1e-6).rsqrt()
    whitening = (axes * gains @ axes.T).float()
    white = (patches - centre) @ whitening
    centroids = F.normalize(white[torch.arange(_TEXTONS, device=white.device) * len(white) // _TEXTONS])
    for _ in range(_ROUNDS):
        responses = centroids @ white.T
        centroids = F.normalize(centroids + (responses * (responses == responses.amax(0))) @ white)
    filters = _without_means(centroids @ whitening)
    return {"textons": filters.view(-1, 3, _PATCH, _PATCH), "thresholds": filters @ centre + _THRESHOLD}


def _without_means(patches: Tensor) -> Tensor:
    by_channel = patches.unflatten(1, (3, -1))
    return (by_channel - by_channel.mean(2, keepdim=True)).flatten(1)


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
