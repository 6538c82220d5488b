"""An image's one map of scores, as a `MaskModel` gives it."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from torchmil.bags.layouts import RegionMap, enlarge
from torchmil.extraction import View
from torchmil.io.images.reading import load_image
from torchmil.kernels.color import rgb_to_luv
from torchmil.localization.head.network import CELL
from torchmil.localization.labelling import best_terms
from torchmil.localization.mask_model import MaskModel, paint, resized
from torchmil.localization.picture_map import MOST_PIXELS, PictureMap
from torchmil.localization.refining import follow_edges, smooth_by_features, weigh_by_colour
from torchmil.runtime import full_precision, spans
from torchmil.segmentation.base import bounded_size

_FINER = 2  # the map has this many cells along the side of one of the head's
_COLOUR_SAMPLES = 256
_UNEARNED = 0.3  # this much of a term that the image was not given counts towards none
_GUIDE = 4096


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

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the scores, without the networks that made them."""
        return super().__getstate__() | {"scores": self.scores, "_model": None, "_cells": None}

    @cached_property
    @full_precision
    @torch.no_grad()
    def scores(self) -> Tensor:
        """``(K, h, w)`` on the CPU: the probabilities of the terms and of none, on a grid over the image."""
        model = self._model
        rows, columns = model.settings.grid(*self.layout.ids.shape)
        grid = _FINER * rows, _FINER * columns
        scores = paint(torch.tensor(self._prior, device=model.device), self.layout.ids, grid)
        if self.picture is None:
            return self._among_earned(scores.cpu(), None)
        pixels = resized(load_image(self.picture.open(), None)[0], CELL * rows, CELL * columns)
        if model.network is not None:
            maps = model.maps(self._cells, (rows, columns))
            scores = model.join(scores, model.logits(pixels, maps))
            if len(maps):
                scores = resized(smooth_by_features(F.avg_pool2d(scores, _FINER), maps), *grid)
        return self._among_earned(scores.cpu(), rgb_to_luv(resized(pixels, *grid)[None])[0])

    def _among_earned(self, scores: Tensor, colour: Tensor | None) -> Tensor:
        """Share each cell among none and the terms that the image was given. The other terms stay below."""
        confidences = scores.new_tensor(self._confidences)[:, None, None]
        others = scores[:-1] * confidences
        others[self.earned] = 0
        earned = scores[self.earned] * confidences[self.earned] ** 0.5
        none = scores[-1:] + _UNEARNED * others.sum(0)
        rivals = F.normalize(torch.cat([earned, none]), p=1, dim=0, eps=1e-30)
        if colour is not None:
            stride = colour[0].numel() // _COLOUR_SAMPLES | 1  # odd, so that the sample keeps to no columns
            rivals = weigh_by_colour(rivals.flatten(1).T, colour.flatten(1).T, stride).T.reshape_as(rivals)
        shared = torch.cat([others.minimum(rivals.amax(0)), none])
        shared[[*self.earned, -1]] = rivals
        return shared

    def _enlarged(self, planes: Tensor, height: int, width: int) -> Iterator[np.ndarray]:
        """Each of some planes of scores at that size, with its borders moved to the picture's edges."""
        guide = self._guide(height, width)
        for span in spans(len(planes), MOST_PIXELS // (3 * height * width)):
            large = resized(planes[span], height, width)
            yield from (
                large if guide is None or not _GUIDE else follow_edges(guide, large[None], _GUIDE)[0]
            ).numpy()

    @full_precision
    def term_map(self, column: int, height: int, width: int) -> np.ndarray:
        (found,) = self._enlarged(self.scores[column][None], *bounded_size(height, width, MOST_PIXELS))
        return enlarge(torch.from_numpy(found), height, width).numpy()

    @full_precision
    def mask(self, height: int, width: int) -> np.ndarray:
        if not self.earned:
            return np.full((height, width), -1, dtype=np.int16)
        rivals = self.scores[[-1, *self.earned]]
        maps = self._enlarged(rivals, *bounded_size(height, width, MOST_PIXELS))
        floor = next(maps)
        labels = best_terms(zip(self.earned, maps), floor)
        return enlarge(torch.from_numpy(labels), height, width).numpy()
