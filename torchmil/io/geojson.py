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


def read_outlines(path: Path) -> list[tuple[str, Any]]:
    """Each classified annotation's class and Shapely geometry, the largest first.

    It reads QuPath's exports: a FeatureCollection, a list of features, or one feature.
    """
    import shapely

    content = read_bytes(path, MAX_TABLE_BYTES)
    try:
        found = [
            (name, shapely.make_valid(shapely.geometry.shape(geometry)))
            for name, geometry in _classified(json.loads(content))
        ]
    except (ValueError, KeyError, TypeError, AttributeError, shapely.errors.ShapelyError) as error:
        raise InputError(f"{path}: not GeoJSON as QuPath exports it: {one_line(error)}") from error
    return sorted((pair for pair in found if pair[1].area > 0), key=lambda pair: -pair[1].area)


def _classified(content: Any) -> Iterator[tuple[str, Any]]:
    features = content if isinstance(content, list) else content.get("features", [content])
    for feature in features:
        geometry, named = feature["geometry"], (feature.get("properties") or {}).get("classification") or {}
        name = named if isinstance(named, str) else named.get("name") or ": ".join(named.get("names", ()))
        if name and geometry:
            yield name, geometry


def rasterize(
    shapes: list[tuple[int, Any]], height: int, width: int, scale: tuple[float, float] = (1.0, 1.0)
) -> np.ndarray:
    """``(height, width)``: the value of the last shape that holds each pixel's centre, or 0.

    A pixel of the result spans ``scale`` (x, y) of the shapes' units.
    """
    import shapely

    mask = np.zeros((height, width), dtype=np.int64)
    x, y = ((np.arange(side) + 0.5) * step for side, step in zip((width, height), scale))
    for value, shape in shapes:
        left, top, right, bottom = shape.bounds
        columns, rows = slice(*np.searchsorted(x, (left, right))), slice(*np.searchsorted(y, (top, bottom)))
        shapely.prepare(shape)
        mask[rows, columns][shapely.contains_xy(shape, x[None, columns], y[rows, None])] = value
    return mask
