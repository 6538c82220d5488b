"""What the Annotator says about one image, slide or patient."""

import warnings
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from torchmil.annotator.drawing import Caption, image_heat_map, image_overlay, slide_overlay, slide_panels
from torchmil.annotator.maps.mask_model import MaskModel
from torchmil.annotator.maps.score_map import ImageMap, Locator, MapBatch, ScoreMap, SlideMap
from torchmil.core.errors import InputError
from torchmil.core.layouts import Layout, RegionMap, Tiles
from torchmil.core.types import Record
from torchmil.extraction.views import View
from torchmil.io.images.pixels import encode
from torchmil.io.images.reading import Picture


@dataclass(eq=False)
class Annotation:
    """One image's terms, and where they are. In a notebook it shows as a picture.

    Attributes:
        name: the file's name, or the image's position.
        terms: the terms that reached their thresholds, most confident first. Check ``unfamiliar`` before you
            take an empty list for a negative.
        scores: every term's confidence, in the order of the Annotator's ``terms_``.
        region_scores: ``(regions, terms)`` in 0..1; higher means more likely that term.
        coords: ``(regions, 2)`` for a bag that came with coordinates.
        layout: where the regions or tiles lie, if that is known.
        source: the image as it was read, if it was one.
        seen_in_training: whether the model was fitted on this very image.
        exclusive: whether the terms are classes, of which each place has one.
        unfamiliar: whether the input is blank, or unlike anything in training. It then gets no call: it has
            no terms and an empty mask, its scores and areas are NaN, and its answers are None.
        located: its `score_map`, or what will make that.
        parts: for a patient, an annotation for each file. Each has the patient's terms, and its own maps.
        answer: for an outcome, the number, grade or risk, and then its interval, probabilities or survival.
            Its one term is then the outcome's name. Regions that score above 0.5 raise the answer and make
            up the mask, and those below lower it.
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
    unfamiliar: bool = field(default=False, repr=False, kw_only=True)
    located: Locator | ScoreMap | None = field(default=None, repr=False, kw_only=True)
    parts: tuple["Annotation", ...] = field(default=(), repr=False, kw_only=True)
    answer: Record | None = field(default=None, repr=False, kw_only=True)

    def __getstate__(self) -> Record:
        """Pickle the map, without the networks that made it."""
        return vars(self) | {"located": self.score_map}

    def locator_for(
        self,
        view: View,
        model: MaskModel | None = None,
        prior: np.ndarray | None = None,
        batch: MapBatch | None = None,
        logits: Tensor | None = None,
    ) -> Locator:
        """What makes this input's map, from what is known of it beside its bag."""
        instances = np.nan_to_num(self.region_scores, nan=0.5 if self.answer else 0.0)
        confidences = np.array(list(self.scores.values()))
        locator = Locator(
            view, instances, confidences, self.exclusive, bool(self.answer), model, prior, batch, logits
        )
        if batch is not None:
            batch.add(locator, self._columns)
        return locator

    @property
    def _columns(self) -> list[int]:
        return sorted(map(_caption(self).column, self.terms))

    def with_terms(self, terms: list[str]) -> "Annotation":
        """The same input, as if it were known to have just these terms. Its mask is then a pseudo-mask."""
        scores = {term: float(term in terms) for term in self.scores}
        located = self.located if isinstance(self.located, Locator) else None
        located = located and replace(located, confidences=np.array(list(scores.values())))
        return replace(self, terms=list(terms), scores=scores, unfamiliar=False, located=located)

    @cached_property
    def score_map(self) -> ScoreMap | None:
        """The one source of the mask, the areas, the outlines and the heat maps. None for plain bags."""
        if isinstance(self.located, ScoreMap):
            return self.located
        locator = self.located or self.locator_for(View(self.layout, self.source))
        return locator(self._columns)

    def _required_map(self) -> ScoreMap:
        if self.score_map is not None:
            return self.score_map
        if self.parts:
            raise InputError(f"{self.name} is a bag of several files; take the map of each of its parts")
        raise InputError(f"{self.name} is a bag of features, so it has no pixels")

    @property
    def localizer(self) -> ImageMap:
        """What gives the mask and the maps of an image, at any size."""
        if not isinstance(found := self._required_map(), ImageMap):
            raise InputError(f"{self.name} is a slide, and has a slide_map instead")
        return found

    @property
    def slide_map(self) -> SlideMap | None:
        """The scores over a slide, or over a bag's coordinates. None for anything else."""
        return (
            self.score_map
            if isinstance(self.layout, Tiles) and isinstance(self.score_map, SlideMap)
            else None
        )

    @cached_property
    def mask(self) -> np.ndarray | None:
        """``(H, W)`` int16 at the size of the user's image: a column of ``terms_``, or -1 for none.

        Only the image's own terms appear. It is computed on first use, and is None for plain bags.
        A slide of over 67 megapixels is halved until it has no more.
        """
        if isinstance(self.layout, Tiles) and self.layout.in_microns:
            warnings.warn(
                f"{self.name}: has coordinates in microns, so its mask has a pixel for each micron, and does "
                "not fit its slide; give `slide_folder` or `slide_mpp`",
                stacklevel=2,
            )
        return None if self.score_map is None else self.score_map.full_mask

    def term_map(self, term: str) -> np.ndarray:
        """``(H, W)`` float32 in 0..1: how much each pixel looks like a term, present or not."""
        found = self._required_map()
        return found.term_map(_caption(self).column(term), *found.picture_shape)

    @cached_property
    def areas(self) -> dict[str, float] | None:
        """Every term's share of the image, or of a slide's or a patient's tissue. None for plain bags."""
        maps: list[Any] = [each.score_map for each in self.parts or [self]]
        if any(found is None for found in maps):
            return None
        if self.unfamiliar:
            return dict.fromkeys(self.scores, np.nan)
        sizes = [found.tissue_mm2 for found in maps]
        weights = np.array([found.area for found in maps] if None in sizes else sizes)
        shares = weights / max(weights.sum(), 1e-12) @ [found.shares() for found in maps]
        return dict(zip(self.scores, shares.tolist()))

    @cached_property
    def areas_mm2(self) -> dict[str, float] | None:
        """Every term's area on a slide, or on a patient's slides, in mm². None if the scale is not known."""
        tissue = [each.slide_map and each.slide_map.tissue_mm2 for each in self.parts or [self]]
        if None in tissue or self.areas is None:
            return None
        return {term: sum(tissue) * share for term, share in self.areas.items()}  # type: ignore[arg-type]

    @cached_property
    def not_outlined(self) -> list[str]:
        """The terms that were given, but that no place in the mask has. Trust these calls less."""
        return (
            [] if self.answer or self.areas is None else [term for term in self.terms if not self.areas[term]]
        )

    def outlines(self) -> Record:
        """The `mask` as a GeoJSON FeatureCollection, in full-resolution pixels as QuPath counts them."""
        if isinstance(self.layout, Tiles):
            self.layout.geometry.require_pixels(self.name, "outlines")
        return self._required_map().outlines(list(self.scores))

    @cached_property
    def centres(self) -> np.ndarray | None:
        """``(regions, 2)``: the ``coords``, or for an image each region's mean x and y in its own pixels."""
        if self.coords is not None or not isinstance(self.layout, RegionMap):
            return self.coords
        return self.layout.centres()

    @property
    def regions(self) -> np.ndarray | None:
        """``(H, W)`` int64 at the size of the user's image, enlarged on each access. None for plain bags."""
        if not isinstance(self.layout, RegionMap):
            return None
        return self.layout.at(*self.layout.size).astype(np.int64)

    def top_region(self, term: str) -> int:
        """The region that did most to earn a term."""
        return int(self.region_scores[:, _caption(self).column(term)].argmax())

    def canvas(self, side: int | None) -> tuple[Image.Image, np.ndarray]:
        """The image with its longer side at ``side``, and its regions at that size, to draw on."""
        return self.localizer.canvas(side)

    def _repr_png_(self) -> bytes | None:
        return None if self.score_map is None else encode(overlay(self, side=420), "PNG")


def overlay(annotation: Annotation, *, side: int | None = 640) -> Image.Image:
    """The image with its `mask` drawn as outlines with a light fill, and a legend.

    A dot marks the region that did most to earn each term. The legend gives each term's confidence, and
    its share of the image. An outcome gets its `heat_map` instead.

    Args:
        annotation: of an image; or of a slide, which gets its heat maps beside the outlines.
        side: the longer side of the result in pixels, or None for the image's own size.
    """
    if annotation.slide_map is not None:
        return slide_overlay(annotation.slide_map, _caption(annotation), side)
    if annotation.answer and not annotation.unfamiliar:
        return heat_map(annotation, annotation.terms[0], side=side)
    return image_overlay(annotation.localizer, _caption(annotation), side)


def heat_map(annotation: Annotation, term: str, *, side: int | None = 640) -> Image.Image:
    """The image coloured by one term's `term_map`, dark at 0 and bright at 1, with a colour bar.

    For an outcome, red raises the answer and blue lowers it.

    Args:
        annotation: of an image or a slide.
        term: any of the model's terms.
        side: the longer side of the result in pixels, or None for the image's own size.
    """
    caption = _caption(annotation)
    if annotation.slide_map is not None:
        return slide_panels(annotation.slide_map, caption, [term], side)
    return image_heat_map(annotation.localizer, caption, term, side)


def _caption(annotation: Annotation) -> Caption:
    return Caption(
        annotation.name, annotation.terms, annotation.scores, annotation.unfamiliar, annotation.answer
    )
