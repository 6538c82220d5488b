"""Maps of terms as pictures, of images and of slides."""

from __future__ import annotations

import math
import textwrap
import warnings
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage

from torchmil.annotator.maps.score_map import ImageMap, SlideMap
from torchmil.annotator.maps.slide_grid import reopened
from torchmil.core.errors import InputError
from torchmil.core.layouts import Tiles, enlarge
from torchmil.core.style import HEAT, SIGNED, Color, term_color
from torchmil.core.types import Record
from torchmil.io.slides.slide import Slide

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Colour scales.


def gradient(stops: tuple[Color, ...], count: int) -> np.ndarray:
    """``(count, 3)`` uint8 colours, evenly spaced from the first stop to the last.

    >>> gradient(((0, 0, 0), (100, 50, 0)), 3).tolist()
    [[0, 0, 0], [50, 25, 0], [100, 50, 0]]
    """
    places = np.linspace(0, count - 1, len(stops))
    channels = [np.interp(range(count), places, channel) for channel in zip(*stops)]
    return np.stack(channels, 1).astype(np.uint8)


# The words that go with a picture.

NO_CALL_TEXT = "no call: blank, or unlike the training data"


class Caption(NamedTuple):
    """An input's name, its terms, every term's confidence, and whether it is unlike the training inputs.

    ``answer`` is that of an outcome, as in an `Annotation`.
    """

    name: str
    terms: list[str]
    scores: dict[str, float]
    unfamiliar: bool
    answer: Record | None = None

    @property
    def ramp(self) -> tuple[Color, ...]:
        """The colours of its heat maps."""
        return SIGNED if self.answer else HEAT

    def column(self, term: str) -> int:
        if term not in self.scores:
            raise KeyError(f"{term!r} is not one of the model's terms")
        return list(self.scores).index(term)


def answer_text(answer: Record) -> str:
    """An outcome in a few words.

    >>> answer_text({"purity": 0.7123, "low": 0.5, "high": 0.9})
    'purity 0.712 (0.5 to 0.9)'
    """
    shown = {key: _short(value) for key, value in answer.items()}
    name = next(iter(shown))
    if answer[name] is None:
        return NO_CALL_TEXT
    if answer.get("risk_group") is None and answer.get("low") is None:
        return f"{shorten(name)} {shown[name]}"
    note = shown.get("risk_group") or f"{shown['low']} to {shown['high']}"
    return f"{shorten(name)} {shown[name]} ({note})"


def _short(value: object) -> str:
    if not isinstance(value, float):
        return shorten(str(value))
    return f"{value:.3g}" if abs(value) < 1000 else f"{value:.0f}"


def shorten(text: str) -> str:
    """One line of at most 40 characters."""
    text = " ".join(text.split())
    return text if len(text) <= 40 else text[:39] + "…"


# Draw an image's terms on it.

_MOST_LABELS = 8
_HEAT_OPACITY, _PAPER = 0.6, (255, 255, 255, 215)


@cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    """matplotlib's DejaVu Sans, which has far more letters than Pillow's own font."""
    spec = find_spec("matplotlib")
    assert spec is not None and spec.origin is not None
    return ImageFont.truetype(Path(spec.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf", size)


def _percent(share: float) -> str:
    """A speck must not read as nothing.

    >>> [_percent(share) for share in (0, 0.002, 0.25)]
    ['0%', '<1%', '25%']
    """
    return "<1%" if 0 < share < 0.01 else f"{share:.0%}"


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
        share = _percent(shares[column]) if shares[column] else "not outlined"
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


# Draw a slide's terms on it.

_MOST_PANELS = 5
_LETTERS_PER_INCH = 10  # of a title
_LARGEST_SIDE = 2048  # for a picture at the slide's "own size"


def backdrop(slide: Slide | None, found: SlideMap, side: int) -> Image.Image:
    """The slide with its longer side at most ``side``; without one, its tiles in grey."""
    if slide is not None:
        try:
            return Image.fromarray(slide.overview(side))
        except InputError as error:
            warnings.warn(f"{error}; its maps get no picture", stacklevel=2)
    width, height = (max(1, round(n * side / max(found.grid.size))) for n in found.grid.size)
    tissue = found.grid.to_picture(found.tissue, height, width)
    return Image.fromarray(np.where(tissue, np.uint8(205), np.uint8(245))).convert("RGB")


def slide_overlay(found: SlideMap, caption: Caption, side: int | None) -> Image.Image:
    """The outlines, beside a heat map for each of the most confident terms."""
    ranked = [] if caption.unfamiliar else sorted(caption.scores, key=lambda term: -caption.scores[term])
    return slide_panels(found, caption, [None, *ranked[:_MOST_PANELS]], side)


def slide_panels(found: SlideMap, caption: Caption, terms: list[str | None], side: int | None) -> Image.Image:
    """A heat map with a colour bar and a scale bar for each of ``terms``. None stands for the outlines."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    side = side or _LARGEST_SIDE
    with reopened(found.tiles) as slide:
        picture = backdrop(slide, found, side)
    columns = min(3, len(terms))
    rows = -(-len(terms) // columns)
    aspect = np.clip(picture.height / picture.width, 0.3, 1.6)
    width = 6 * min(1, 1 / aspect)
    figure = Figure(((width + 0.7) * columns, (width * aspect + 0.6) * rows), side / 6, layout="constrained")
    for i, term in enumerate(terms, 1):
        axes = figure.add_subplot(rows, columns, i)
        axes.imshow(picture if term is None else picture.convert("L").convert("RGB"))
        if term is None:
            title = _outlines(axes, found, caption, picture)
        else:
            title = _slide_heat(axes, found, caption, term, picture)
        axes.set_title(textwrap.fill(title, round(_LETTERS_PER_INCH * width)), parse_math=False, fontsize=11)
        axes.set(xticks=[], yticks=[])
        _scale_bar(axes, found, picture.width)
    canvas = FigureCanvasAgg(figure)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")


def _slide_heat(axes: Axes, found: SlideMap, caption: Caption, term: str, picture: Image.Image) -> str:
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import LinearSegmentedColormap

    column = caption.column(term)
    colours = LinearSegmentedColormap.from_list("heat", np.array(caption.ramp) / 255)
    tissue = found.grid.to_picture(found.tissue, picture.height, picture.width)
    scores = np.ma.masked_array(found.term_map(column, picture.height, picture.width), ~tissue)
    axes.imshow(scores, colours, vmin=0, vmax=1, alpha=0.65, interpolation="nearest")
    bar = axes.figure.colorbar(ScalarMappable(cmap=colours), cax=axes.inset_axes((1.02, 0, 0.03, 1)))
    if caption.unfamiliar:
        return NO_CALL_TEXT
    if caption.answer:
        bar.set_ticks([0, 1], labels=["lowers", "raises"])
        return answer_text(caption.answer)
    share = found.shares()[column]
    if term in caption.terms and not share:
        return f"{shorten(term)} {caption.scores[term]:.2f}: called, but not outlined"
    area = "" if found.tissue_mm2 is None else f", {share * found.tissue_mm2:.3g} mm²"
    return f"{shorten(term)} {caption.scores[term]:.2f}: {_percent(share)} of the tissue{area}"


def _outlines(axes: Axes, found: SlideMap, caption: Caption, picture: Image.Image) -> str:
    from matplotlib.lines import Line2D

    labels = found.mask(picture.height, picture.width)
    names = list(caption.scores)
    keys = {}
    for column in np.unique(labels[labels >= 0]).tolist():
        colour = np.array(term_color(column)) / 255
        around = np.arange(-1, picture.width + 1), np.arange(-1, picture.height + 1)
        axes.contour(*around, np.pad(labels == column, 1), [0.5], colors=[colour], linewidths=2)
        keys[Line2D([], [], color=colour, linewidth=3)] = (
            f" {'raises ' * bool(caption.answer)}{shorten(names[column])}"
        )
    if keys:
        for text in axes.legend(list(keys)[:8], list(keys.values())[:8], loc="upper right").get_texts():
            text.set_parse_math(False)
    return shorten(Path(caption.name).name) + f": {NO_CALL_TEXT}" * caption.unfamiliar


def _scale_bar(axes: Axes, found: SlideMap, pixels: int) -> None:
    from mpl_toolkits.axes_grid1.anchored_artists import AnchoredSizeBar

    across = found.grid.size[0] * (found.mpp or 1)
    power = 10 ** math.floor(math.log10(across / 4))
    length = power * max(step for step in (1, 2, 5) if step * power <= across / 4 * 1.001)
    label = f"{length / 1000:g} mm" if length >= 1000 else f"{length:g} µm"
    label = label if found.mpp else f"{length:g} pixels"
    axes.add_artist(
        AnchoredSizeBar(axes.transData, pixels * length / across, label, "lower left", 0.3, size_vertical=2)
    )


# Draw what a slide's tiles keep, and what they leave out.

_KEPT = (0, 150, 70)
_DROPPED = (255, 90, 0)
_SMALLEST_DRAWN = 8  # pixels across a tile, below which a grid would hide the tissue


def tissue_picture(overview: np.ndarray, tiles: Tiles, kept: np.ndarray, dropped: np.ndarray) -> Image.Image:
    """The overview, with the ``kept`` tissue and its tiles in green, and the ``dropped`` in orange."""
    assert tiles.slide_size and tiles.extent
    height, width = overview.shape[:2]
    kept, dropped = (enlarge(torch.from_numpy(mask), height, width).numpy() for mask in (kept, dropped))
    pixels = np.where(dropped[..., None], (overview + np.array(_DROPPED)) // 2, overview).astype(np.uint8)
    pixels[kept & ~ndimage.minimum_filter(kept, 5)] = _KEPT
    picture = Image.fromarray(pixels)
    scale = width / tiles.slide_size[0]
    if tiles.extent * scale >= _SMALLEST_DRAWN:
        draw = ImageDraw.Draw(picture, "RGBA")
        for box in np.hstack([tiles.coords, tiles.coords + tiles.extent]) * scale:
            draw.rectangle(box.tolist(), outline=(*_KEPT, 130))
    return picture
