"""Outlines from QuPath, as a mask."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from torchmil.errors import InputError, one_line
from torchmil.io.limits import MAX_TABLE_BYTES
from torchmil.io.tables import read_bytes

GEOJSON_SUFFIXES = frozenset({".geojson", ".json"})


def read_shapes(path: Path) -> list[tuple[str, Any]]:
    """Each annotation's class, or "" if it has none, and its Shapely geometry.

    It reads QuPath's exports: a FeatureCollection, a list of features, or one feature.
    """
    import shapely

    content = read_bytes(path, MAX_TABLE_BYTES)
    try:
        found = [
            (name, shapely.make_valid(shapely.geometry.shape(geometry)))
            for name, geometry in _features(json.loads(content))
        ]
    except (ValueError, KeyError, TypeError, AttributeError, shapely.errors.ShapelyError) as error:
        raise InputError(f"{path}: not GeoJSON as QuPath exports it: {one_line(error)}") from error
    return [(name, shape) for name, shape in found if not shape.is_empty]


def read_outlines(path: Path) -> list[tuple[str, Any]]:
    """Of `read_shapes`, those that have a class and an area, the largest first."""
    found = [(name, shape) for name, shape in read_shapes(path) if name and shape.area > 0]
    return sorted(found, key=lambda pair: -pair[1].area)


def _features(content: Any) -> Iterator[tuple[str, Any]]:
    features = content if isinstance(content, list) else content.get("features", [content])
    for feature in features:
        named = (feature.get("properties") or {}).get("classification") or {}
        name = named if isinstance(named, str) else named.get("name") or ": ".join(named.get("names", ()))
        if feature["geometry"]:
            yield name, feature["geometry"]


def rasterize(
    shapes: list[tuple[int, Any]],
    height: int,
    width: int,
    scale: tuple[float, float] = (1.0, 1.0),
    origin: tuple[float, float] = (0.0, 0.0),
) -> np.ndarray:
    """``(height, width)``: the value of the last shape that holds each pixel's centre, or 0.

    A pixel of the result spans ``scale`` (x, y) of the shapes' units, and its corner lies at ``origin``.
    """
    import shapely

    mask = np.zeros((height, width), dtype=np.int64)
    x, y = (
        start + (np.arange(side) + 0.5) * step for side, step, start in zip((width, height), scale, origin)
    )
    for value, shape in shapes:
        left, top, right, bottom = shape.bounds
        columns = slice(*np.searchsorted(x, (left, right)))
        rows = slice(*np.searchsorted(y, (top, bottom)))
        shapely.prepare(shape)
        mask[rows, columns][shapely.contains_xy(shape, x[None, columns], y[rows, None])] = value
    return mask
