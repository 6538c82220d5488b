"""Draw an annotation on its image."""

from __future__ import annotations

from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

from torchmil.bags.layouts import enlarge
from torchmil.drawing.colors import HEAT, Color, term_color
from torchmil.drawing.slides import slide_heat_map, slide_overlay

if TYPE_CHECKING:
    from torchmil.annotation import Annotation

_MOST_LABELS = 8
_SLIDE_SIDE = 2048
_HEAT_OPACITY, _PAPER = 0.6, (255, 255, 255, 215)


@cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    """matplotlib's DejaVu Sans, which has far more letters than Pillow's own font."""
    spec = find_spec("matplotlib")
    assert spec is not None and spec.origin is not None
    return ImageFont.truetype(Path(spec.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf", size)


def _borders(labels: np.ndarray, thickness: int) -> np.ndarray:
    """The pixels within ``thickness`` of another label, up, down or sideways."""
    around, far = np.pad(labels, thickness, mode="edge"), 2 * thickness
    middle = slice(thickness, -thickness)
    neighbours = around[:-far, middle], around[far:, middle], around[middle, :-far], around[middle, far:]
    return np.asarray(np.any([labels != neighbour for neighbour in neighbours], axis=0))


def overlay(annotation: Annotation, *, side: int | None = 640) -> Image.Image:
    """The image with its `mask` drawn as outlines with a light fill, and a legend.

    A dot marks the region that did most to earn each term. The legend gives each term's confidence, and
    its share of the image.

    Args:
        annotation: of an image; or of a slide, which gets its heat maps beside the outlines.
        side: the longer side of the result in pixels, or None for the image's own size.
    """
    if annotation.slide_map is not None:
        return slide_overlay(annotation, side or _SLIDE_SIDE)
    picture, regions = annotation.canvas(side)
    assert annotation.mask is not None
    mask = enlarge(torch.from_numpy(annotation.mask), picture.height, picture.width).numpy()
    terms, unit, areas = (
        list(annotation.scores),
        max(1, round(max(picture.size) / 320)),
        annotation.areas or {},
    )
    colours = np.array([term_color(column) for column in range(len(terms))], dtype=np.uint8)
    opacity = np.where(_borders(mask, unit), np.uint8(255), np.uint8(56)) * (mask >= 0)
    picture.paste(Image.fromarray(colours.take(mask, 0)), mask=Image.fromarray(opacity))
    rows: list[tuple[str, Color | None]] = []
    for term in annotation.terms[:_MOST_LABELS]:
        name, column = " ".join(term.split()), terms.index(term)
        if (witness := (regions == annotation.top_region(term)) & (mask == column)).any():
            ImageDraw.Draw(picture).circle(_innermost_point(witness), 3 * unit, term_color(column), "black")
        name = name if len(name) <= 40 else name[:39] + "…"
        rows.append((f"{name} {annotation.scores[term]:.2f}, {areas[term]:.0%}", term_color(column)))
    if hidden := len(annotation.terms) - len(rows):
        rows.append((f"and {hidden} more", None))
    if annotation.unfamiliar or not rows:
        rows.append(("unlike the training images" if annotation.unfamiliar else "no term", None))
    _legend(picture, rows)
    return picture


def heat_map(annotation: Annotation, term: str, *, side: int | None = 640) -> Image.Image:
    """The image coloured by one term's `term_map`, dark at 0 and bright at 1, with a colour bar.

    Args:
        annotation: of an image or a slide.
        term: any of the model's terms.
        side: the longer side of the result in pixels, or None for the image's own size.
    """
    if annotation.slide_map is not None:
        return slide_heat_map(annotation, term, side or _SLIDE_SIDE)
    picture = annotation.canvas(side)[0]
    scores = Image.fromarray(np.rint(annotation.term_map(term) * 255).astype(np.uint8))
    heat = _heat(np.asarray(scores.resize(picture.size, Image.Resampling.BILINEAR)))
    picture = Image.blend(picture.convert("L").convert("RGB"), heat, _HEAT_OPACITY)
    _colour_bar(picture)
    return picture


def _heat(levels: np.ndarray) -> Image.Image:
    stops = np.linspace(0, 255, len(HEAT))
    table = np.stack([np.interp(range(256), stops, channel) for channel in zip(*HEAT)], 1)
    return Image.fromarray(table.astype(np.uint8).take(levels, 0))


def _innermost_point(inside: np.ndarray) -> tuple[int, int]:
    from scipy.ndimage import distance_transform_edt

    step = max(1, max(inside.shape) // 160)
    depth = distance_transform_edt(np.pad(inside[::step, ::step], 1))[1:-1, 1:-1]
    row, column = np.unravel_index(depth.argmax(), depth.shape)
    return step * int(column), step * int(row)


def _pen(picture: Image.Image) -> tuple[ImageDraw.ImageDraw, ImageFont.FreeTypeFont, int]:
    size = max(9, max(picture.size) // 40)
    return ImageDraw.Draw(picture, "RGBA"), _font(size), size


def _legend(picture: Image.Image, rows: list[tuple[str, Color | None]]) -> None:
    """In the bottom left corner."""
    (draw, font, size), bottom = _pen(picture), picture.height
    line, left = 1.35 * size, 0.4 * size
    top = bottom - line * len(rows) - left
    draw.rectangle((0, top, max(font.getlength(text) for text, _ in rows) + 2.1 * size, bottom), _PAPER)
    for i, (text, colour) in enumerate(rows):
        middle = top + left / 2 + (i + 0.5) * line
        if colour:
            draw.rectangle((left, middle - size / 2, left + size, middle + size / 2), colour, "black")
        draw.text((left + 1.3 * size * bool(colour), middle), text, "black", font, "lm")


def _colour_bar(picture: Image.Image) -> None:
    """In the bottom right corner, as the colours look over middle grey."""
    draw, font, size = _pen(picture)
    left, top = picture.width - 9 * size, picture.height - round(1.6 * size)
    draw.rectangle((left, top, *picture.size), _PAPER)
    bar = _heat(np.linspace(0, 255, 6 * size).astype(np.uint8)[None].repeat(size, 0))
    bar = Image.blend(Image.new("RGB", bar.size, "grey"), bar, _HEAT_OPACITY)
    picture.paste(bar, (left + round(1.5 * size), top + round(0.3 * size)))
    for text, offset in (("0", 0.75), ("1", 8.25)):
        draw.text((left + offset * size, top + 0.8 * size), text, "black", font, "mm")
