"""Shapes as pixels, in time that follows their length however often they cross themselves."""

from typing import Any

import numpy as np

_AREA_SAMPLES = 64  # along each side


def rasterize(
    shapes: list[tuple[int, Any]],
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


def filled_area(shape: Any) -> float:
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
