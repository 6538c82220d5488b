"""The part of a model that gives each cell of a picture a term or none."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchmil.annotator.familiarity import KnownInstances
from torchmil.annotator.maps.blank import blank_places, is_stained
from torchmil.annotator.maps.cells import CellEncoder
from torchmil.annotator.maps.edges import (
    halo,
    local_mean,
    smooth_by_features,
    weigh_by_colour,
)
from torchmil.annotator.maps.findings import outline_findings
from torchmil.annotator.maps.head import Head
from torchmil.annotator.maps.instance_classifier import InstanceClassifier
from torchmil.core.bags import Bags
from torchmil.core.devices import constant, full_precision, may_hold, rows_that_may_hold
from torchmil.core.errors import InputError
from torchmil.core.layouts import enlarge
from torchmil.extraction.filters import cell_grid
from torchmil.extraction.views import Pictures
from torchmil.io.model_files import within
from torchmil.kernels.cells import resample, resized
from torchmil.kernels.color import rgb_to_luv

FINER = 2  # the map has this many places along the side of a cell
_LEAST = 1e-4
_RULED_OUT = 1e-6  # a probability that the classifier gives only to a column that no training picture showed
_GLASS_IS_NONE = 0.6  # a region of glass may be a lumen, which only the head can tell
Maps = Mapping[str, Tensor] | None


class Calls(NamedTuple):
    """What a model says of some images as a whole: ``(B, terms)`` confidences, and which terms they get."""

    confidences: Tensor
    called: Tensor


@dataclass(frozen=True)
class MaskSettings:
    """What a model file says of a `MaskModel`, beside its weights.

    Attributes:
        zoom: small pictures are enlarged by this before they are divided into cells.
        maps: the names of the backbone's maps that the cells hold.
        head_power, prior_power: how much the head and the classifier count.
        background: whether an image's terms are findings on a background, or else share all of it.
        scattered: whether the findings are textures of many spots, whose masks fill the gaps between those.
        tightness: how far the outlines have shown that a finding must be cut nearer to its peak, from 0 to 1.
        healthy: the column of a class such as "normal", which is that background.
        blank: the kinds of blank that have no term.
        glass_terms: the columns of terms such as "fat". Glass is blank only in an image with none of those.
        least_confidence: what the confidences in an image's findings must add up to, for any to be outlined.
        lacks_pictures: whether it was fitted on bags whose images were gone, and so has no head.
        convolution_scale: for `ConvolutionalMasks`, by how much its network enlarges a picture.
    """

    zoom: int = 1
    maps: Sequence[str] = ()
    head_power: float = 0.0
    prior_power: float = 1.0
    background: bool = False
    scattered: bool = False
    tightness: float = 0.0
    healthy: int | None = None
    blank: Sequence[str] = ()
    glass_terms: Sequence[int] = ()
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
        encoder: CellEncoder | None = None,
        head: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.settings = settings
        self.classifier = classifier
        self.encoder = encoder
        self.head = head
        self.requires_grad_(False).eval()

    @classmethod
    def restore(cls, settings: MaskSettings, state: dict[str, Tensor]) -> "MaskModel":
        """From a ``state_dict``."""
        classifier = InstanceClassifier.restore(state, "classifier.")
        if "head.hidden" not in state:
            return cls(settings, classifier)
        encoder = CellEncoder(within(state, "encoder."))
        model = cls(settings, classifier, encoder, Head(len(encoder.axes), len(classifier.bias)))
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
        doubt = regions.strange(scaled).float()
        if not self.settings.glass_terms:
            doubt = doubt.maximum(_GLASS_IS_NONE * regions.bare(scaled))
        return shares * (1 - doubt) + F.pad(doubt, (shares.shape[1] - 1, 0))

    def cells(self, pixels: Tensor, maps: Maps) -> Tensor:
        """The ``(B, C, h, w)`` cells of ``(B, 3, H, W)`` uint8 pictures and their backbone's maps."""
        assert self.encoder is not None
        return self.encoder(pixels, backbone_maps(maps, self.settings), self.settings.zoom).movedim(-1, 1)

    def logits(self, pixels: Tensor, cells: Tensor) -> Tensor:
        """The head's ``(B, K, h, w)`` logits for some pictures and their `cells`."""
        assert self.head is not None
        by_place = cells.movedim(1, -1)
        return self.head(by_place.flatten(0, 2)).mean(0).unflatten(1, by_place.shape[:3]).transpose(0, 1)

    def join(self, prior: Tensor, logits: Tensor) -> Tensor:
        """``(B, K, h, w)`` logits on the prior's grid: of the product of a power of it and of the head's."""
        evidence = resized(self.settings.head_power * logits, *prior.shape[2:])
        return evidence.add(prior.clamp_min(_LEAST).log(), alpha=self.settings.prior_power)

    @full_precision
    def forward(
        self,
        ids: Tensor,
        prior: Tensor,
        pictures: Pictures | None,
        calls: Calls,
        logits: Tensor | None = None,
    ) -> Tensor:
        """Some images' ``(B, K, h, w)`` scores. Only none and an image's own terms can be highest.

        Args:
            ids, prior: their ``(B, H, W)`` regions, and those regions' ``(B, regions, K)`` from `prior`.
            pictures: theirs, if they are at hand.
            logits: their `logits`, if the vote has left those.
        """
        settings = self.settings
        if settings.lacks_pictures and pictures is not None:
            raise InputError(
                "this model was fitted on bags whose images were gone, so it has not learned to draw masks; "
                "give it those images with `fit_masks`, or fit with `mask_steps=0` for rough ones"
            )
        scores = paint(prior, ids, map_grid(ids.shape[1:], settings.zoom))
        if pictures is None:
            return self._shared(scores, calls, None)
        pixels = pictures.pixels
        small = shrunk(pixels, settings.zoom)
        blank = self._blank(small, calls)
        if self.head is not None and settings.background:
            logits = self.logits(pixels, self.cells(pixels, pictures.maps)) if logits is None else logits
            logits = self.join(as_background(scores, settings.healthy, 1), logits)
            padding = pictures.padding(small.shape[2:])
            return _with_none(self.findings(logits, small, blank, padding, calls), blank)
        if self.head is not None and self.reads_backbone:
            cells = self.cells(pixels, pictures.maps)
            scores = self._refined(scores, self.logits(pixels, cells))
            scores = _smoothed_unless_stained(scores, cells, is_stained(small, settings.blank))
        elif self.head is not None:
            scores = self._refined_if_contested(scores, pixels, calls, logits)
        return _with_none(self._shared(_without_halo(scores, small), calls, small), blank)

    def _blank(self, small: Tensor, calls: Calls) -> Tensor:
        blank = blank_places(small, self.settings.blank)
        if not self.settings.glass_terms:
            return blank
        columns = constant(tuple(self.settings.glass_terms), small, torch.int64)
        is_bare = ~calls.called[:, columns].any(1)[:, None, None, None]
        if not may_hold(is_bare):
            return blank
        return blank_places(small, [*self.settings.blank, "glass"]).where(is_bare, blank)

    def _refined(self, prior: Tensor, logits: Tensor) -> Tensor:
        """The probabilities of the prior and the head together, with smooth borders."""
        return local_mean(self.join(prior, logits)).softmax(1)

    def is_contested(self, prior: Tensor, calls: Calls) -> Tensor:
        """``(B,)`` booleans: whether a picture has several terms, or may have places with none."""
        return (calls.called.sum(1) > 1) | (prior[:, -1].amax((1, 2)) > _RULED_OUT)

    def _refined_if_contested(
        self, prior: Tensor, pixels: Tensor, calls: Calls, logits: Tensor | None
    ) -> Tensor:
        """A term without a rival takes all of its picture, so the head need not look at that."""
        is_contested = self.is_contested(prior, calls)
        if not may_hold(is_contested):
            return prior
        rows = rows_that_may_hold(is_contested)
        pixels = pixels[rows]
        logits = self.logits(pixels, self.cells(pixels, None)) if logits is None else logits[rows]
        refined = prior.clone()
        refined[rows] = self._refined(prior[rows], logits)
        return refined.where(is_contested[:, None, None, None], prior)

    def _shared(self, scores: Tensor, calls: Calls, small: Tensor | None) -> Tensor:
        """Share each place among none and the image's terms."""
        terms, none = scores[:, :-1], scores[:, -1:]
        confidences, called = (each[..., None, None] for each in calls)
        if self.reads_backbone:  # only a backbone is sure enough to leave a place unnamed
            none = none + (terms * (confidences * ~called)).sum(1, keepdim=True)
        rivals = torch.cat([terms * (confidences.clamp_min(1e-30).sqrt() * called), none], 1)
        rivals = rivals / rivals.sum(1, keepdim=True).clamp_min(1e-30)
        # Regions and a backbone's maps blur the borders, while a head on filters finds them itself.
        if small is not None and (self.head is None or self.reads_backbone):
            rivals = weigh_by_colour(rivals, rgb_to_luv(small / 255))
            if self.head is None:  # a head's scores have been smoothed already
                rivals = local_mean(rivals)
        return _with_others(rivals, scores, calls)

    def findings(self, logits: Tensor, small: Tensor, blank: Tensor, padding: Tensor, calls: Calls) -> Tensor:
        """Outline the images' findings. The ``healthy`` class gets what is left, if it is called."""
        settings = self.settings
        healthy = settings.healthy
        is_healthy = torch.arange(logits.shape[1], device=logits.device) == (
            -1 if healthy is None else healthy
        )
        found = (calls.called & ~is_healthy[:-1])[..., None, None]
        confidence = any_finding(calls.confidences, healthy)[:, None, None, None]
        wanted = found & (confidence >= settings.least_confidence)
        rivals = outline_findings(
            logits, small, blank, padding, wanted, confidence, settings.scattered, settings.tightness
        )
        if not settings.scattered and may_hold(wanted):
            rivals = _without_halo(rivals, small)
        scores = _with_others(rivals, logits.softmax(1), calls._replace(called=found[..., 0, 0]))
        if healthy is None:
            return scores
        as_healthy = F.pad(
            scores[:, -1:].where(is_healthy[:-1, None, None], scores[:, :-1]), (0, 0, 0, 0, 0, 1)
        )
        return as_healthy.where(calls.called[:, healthy, None, None, None], scores)


def _smoothed_unless_stained(scores: Tensor, cells: Tensor, stained: Tensor) -> Tensor:
    """To a backbone, one tissue looks much like the next, so smoothing would blur their border."""
    is_photograph = ~stained[:, None]
    return (
        smooth_by_features(scores, cells).where(is_photograph, scores) if may_hold(is_photograph) else scores
    )


def any_finding(confidences: Tensor, healthy: int | None) -> Tensor:
    """The sum of the ``(..., terms)`` confidences, but for that of the ``healthy`` class."""
    return confidences.sum(-1) - (0 if healthy is None else confidences[..., healthy])


def _with_none(scores: Tensor, places: Tensor) -> Tensor:
    if not may_hold(places):
        return scores
    return torch.cat([scores[:, :-1].masked_fill(places, 0), scores[:, -1:].masked_fill(places, 1)], 1)


def _without_halo(scores: Tensor, small: Tensor) -> Tensor:
    found = scores[:, -1:] < 0.5
    return _with_none(scores, halo(found, rgb_to_luv(small / 255))) if may_hold(~found) else scores


def _with_others(rivals: Tensor, probabilities: Tensor, calls: Calls) -> Tensor:
    """The ``rivals`` for an image's own terms and none. The other terms stay below them."""
    others = probabilities * F.pad(calls.confidences, (0, 1))[..., None, None]
    is_rival = F.pad(calls.called, (0, 1), value=True)[..., None, None]
    return rivals.where(is_rival, others.minimum(rivals.amax(1, keepdim=True)))


def as_background(shares: Tensor, healthy: int | None, dim: int) -> Tensor:
    """The shares of the K columns, with that of the ``healthy`` class given to none."""
    if healthy is None:
        return shares
    moved = shares.movedim(dim, 0).clone()
    moved[-1] += moved[healthy]
    moved[healthy] = 0
    return moved.movedim(0, dim)


def backbone_maps(maps: Maps, settings: MaskSettings) -> list[Tensor]:
    """Those of some pictures' maps that a model with those settings reads."""
    return [maps[name] for name in sorted(settings.maps)] if maps else []


def shrunk(pixels: Tensor, zoom: int) -> Tensor:
    """``(B, 3, H, W)`` uint8 pictures as floats on their `map_grid`."""
    return resample(pixels, *map_grid(pixels.shape[2:], zoom))


def filled_cells(pictures: Pictures, settings: MaskSettings) -> Tensor:
    """``(B, rows, columns)`` booleans: the cells that are neither blank nor padding, or else all of them."""
    blank = blank_places(shrunk(pictures.pixels, settings.zoom), settings.blank)[:, 0, ::FINER, ::FINER]
    empty = blank | pictures.padding(blank.shape[1:])[:, 0]
    return ~empty | empty.flatten(1).all(1)[:, None, None]


def map_grid(shape: Sequence[int], zoom: int) -> tuple[int, int]:
    """The rows and columns of the map over an image of that working size."""
    rows, columns = cell_grid(shape, zoom)
    return FINER * rows, FINER * columns


def paint(values: Tensor, ids: Tensor, grid: tuple[int, int]) -> Tensor:
    """The ``(B, regions, K)`` values of some images' regions, as ``(B, K, *grid)`` means over the places."""
    fine = enlarge(ids, 2 * grid[0], 2 * grid[1]).to(values.device, torch.int64)
    firsts = values.shape[1] * torch.arange(values.shape[0], device=values.device)
    corners = fine.unflatten(2, (-1, 2)).unflatten(1, (-1, 2)).transpose(2, 3) + firsts.view(-1, 1, 1, 1, 1)
    means = F.embedding_bag(corners.reshape(-1, 4), values.flatten(0, 1), mode="mean")
    return means.view(values.shape[0], *grid, -1).movedim(-1, 1).contiguous()
