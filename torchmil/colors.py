"""A colour for each term, the same in every picture, mask and outline."""

import colorsys

import numpy as np

Color = tuple[int, int, int]

# The first ones stand out on H&E. None is green, which would read as healthy on a tumour.
_FIRST = (
    (255, 221, 0),
    (0, 229, 255),
    (255, 109, 0),
    (40, 90, 255),
    (140, 95, 30),
    (230, 20, 20),
    (255, 240, 190),
    (0, 115, 150),
)
HEAT = ((0, 0, 4), (87, 16, 110), (188, 55, 84), (249, 142, 9), (252, 255, 164))  # evenly spaced, 0 to 1
SIGNED = ((20, 70, 190), (110, 165, 230), (240, 240, 240), (245, 140, 100), (200, 20, 30))  # lowers to raises


def gradient(stops: tuple[Color, ...], count: int) -> np.ndarray:
    """``(count, 3)`` uint8 colours, evenly spaced from the first stop to the last.

    >>> gradient(((0, 0, 0), (100, 50, 0)), 3).tolist()
    [[0, 0, 0], [50, 25, 0], [100, 50, 0]]
    """
    places = np.linspace(0, count - 1, len(stops))
    channels = [np.interp(range(count), places, channel) for channel in zip(*stops)]
    return np.stack(channels, 1).astype(np.uint8)


def term_color(column: int) -> Color:
    """A term's colour. After the first eight, the hue steps by the golden angle, in three tones."""
    if column < len(_FIRST):
        return _FIRST[column]
    tone = ((0.8, 1.0), (0.45, 1.0), (0.62, 0.75))[column % 3]
    red, green, blue = colorsys.hsv_to_rgb((0.5 + 0.381966 * column) % 1, *tone)
    return round(255 * red), round(255 * green), round(255 * blue)
