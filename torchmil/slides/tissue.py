"""Find the tissue in a slide's overview, at about 16 pixels to a tile.

The thresholds are fixed distances from the slide's own glass. One that adapts to the histogram, as
Otsu's does, loses pale tissue beside dark tissue, and finds tissue on an empty slide.
"""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from torchmil.slides.glass import Colour, estimate_glass, smooth
from torchmil.slides.ink import darkly_stained, pen_marks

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
