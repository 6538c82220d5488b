"""Find the tissue in a slide's overview, at about 16 pixels to a tile.

The thresholds are fixed distances from the slide's own glass. One that adapts to the histogram, as
Otsu's does, loses pale tissue beside dark tissue, and finds tissue on an empty slide.
"""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

_LEAST_COLOUR = 7  # of 255, between the strongest and the weakest channel
_SMALLEST_PIECE = 24  # pixels: a tenth of a tile


class Tissue(NamedTuple):
    """What an overview shows.

    Attributes:
        mask: ``(h, w)``, true on tissue.
        ink: ``(h, w)``, true on what was left out as pen marks.
        background: the colour of the glass.
        fluorescent: whether the tissue is bright on black.
    """

    mask: np.ndarray
    ink: np.ndarray
    background: tuple[int, int, int]
    fluorescent: bool = False


def find_tissue(overview: np.ndarray, *, keep_ink: bool = False) -> Tissue:
    """Tissue in ``(h, w, 3)`` uint8 is what has colour, is darker than the glass, and is not ink.

    Scanner borders, shadows and the edges of a coverslip are grey or black, so they have no colour.

    >>> overview = np.full((40, 40, 3), 240, np.uint8)
    >>> overview[10:30, 10:30] = 235, 215, 228
    >>> int(find_tissue(overview).mask.sum())
    400
    """
    red, green, blue = planes = [overview[..., c].astype(np.int16) for c in range(3)]
    lightest, darkest = _extremes(planes)
    if (darkest < 25).mean() > 0.6 and (lightest < 40).mean() > 0.2 and (darkest > 110).mean() < 0.02:
        return Tissue(_glowing(lightest), np.zeros(red.shape, bool), (0, 0, 0), True)
    glass = _glass(overview, lightest, darkest)
    high, low = _extremes([(plane * np.float32(255 / g)).astype(np.int16) for plane, g in zip(planes, glass)])
    coloured = (high - low >= _LEAST_COLOUR) & (lightest - darkest >= _LEAST_COLOUR - 2) & (low < 246)
    coloured &= high - low >= (255 - low) // 10  # a dark grey is never quite neutral
    ink = np.zeros(red.shape, bool)
    if not keep_ink:
        ink = _grow(_shrink(_ink(red, green, blue, lightest, darkest), 3), 7)  # wider, for its blurred rim
    mask = _close(coloured & ~ink, 3) & ~ink
    return Tissue(_without_specks(mask), ink & coloured, glass)


def _extremes(planes: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    first, second, third = planes
    return np.maximum(np.maximum(first, second), third), np.minimum(np.minimum(first, second), third)


def _glass(overview: np.ndarray, lightest: np.ndarray, darkest: np.ndarray) -> tuple[int, int, int]:
    """The usual colour of the bright, nearly grey pixels. Pure white is often only what was not scanned."""
    bright = (darkest > 170) & (lightest - darkest < 15)
    for candidates, least in ((bright & (darkest < 253), 0.05), (bright, 0.005)):
        if candidates.mean() > least:
            colours = overview[candidates]
            colours = colours[:: 1 + len(colours) // 100_000]
            red, green, blue = np.median(colours[colours[:, 1] >= np.median(colours[:, 1])], 0)
            return int(red), int(green), int(blue)
    return 245, 245, 245


def _ink(
    red: np.ndarray, green: np.ndarray, blue: np.ndarray, lightest: np.ndarray, darkest: np.ndarray
) -> np.ndarray:
    """Haematoxylin, eosin and DAB all pass about as much red as green, or more. Most pens do not."""
    blue_or_green = (green - red > 12 + red // 8) | ((green - red > 10) & (green - blue > 10))
    deep_blue = (blue - np.maximum(red, green) > 55) & (red < green + 10) & (red < 100)
    black = (lightest < 70) & (lightest - darkest < 25)
    vivid_red = (red - blue > 100) & (green < 90) & (blue < green + 25)
    if vivid_red.any():  # so is blood, but blood has texture
        vivid_red &= ndimage.maximum_filter(green, 3) - ndimage.minimum_filter(green, 3) < 14
        vivid_red = _grow(vivid_red, 3)
    return np.asarray(blue_or_green | deep_blue | black | vivid_red)


def _glowing(lightest: np.ndarray) -> np.ndarray:
    """Stained nuclei are scattered points, so the gaps between them are closed."""
    return _without_specks(_close(lightest > np.percentile(lightest[::2, ::2], 10) + 20, 7))


def _grow(mask: np.ndarray, side: int) -> np.ndarray:
    return np.asarray(ndimage.maximum_filter(mask, side))


def _shrink(mask: np.ndarray, side: int) -> np.ndarray:
    return np.asarray(ndimage.minimum_filter(mask, side))


def _close(mask: np.ndarray, side: int) -> np.ndarray:
    return _shrink(_grow(mask, side), side)


def _without_specks(mask: np.ndarray) -> np.ndarray:
    pieces, _ = ndimage.label(mask)
    large = np.bincount(pieces[mask], minlength=1) >= min(_SMALLEST_PIECE, max(1, mask.size // 4))
    return np.asarray(large[pieces])
