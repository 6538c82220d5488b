"""Where a bag's instances lie: as regions of an image, or as tiles of a slide."""

import warnings
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from torchmil.core.bags import Bags
from torchmil.core.devices import kept_table
from torchmil.core.errors import InputError
from torchmil.core.types import Record

# A slide's size, origin and scale. Every conversion of a coordinate or an area goes through this.

Bounds = tuple[int, int, int, int]  # x, y, width and height

MPP_AT_1X = 10.0  # by convention, 20x is 0.5 microns per pixel
_TRUE_RANGE = (0.95, 1.05)  # of a stated resolution, within which another one agrees with it
_NOMINAL_RANGE = (0.55, 1.3)  # scanners' "20x" is anything from 0.3 to 0.6 microns per pixel


@dataclass(frozen=True)
class SlideGeometry:
    """What is known of a slide's canvas, which is the whole picture that OpenSlide shows.

    Tiles, masks, feature files and ASAP count full-resolution pixels from the canvas's top left corner.
    QuPath shows only the scanned part, and counts from the corner of that.

    Attributes:
        size: the canvas's width and height.
        mpp: microns per full-resolution pixel.
        nominal: whether ``mpp`` only follows from a magnification, which is too rough for areas.
        bounds: the scanned part of the canvas, if the file marks one, as Leica's and 3DHISTECH's do.
        in_microns: true where the pixels are not known, so that a micron stands in for one.

    >>> leica = SlideGeometry((4000, 4000), 0.5, bounds=(2240, 1792, 896, 896))
    >>> leica.origin, leica.mm2(4_000_000), SlideGeometry(mpp=0.5, nominal=True).mm2(4_000_000)
    ((2240, 1792), 1.0, None)
    """

    size: tuple[int, int] | None = None
    mpp: float | None = None
    nominal: bool = False
    bounds: Bounds | None = None
    in_microns: bool = False

    @property
    def origin(self) -> tuple[int, int]:
        """Where on the canvas QuPath has its (0, 0)."""
        return (0, 0) if self.bounds is None else self.bounds[:2]

    @property
    def true_mpp(self) -> float | None:
        """`mpp`, if it is good enough to measure with."""
        return None if self.nominal else self.mpp

    def mm2(self, pixels: float) -> float | None:
        """An area in mm², or None without a true resolution."""
        return self.true_mpp and pixels * (self.true_mpp / 1000) ** 2

    def told(self, mpp: float | None, file: object) -> Self:
        """With the resolution that a user gave, if any. A warning says so if the ``file`` states another."""
        if mpp is None:
            return self
        least, most = _NOMINAL_RANGE if self.nominal else _TRUE_RANGE
        if self.mpp is not None and not least <= mpp / self.mpp <= most:
            warnings.warn(
                f"{file}: states {'about ' * self.nominal}{self.mpp:.4g} microns per pixel; "
                f"using {mpp:g} as told by `slide_mpp`",
                stacklevel=2,
            )
        return replace(self, mpp=float(mpp), nominal=False)

    def completed_by(self, slide: "SlideGeometry") -> Self:
        """A feature file's geometry, with what its slide adds. A known true resolution stays."""
        scale = self if self.true_mpp or slide.mpp is None else slide
        return replace(self, size=slide.size, bounds=slide.bounds, mpp=scale.mpp, nominal=scale.nominal)

    def require_pixels(self, name: object, what: str) -> None:
        """Refuse to make or to read ``what``, such as "outlines", for an input whose pixels are not known."""
        if self.in_microns:
            raise InputError(
                f"{name}: has coordinates in microns, and {what} are in pixels; "
                "give `slide_folder` or `slide_mpp`"
            )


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
    geometry: SlideGeometry = SlideGeometry()  # it is frozen
    slide: str | None = None
    tissue: np.ndarray | None = None
    ink: np.ndarray | None = None
    opening: Record = field(default_factory=dict)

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


@kept_table
def nearest_indices(old: int, new: int, device: torch.device | str = "cpu") -> Tensor:
    """For each of ``new`` pixels along a side, the one of ``old`` pixels that holds its centre."""
    return (2 * torch.arange(new, device=device) + 1) * old // (2 * new)


def enlarge(regions: Tensor, height: int, width: int) -> Tensor:
    """Nearest-neighbour resampling of ``(..., h, w)`` labels. Enlarging keeps regions connected."""
    *leading, rows, columns = regions.shape
    y = nearest_indices(rows, height, regions.device)
    x = nearest_indices(columns, width, regions.device)
    wide = regions.gather(-1, x.expand(*leading, rows, -1)).reshape(-1, width)
    firsts = torch.arange(0, wide.shape[0], rows, device=regions.device)
    tall = wide.index_select(0, (firsts[:, None] + y).flatten())  # whole rows copy fastest
    return tall.view(*leading, height, width)
