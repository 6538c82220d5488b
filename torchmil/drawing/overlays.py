"""Draw an annotation on its image."""

from __future__ import annotations

import colorsys
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageDraw, ImageFont

if TYPE_CHECKING:
    from torchmil.annotation import Annotation

_MOST_LABELS = 8
HEAT = ((0, 0, 4), (87, 16, 110), (188, 55, 84), (249, 142, 9), (252, 255, 164))  # evenly spaced, 0 to 1
Colour = tuple[int, int, int]
Box = tuple[float, float, float, float]


@cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    """matplotlib's DejaVu Sans, which has far more letters than Pillow's own font."""
    spec = find_spec("matplotlib")
    assert spec is not None and spec.origin is not None
    return ImageFont.truetype(Path(spec.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf", size)


def _colour(index: int) -> Colour:
    """Steps of the golden angle spread the hues. Those that come close, 5, 8 or 13 apart, differ in tone."""
    tone = ((0.8, 1.0), (0.45, 1.0), (0.62, 0.8))[index % 3]
    red, green, blue = colorsys.hsv_to_rgb((0.13 + 0.381966 * index) % 1, *tone)
    return round(255 * red), round(255 * green), round(255 * blue)


def _borders(labels: np.ndarray) -> np.ndarray:
    """scikit-image's thick boundaries, without its filters, which take longer than annotating does."""
    around = np.pad(labels, 1, mode="edge")
    neighbours = around[:-2, 1:-1], around[2:, 1:-1], around[1:-1, :-2], around[1:-1, 2:]
    return np.asarray(np.any([labels != neighbour for neighbour in neighbours], axis=0))


def overlay(annotation: Annotation, *, side: int = 640) -> Image.Image:
    """The image with each predicted term's regions tinted, and its name on the region that earned it.

    ``side`` is the longer side of the result, in pixels.
    """
    picture, regions = annotation.canvas(side)
    shown = annotation.terms[:_MOST_LABELS]
    columns = [list(annotation.scores).index(term) for term in shown]
    colours = np.array([*map(_colour, columns), (255, 255, 255)], dtype=np.uint8)
    owner = _owners(annotation.region_scores[:, columns]).astype(np.int8).take(regions)
    opacity = (owner >= 0) * np.uint8(76)
    opacity[_borders(regions)] = 128
    opacity[_borders(owner) & (owner >= 0)] = 255
    picture.paste(Image.fromarray(colours.take(owner, 0)), mask=Image.fromarray(opacity))
    taken: list[Box] = []
    for term, column in zip(shown, columns):
        name = " ".join(term.split())
        text = f"{name if len(name) <= 40 else name[:39] + '…'} {annotation.scores[term]:.2f}"
        _label(
            picture, text, _innermost_point(regions == annotation.top_region(term)), _colour(column), taken
        )
    if (hidden := len(annotation.terms) - len(shown)) or not shown:
        _label(picture, f"and {hidden} more" if shown else "no term", (0, 0), (235, 235, 235), taken)
    return picture


def heat_map(annotation: Annotation, term: str, *, side: int = 640) -> Image.Image:
    """The image coloured by each region's score for one term: dark at 0, bright at 1."""
    annotation.top_region(term)  # checks the term
    picture, regions = annotation.canvas(side)
    scores = annotation.region_scores[:, list(annotation.scores).index(term)]
    stops = np.linspace(0, 1, len(HEAT))
    colours = np.stack([np.interp(scores, stops, channel) for channel in zip(*HEAT)], 1)
    heat = Image.fromarray(colours.astype(np.uint8).take(regions, 0))
    return Image.blend(picture.convert("L").convert("RGB"), heat, 0.6)


def _owners(scores: np.ndarray) -> np.ndarray:
    """For each region, the term that it speaks for, or -1. A term gets its best region if that is free."""
    if not scores.size:
        return np.full(len(scores), -1)
    strong = np.where(scores >= 0.6 * scores.max(0), scores, -1)
    owner = np.where(strong.max(1) >= 0, strong.argmax(1), -1)
    for term in reversed(range(scores.shape[1])):
        owner[scores[:, term].argmax()] = term
    return owner


def _innermost_point(inside: np.ndarray) -> tuple[int, int]:
    """The point of a region that is farthest from its border."""
    from scipy.ndimage import distance_transform_edt

    depth = distance_transform_edt(np.pad(inside[::4, ::4], 1))[1:-1, 1:-1]
    row, column = np.unravel_index(depth.argmax(), depth.shape)
    return 4 * int(column), 4 * int(row)


def _label(picture: Image.Image, text: str, at: tuple[int, int], colour: Colour, taken: list[Box]) -> None:
    """A chip centred on a point, kept inside the picture and clear of the chips before it."""
    draw, font = ImageDraw.Draw(picture), _font(max(11, max(picture.size) // 30))
    width, height = font.getlength(text) + 0.7 * font.size, 1.45 * font.size
    left = max(2, min(at[0] - width / 2, picture.width - width - 2))
    for step in sorted(range(-_MOST_LABELS, _MOST_LABELS + 1), key=abs):
        top = max(2, min(at[1] + (step * 1.1 - 0.5) * height, picture.height - height - 2))
        box = left, top, left + width, top + height
        if not any(box[0] < b[2] and b[0] < box[2] and box[1] < b[3] and b[1] < box[3] for b in taken):
            break
    taken.append(box)
    draw.rounded_rectangle(box, height / 4, fill=colour, outline="black")
    draw.text((left + width / 2, top + height / 2), text, fill="black", font=font, anchor="mm")
