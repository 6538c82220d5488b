"""Estimate the colour of a slide's bare glass from its overview."""

import numpy as np
from scipy import ndimage

Colour = tuple[int, int, int]

USUAL_GLASS = (245, 245, 245)
_WHITE = 253
_BLACK = 8
_SMOOTH = 5  # of 255: the most that glass varies over 3 x 3 pixels
_DARKEST = 130  # of any channel of glass, however yellowed
_NEUTRAL = 15  # between the strongest and the weakest channel of glass that has no tint
_LEAST_SHARE = 0.01  # of the scanned pixels
_ALIKE = 12


def smooth(overview: np.ndarray) -> np.ndarray:
    """Where ``(h, w, 3)`` uint8 has no texture. Green shows the usual stains best."""
    green = overview[..., 1]
    return np.asarray(ndimage.maximum_filter(green, 3) - ndimage.minimum_filter(green, 3) <= _SMOOTH)


def estimate_glass(overview: np.ndarray, lightest: np.ndarray, darkest: np.ndarray) -> Colour:
    """The brightest colour that covers a fair share of the scanned pixels without any texture.

    What was not scanned is pure white or black, but so is the glass of a scanner that clips its highlights.

    Args:
        lightest, darkest: each pixel's strongest and weakest channel.
    """
    white = darkest >= _WHITE
    blank = ndimage.minimum_filter(white | (lightest <= _BLACK), 3)
    scanned = ~ndimage.maximum_filter(blank, 5)
    has_white = bool((white & blank).mean() > 0.005)
    otherwise = (255, 255, 255) if has_white else USUAL_GLASS
    wide = ndimage.minimum_filter(smooth(overview), 5)  # pale tissue is smooth only in spots
    candidates = overview[scanned & ~white & (darkest > _DARKEST) & wide]
    if len(candidates) <= _LEAST_SHARE * scanned.sum():
        return otherwise
    colour = _brightest(candidates, _LEAST_SHARE * scanned.sum())
    if np.ptp(colour) < _NEUTRAL:
        return colour
    # Colloid and mucin are smooth too, but they lie inside the tissue, while glass lies around it.
    rim = overview[scanned & ~ndimage.minimum_filter(scanned, 3, mode="constant")].astype(int)
    surrounds = (np.abs(rim - colour).max(1) <= 2 * _ALIKE).mean() > 0.6
    is_pink = colour[1] < min(colour[0], colour[2])
    return colour if surrounds or not (has_white or is_pink) else otherwise


def _brightest(colours: np.ndarray, least: float) -> Colour:
    """The usual colour among those that are about as bright as the ``least`` brightest."""
    step = 1 + len(colours) // 100_000
    colours = colours[::step]
    green = colours[:, 1].astype(int)
    top = np.sort(green)[max(0, len(green) - 1 - int(least / step))]
    colours = colours[green >= top - _ALIKE]
    red, green, blue = np.median(colours[colours[:, 1] >= np.median(colours[:, 1])], 0)
    return int(red), int(green), int(blue)
