"""A sheet of panels, and what is drawn in one."""

import io
import os
import textwrap
from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from scipy import ndimage

from torchmil.core.errors import InputError
from torchmil.core.style import Color
from torchmil.io.images.reading import ImageLike

_PANEL = 2.5  # inches across
_LETTERS = 40  # in a line of a panel's title


class _NotebookFigure(Figure):
    """pyplot does not know it, so it shows once, also where pyplot was never imported."""

    def _repr_png_(self) -> bytes:
        content = io.BytesIO()
        self.savefig(content, format="png")
        return content.getvalue()


class Sheet:
    """Rows and columns of panels, between a title and a legend."""

    def __init__(self, title: str, rows: int, columns: int, aspect: float, ax: Axes | None) -> None:
        if not isinstance(ax, Axes | None):
            raise InputError(f"`ax` must be one Axes, which is divided into panels; got {type(ax).__name__}")
        height = rows * (_PANEL * np.clip(aspect, 0.5, 1.4) + 0.5)
        if ax is None:
            ax = _NotebookFigure((max(2, columns) * _PANEL + 0.2, height + 1.25), 90).add_axes(
                (0.02, 0.8 / (height + 1.25), 0.96, height / (height + 1.25))
            )
        self.ax = ax
        self.height = height
        ax.set_axis_off()
        ax.set_title(title, fontweight="bold", parse_math=False)
        room = 0.45 / height  # for a panel's title
        self.panels = [
            [
                ax.inset_axes(
                    ((column + 0.02) / columns, 1 - (row + 1) / rows, 0.96 / columns, 1 / rows - room)
                )
                for column in range(columns)
            ]
            for row in range(rows)
        ]
        for panel in self.flat:
            panel.set_axis_off()

    @property
    def flat(self) -> list[Axes]:
        return [panel for row in self.panels for panel in row]

    def finish(self, keys: Mapping[str, Color | None]) -> Figure:
        """Add the legend, in which a text without a colour stands alone."""
        handles = [
            Line2D([], [], linestyle="")
            if colour is None
            else Patch(facecolor=tuple(np.divide(colour, 255)), edgecolor="black")
            for colour in keys.values()
        ]
        texts = [f" {text}" for text in keys]  # matplotlib would drop one that starts with an underscore
        columns = 2 * max(2, len(self.panels[0]))
        legend = self.ax.legend(
            handles,
            texts,
            loc="upper center",
            bbox_to_anchor=(0.5, -0.3 / self.height),
            ncols=columns,
            frameon=False,
            fontsize=9,
            columnspacing=1,
        )
        for text in legend.get_texts():
            text.set_parse_math(False)
        figure = self.ax.figure.figure
        assert isinstance(figure, Figure)
        return figure


def show(panel: Axes, picture: np.ndarray, title: str) -> None:
    panel.imshow(picture)
    name_panel(panel, title)


def name_panel(panel: Axes, title: str) -> None:
    lines = [
        textwrap.shorten(line, _LETTERS, placeholder="…") or line[:_LETTERS] for line in title.splitlines()
    ]
    panel.set_title("\n".join(lines), fontsize=8, pad=3, parse_math=False)


def show_values(panel: Axes, values: np.ndarray, title: str, signed: bool) -> None:
    """With a colour bar. Signed values are white at zero."""
    most = float(np.nanquantile(np.abs(values), 0.98)) or 1.0  # a few extremes would leave the rest pale
    scale = Normalize(-most, most) if signed else Normalize()
    drawn = panel.imshow(values, "RdBu_r" if signed else "viridis", scale, interpolation="nearest")
    bar = panel.figure.colorbar(
        drawn, cax=panel.inset_axes((0.1, -0.07, 0.8, 0.04)), orientation="horizontal"
    )
    bar.ax.tick_params(labelsize=7, length=2, pad=1)
    bar.ax.locator_params(nbins=4)
    name_panel(panel, title)


def outlined(pixels: np.ndarray, labels: np.ndarray, colours: Mapping[int, Color]) -> np.ndarray:
    """The picture with a light fill on those labels. Each has its border on its own side."""
    picture = pixels.astype(np.float32)
    side = 2 * max(1, round(max(labels.shape) / 110)) + 1
    for label, colour in colours.items():
        inside = labels == label
        opacity = np.where(ndimage.minimum_filter(inside, side), 0.15, 1.0) * inside
        picture += opacity[..., None] * (np.array(colour) - picture)
    return picture.round().astype(np.uint8)


def spotlit(pixels: np.ndarray, inside: np.ndarray, colour: Color) -> np.ndarray:
    faded = np.where(inside[..., None], pixels, 170 + pixels // 3)
    return outlined(faded, inside, {1: colour})


def one_image(image: ImageLike) -> list[ImageLike]:
    """The image as a list of inputs."""
    if isinstance(image, str | os.PathLike) and os.path.isdir(image):
        raise InputError(f"{image}: is a folder, and this picture shows one image")
    return [image]
