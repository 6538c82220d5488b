"""The blank parts of a picture, which get no term: the glass around a section, and black corners."""

import math
from collections.abc import Collection, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from torchmil.annotator.maps.edges import dilated
from torchmil.core.devices import may_hold
from torchmil.extraction.features.glass import white_and_stained

KINDS = ("white", "black")
# Levels of 255.
_WHITE = 204
_BLACK = 10
_GREY = 5  # between the channels of a grey picture
_TINT = 20  # between the channels of white
_FLAT = 4  # between neighbours; pale tissue has more texture
_DIMMER = 8  # than the glass

_NARROWEST = 0.19  # of the picture's side
_RIM = 4  # places beside a wide stretch, which tissue or dust keeps from being a part of it
_WHOLLY = 0.98
_FEWEST_PICTURES = 3


def blank_places(pixels: Tensor, kinds: Collection[str]) -> Tensor:
    """``(B, 1, h, w)`` booleans for ``(B, 3, h, w)`` in 0..255: the wide, flat stretches of those kinds.

    A narrow one is a lumen or a gap between fibres, and keeps its term.

    >>> pixels = torch.full((1, 3, 40, 40), 120.0)
    >>> pixels[..., :4] = pixels[..., 3:6, 9:12] = 250
    >>> blank_places(pixels, KINDS)[0, 0, 4, :12].int().tolist()
    [1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0]
    """
    low, high = pixels.amin(1, keepdim=True), pixels.amax(1, keepdim=True)
    white = black = torch.zeros_like(low, dtype=torch.bool)
    if "white" in kinds:
        white = (low > _WHITE) & (high - low < _TINT)
    if "black" in kinds:  # in a grey scan, black is as much a part of the picture as any other shade
        black = (high <= _BLACK) & ((high - low).mean((2, 3), keepdim=True) > _GREY)
    if not may_hold(white | black):
        return white
    near_black = dilated(black.float(), 3) > 0  # with the grey rim between black and glass
    wide = _wide_stretches(_as_bright_as_glass(low, white) | near_black)
    return (dilated(wide, 2 * _RIM + 1) > 0) & (white | near_black)


def _as_bright_as_glass(low: Tensor, white: Tensor) -> Tensor:
    """The glass's brightness is that of the picture's flat white. ``low`` is the lowest channel."""
    steps = torch.maximum(low.diff(dim=2)[..., 1:].abs(), low.diff(dim=3)[..., 1:, :].abs())
    is_flat = white & F.pad(steps <= _FLAT, (1, 0, 1, 0))
    glass = (low * is_flat).sum((2, 3), keepdim=True) / is_flat.sum((2, 3), keepdim=True)
    return white & (low >= glass - _DIMMER)


def _wide_stretches(places: Tensor) -> Tensor:
    """A morphological opening, as floats. What lies at the picture's edge is taken to go on beyond it."""
    margin = max(1, int(_NARROWEST * math.sqrt(places.shape[2] * places.shape[3]) / 2))
    padded = F.pad(places.float(), (margin,) * 4, mode="replicate")
    opened = dilated(-dilated(-padded, 2 * margin + 1), 2 * margin + 1)
    return opened[..., margin:-margin, margin:-margin]


def termless_kinds(pictures: Sequence[Tensor], labels: np.ndarray) -> list[str]:
    """The kinds of blank that have no term in some ``(1, 3, h, w)`` training pictures.

    A kind has one if wholly blank pictures have terms, or if it goes with a term, as white goes with the sky.
    In H&E and PAS, white goes with whatever lies at the tissue's edge, and that does not count.
    """
    shares = {
        kind: np.array([blank_places(each, [kind]).numpy().mean() for each in pictures]) for kind in KINDS
    }
    stained = _are_stained(pictures)
    kinds = []
    for kind in KINDS:
        has = shares[kind] > 0
        whole = labels.sum(1)[shares[kind] > _WHOLLY] > 0
        has_term = len(whole) >= _FEWEST_PICTURES and whole.mean() > 0.5
        if min(has.sum(), (~has).sum()) >= _FEWEST_PICTURES and not (kind == "white" and stained):
            beside, elsewhere = labels[has].mean(0), labels[~has].mean(0)
            has_term |= ((beside > 0.4) & (beside > elsewhere + 0.25)).any()
        kinds += [] if has_term else [kind]
    return kinds


def _are_stained(pictures: Sequence[Tensor]) -> bool:
    return bool(np.mean([bool(white_and_stained(pixels / 255)[1]) for pixels in pictures]) > 0.5)
