"""An input's one map of scores. Its mask, its areas, its outlines and its heat maps all come from that."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from torchmil.annotator.maps.edges import follow_edges
from torchmil.annotator.maps.mask_model import Calls, MaskModel
from torchmil.annotator.maps.slide_grid import GridScores, spread_tiles, tile_extent, tile_scores
from torchmil.core.devices import full_precision, upload
from torchmil.core.errors import InputError
from torchmil.core.layouts import RegionMap, SlideGeometry, Tiles, enlarge
from torchmil.core.memory import spans
from torchmil.core.types import Record
from torchmil.extraction.segmentation.base import bounded_size
from torchmil.extraction.views import View, by_shape, stacked
from torchmil.io.images.reading import ImageLike, Picture, load_image
from torchmil.io.outlines.shapes import outlines
from torchmil.kernels.cells import resized

_MOST_IMAGE_PIXELS = 2**24  # borders follow the picture up to this size, and are enlarged beyond it
_MOST_SLIDE_PIXELS = 2**26  # in a mask or a term's map


class ScoreMap(ABC):
    """A place goes to its highest score among none and the input's own terms.

    The two subclasses only say how the scores lie over an image, and over a slide.

    Attributes:
        scores: ``(terms + 1, h, w)`` in 0..1. The last is for none.
        called: the columns of the input's terms.
        picture_shape: the height and width of its mask.
    """

    scores: np.ndarray
    called: list[int]
    picture_shape: tuple[int, int]

    @abstractmethod
    def _planes(self, columns: list[int], height: int, width: int) -> Iterator[np.ndarray]:
        """Some columns' scores, as pictures of the whole input."""

    @property
    @abstractmethod
    def area(self) -> float:
        """The image or the tissue, in its own pixels."""

    @abstractmethod
    def shares(self) -> np.ndarray:
        """Each term's share of the `area`."""

    @abstractmethod
    def outlines(self, terms: Sequence[str]) -> Record:
        """The mask as GeoJSON."""

    @abstractmethod
    def covered_by(self, instances: Sequence[int], values: np.ndarray) -> list[np.ndarray]:
        """Of the ``(h, w)`` values of a picture of the whole input, those in each of some instances."""

    @property
    def tissue_mm2(self) -> float | None:
        return None

    def term_map(self, column: int, height: int, width: int) -> np.ndarray:
        """``(height, width)`` float32 in 0..1."""
        return next(self._planes([column], height, width))

    def mask(self, height: int, width: int) -> np.ndarray:
        """``(height, width)`` int16: a term's column, or -1 for none."""
        columns = np.unique(self.labels).tolist()  # only these need to be enlarged
        if len(columns) == 1:
            return np.full((height, width), columns[0], np.int16)
        return _highest(columns, self._planes(columns, height, width))

    @cached_property
    def labels(self) -> np.ndarray:
        """The mask, with a value for each place of the scores."""
        columns = [-1, *self.called]
        return _highest(columns, (self.scores[column] for column in columns))

    @cached_property
    def full_mask(self) -> np.ndarray:
        return self.mask(*self.picture_shape)

    def _counts(self, labels: np.ndarray) -> np.ndarray:
        return np.bincount(labels.ravel() + 1, minlength=len(self.scores))[1:]


def _highest(columns: list[int], planes: Iterator[np.ndarray]) -> np.ndarray:
    """For each place, the column whose plane is highest. In a tie, the earlier one wins."""
    best = next(planes)
    labels = np.full(best.shape, columns[0], np.int16)
    for column, scores in zip(columns[1:], planes):
        np.putmask(labels, scores > best, column)
        best = np.maximum(best, scores)
    return labels


class ImageMap(ScoreMap):
    """Its borders are moved to the image's edges, at whatever size they are asked for.

    Args:
        layout, region_scores: the regions, and their ``(regions, terms)`` scores.
        picture: the image at the working size, if it is at hand.
        original: the image's file or array, for borders at its own resolution.
        sharp: whether the scores are the regions' own, whose borders stay where they are.
        covered: the shares of the scores' height and width that lie over the image, and not over padding.
    """

    def __init__(
        self,
        scores: np.ndarray,
        called: list[int],
        layout: RegionMap,
        region_scores: np.ndarray,
        picture: Picture | None = None,
        original: ImageLike | None = None,
        sharp: bool = False,
        covered: tuple[float, float] = (1, 1),
    ) -> None:
        self.scores = scores
        self.called = called
        self.layout = layout
        self.picture_shape = layout.size
        self.region_scores = region_scores
        self.picture = picture
        self.original = original
        self.sharp = sharp
        self.covered = covered

    def __getstate__(self) -> Record:
        """An original that is an array may be large, and stays behind."""
        return vars(self) | {"original": self.original if isinstance(self.original, Path) else None}

    def _planes(self, columns: list[int], height: int, width: int) -> Iterator[np.ndarray]:
        size = bounded_size(height, width, _MOST_IMAGE_PIXELS)
        pixels = None if self.sharp or self.picture is None else self._sharpest(*size)
        for span in spans(len(columns), _MOST_IMAGE_PIXELS // math.prod(size)):
            for plane in self._enlarged(torch.from_numpy(self.scores[columns[span]]), pixels, size):
                yield (plane if plane.shape == (height, width) else enlarge(plane, height, width)).numpy()

    @full_precision
    def _enlarged(self, planes: Tensor, pixels: Tensor | None, size: tuple[int, int]) -> Tensor:
        if self.sharp:
            return planes
        if pixels is None:
            return resized(planes, *size)
        pixels = pixels if pixels.shape[1:] == size else resized(pixels.float(), *size)
        return follow_edges(pixels[None], planes[None], self.covered)[0]

    def _sharpest(self, height: int, width: int) -> Tensor:
        """The working copy's pixels, or the original's if that size needs them and they are unchanged."""
        assert self.picture is not None
        working = self.picture.pixels()
        if self.original is not None and working.shape[1] < min(height, self.layout.size[0]):
            with suppress(InputError):
                pixels, size = load_image(self.original, max(height, width))
                if tuple(size) == tuple(self.layout.size):
                    return pixels
        return working

    @property
    def area(self) -> float:
        return math.prod(self.layout.size)

    def shares(self) -> np.ndarray:
        return self._counts(self.full_mask) / self.area

    def outlines(self, terms: Sequence[str]) -> Record:
        return outlines(self.full_mask, terms)

    def covered_by(self, instances: Sequence[int], values: np.ndarray) -> list[np.ndarray]:
        ids = self.layout.at(*values.shape)
        return [values[ids == region] for region in instances]

    def canvas(self, side: int | None) -> tuple[Image.Image, np.ndarray]:
        """The image with its longer side at ``side``, and its regions at that size, to draw on.

        The image is plain grey if only its regions were stored. Without a side, it has its own size.
        """
        scale = 1 if side is None else side / max(self.layout.size)
        height, width = (max(1, round(length * scale)) for length in self.layout.size)
        picture = Image.new("RGB", (1, 1), "grey")
        if self.picture is not None:
            picture = Image.fromarray(self._sharpest(height, width).permute(1, 2, 0).numpy())
        return picture.resize((width, height), Image.Resampling.BICUBIC), self.layout.at(height, width)


class SlideMap(ScoreMap):
    """Its scores lie on a grid over the slide, and are zero off the tissue.

    Attributes:
        grid, tissue: as in `GridScores`.
        tiles: where the scored tiles or fields lie, and on which slide.
    """

    def __init__(self, found: GridScores, called: list[int], tiles: Tiles) -> None:
        self.grid, self.scores, self.tissue = found
        self.called = called
        self.tiles = tiles
        width, height = self.grid.size
        factor = 2 ** max(0, math.ceil(math.log(width * height / _MOST_SLIDE_PIXELS, 4)))
        self.picture_shape = -(-height // factor), -(-width // factor)

    @property
    def geometry(self) -> SlideGeometry:
        return self.tiles.geometry

    @property
    def mpp(self) -> float | None:
        """Microns per full-resolution pixel, if they are truly known."""
        return self.geometry.true_mpp

    def _planes(self, columns: list[int], height: int, width: int) -> Iterator[np.ndarray]:
        return (self.grid.to_picture(self.scores[column], height, width) for column in columns)

    def mask(self, height: int, width: int) -> np.ndarray:
        return self.grid.to_picture(self.labels, height, width)

    @property
    def area(self) -> float:
        return float(self.tissue.sum()) * self.grid.cell**2

    @property
    def tissue_mm2(self) -> float | None:
        return self.geometry.mm2(self.area)

    def shares(self) -> np.ndarray:
        return self._counts(self.labels) / max(1, int(self.tissue.sum()))

    def outlines(self, terms: Sequence[str]) -> Record:
        return outlines(self.labels, terms, (self.grid.cell,) * 2, self.geometry)

    def covered_by(self, instances: Sequence[int], values: np.ndarray) -> list[np.ndarray]:
        scale = np.divide(values.shape[::-1], self.grid.size)
        corners = self.tiles.coords[list(instances)]
        starts = (corners * scale).astype(int)
        stops = np.ceil((corners + tile_extent(self.tiles)) * scale).astype(int)
        return [values[top:bottom, left:right].ravel() for (left, top), (right, bottom) in zip(starts, stops)]


# What makes an input's `ScoreMap`, once someone asks for it.

_OF_TOP_REGION = 0.5  # without a model, a region needs this share of a term's best score to have any term


@dataclass(frozen=True, eq=False)
class Locator:
    """One input's scores, and where its instances lie.

    Attributes:
        instances: ``(N, terms)`` scores.
        confidences: ``(terms,)`` of the input as a whole.
        exclusive, signed: whether the terms are classes, or an outcome that scores above a half raise.
        model, prior: the `MaskModel` and its ``(N, terms + 1)``. Without them, ``instances`` decide.
        batch: the images whose maps are made together with this one's.
        logits: those of the model's head, if the vote has left them.
    """

    view: View
    instances: np.ndarray
    confidences: np.ndarray
    exclusive: bool = False
    signed: bool = False
    model: MaskModel | None = None
    prior: np.ndarray | None = None
    batch: "MapBatch | None" = None
    logits: Tensor | None = None

    def __call__(self, called: list[int]) -> ScoreMap | None:
        """The map in which only those columns have places. None for instances that have no place."""
        layout = self.view.layout
        if isinstance(layout, RegionMap):
            return self._of_image(self.view.with_picture(), layout, called)
        if layout is None or not layout.are_places():
            return None
        if self.view.swept is not None:
            if self.exclusive and called:  # each field has its own class
                called = list(range(len(self.confidences)))
            return SlideMap(self.view.swept.scores, called, layout)
        return SlideMap(self._of_tiles(layout, called), called, layout)

    def _of_image(self, view: View, layout: RegionMap, called: list[int]) -> ImageMap:
        if self.model is None or self.prior is None:
            ours = self.instances[:, called]
            has_term = ((ours >= _OF_TOP_REGION * ours.max(0)) & (ours > 0)).any(1)
            none = np.full(len(ours), 0.5) if self.signed else ~has_term
            scores = np.vstack([self.instances.T, none], dtype=np.float32)[:, layout.ids.numpy()]
            return ImageMap(scores, called, layout, self.instances, view.picture, view.original, sharp=True)
        found = self.batch.scores_of(self, called) if self.batch else None
        if found is None:
            (found,) = _image_scores([replace(self, view=view)], [called])
        return ImageMap(
            found, called, layout, self.instances, view.picture, view.original, covered=view.covered
        )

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


class MapBatch:
    """Some images whose maps are made together, once the first of them is asked for."""

    def __init__(self) -> None:
        self._called = WeakKeyDictionary[Locator, list[int]]()
        self._scores = WeakKeyDictionary[Locator, np.ndarray]()

    def add(self, locator: Locator, called: list[int]) -> None:
        if locator.model is not None and locator.view.picture is not None:
            self._called[locator] = called

    def scores_of(self, locator: Locator, called: list[int]) -> np.ndarray | None:
        """``(K, h, w)``, or None unless the image was added with those columns."""
        if self._called.get(locator) != called:
            return None
        if locator not in self._scores:
            assert locator.model is not None
            waiting = [each for each in self._called if each not in self._scores]
            groups = by_shape([each.view for each in waiting], locator.model.device)
            together = [waiting[i] for i in next(rows for rows in groups if waiting.index(locator) in rows)]
            self._scores.update(zip(together, _image_scores(together, [self._called[x] for x in together])))
        return self._scores[locator]


@torch.no_grad()
def _image_scores(images: Sequence[Locator], called: Sequence[list[int]]) -> list[np.ndarray]:
    """The ``(K, h, w)`` scores of some images of one shape. Only the ``called`` columns have places."""
    model = images[0].model
    assert model is not None
    views = [each.view for each in images]
    pictures = None if views[0].picture is None else stacked(views, model.device)
    ids = torch.stack([view.padded_regions() for view in views])
    prior = pad_sequence([torch.as_tensor(each.prior, device="cpu") for each in images], batch_first=True)
    confidences = np.stack([each.confidences for each in images], dtype=np.float32)
    is_called = np.stack([np.isin(np.arange(confidences.shape[1]), columns) for columns in called])
    calls = Calls(upload(confidences, model.device), upload(is_called, model.device))
    known = [each.logits for each in images if each.logits is not None]
    logits = upload(torch.stack(known), model.device) if known else None
    scores = model(ids, upload(prior.float(), model.device), pictures, calls, logits)
    return [each.copy() for each in scores.cpu().numpy()]
