"""Draw an image's terms on it."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

from torchmil.bags.layouts import enlarge
from torchmil.colors import Color, gradient, term_color
from torchmil.drawing.captions import NO_CALL_TEXT, Caption, answer_text, shorten
from torchmil.localization.score_map import ImageMap

_MOST_LABELS = 8
_HEAT_OPACITY, _PAPER = 0.6, (255, 255, 255, 215)


@cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    """matplotlib's DejaVu Sans, which has far more letters than Pillow's own font."""
    spec = find_spec("matplotlib")
    assert spec is not None and spec.origin is not None
    return ImageFont.truetype(Path(spec.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf", size)


def _borders(labels: np.ndarray, thickness: int) -> np.ndarray:
    """The pixels within ``thickness`` of another label, up, down or sideways."""
    around = np.pad(labels, thickness, mode="edge")
    far = 2 * thickness
    middle = slice(thickness, -thickness)
    neighbours = around[:-far, middle], around[far:, middle], around[middle, :-far], around[middle, far:]
    return np.asarray(np.any([labels != neighbour for neighbour in neighbours], axis=0))


def image_overlay(found: ImageMap, caption: Caption, side: int | None) -> Image.Image:
    """The mask as a light fill with bold borders, a dot on each term's best region, and a legend."""
    picture, regions = found.canvas(side)
    mask = enlarge(torch.from_numpy(found.full_mask), picture.height, picture.width).numpy()
    unit = max(1, round(max(picture.size) / 320))
    shares = found.shares()
    colours = np.array([term_color(column) for column in range(len(shares))], dtype=np.uint8)
    opacity = np.where(_borders(mask, 3 * unit), np.uint8(255), np.uint8(56)) * (mask >= 0)
    picture.paste(Image.fromarray(colours.take(mask, 0)), mask=Image.fromarray(opacity))
    picture.paste("black", mask=Image.fromarray(_borders(mask, unit)))
    rows: list[tuple[str, Color | None]] = []
    for term in caption.terms[:_MOST_LABELS]:
        column = caption.column(term)
        if (witness := (regions == found.region_scores[:, column].argmax()) & (mask == column)).any():
            ImageDraw.Draw(picture).circle(_innermost_point(witness), 3 * unit, term_color(column), "black")
        share = f"{shares[column]:.0%}" if shares[column] else "not outlined"
        rows.append((f"{shorten(term)} {caption.scores[term]:.2f}, {share}", term_color(column)))
    if hidden := len(caption.terms) - len(rows):
        rows.append((f"and {hidden} more", None))
    if caption.unfamiliar or not rows:
        rows.append((NO_CALL_TEXT if caption.unfamiliar else "no term", None))
    _legend(picture, rows)
    return picture


def image_heat_map(found: ImageMap, caption: Caption, term: str, side: int | None) -> Image.Image:
    """The image coloured by one term's scores, with a colour bar."""
    column = caption.column(term)
    picture = found.canvas(side)[0]
    scores = Image.fromarray(np.rint(found.term_map(column, *found.picture_shape) * 255).astype(np.uint8))
    heat = _heat(np.asarray(scores.resize(picture.size, Image.Resampling.BILINEAR)), caption.ramp)
    picture = Image.blend(picture.convert("L").convert("RGB"), heat, _HEAT_OPACITY)
    _colour_bar(picture, caption.ramp, ("\u2212", "+") if caption.answer else ("0", "1"))
    if caption.answer or caption.unfamiliar:
        _legend(picture, [(answer_text(caption.answer) if caption.answer else NO_CALL_TEXT, None)])
    return picture


def _heat(levels: np.ndarray, ramp: tuple[Color, ...]) -> Image.Image:
    return Image.fromarray(gradient(ramp, 256).take(levels, 0))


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
    """Draw the legend in the bottom left corner."""
    draw, font, size = _pen(picture)
    bottom = picture.height
    line = 1.35 * size
    left = 0.4 * size
    top = bottom - line * len(rows) - left
    draw.rectangle((0, top, max(font.getlength(text) for text, _ in rows) + 2.1 * size, bottom), _PAPER)
    for i, (text, colour) in enumerate(rows):
        middle = top + left / 2 + (i + 0.5) * line
        if colour:
            draw.rectangle((left, middle - size / 2, left + size, middle + size / 2), colour, "black")
        draw.text((left + 1.3 * size * bool(colour), middle), text, "black", font, "lm")


def _colour_bar(picture: Image.Image, ramp: tuple[Color, ...], ends: tuple[str, str]) -> None:
    """Draw the colour bar in the bottom right corner, blended with grey as the heat map is."""
    draw, font, size = _pen(picture)
    left = picture.width - 9 * size
    top = picture.height - round(1.6 * size)
    draw.rectangle((left, top, *picture.size), _PAPER)
    bar = _heat(np.linspace(0, 255, 6 * size).astype(np.uint8)[None].repeat(size, 0), ramp)
    bar = Image.blend(Image.new("RGB", bar.size, "grey"), bar, _HEAT_OPACITY)
    picture.paste(bar, (left + round(1.5 * size), top + round(0.3 * size)))
    for text, offset in zip(ends, (0.75, 8.25)):
        draw.text((left + offset * size, top + 0.8 * size), text, "black", font, "mm")
