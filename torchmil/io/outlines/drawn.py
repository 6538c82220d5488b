"""What a person has marked on one image or slide: a picture of values, or shapes.

Both draw as labels: a term's column, then none, then a class that is no term, and -1 where nothing is marked.
"""

from __future__ import annotations

import copy
import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from torchmil.core.errors import InputError
from torchmil.core.layouts import Bounds, SlideGeometry, Tiles

if TYPE_CHECKING:
    from shapely import Geometry

# Shapes as pixels, in time that follows their length however often they cross themselves.

_AREA_SAMPLES = 64  # along each side


def rasterize(
    shapes: list[tuple[int, Geometry]],
    height: int,
    width: int,
    scale: tuple[float, float] = (1.0, 1.0),
    origin: tuple[float, float] = (0.0, 0.0),
) -> np.ndarray:
    """``(height, width)``: the value of the last Shapely geometry that holds each pixel's centre, or 0.

    A ring holds what it winds around, as in ASAP and QuPath. Lines, dots and thin strokes mark each pixel
    that they touch, so that none is lost. A pixel spans ``scale`` (x, y) of the shapes' units, and the
    picture's corner lies at ``origin``.

    >>> import shapely
    >>> rasterize([(1, shapely.box(0, 0, 2, 2)), (2, shapely.Point(2.1, 0.9))], 2, 3).tolist()
    [[1, 1, 2], [1, 1, 0]]
    """
    import shapely

    mask = np.zeros((height, width), dtype=np.int64)
    for value, shape in shapes:
        for part in shapely.get_parts(shapely.get_parts(shape)):
            placed = shapely.transform(part, lambda points: (points - origin) / scale)
            if placed.is_empty:
                continue
            is_polygon = placed.geom_type == "Polygon"
            rings = shapely.get_rings(placed) if is_polygon else [placed]
            paths = [shapely.get_coordinates(ring) for ring in rings]
            filled = _fill(mask, paths, value) if is_polygon else 0
            if max(filled, placed.area) <= placed.length / 4:
                _trace(mask, paths[0], value)
    return mask


def filled_area(shape: Geometry) -> float:
    """The area that `rasterize` fills. Shapely's own cancels where a ring crosses itself."""
    if not shape.length or shape.is_valid:
        return float(shape.area)
    left, top, right, bottom = shape.bounds
    scale = max(right - left, 1e-9) / _AREA_SAMPLES, max(bottom - top, 1e-9) / _AREA_SAMPLES
    samples = rasterize([(1, shape)], _AREA_SAMPLES, _AREA_SAMPLES, scale, (left, top))
    return float(samples.sum() * scale[0] * scale[1])


def _fill(mask: np.ndarray, rings: list[np.ndarray], value: int) -> int:
    """Paint what the first ring holds and the others do not. Returns the number of pixels."""
    window = _window(rings[0], mask.shape)
    corner = window[1].start, window[0].start
    inside = _wound(rings[0] - corner, mask[window].shape)
    for hole in rings[1:]:
        rows, columns = _window(hole - corner, inside.shape)
        part = inside[rows, columns]
        part &= ~_wound(hole - corner - (columns.start, rows.start), part.shape)
    mask[window][inside] = value
    return int(inside.sum())


def _window(points: np.ndarray, shape: tuple[int, ...]) -> tuple[slice, slice]:
    """The rows and the columns of a picture that some points span."""
    left, top = np.floor(points.min(0)).clip(0, shape[::-1]).astype(int)
    right, bottom = np.ceil(points.max(0)).clip(0, shape[::-1]).astype(int)
    return slice(top, bottom), slice(left, right)


def _wound(ring: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Booleans: the pixels' centres that a closed ring winds around. Each edge steps the rows it crosses."""
    height, width = shape
    rows_below = np.ceil(ring[:, 1] - 0.5).clip(0, height).astype(int)
    crossed = np.diff(rows_below)
    edge, nth = _each_of(np.abs(crossed))
    row = np.minimum(rows_below[edge], rows_below[edge + 1]) + nth
    (x, y), (across, down) = ring[edge].T, np.diff(ring, axis=0)[edge].T
    column = np.ceil(x + (row + 0.5 - y) * across / down - 0.5).clip(0, width).astype(int)
    steps = np.zeros((height, width + 1), np.int32)
    np.add.at(steps, (row, column), np.sign(crossed)[edge])
    return steps.cumsum(1, dtype=np.int32)[:, :-1] != 0


def _trace(mask: np.ndarray, path: np.ndarray, value: int) -> None:
    """Paint the pixels along a path, from samples half a pixel apart."""
    size = mask.shape[::-1]
    ends = np.roll(path, -1, 0)
    ends[-1] = path[-1]
    near = ((np.minimum(path, ends) <= size) & (np.maximum(path, ends) >= 0)).all(1)
    starts, strides = path[near], (ends - path)[near]
    samples = 1 + (2 * np.abs(strides).max(1, initial=0)).astype(int)
    edge, nth = _each_of(samples)
    pixels = np.floor(starts[edge] + strides[edge] * (nth / samples[edge])[:, None]).astype(int)
    columns, rows = pixels[((pixels >= 0) & (pixels < size)).all(1)].T
    mask[rows, columns] = value


def _each_of(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every pair of a position i and a number below ``counts[i]``."""
    positions = np.repeat(np.arange(len(counts)), counts)
    return positions, np.arange(len(positions)) - (counts.cumsum() - counts)[positions]


# Pictures and shapes, behind one interface.

Box = tuple[float, float, float, float]  # x, y, width and height, in the input's own pixels
_MOST_OUTSIDE = 0.02  # of the picture's side, that a shape may reach beyond it without a word


class Drawn(ABC):
    """The marks in one file. ``size`` is always the width and height of the image or slide.

    Attributes:
        columns: the labels that occur.
    """

    path: Path
    columns: set[int]

    @abstractmethod
    def draw(self, box: Box, shape: tuple[int, ...], size: tuple[int, int]) -> np.ndarray:
        """The labels in a box, as int16 of that shape."""

    @abstractmethod
    def on(self, geometry: SlideGeometry) -> Drawn:
        """The marks on a slide's canvas, if they were drawn on its scanned part alone."""

    @abstractmethod
    def check_fit(self, size: tuple[int, int]) -> None:
        """Refuse marks that were made on something else."""

    @abstractmethod
    def _reach(self) -> tuple[int, int]:
        """The least size that holds the marks."""

    def slide_size(self, tiles: Tiles) -> tuple[int, int]:
        """The size of the tiles' slide, which is checked against the marks, or taken from them."""
        tiles.geometry.require_pixels(f"the input of {self.path}", "outlines and masks")
        width, height = tiles.slide_size or np.maximum(self._reach(), tiles.coords.max(0) + 1).astype(int)
        self.check_fit((width, height))
        return width, height


class DrawnPicture(Drawn):
    """A picture of the whole input, at any scale.

    Args:
        values: ``(H, W)`` as they are stored.
        labels: for the values that have one.

    Attributes:
        frame: the part of a slide that it shows, if that is not the whole.
    """

    frame: Bounds | None = None

    def __init__(self, path: Path, values: np.ndarray, labels: Mapping[int, int]) -> None:
        self.path = path
        self.labels: np.ndarray = np.full(values.shape, -1, np.int16)
        found = [value for value in np.unique(values).tolist() if value in labels]
        for value in found:
            self.labels[values == value] = labels[value]
        self.columns = {labels[value] for value in found}

    def draw(self, box: Box, shape: tuple[int, ...], size: tuple[int, int]) -> np.ndarray:
        """A pixel of the result that any mark falls in has a label, so that a thin scribble survives."""
        if self.frame is None:
            return self._sampled(box, shape, size)
        x, y, width, height = self.frame
        inner = box[0] - x, box[1] - y, box[2], box[3]
        columns = inner[0] + (np.arange(shape[1]) + 0.5) * box[2] / shape[1]
        rows = inner[1] + (np.arange(shape[0]) + 0.5) * box[3] / shape[0]
        inside = np.outer((rows >= 0) & (rows < height), (columns >= 0) & (columns < width))
        return np.where(inside, self._sampled(inner, shape, (width, height)), np.int16(-1))

    def _sampled(self, box: Box, shape: tuple[int, ...], size: tuple[int, int]) -> np.ndarray:
        labels = self.labels
        for axis, (start, length) in enumerate([(box[1], box[3]), (box[0], box[2])]):
            last = labels.shape[axis] - 1
            steps = np.arange(2 * shape[axis] + 1) * length / (2 * shape[axis])
            places = ((start + steps) * labels.shape[axis] / size[1 - axis]).astype(int).clip(0, last)
            part = labels.take(np.arange(places[0], max(places[-1], places[-2] + 1)), axis)
            middles = labels.take(places[1::2], axis)
            marked = np.maximum.reduceat(part, places[:-1:2] - places[0], axis)
            labels = np.where(middles >= 0, middles, marked)
        return labels

    def on(self, geometry: SlideGeometry) -> DrawnPicture:
        """QuPath exports a picture of the scanned part, and ``annotate`` one of the canvas."""
        if geometry.bounds is None or not self._has_shape_of(geometry.bounds[2:]):
            return self
        if geometry.size and self._has_shape_of(geometry.size) and self._reach() != geometry.bounds[2:]:
            if self._reach() != geometry.size:
                warnings.warn(
                    f"{self.path}: is taken to show the slide's whole canvas; if it shows only the scanned "
                    "part, as QuPath does, export it at full size or as GeoJSON",
                    stacklevel=2,
                )
            return self
        framed = copy.copy(self)
        framed.frame = geometry.bounds
        return framed

    def _has_shape_of(self, size: tuple[int, int]) -> bool:
        height, width = self.labels.shape
        return abs(width * size[1] - height * size[0]) <= size[0] + size[1]

    def check_fit(self, size: tuple[int, int]) -> None:
        height, width = self.labels.shape
        if self.frame is None and not self._has_shape_of(size):
            raise InputError(
                f"{self.path}: is {width}x{height}, which is not the shape of its image or slide, "
                f"{size[0]}x{size[1]}; a mask must show the whole of it. If a feature file does not "
                "state its slide's size, give `slide_folder`"
            )

    def _reach(self) -> tuple[int, int]:
        return self.labels.shape[1], self.labels.shape[0]

    def slide_size(self, tiles: Tiles) -> tuple[int, int]:
        if tiles.slide_size is None and not tiles.in_microns and (tiles.coords.max(0) >= self._reach()).any():
            raise InputError(
                f"{self.path}: its feature file does not state the slide's size, so the mask must have "
                "full size; or give `slide_folder`"
            )
        return super().slide_size(tiles)


class DrawnShapes(Drawn):
    """Labelled Shapely geometries in the input's own pixels. Where they overlap, the smaller one counts.

    Args:
        from_qupath: whether they count from the corner of a slide's scanned part, and not of its canvas.
    """

    def __init__(self, path: Path, shapes: Sequence[tuple[int, Geometry]], from_qupath: bool = False) -> None:
        self.path = path
        self._from_qupath = from_qupath
        self.shapes = sorted(shapes, key=lambda pair: -filled_area(pair[1]))
        self.columns = {label for label, _ in shapes}
        self._bounds = np.array([shape.bounds for _, shape in self.shapes]).reshape(-1, 4)

    def draw(self, box: Box, shape: tuple[int, ...], size: tuple[int, int]) -> np.ndarray:
        x, y, width, height = box
        scale = width / shape[1], height / shape[0]
        near = (self._bounds[:, :2] <= (x + width, y + height)) & (self._bounds[:, 2:] >= (x, y))
        nearby = (self.shapes[i] for i in np.flatnonzero(near.all(1)))
        shapes = [(label + 1, geometry) for label, geometry in nearby]
        return (rasterize(shapes, shape[0], shape[1], scale, (x, y)) - 1).astype(np.int16)

    def on(self, geometry: SlideGeometry) -> DrawnShapes:
        from shapely.affinity import translate

        if geometry.bounds is None or not self._from_qupath:
            return self
        self.check_fit(geometry.bounds[2:])
        moved = [(label, translate(shape, *geometry.origin)) for label, shape in self.shapes]
        return DrawnShapes(self.path, moved)

    def check_fit(self, size: tuple[int, int]) -> None:
        slack = _MOST_OUTSIDE * np.array(size) + 1
        low = self._bounds[:, :2]
        high = self._bounds[:, 2:]
        inside = ((low < size) & (high > 0)).all(1)
        beyond = ((low < -slack) | (high > size + slack)).any(1)
        where = f"outside its image or slide of {size[0]}x{size[1]} pixels"
        advice = (
            "they must be drawn on that very file, in its full-resolution pixels as QuPath or ASAP shows it"
        )
        if self.shapes and not inside.any():
            raise InputError(f"{self.path}: all its outlines lie {where}; {advice}")
        if beyond.any():
            warnings.warn(
                f"{self.path}: {beyond.sum()} of its outlines reach {where}; {advice}", stacklevel=2
            )

    def _reach(self) -> tuple[int, int]:
        right, bottom = np.ceil(self._bounds[:, 2:].max(0, initial=1)).astype(int)
        return right, bottom
