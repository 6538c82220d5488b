"""Tell a pathologist's pen from stained tissue.

Trichrome, Alcian blue and Papanicolaou's stain have the colours of pens. But ink is a film, with no texture
of its own, and a mark is larger than a cell.
"""

import numpy as np
from scipy import ndimage

_SHORTEST_MARK = 16  # pixels of the overview: a tile
_FLAT = 2  # of 255: the most that a film varies from one pixel to the next
_DARK = 100  # of red, which a strong blue, green or black pen lets less through than
_NEIGHBOURS = [(down, across) for down in range(3) for across in range(3) if (down, across) != (1, 1)]
_DIRECTIONS = ((0, 1), (1, 2), (1, 1), (2, 1), (1, 0), (2, -1), (1, -1), (1, -2))


def pen_coloured_strokes(picture: np.ndarray) -> np.ndarray:
    """``(h, w)``: the strokes of a pen's colour in ``(h, w, 3)`` uint8, with their blurred rims."""
    return np.asarray(ndimage.maximum_filter(ndimage.minimum_filter(_pen_coloured(picture), 3), 7))


def pen_marks(overview: np.ndarray) -> np.ndarray:
    """``(h, w)``: the marks in a slide's ``(h, w, 3)`` uint8 overview, with their blurred rims."""
    strokes = ndimage.maximum_filter(ndimage.minimum_filter(_pen_coloured(overview), 3), 3)
    pieces, _ = ndimage.label(strokes)
    marks = np.zeros_like(strokes)
    for number, box in enumerate(ndimage.find_objects(pieces), 1):
        if max(span.stop - span.start for span in box) >= _SHORTEST_MARK / 2:
            around = tuple(slice(max(0, span.start - 3), span.stop + 3) for span in box)
            marks[around] |= _inked(overview[around], pieces[around] == number)
    return np.asarray(ndimage.maximum_filter(marks, 5))


def _inked(picture: np.ndarray, piece: np.ndarray) -> np.ndarray:
    """The part of one piece of a pen's colour that is ink."""
    red = picture[..., 0]
    if np.median(red[piece]) >= _DARK:
        # A pale piece may be a cell, or a pool of mucin, which lies inside the tissue.
        beside = picture[ndimage.maximum_filter(piece, 7) & ~ndimage.maximum_filter(piece, 3)]
        on_glass = (beside.min(1) > 170).sum() > len(beside) / 4
        if not on_glass or max(piece.shape) - 6 < _SHORTEST_MARK:
            return np.zeros_like(piece)
    inner = ndimage.minimum_filter(piece, 3)  # the rim fades, and so is never flat
    film = (_is_film(picture) | _is_streak(red)) & inner
    shares = [ndimage.uniform_filter(each, 7, np.float32) for each in (film, inner)]
    solid = ndimage.minimum_filter((shares[0] > 0.65 * shares[1]) | ~inner, 3) & film
    return np.asarray(ndimage.maximum_filter(solid, 13) & piece)


def _is_film(picture: np.ndarray) -> np.ndarray:
    """Where most of a pixel's neighbours differ from it by no more than pink tissue under dark ink would.

    A blue or green stain varies most in the red that it absorbs. Eosin and haematoxylin vary most in green.
    """
    height, width = picture.shape[:2]
    padded = np.pad(picture[..., :2].astype(np.float32), ((1, 1), (1, 1), (0, 0)), mode="edge")
    red, green = padded[1:-1, 1:-1].transpose(2, 0, 1)
    showing_through = np.where(ndimage.maximum_filter(red, 3) < _DARK, 0.8 * red / (green + 1), 0)
    noise = np.where(red < _DARK / 2, 3 * _FLAT, _FLAT)  # JPEG is coarsest in dark, strong colours
    alike = np.zeros((height, width), np.uint8)
    for down, across in _NEIGHBOURS:
        other = padded[down : down + height, across : across + width]
        alike += np.abs(other[..., 0] - red) <= noise + showing_through * np.abs(other[..., 1] - green)
    return alike >= 5


def _is_streak(red: np.ndarray) -> np.ndarray:
    """Where the values change evenly along some direction, as they do along a stroke of uneven ink."""
    height, width = red.shape
    padded = np.pad(red.astype(np.int16), 4, mode="edge")
    even = np.zeros(red.shape, bool)
    for down, across in _DIRECTIONS:
        line = [padded[4 + i * down :, 4 + i * across :][:height, :width] for i in range(-2, 3)]
        even |= np.abs(np.diff(line, 2, axis=0)).max(0) <= _FLAT
    return even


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
