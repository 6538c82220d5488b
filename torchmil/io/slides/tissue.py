"""Find the tissue in a slide's overview, at about 16 pixels to a tile.

The thresholds are fixed distances from the slide's own glass. One that adapts to the histogram, as
Otsu's does, loses pale tissue beside dark tissue, and finds tissue on an empty slide.
"""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

# Estimate the colour of a slide's bare glass from its overview.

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


# Tell a pathologist's pen from stained tissue.
# Trichrome, Alcian blue and Papanicolaou's stain have the colours of pens. But ink is a film, with no texture
# of its own, and a mark is larger than a cell.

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


# The tissue.

_LEAST_COLOUR = 7  # of 255, between the strongest and the weakest channel
_SMALLEST_PIECE = 24  # pixels: a tenth of a tile. A smaller piece counts if it is clearly stained
_CLEAR_STAIN = 25  # of 255, between the strongest and the weakest channel
_FAT_CELL = 120.0  # microns across a large one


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
    background: Colour
    fluorescent: bool = False


def find_tissue(overview: np.ndarray, *, keep_ink: bool = False, mpp: float | None = None) -> Tissue:
    """Tissue in ``(h, w, 3)`` uint8 has colour or texture, is darker than the glass, and is not ink.

    Scanner borders, shadows and the edges of a coverslip have no colour, and are smooth or thin.
    Given the overview's microns per pixel, fat counts too.

    >>> overview = np.full((40, 40, 3), 240, np.uint8)
    >>> overview[10:30, 10:30] = 235, 215, 228
    >>> int(find_tissue(overview).mask.sum())
    400
    """
    planes = [overview[..., c].astype(np.int16) for c in range(3)]
    lightest, darkest = _extremes(planes)
    ink = np.zeros(lightest.shape, bool)
    if _is_fluorescent(lightest, darkest):
        return Tissue(_glowing(lightest), ink, (0, 0, 0), True)
    glass = estimate_glass(overview, lightest, darkest)
    balanced = [(plane * np.float32(255 / g)).astype(np.int16) for plane, g in zip(planes, glass)]
    high, low = _extremes(balanced)
    coloured = (high - low >= _LEAST_COLOUR) & (lightest - darkest >= _LEAST_COLOUR - 2) & (low < 246)
    more_than_grey = high - low >= (255 - low) // 10  # a dark grey is never quite neutral
    coloured &= more_than_grey | darkly_stained(*planes)
    plain = smooth(overview)
    coloured &= ~(plain & _is_tinted_like(glass, planes))
    if not keep_ink:
        ink = pen_marks(overview)
    mask = _close(coloured & ~ink, 3)
    if mpp is not None:
        mask |= _fat(balanced[0], balanced[1], max(3, round(_FAT_CELL / mpp)))
    cells = coloured & (high - low >= _CLEAR_STAIN) & ~_grow(ink, 9)
    mask = _without_specks(mask & ~ink, cells)
    # Silver stains and grey scans have only texture. Beside coloured tissue, so has dirt.
    grey = _close(~plain & (low < 246), 3) & ~mask & ~ink
    wide = _open(grey, 5)
    mask |= wide if wide.sum() > 4 * mask.sum() else _open(grey, 9)
    return Tissue(mask, ink & coloured, glass)


def _extremes(planes: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    first, second, third = planes
    return np.maximum(np.maximum(first, second), third), np.minimum(np.minimum(first, second), third)


def _is_fluorescent(lightest: np.ndarray, darkest: np.ndarray) -> bool:
    """Mostly black, and with next to nothing as pale as glass among the rest."""
    mostly_black = (darkest < 25).mean() > 0.6 and (lightest < 40).mean() > 0.2
    pale = (darkest > 110).mean()
    return bool(mostly_black and pale < min(0.02, 0.3 * (lightest >= 40).mean()))


def _is_tinted_like(glass: Colour, planes: list[np.ndarray]) -> np.ndarray:
    """Where a pixel has up to twice the glass's own tint, and no other. Mounting medium yellows unevenly."""
    tint = np.array([glass[0] - glass[1], glass[2] - glass[1]], np.float32)
    if np.abs(tint).max() < _LEAST_COLOUR:
        return np.zeros(planes[0].shape, bool)
    redder = planes[0] - planes[1]
    bluer = planes[2] - planes[1]
    amount = ((redder * tint[0] + bluer * tint[1]) / (tint @ tint)).clip(0, 2)
    off = np.maximum(np.abs(redder - amount * tint[0]), np.abs(bluer - amount * tint[1]))
    return np.asarray((off < 4) & (planes[1] > glass[1] - 40))


def _fat(red: np.ndarray, green: np.ndarray, cell: int) -> np.ndarray:
    """Wide stretches that consist of empty cells between faint pink walls.

    Args:
        red, green: with the glass at 255.
        cell: the pixels across a large cell. Walls that are torn by up to half of that are mended.
    """
    darker = ndimage.maximum_filter(green, 5) - green
    walls = (red - green >= 3) & (green <= 251) & ((darker >= 4) | (green < 235))
    thick = _grow(np.pad(walls, cell), cell // 2)
    holes, _ = ndimage.label(~thick)
    is_cell = np.bincount(holes.ravel()) <= (3 * cell) ** 2
    is_cell[holes[0, 0]] = False  # the outside
    net = _shrink(thick | is_cell[holes], cell // 2)[cell:-cell, cell:-cell]
    mostly_empty = _local_share(net & ~walls, 2 * cell) > 0.5
    walled = _local_share(walls, 2 * cell) > 0.03  # scattered dust is not
    fat = net & _grow(_open(mostly_empty & walled, cell), 3 * cell)
    with_cut_cells = _close(np.pad(fat, 2 * cell), 3 * cell // 2)  # those at the rim lie open
    return with_cut_cells[2 * cell : -2 * cell, 2 * cell : -2 * cell]


def _glowing(lightest: np.ndarray) -> np.ndarray:
    """Stained nuclei are scattered points, so the gaps between them are closed."""
    glow = lightest - np.percentile(lightest[::2, ::2], 10)
    return _without_specks(_close(glow > 20, 7), glow > 20 + _CLEAR_STAIN)


def _local_share(mask: np.ndarray, side: int) -> np.ndarray:
    return np.asarray(ndimage.uniform_filter(mask, side, np.float32))


def _grow(mask: np.ndarray, side: int) -> np.ndarray:
    return np.asarray(ndimage.maximum_filter(mask, side | 1))


def _shrink(mask: np.ndarray, side: int) -> np.ndarray:
    return np.asarray(ndimage.minimum_filter(mask, side | 1))


def _close(mask: np.ndarray, side: int) -> np.ndarray:
    return _shrink(_grow(mask, side), side)


def _open(mask: np.ndarray, side: int) -> np.ndarray:
    return _grow(_shrink(mask, side), side)


def _without_specks(mask: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """The pieces that are large, or that hold some of the ``cells``."""
    pieces, count = ndimage.label(mask)
    kept = np.bincount(pieces[mask], minlength=count + 1) >= min(_SMALLEST_PIECE, max(1, mask.size // 4))
    kept[pieces[mask & cells]] = True
    return np.asarray(kept[pieces])
