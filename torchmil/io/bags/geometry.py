"""What the attributes of CLAM's, TRIDENT's and STAMP's files say about their tiles."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

MPP_AT_1X = 10.0  # by convention, 20x is 0.5 microns per pixel


@dataclass(frozen=True)
class TileGeometry:
    """Where a feature file's tiles lie, and what encoded them. What the file does not say is None.

    Attributes:
        unit: of the coordinates and of ``extent``: "pixels", at the slide's full resolution, or "microns".
        extent: the side of a tile on the slide.
        size: the side of a tile in pixels, as it was cut for the encoder.
        mpp: microns per pixel of those tiles. TRIDENT's follows from a magnification, so it is nominal.
        slide_mpp: microns per pixel at full resolution, nominal in the same way.
        slide_size: the slide's width and height in full-resolution pixels.
        encoder: its name, as the file gives it.
    """

    unit: str = "pixels"
    extent: float | None = None
    size: int | None = None
    mpp: float | None = None
    slide_mpp: float | None = None
    slide_size: tuple[int, int] | None = None
    encoder: str | None = None

    def pixels_per_unit(self, slide_mpp: float | None = None) -> float | None:
        """The factor from coordinates to full-resolution pixels. Microns need the slide's resolution."""
        slide_mpp = slide_mpp or self.slide_mpp
        return 1.0 if self.unit == "pixels" else 1 / slide_mpp if slide_mpp else None


def read_geometry(attributes: Mapping[str, Any]) -> TileGeometry:
    """From the attributes of a file's root, features and coordinates, taken together."""

    def numbers(key: str) -> list[float]:
        try:
            values = np.asarray(attributes.get(key, ()), np.float64).ravel()
        except (TypeError, ValueError):
            return []
        return values.tolist() if (np.isfinite(values) & (values > 0)).all() else []

    def number(*keys: str) -> float | None:
        return next((value for key in keys for value in numbers(key)), None)

    def text(*keys: str) -> str | None:
        values = (attributes.get(key) for key in keys)
        found = next((value for value in values if isinstance(value, str | bytes) and value), None)
        return found.decode(errors="replace") if isinstance(found, bytes) else found and str(found)

    encoder = text("encoder", "extractor")
    size = number("patch_size", "tile_size_px")
    unit = text("unit")
    microns = number("tile_size_um")
    if unit in ("um", "µm", "μm") or (unit is None and microns):
        microns = microns or number("tile_size")  # its name before STAMP 2.1
        mpp = microns / size if microns and size else None
        return TileGeometry("microns", microns, round(size) if size else None, mpp, encoder=encoder)

    # CLAM describes the level that it cut from.
    downsample = number("downsample") or (None if number("patch_level") else 1.0)
    full = number("level0_magnification")
    target = number("target_magnification")
    if full and target:
        downsample = full / target
    extent = number("patch_size_level0") or (size * downsample if size and downsample else None)
    sides = numbers("level0_width") + numbers("level0_height")
    if not sides and downsample:
        factors = (numbers("downsample") or [downsample]) * 2
        sides = [side * factor for side, factor in zip(numbers("level_dim"), factors)]
    slide_mpp = number("level0_mpp") or (MPP_AT_1X / full if full else None)
    mpp = slide_mpp * extent / size if slide_mpp and extent and size else target and MPP_AT_1X / target
    slide_size = (round(sides[0]), round(sides[1])) if len(sides) == 2 else None
    return TileGeometry("pixels", extent, round(size) if size else None, mpp, slide_mpp, slide_size, encoder)
