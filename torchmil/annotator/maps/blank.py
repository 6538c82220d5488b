"""The blank parts of a picture, which get no term: the glass around a section, and black corners."""

import math
from collections.abc import Collection

import torch
import torch.nn.functional as F
from torch import Tensor

from torchmil.core.devices import constant, may_hold
from torchmil.extraction.features.glass import white_and_stained
from torchmil.kernels.cells import dilated

# Levels of 255.
WHITE = 204
_BLACK = 10
DARK = 40
TINT = 20  # between the channels of white
_FLAT = 12  # across a stretch of glass; pale tissue has more texture
_DIMMER = 24  # than the glass beside it
_LIT = 245  # glass, once it is evenly lit
_DIMMEST = 140  # in any channel of glass
_PINK = 15  # by which green lies below red and blue in pale tissue; a lamp makes glass yellow or blue

_CAST = 0.75  # the weakest channel of glass, as a share of the strongest
_FALLOFFS = (0.0, 0.15, 0.3, 0.45)  # shares of the light that a lens may lose in the corners
_EVEN = 0.98  # of the brightest glass
_NARROWEST = 0.14  # of the picture's side
_RIM = 4  # places beside a wide stretch, which tissue or dust keeps from being a part of it
_GREY_RIM = 9  # places along the side of the square around a black one


def blank_places(pixels: Tensor, kinds: Collection[str]) -> Tensor:
    """``(B, 1, h, w)`` booleans for ``(B, 3, h, w)`` in 0..255: the wide, flat stretches of those kinds.

    The kinds are "white" and "black". A microscope's camera needs the wider "glass", which is white in the
    picture's own light, and "dark". A narrow stretch is a gap between fibres, and keeps its tissue's term.

    >>> pixels = torch.full((1, 3, 40, 40), 120.0)
    >>> pixels[..., :4] = pixels[..., 3:6, 9:12] = 250
    >>> blank_places(pixels, ["white"])[0, 0, 4, :12].int().tolist()
    [1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0]
    """
    lit = evenly_lit(pixels) if "glass" in kinds else pixels
    low = lit.amin(1, keepdim=True)
    tint = lit.amax(1, keepdim=True) - low
    white = black = torch.zeros_like(low, dtype=torch.bool)
    if "white" in kinds or "glass" in kinds:
        white = (low > WHITE) & (tint < TINT)
    if "black" in kinds or "dark" in kinds:
        black = pixels.amax(1, keepdim=True) <= (DARK if "dark" in kinds else _BLACK)
    if not may_hold(white | black):
        return white
    side = 2 * _half_side(pixels) + 1
    frames = black
    if may_hold(black):  # where it meets glass, there is a rim of grey
        black = (dilated(black.float(), 3) > 0) | (dilated(black.float(), _GREY_RIM) > 0) & (tint < TINT)
        frames = _frames(black, side)
    glass = low * (white & ~black)
    brightest = dilated(glass, side)
    darkest = -dilated(-glass.masked_fill(black, 255), side)
    is_centre = frames | (darkest > 0) & (brightest - darkest <= _FLAT)  # of a square that is all blank
    if not may_hold(is_centre):
        return is_centre
    nearby = dilated(brightest * is_centre, side + 2 * _RIM)
    is_alike = black | white & (low >= nearby - _DIMMER)
    blank = dilated(is_centre.float(), side) * is_alike
    for _ in range(_RIM):
        blank = dilated(blank, 3) * is_alike
    return blank > 0


def _half_side(pixels: Tensor) -> int:
    """Of the smallest square that counts as wide."""
    return max(1, int(_NARROWEST * math.sqrt(pixels.shape[2] * pixels.shape[3]) / 2))


def evenly_lit(pixels: Tensor) -> Tensor:
    """``(B, 3, h, w)`` pictures in 0..255, without the lamp's colour and the lens's darker corners.

    Under a microscope nothing is brighter than glass. A picture whose brightest part is no glass stays as it
    is. Of the possible losses in the corners, the one is taken that makes most of the picture as bright.
    """
    down, across = (
        torch.arange(side, device=pixels.device).float() - (side - 1) / 2 for side in pixels.shape[2:]
    )
    from_centre = down[:, None].square() + across.square()
    from_centre = from_centre * (4 / (pixels.shape[2] ** 2 + pixels.shape[3] ** 2))
    lenses = 1 - constant(_FALLOFFS, pixels, torch.float32)[:, None, None] * from_centre
    blocks, lens_blocks = (
        F.avg_pool2d(each, _half_side(pixels), ceil_mode=True) for each in (pixels, lenses)
    )
    corrected = blocks.amin(1, keepdim=True) / lens_blocks
    lens = (corrected > _EVEN * corrected.amax((2, 3), keepdim=True)).sum((2, 3)).argmax(1)
    light = (blocks / lens_blocks[lens][:, None]).amax((2, 3), keepdim=True)
    red, green, blue = light.split(1, 1)
    least = (_CAST * light.amax(1, keepdim=True)).clamp_min(_DIMMEST)
    is_glass = (light.amin(1, keepdim=True) > least) & ((red + blue) / 2 - green < _PINK)
    gains = (_LIT / (light * lenses[lens][:, None])).clamp_min(1)
    return (pixels * gains).where(is_glass, pixels)


def _frames(black: Tensor, side: int) -> Tensor:
    """What lies in a black square of that side. Black at the picture's edge is taken to go on beyond it."""
    margin = side // 2
    others = F.pad((~black).float(), (margin,) * 4, mode="replicate")
    return dilated(-dilated(others, side), side)[..., margin:-margin, margin:-margin] == 0


def is_stained(pixels: Tensor, kinds: Collection[str]) -> Tensor:
    """``(B, 1, 1)`` booleans: whether pictures with those kinds of blank look like H&E or PAS."""
    if "glass" in kinds:  # dark corners say as little of the stain as glass does
        pixels = evenly_lit(pixels).masked_fill(pixels.amax(1, keepdim=True) <= DARK, 255)
    return white_and_stained(pixels / 255)[1]
