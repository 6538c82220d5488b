"""What the Annotator says about one image."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from PIL import Image

from torchmil.bags.layouts import Layout, RegionMap, Tiles
from torchmil.drawing.overlays import overlay
from torchmil.errors import InputError
from torchmil.io.images.pixels import encode
from torchmil.io.images.reading import Picture
from torchmil.slides.maps import SlideMap, map_tiles


@dataclass(eq=False)
class Annotation:
    """One image's terms, and where they are. In a notebook it shows as a picture.

    Attributes:
        name: the file's name, or the image's position.
        terms: the terms that reached their thresholds, most confident first.
        scores: every term's confidence, in the order of the Annotator's ``terms_``.
        region_scores: ``(regions, terms)`` in 0..1; higher means more likely that term.
        coords: ``(regions, 2)`` for a bag that came with coordinates.
        layout: where the regions or tiles lie, if that is known.
        source: the image as it was read, if it was one.
        seen_in_training: whether the model was fitted on this very image.
        exclusive: whether the terms are classes, of which each place has one.
        swept: the joined maps of a slide's fields, if a model of images went across it.
    """

    name: str
    terms: list[str]
    scores: dict[str, float] = field(repr=False)
    region_scores: np.ndarray = field(repr=False)
    coords: np.ndarray | None = field(default=None, repr=False)
    layout: Layout | None = field(default=None, repr=False)
    source: Picture | None = field(default=None, repr=False)
    seen_in_training: bool = field(default=False, repr=False)
    exclusive: bool = field(default=False, repr=False, kw_only=True)
    swept: SlideMap | None = field(default=None, repr=False, kw_only=True)

    @cached_property
    def slide_map(self) -> SlideMap | None:
        """The scores over a slide, or over a bag's coordinates. None for anything else."""
        if self.swept is not None or not isinstance(self.layout, Tiles):
            return self.swept
        earned = np.array([term in self.terms for term in self.scores])
        return map_tiles(self.layout, self.region_scores, earned, self.exclusive)

    @property
    def regions(self) -> np.ndarray | None:
        """``(H, W)`` int64 at the size of the user's image, enlarged on each access. None for plain bags."""
        return (
            self.layout.at(*self.layout.size).astype(np.int64) if isinstance(self.layout, RegionMap) else None
        )

    def top_region(self, term: str) -> int:
        """The region that did most to earn a term."""
        if term not in self.scores:
            raise KeyError(f"{term!r} is not one of the model's terms")
        return int(self.region_scores[:, list(self.scores).index(term)].argmax())

    def canvas(self, side: int) -> tuple[Image.Image, np.ndarray]:
        """The image with its longer side at ``side``, and its regions at that size, to draw on.

        The image is plain grey if only its regions were stored.
        """
        if not isinstance(self.layout, RegionMap):
            raise InputError(f"{self.name} is a bag of features, so there is no picture to draw on")
        height, width = (max(1, round(length * side / max(self.layout.size))) for length in self.layout.size)
        picture = Image.new("RGB", (1, 1), "grey") if self.source is None else self.source.open()
        return picture.resize((width, height), Image.Resampling.BICUBIC), self.layout.at(height, width)

    def _repr_png_(self) -> bytes | None:
        return encode(overlay(self, side=420), "PNG") if isinstance(self.layout, RegionMap) else None
