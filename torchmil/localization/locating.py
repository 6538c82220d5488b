"""What makes an input's `ScoreMap`, once someone asks for it."""

from dataclasses import dataclass

import numpy as np
import torch

from torchmil.bags.layouts import RegionMap, Tiles
from torchmil.extraction import View
from torchmil.localization.mask_model import MaskModel
from torchmil.localization.score_map import ImageMap, ScoreMap, SlideMap
from torchmil.localization.slide_grid import GridScores, spread_tiles, tile_scores

_OF_TOP_REGION = 0.5  # without a model, a region needs this share of a term's best score to have any term


@dataclass(frozen=True, eq=False)
class Locator:
    """One input's scores, and where its instances lie.

    Attributes:
        instances: ``(N, terms)`` scores.
        confidences: ``(terms,)`` of the input as a whole.
        exclusive, signed: whether the terms are classes, or an outcome that scores above a half raise.
        model, prior: the `MaskModel` and its ``(N, terms + 1)``. Without them, ``instances`` decide.
    """

    view: View
    instances: np.ndarray
    confidences: np.ndarray
    exclusive: bool = False
    signed: bool = False
    model: MaskModel | None = None
    prior: np.ndarray | None = None

    def __call__(self, called: list[int]) -> ScoreMap | None:
        """The map in which only those columns have places. None for instances that have no place."""
        layout = self.view.layout
        if isinstance(layout, RegionMap):
            return self._of_image(self.view.with_picture(), layout, called)
        if layout is None or not layout.are_places():
            return None
        if self.view.swept is not None:  # each field has its own terms
            columns = list(range(len(self.confidences))) if np.isfinite(self.confidences).all() else []
            return SlideMap(self.view.swept.scores, columns, layout)
        return SlideMap(self._of_tiles(layout, called), called, layout)

    def _of_image(self, view: View, layout: RegionMap, called: list[int]) -> ImageMap:
        if self.model is None or self.prior is None:
            ours = self.instances[:, called]
            has_term = ((ours >= _OF_TOP_REGION * ours.max(0)) & (ours > 0)).any(1)
            none = np.full(len(ours), 0.5) if self.signed else ~has_term
            scores = np.vstack([self.instances.T, none], dtype=np.float32)[:, layout.ids.numpy()]
            return ImageMap(scores, called, layout, self.instances, view.picture, view.original, sharp=True)
        pixels = None if view.picture is None else view.picture.pixels()
        prior, confidences = (torch.from_numpy(each).float() for each in (self.prior, self.confidences))
        found = self.model.image_scores(layout.ids, prior, pixels, view.cells, confidences, called)
        return ImageMap(found.numpy(), called, layout, self.instances, view.picture, view.original)

    def _of_tiles(self, tiles: Tiles, called: list[int]) -> GridScores:
        if self.model is None or self.prior is None:
            found = spread_tiles(tiles, np.c_[self.instances, np.full(len(self.instances), 0.5)])
            if not self.exclusive:
                return found
        else:
            found = tile_scores(self.model, tiles, self.prior)
        # A place that looks most like a term which the slide lacks gets none.
        found.scores[-1] = np.delete(found.scores, called, 0).max(0)
        return found
