"""Tell a pathologist's pen from the usual stains, by its colour."""

import numpy as np
from scipy import ndimage


def pen_marks(picture: np.ndarray, narrowest: int = 3) -> np.ndarray:
    """``(h, w)``: the strokes in ``(h, w, 3)`` uint8 that are at least so wide, with their blurred rims."""
    strokes = ndimage.minimum_filter(_pen_coloured(picture), narrowest)
    return np.asarray(ndimage.maximum_filter(strokes, narrowest + 4))


def _pen_coloured(picture: np.ndarray) -> np.ndarray:
    """Haematoxylin, eosin and DAB all pass about as much red as green, or more. Most pens do not."""
    red, green, blue = (picture[..., c].astype(np.int16) for c in range(3))
    lightest = np.maximum(np.maximum(red, green), blue)
    darkest = np.minimum(np.minimum(red, green), blue)
    blue_or_green = (green - red > 12 + red // 8) | ((green - red > 10) & (green - blue > 10))
    deep_blue = (blue - np.maximum(red, green) > 55) & (red < green + 10) & (red < 100)
    black = (lightest < 70) & (lightest - darkest < 25) & ~darkly_stained(red, green, blue)
    vivid_red = (
        (red - blue > 100) & (green < 90) & (blue < green + 25) & (blue > green - 20)
    )  # DAB is browner
    if vivid_red.any():  # so is blood, but blood has texture
        vivid_red &= ndimage.maximum_filter(green, 3) - ndimage.minimum_filter(green, 3) < 14
        vivid_red = ndimage.maximum_filter(vivid_red, 3)
    return np.asarray(blue_or_green | deep_blue | black | vivid_red)


def darkly_stained(red: np.ndarray, green: np.ndarray, blue: np.ndarray) -> np.ndarray:
    """Where signed channels are nearly black, and yet brown as DAB is, or purple as haematoxylin is."""
    brown = (red - blue >= np.maximum(10, red // 4)) & (red > green) & (green >= blue - 2)
    purple = (blue - green >= 15) & (red - green >= 8)
    return np.asarray((red < 70) & (brown | purple))
