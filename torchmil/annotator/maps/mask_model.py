"""The part of a model that gives each cell of a picture a term or none."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchmil.annotator.familiarity import KnownInstances
from torchmil.annotator.maps.blank import blank_places
from torchmil.annotator.maps.cells import CellProjection, cell_grid, dense_maps, resized
from torchmil.annotator.maps.edges import WalkGraph, halo, smooth_by_features, weigh_by_colour
from torchmil.annotator.maps.head import Head
from torchmil.annotator.maps.instance_classifier import InstanceClassifier
from torchmil.core.bags import Bags
from torchmil.core.devices import full_precision
from torchmil.core.errors import InputError
from torchmil.core.layouts import enlarge
from torchmil.extraction.features.glass import white_and_stained

FINER = 2  # the map has this many places along the side of a cell
_LEAST = 1e-4
_GLASS_IS_NONE = 0.6  # a region of glass may be a lumen, which only the head can tell
_TEMPERATURE = 2.0  # of a finding's log-odds, so that its doubtful parts spread too
_HIGHEST_FLOOR = 0.5
_FAINTEST = 0.1  # a map with less contrast than this outlines nothing
Maps = Mapping[str, Tensor] | None


@dataclass(frozen=True)
class MaskSettings:
    """What a model file says of a `MaskModel`, beside its weights.

    Attributes:
        zoom: small pictures are enlarged by this before they are divided into cells.
        maps: the names of the backbone's maps that the cells hold.
        head_power, prior_power: how much the head and the classifier count.
        background: whether an image's terms are findings on a background, or else share all of it.
        healthy: the column of a class such as "normal", which is that background.
        blank: the kinds of blank that have no term.
        least_confidence: what the confidences in an image's findings must add up to, for any to be outlined.
        lacks_pictures: whether it was fitted on bags whose images were gone, and so has no head.
        convolution_scale: for `ConvolutionalMasks`, by how much its network enlarges a picture.
    """

    zoom: int = 1
    maps: Sequence[str] = ()
    head_power: float = 0.0
    prior_power: float = 1.0
    background: bool = False
    healthy: int | None = None
    blank: Sequence[str] = ()
    least_confidence: float = 0.0
    lacks_pictures: bool = False
    convolution_scale: float | None = None


class MaskModel(nn.Module):
    """A classifier of regions or tiles, whose answer is the prior, and a head on cells if one was trained.

    Both give K columns: the terms, and then none.
    """

    def __init__(
        self,
        settings: MaskSettings,
        classifier: InstanceClassifier,
        projection: CellProjection | None = None,
        head: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.settings = settings
        self.classifier = classifier
        self.projection = projection
        self.head = head
        self.requires_grad_(False).eval()

    @classmethod
    def restore(cls, settings: MaskSettings, state: dict[str, Tensor]) -> "MaskModel":
        """From a ``state_dict``."""
        classifier = InstanceClassifier.restore(state, "classifier.")
        if "head.hidden" not in state:
            return cls(settings, classifier)
        projection = CellProjection(state["projection.axes"], state["projection.offset"])
        model = cls(settings, classifier, projection, Head(len(projection.axes), len(classifier.bias)))
        model.load_state_dict(state)
        return model

    @property
    def device(self) -> torch.device:
        return self.classifier.bias.device

    @property
    def reads_backbone(self) -> bool:
        return bool(self.settings.maps)

    @full_precision
    def prior(self, bags: Bags, regions: KnownInstances | None) -> Tensor:
        """``(total, K)``: the classifier's probabilities, but none for glass and for strange regions."""
        shares = self.classifier(bags)
        if regions is None:
            return shares
        scaled = regions.scaled(bags)
        doubt = torch.maximum(regions.strange(scaled).float(), _GLASS_IS_NONE * regions.bare(scaled).float())
        return shares * (1 - doubt) + F.pad(doubt, (shares.shape[1] - 1, 0))

    def cells(self, pixels: Tensor, maps: Maps) -> Tensor:
        """The ``(C, h, w)`` cells of a ``(3, H, W)`` uint8 picture and its backbone's maps."""
        assert self.projection is not None
        cells = self.projection(maps_of(pixels.to(self.device), maps, self.settings))
        return cells.T.unflatten(1, cell_grid(pixels.shape[1:], self.settings.zoom))

    def logits(self, pixels: Tensor, cells: Tensor) -> Tensor:
        """The head's ``(K, h, w)`` logits for a picture and its `cells`."""
        assert self.head is not None
        return self.head(cells.flatten(1).T).mean(0).unflatten(1, cells.shape[1:])

    def join(self, prior: Tensor, logits: Tensor) -> Tensor:
        """``(K, h, w)`` logits on the prior's grid: of the product of a power of it and of the head's."""
        evidence = self.settings.head_power * resized(logits, *prior.shape[1:])
        return evidence + self.settings.prior_power * prior.clamp_min(_LEAST).log()

    @full_precision
    @torch.no_grad()
    def image_scores(
        self,
        ids: Tensor,
        prior: Tensor,
        pixels: Tensor | None,
        maps: Maps,
        confidences: Tensor,
        called: list[int],
    ) -> Tensor:
        """An image's ``(K, h, w)`` scores on the CPU. Only none and the ``called`` columns can be highest.

        Args:
            ids, prior: its regions, and their ``(regions, K)`` from `prior`.
            pixels, maps: its ``(3, H, W)`` uint8 pixels and its backbone's maps, if they are at hand.
            confidences: ``(K - 1,)`` of the image as a whole.
        """
        settings = self.settings
        if settings.lacks_pictures and pixels is not None:
            raise InputError(
                "this model was fitted on bags whose images were gone, so it has not learned to draw masks; "
                "give it those images with `fit_masks`, or fit with `mask_steps=0` for rough ones"
            )
        grid = map_grid(ids.shape, settings.zoom)
        scores = paint(prior, ids, grid)
        if pixels is None:
            return self._shared(scores, confidences, called, None)
        small = resized(pixels, *grid).float()
        blank = blank_places(small, settings.blank)
        if self.head is None:
            scores = self._shared(_without_halo(scores, small), confidences, called, small)
        else:
            cells = self.cells(pixels, maps)
            logits = self.join(as_background(scores, settings.healthy, 0), self.logits(pixels, cells).cpu())
            if settings.background:
                scores = self.findings(logits, small, blank, confidences, called)
            else:
                scores = logits.softmax(0)
                # To a backbone, one tissue looks much like the next, so smoothing would blur their border.
                if self.reads_backbone and not white_and_stained(small[None] / 255)[1]:
                    scores = smooth_by_features(scores, cells.cpu())
                scores = self._shared(_without_halo(scores, small), confidences, called, small)
        return _with_none(scores, blank)

    def _shared(self, scores: Tensor, confidences: Tensor, called: list[int], small: Tensor | None) -> Tensor:
        """Share each place among none and the image's terms."""
        none = scores[-1:]
        if self.reads_backbone:  # only a backbone is sure enough to leave a place unnamed
            lacking = confidences.index_fill(0, confidences.new_tensor(called, dtype=torch.int64), 0)
            none = none + (scores[:-1] * lacking[:, None, None]).sum(0)
        rivals = torch.cat([scores[called] * confidences[called, None, None].sqrt(), none])
        rivals /= rivals.sum(0).clamp_min(1e-30)
        # Regions and a backbone's maps blur the borders, while a head on filters finds them itself.
        if small is not None and (self.head is None or self.reads_backbone):
            rivals = weigh_by_colour(rivals, small)
        return _with_others(rivals, scores, confidences, called)

    def findings(
        self, logits: Tensor, small: Tensor, blank: Tensor, confidences: Tensor, called: list[int]
    ) -> Tensor:
        """Spread the places that have any term over the picture's graph, and cut them out along an edge."""
        found = [column for column in called if column != self.settings.healthy]
        rivals = torch.cat([torch.zeros_like(logits[found]), torch.ones_like(logits[:1])])
        odds = logits[:-1].logsumexp(0) - logits[-1]
        confidence = any_finding(confidences, self.settings.healthy)
        if confidence > 0.5:  # so the finding is somewhere, though another scanner may lower the whole map
            odds = odds - odds.max().clamp_max(0)
        any_term = (odds / _TEMPERATURE).sigmoid()
        floor = any_term.flatten().quantile(0.25).clamp_max(_HIGHEST_FLOOR)  # what all of the picture has
        any_term = (any_term - floor).relu() * ~blank
        if found and confidence >= self.settings.least_confidence and any_term.max() > _FAINTEST:
            graph = WalkGraph(small)
            spread = graph.walk(any_term * logits[found].softmax(0))
            total = spread.sum(0)
            inside = (total / (2 * graph.best_cut(total))).clamp_max(1)
            terms = spread / spread.amax(0).clamp_min(1e-20) * inside
            rivals = _without_halo(torch.cat([terms, 1 - inside[None]]), small)
        scores = _with_others(rivals, logits.softmax(0), confidences, found)
        if self.settings.healthy in called:
            scores[self.settings.healthy] = scores[-1]
            scores[-1] = 0
        return scores


def any_finding(confidences: Tensor, healthy: int | None) -> Tensor:
    """The sum of the ``(..., terms)`` confidences, but for that of the ``healthy`` class."""
    return confidences.sum(-1) - (0 if healthy is None else confidences[..., healthy])


def _with_none(scores: Tensor, places: Tensor) -> Tensor:
    return torch.cat([scores[:-1] * ~places, scores[-1:].maximum(places)])


def _without_halo(scores: Tensor, small: Tensor) -> Tensor:
    found = scores[-1] < 0.5
    return scores if found.all() else _with_none(scores, halo(found, small))


def _with_others(rivals: Tensor, probabilities: Tensor, confidences: Tensor, called: list[int]) -> Tensor:
    """All K columns, from those of the image's terms and none. The other terms stay below them."""
    scores = (probabilities * F.pad(confidences, (0, 1))[:, None, None]).minimum(rivals.amax(0))
    scores[[*called, -1]] = rivals
    return scores


def as_background(shares: Tensor, healthy: int | None, dim: int) -> Tensor:
    """The shares of the K columns, with that of the ``healthy`` class given to none."""
    if healthy is None:
        return shares
    moved = shares.movedim(dim, 0).clone()
    moved[-1] += moved[healthy]
    moved[healthy] = 0
    return moved.movedim(0, dim)


def maps_of(pixels: Tensor, maps: Maps, settings: MaskSettings) -> list[Tensor]:
    """A picture's `dense_maps`, as a model with those settings reads them."""
    return dense_maps(pixels, settings.zoom, maps and {name: maps[name] for name in settings.maps})


def map_grid(shape: Sequence[int], zoom: int) -> tuple[int, int]:
    """The rows and columns of the map over an image of that working size."""
    rows, columns = np.multiply(cell_grid(shape, zoom), FINER).tolist()
    return rows, columns


def paint(values: Tensor, ids: Tensor, grid: tuple[int, int]) -> Tensor:
    """The ``(regions, K)`` values of an image's regions, as ``(K, *grid)`` means over the places."""
    fine = enlarge(ids, 2 * grid[0], 2 * grid[1]).to(values.device, torch.int64)
    corners = F.pixel_unshuffle(fine[None], 2).flatten(1).T
    return F.embedding_bag(corners, values, mode="mean").T.unflatten(1, grid)
