"""A slide's size, origin and scale. Every conversion of a coordinate or an area goes through this."""

import warnings
from dataclasses import dataclass, replace
from typing import Self

from torchmil.errors import InputError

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
