"""Outlines from QuPath."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torchmil.errors import InputError, one_line
from torchmil.io.tables import read_bytes
from torchmil.limits import MAX_TABLE_BYTES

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


def _features(content: Any) -> Iterator[tuple[str, Any]]:
    features = content if isinstance(content, list) else content.get("features", [content])
    for feature in features:
        named = (feature.get("properties") or {}).get("classification") or {}
        name = named if isinstance(named, str) else named.get("name") or ": ".join(named.get("names", ()))
        if feature["geometry"]:
            yield name, feature["geometry"]
