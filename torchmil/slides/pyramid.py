"""What a reader of slide files provides."""

from typing import Protocol

import numpy as np

from torchmil.bags.geometry import Bounds


class Pyramid(Protocol):
    """Levels from the finest to the coarsest. Several threads may read at once.

    Attributes:
        sizes: each level's width and height.
        downsamples: each level's pixel, in full-resolution pixels.
        resolution: the microns per pixel across and down that the file states, if it does.
        bounds, profile: the scanned part, and the ICC profile, if the file has them.
        peak: the brightest pixel of a deep file that does not declare its depth.
    """

    sizes: list[tuple[int, int]]
    downsamples: list[float]
    resolution: tuple[float, float] | None
    bounds: Bounds | None = None
    profile: bytes | None = None
    peak: int | None = None

    def region(self, level: int, x: int, y: int, width: int, height: int) -> np.ndarray:
        """``(height, width, 3)`` uint8 of a box inside a level, in that level's pixels."""

    def close(self) -> None: ...
