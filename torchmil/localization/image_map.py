"""An image's one map of scores, as a `MaskModel` gives it."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from torchmil.bags.layouts import RegionMap, enlarge
from torchmil.extraction import View
from torchmil.features.glass import white_and_stained
from torchmil.kernels.color import rgb_to_luv
from torchmil.localization.head.network import CELL
from torchmil.localization.labelling import best_terms
from torchmil.localization.mask_model import MaskModel, paint, resized
from torchmil.localization.picture_map import MOST_PIXELS, PictureMap
from torchmil.localization.refining import (
    bare_stretches,
    follow_edges,
    in_halo,
    smooth_by_features,
    weigh_by_colour,
)
from torchmil.runtime import full_precision, spans
from torchmil.segmentation.base import bounded_size

_FINER = 2  # the map has this many cells along the side of one of the head's
_COLOUR_SAMPLES = 128


class ImageMap(PictureMap):
    """A pixel goes to its highest score. Only none and the image's own terms can have it.

    Args:
        model: gives the scores.
        view: the image's regions, and its pixels and backbone maps as far as they are at hand.
        prior: ``(regions, K)`` from the model.
        confidences: ``(K - 1,)`` of the image as a whole.
    """

    def __init__(
        self,
        model: MaskModel,
        view: View,
        prior: np.ndarray,
        region_scores: np.ndarray,
        confidences: np.ndarray,
        earned: list[int],
    ) -> None:
        assert isinstance(view.layout, RegionMap)
        super().__init__(view.layout, region_scores, earned, view.picture, view.original)
        self._model = model
        self._cells = view.cells
        self._prior = prior
        self._confidences = confidences
        self._scores: Tensor | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the scores, without the networks that made them."""
        self._score(None if self.picture is None else self.picture.pixels())
        return super().__getstate__() | {"_model": None, "_cells": None}

    @full_precision
    def term_map(self, column: int, height: int, width: int) -> np.ndarray:
        (found,) = self._maps([column], *bounded_size(height, width, MOST_PIXELS))
        return enlarge(torch.from_numpy(found), height, width).numpy()

    @full_precision
    def mask(self, height: int, width: int) -> np.ndarray:
        if not self.earned:
            return np.full((height, width), -1, dtype=np.int16)
        maps = self._maps([-1, *self.earned], *bounded_size(height, width, MOST_PIXELS))
        none = next(maps)
        labels = best_terms(zip(self.earned, maps), none)
        return enlarge(torch.from_numpy(labels), height, width).numpy()

    def _maps(self, columns: list[int], height: int, width: int) -> Iterator[np.ndarray]:
        """Each column's scores at that size, with the borders moved to the picture's edges."""
        working = None if self.picture is None else self.picture.pixels()
        planes = self._score(working)[columns]
        grey = None if working is None else self._guide(working, height, width)[0].mean(0)
        for span in spans(len(planes), MOST_PIXELS // (height * width)):
            large = resized(planes[span], height, width) if grey is None else follow_edges(grey, planes[span])
            yield from large.numpy()

    @full_precision
    @torch.no_grad()
    def _score(self, working: Tensor | None) -> Tensor:
        """``(K, h, w)`` on the CPU, on a grid over the image. They are worked out once."""
        if self._scores is not None:
            return self._scores
        model = self._model
        rows, columns = model.settings.grid(*self.layout.ids.shape)
        grid = _FINER * rows, _FINER * columns
        prior = torch.tensor(self._prior, dtype=torch.float32, device=model.device)
        scores = paint(prior, self.layout.ids, grid)
        colour = None
        if working is not None:
            pixels = resized(working, CELL * rows, CELL * columns)
            if model.network is not None:
                maps = model.maps(self._cells, (rows, columns))
                scores = model.join(scores, model.logits(pixels, maps))
            small = resized(pixels, *grid)[None]
            white, stained = white_and_stained(small)
            # To a backbone, one tissue looks much like the next, so smoothing would blur their border.
            if model.projection is not None and not stained:
                scores = resized(smooth_by_features(F.avg_pool2d(scores, _FINER), maps), *grid)
            colour = rgb_to_luv(small)[0].flatten(1).T.contiguous()
            scores = _without_halo(scores.cpu(), colour)
            if model.settings.glass_is_none:
                scores = _without_bare_glass(scores, (white & stained)[0])
        self._scores = self._among_earned(scores.cpu(), colour)
        return self._scores

    def _among_earned(self, scores: Tensor, colour: Tensor | None) -> Tensor:
        """Share each cell among none and the terms that the image was given. The other terms stay below."""
        confidences = scores.new_tensor(self._confidences)[:, None, None]
        others = scores[:-1] * confidences
        others[self.earned] = 0
        earned = scores[self.earned] * confidences[self.earned].sqrt()
        none = scores[-1:]
        if self._model.projection is not None:  # only a backbone is sure enough to leave a place unnamed
            none = none + others.sum(0)
        rivals = torch.cat([earned, none]).clamp_min(1e-30)
        rivals /= rivals.sum(0)
        # Regions and a backbone's cells blur the borders, while a head on bare pixels finds them itself.
        if colour is not None and (self._model.network is None or self._model.projection is not None):
            stride = len(colour) // _COLOUR_SAMPLES | 1  # odd, so that the sample keeps to no columns
            rivals = weigh_by_colour(rivals.flatten(1).T, colour, stride).T.reshape_as(rivals)
        shared = torch.cat([others.minimum(rivals.amax(0)), none])
        shared[[*self.earned, -1]] = rivals
        return shared


def _without_halo(scores: Tensor, colour: Tensor) -> Tensor:
    """``(K, h, w)`` scores with none in the halo of a lesion, by the cells' ``(h * w, 3)`` colours."""
    halo = in_halo(scores[-1].flatten() < 0.5, colour).view_as(scores[-1])
    return _with_none(scores, halo)


def _without_bare_glass(scores: Tensor, is_glass: Tensor) -> Tensor:
    """``(K, h, w)`` scores with none right up to the tissue, wherever the glass beside it has none."""
    bare = bare_stretches((scores[-1] > 0.5).numpy(), is_glass.numpy())
    return _with_none(scores, torch.from_numpy(bare))


def _with_none(scores: Tensor, places: Tensor) -> Tensor:
    return torch.cat([scores[:-1] * ~places, scores[-1:].maximum(places)])
