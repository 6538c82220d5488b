"""Draw a slide's terms on it."""

import math
import textwrap
import warnings
from typing import Any

import numpy as np
from PIL import Image

from torchmil.colors import term_color
from torchmil.drawing.captions import NO_CALL_TEXT, Caption, answer_text, shorten
from torchmil.errors import InputError
from torchmil.localization.score_map import SlideMap
from torchmil.localization.slide_grid import reopened
from torchmil.slides.slide import Slide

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
            title = _heat(axes, found, caption, term, picture)
        axes.set_title(textwrap.fill(title, round(_LETTERS_PER_INCH * width)), parse_math=False, fontsize=11)
        axes.set(xticks=[], yticks=[])
        _scale_bar(axes, found, picture.width)
    canvas = FigureCanvasAgg(figure)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")


def _heat(axes: Any, found: SlideMap, caption: Caption, term: str, picture: Image.Image) -> str:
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
    return f"{shorten(term)} {caption.scores[term]:.2f}: {share:.0%} of the tissue{area}"


def _outlines(axes: Any, found: SlideMap, caption: Caption, picture: Image.Image) -> str:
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
    return shorten(caption.name) + f": {NO_CALL_TEXT}" * caption.unfamiliar


def _scale_bar(axes: Any, found: SlideMap, pixels: int) -> None:
    from mpl_toolkits.axes_grid1.anchored_artists import AnchoredSizeBar

    across = found.grid.size[0] * (found.mpp or 1)
    power = 10 ** math.floor(math.log10(across / 4))
    length = power * max(step for step in (1, 2, 5) if step * power <= across / 4 * 1.001)
    label = f"{length / 1000:g} mm" if length >= 1000 else f"{length:g} µm"
    label = label if found.mpp else f"{length:g} pixels"
    axes.add_artist(
        AnchoredSizeBar(axes.transData, pixels * length / across, label, "lower left", 0.3, size_vertical=2)
    )
