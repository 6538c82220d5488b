"""Bring a backbone's early and late maps to the head's grid, with fewer channels."""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_PICTURES = 96  # that the axes are found on


class MapProjection(nn.Module):
    """The leading principal components of the maps' standardised channels.

    Attributes:
        centre, axes: ``(channels of all maps,)``, and ``(those, kept channels)``.
    """

    centre: Tensor
    axes: Tensor

    def __init__(self, centre: Tensor, axes: Tensor) -> None:
        super().__init__()
        self.register_buffer("centre", centre)
        self.register_buffer("axes", axes)

    @classmethod
    def fit(
        cls,
        pictures: Sequence[Mapping[str, Tensor]],
        grid: tuple[int, int],
        channels: int,
        device: torch.device,
    ) -> "MapProjection":
        """From some pictures' maps, each ``(C, h, w)``. The kept channels have a mean variance of one."""
        some = pictures[:: -(-len(pictures) // _PICTURES)]
        cells = torch.cat([_joined(maps, grid, device).flatten(1).T for maps in some])
        spread, centre = torch.std_mean(cells, 0, correction=0)
        factor = 1 / (spread + 0.1 * spread.mean()).clamp_min(1e-6)
        standard = (cells - centre) * factor
        variances, axes = torch.linalg.eigh((standard.T @ standard).double() / len(cells))
        scale = variances[-channels:].mean().clamp_min(1e-6).rsqrt()
        return cls(centre, factor[:, None] * (axes[:, -channels:] * scale).float())

    def forward(self, maps: Mapping[str, Tensor], grid: tuple[int, int]) -> Tensor:
        """One picture's maps as ``(channels, *grid)``."""
        cells = _joined(maps, grid, self.axes.device).flatten(1) - self.centre[:, None]
        return (self.axes.T @ cells).unflatten(1, grid)


def _joined(maps: Mapping[str, Tensor], grid: tuple[int, int], device: torch.device) -> Tensor:
    sized = [
        F.interpolate(maps[name][None].to(device, torch.float32), grid, mode="bilinear")[0]
        for name in sorted(maps)
    ]
    return torch.cat(sized)
