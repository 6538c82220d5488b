"""Where a bag's instances lie: as regions of an image, or as tiles with coordinates."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchmil.bags.geometry import SlideGeometry
from torchmil.bags.packed import Bags


@dataclass(frozen=True)
class RegionMap:
    """Instance i is the pixels where ``ids`` is i.

    Attributes:
        ids: ``(h, w)`` at the working size.
        size: the height and width of the image itself.
    """

    ids: Tensor
    size: tuple[int, int]

    def areas(self) -> Tensor:
        """``(regions, 3)``: the share of the image that each region covers in each horizontal third."""
        keys = (
            3 * self.ids.long()
            + (torch.arange(len(self.ids), device=self.ids.device) * 3 // len(self.ids))[:, None]
        )
        return keys.flatten().bincount(minlength=3 * int(self.ids.max()) + 3).view(-1, 3) / self.ids.numel()

    def centres(self) -> np.ndarray:
        """``(regions, 2)``: each region's mean x and y, in the image's own pixels."""
        ids = self.ids.numpy().ravel()
        scale = np.divide(self.size, self.ids.shape)
        axes = np.indices(self.ids.shape)
        sums = [np.bincount(ids, axis.ravel() + 0.5) * step for axis, step in zip(axes, scale)]
        return (np.stack(sums[::-1], 1) / np.bincount(ids).clip(1)[:, None]).round(1)

    def at(self, height: int, width: int) -> np.ndarray:
        """The map at another size."""
        return enlarge(self.ids, height, width).numpy()


@dataclass(frozen=True)
class Tiles:
    """Instance i lies at ``coords[i]``, an x and a y. The rest is None where it is not known.

    Attributes:
        extent: the side of a tile, in the unit of the coordinates: a slide's full-resolution pixels.
        geometry: that slide's size, origin and scale.
        slide: its path.
        tissue, ink: masks over the whole slide, of what was kept and of what was left out as pen marks.
        opening: the further arguments with which `open_slide` gives the same pixels again.
    """

    coords: np.ndarray
    extent: float | None = None
    geometry: SlideGeometry = SlideGeometry()  # noqa: RUF009  # it is frozen
    slide: str | None = None
    tissue: np.ndarray | None = None
    ink: np.ndarray | None = None
    opening: dict[str, Any] = field(default_factory=dict)

    @property
    def slide_size(self) -> tuple[int, int] | None:
        return self.geometry.size

    @property
    def mpp(self) -> float | None:
        return self.geometry.true_mpp

    @property
    def in_microns(self) -> bool:
        return self.geometry.in_microns

    @property
    def plane(self) -> int:
        """The focal plane that the tiles were read from."""
        return self.opening.get("plane") or 0

    def are_places(self) -> bool:
        """Whether the coordinates can be places on a slide."""
        return bool((np.isfinite(self.coords) & (self.coords >= 0)).all())


Layout = RegionMap | Tiles


def tiles_of(bags: Bags) -> list[Tiles | None]:
    """Each bag's coordinates as a layout, if the bags have any."""
    if bags.coords is None:
        return [None] * len(bags)
    coords = bags.coords.detach().cpu()
    return [
        Tiles(part.numpy()) for part in bags.split(coords.double() if coords.is_floating_point() else coords)
    ]


def nearest_indices(old: int, new: int, device: torch.device | str = "cpu") -> Tensor:
    """For each of ``new`` pixels along a side, the one of ``old`` pixels that holds its centre."""
    return (2 * torch.arange(new, device=device) + 1) * old // (2 * new)


def enlarge(regions: Tensor, height: int, width: int) -> Tensor:
    """Nearest-neighbour resampling of ``(..., h, w)`` labels. Enlarging keeps regions connected."""
    *leading, rows, columns = regions.shape
    y = nearest_indices(rows, height, regions.device)
    x = nearest_indices(columns, width, regions.device)
    wide = regions.gather(-1, x.expand(*leading, rows, -1)).reshape(-1, width)
    firsts = torch.arange(0, len(wide), rows, device=regions.device)
    tall = wide.index_select(0, (firsts[:, None] + y).flatten())  # whole rows copy fastest
    return tall.view(*leading, height, width)
