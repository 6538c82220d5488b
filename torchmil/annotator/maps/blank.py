"""The blank parts of a picture, which get no term: the glass around a section, and black corners."""

import math
from collections.abc import Collection, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from torchmil.core.devices import may_hold
from torchmil.extraction.features.glass import white_and_stained
from torchmil.kernels.cells import dilated

KINDS = ("white", "black")
# Levels of 255.
_WHITE = 204
_BLACK = 10
_GREY = 5  # between the channels of a grey picture
_TINT = 20  # between the channels of white
_FLAT = 12  # across a stretch of glass; pale tissue has more texture
_DIMMER = 24  # than the glass beside it

_NARROWEST = 0.14  # of the picture's side
_RIM = 4  # places beside a wide stretch, which tissue or dust keeps from being a part of it
_GREY_RIM = 9  # places along the side of the square around a black one
_WHOLLY = 0.98
_FEWEST_PICTURES = 3
_CLEARLY = 0.25  # more or less common: a difference between shares of the pictures
_LEAST_COLOURED = 0.25  # of what is not blank, in sections of tissue


def blank_places(pixels: Tensor, kinds: Collection[str]) -> Tensor:
    """``(B, 1, h, w)`` booleans for ``(B, 3, h, w)`` in 0..255: the wide, flat stretches of those kinds.

    A narrow one is a gap between fibres or cells, and keeps the term of its tissue.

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
    # Where black meets glass, there is a rim of grey.
    near_black = dilated(black.float(), 3) > 0
    near_black |= (dilated(black.float(), _GREY_RIM) > 0) & (high - low < _TINT)
    side = 2 * max(1, int(_NARROWEST * math.sqrt(low.shape[2] * low.shape[3]) / 2)) + 1
    glass = low * (white & ~near_black)
    brightest = dilated(glass, side)
    darkest = -dilated(-glass.masked_fill(near_black, 255), side)
    is_centre = (darkest > 0) & (brightest - darkest <= _FLAT)  # of a square that is all blank
    is_centre = is_centre | _frames(near_black, side)
    if not may_hold(is_centre):
        return is_centre
    nearby = dilated(brightest * is_centre, side + 2 * _RIM)
    is_alike = near_black | white & (low >= nearby - _DIMMER)
    blank = dilated(is_centre.float(), side) * is_alike
    for _ in range(_RIM):
        blank = dilated(blank, 3) * is_alike
    return blank > 0


def _frames(black: Tensor, side: int) -> Tensor:
    """What lies in a black square of that side. Black at the picture's edge is taken to go on beyond it."""
    margin = side // 2
    others = F.pad((~black).float(), (margin,) * 4, mode="replicate")
    return dilated(-dilated(others, side), side)[..., margin:-margin, margin:-margin] == 0


def termless_kinds(pictures: Sequence[Tensor], labels: np.ndarray, background: bool) -> list[str]:
    """The kinds of blank that have no term in some ``(1, 3, h, w)`` training pictures.

    A kind has one if wholly blank pictures were given one, or if it goes with a term, as white goes with the
    sky. In H&E and PAS, white goes with whatever lies at the tissue's edge, and that does not count. If the
    terms are findings on a ``background`` without colour, white is a surface such as paper, on which a faint
    finding may lie.
    """
    kinds = []
    for kind in KINDS:
        blanks = [blank_places(each, [kind]) for each in pictures]
        shares = np.array([blank.numpy().mean() for blank in blanks])
        is_white = kind == "white"
        if _were_given_a_term(shares > _WHOLLY, labels):
            continue
        if _goes_with_a_term(shares > 0, labels) and not (is_white and _are_stained(pictures)):
            continue
        if is_white and background and not _are_coloured(pictures, blanks):
            continue
        kinds.append(kind)
    return kinds


def _were_given_a_term(is_whole: np.ndarray, labels: np.ndarray) -> bool:
    """Whether wholly blank pictures have a term. Those with the usual mix only carry their slides'."""
    if 2 * labels[is_whole].sum() > labels.sum():
        return True
    if is_whole.sum() < _FEWEST_PICTURES or is_whole.all():
        return False
    among, elsewhere = labels[is_whole].mean(0), labels[~is_whole].mean(0)
    return bool(among.max() > 0.5 and np.abs(among - elsewhere).max() > _CLEARLY)


def _goes_with_a_term(marked: np.ndarray, labels: np.ndarray) -> bool:
    """Whether some term is clearly more common among the ``marked`` pictures than among the others."""
    if min(marked.sum(), (~marked).sum()) < _FEWEST_PICTURES:
        return False
    among, elsewhere = labels[marked].mean(0), labels[~marked].mean(0)
    return bool(((among > 0.4) & (among > elsewhere + _CLEARLY)).any())


def _are_coloured(pictures: Sequence[Tensor], blanks: Sequence[Tensor]) -> bool:
    tints = torch.cat([(each.amax(1) - each.amin(1))[~blank[0]] for each, blank in zip(pictures, blanks)])
    return bool((tints >= _TINT).sum() > _LEAST_COLOURED * len(tints))


def _are_stained(pictures: Sequence[Tensor]) -> bool:
    return bool(np.mean([bool(white_and_stained(pixels / 255)[1]) for pixels in pictures]) > 0.5)
