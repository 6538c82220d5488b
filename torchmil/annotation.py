"""What the Annotator says about one image."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image

from torchmil.bags.layouts import Layout, RegionMap, Tiles
from torchmil.drawing.overlays import overlay
from torchmil.errors import InputError
from torchmil.io.images.pixels import encode
from torchmil.io.images.reading import Picture
from torchmil.localization.masks import Localizer
from torchmil.localization.outlines import outlines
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
        unfamiliar: whether the image is blank, or unlike anything in training. Its mask is then empty.
        located: what draws its masks, if the model has more to go on than ``region_scores``.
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
    unfamiliar: bool = field(default=False, repr=False, kw_only=True)
    located: Localizer | None = field(default=None, repr=False, kw_only=True)

    @property
    def localizer(self) -> Localizer:
        """What gives the mask and the maps of an image, at any size."""
        if not isinstance(self.layout, RegionMap):
            raise InputError(f"{self.name} is a bag of features, so it has no pixels")
        earned = [self._column(term) for term in self.terms]
        return self.located or Localizer(self.layout, self.region_scores, earned, self.source)

    @cached_property
    def mask(self) -> np.ndarray | None:
        """``(H, W)`` int16 at the size of the user's image: a column of ``terms_``, or -1 for none.

        Only the image's own terms appear. It is computed on first use, and is None for plain bags.
        A slide of over 67 megapixels is halved until it has no more.
        """
        if (slide := self.slide_map) is not None:
            return slide.mask(*slide.picture_shape)
        return self.localizer.mask(*self.layout.size) if isinstance(self.layout, RegionMap) else None

    def term_map(self, term: str) -> np.ndarray:
        """``(H, W)`` float32 in 0..1: how much each pixel looks like a term, present or not."""
        if (slide := self.slide_map) is not None:
            return slide.term_map(self._column(term), *slide.picture_shape)
        localizer = self.localizer
        return localizer.term_map(self._column(term), *localizer.layout.size)

    @cached_property
    def areas(self) -> dict[str, float] | None:
        """Every term's share of the image, or of a slide's tissue, by the `mask`. None for plain bags."""
        if self.slide_map is not None:
            return dict(zip(self.scores, self.slide_map.shares().tolist()))
        if self.mask is None:
            return None
        counts = np.bincount(self.mask.ravel() + 1, minlength=len(self.scores) + 1)[1:]
        return dict(zip(self.scores, (counts / self.mask.size).tolist()))

    @cached_property
    def areas_mm2(self) -> dict[str, float] | None:
        """Every term's area on a slide in square millimetres. None if the scale is not known."""
        tissue = None if self.slide_map is None else self.slide_map.tissue_mm2
        return (
            None if tissue is None else {term: tissue * share for term, share in (self.areas or {}).items()}
        )

    def outlines(self) -> dict[str, Any]:
        """The `mask` as a GeoJSON FeatureCollection that QuPath imports, in the image's own pixels."""
        if (slide := self.slide_map) is not None:
            if isinstance(self.layout, Tiles) and self.layout.in_microns:
                raise InputError(
                    f"{self.name}: has coordinates in microns, and outlines are in pixels; "
                    "give --slide-folder or --slide-mpp"
                )
            return outlines(slide.labels, list(self.scores), (slide.grid.cell,) * 2, mpp=slide.mpp)
        if self.mask is None:
            raise InputError(f"{self.name} is a bag of features, so it has no pixels to outline")
        return outlines(self.mask, list(self.scores))

    @cached_property
    def centres(self) -> np.ndarray | None:
        """``(regions, 2)``: the ``coords``, or for an image each region's mean x and y in its own pixels."""
        if self.coords is not None or not isinstance(self.layout, RegionMap):
            return self.coords
        ids, scale = self.layout.ids.numpy(), np.divide(self.layout.size, self.layout.ids.shape)
        sums = [
            np.bincount(ids.ravel(), axis.ravel() + 0.5) * step
            for axis, step in zip(np.indices(ids.shape), scale)
        ]
        return (np.stack(sums[::-1], 1) / np.bincount(ids.ravel()).clip(1)[:, None]).round(1)

    def _column(self, term: str) -> int:
        if term not in self.scores:
            raise KeyError(f"{term!r} is not one of the model's terms")
        return list(self.scores).index(term)

    @cached_property
    def slide_map(self) -> SlideMap | None:
        """The scores over a slide, or over a bag's coordinates. None for anything else."""
        if self.swept is not None or not isinstance(self.layout, Tiles):
            return self.swept
        if not (np.isfinite(self.layout.coords) & (self.layout.coords >= 0)).all():
            return None  # these are no places on a slide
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
        return int(self.region_scores[:, self._column(term)].argmax())

    def canvas(self, side: int | None) -> tuple[Image.Image, np.ndarray]:
        """The image with its longer side at ``side``, and its regions at that size, to draw on.

        The image is plain grey if only its regions were stored. Without a side, it has its own size.
        """
        if not isinstance(self.layout, RegionMap):
            raise InputError(f"{self.name} is a bag of features, so there is no picture to draw on")
        scale = 1 if side is None else side / max(self.layout.size)
        height, width = (max(1, round(length * scale)) for length in self.layout.size)
        picture = self.localizer.sharpest(height, width) or Image.new("RGB", (1, 1), "grey")
        return picture.resize((width, height), Image.Resampling.BICUBIC), self.layout.at(height, width)

    def _repr_png_(self) -> bytes | None:
        drawable = isinstance(self.layout, RegionMap) or self.slide_map is not None
        return encode(overlay(self, side=420), "PNG") if drawable else None
