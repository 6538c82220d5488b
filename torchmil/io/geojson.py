"""Outlines from QuPath."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torchmil.errors import InputError, one_line
from torchmil.io.shapes import Shape
from torchmil.io.tables import read_bytes
from torchmil.limits import MAX_TABLE_BYTES

GEOJSON_SUFFIXES = frozenset({".geojson", ".json"})
# The objects that QuPath's analyses make, by their types and by the ids that older versions gave them.
_DETECTED = {"cell", "detection", "tile", "PathCellObject", "PathDetectionObject", "PathTileObject"}
_SEAL = "torchmil_digest"


def read_shapes(path: Path) -> list[Shape]:
    """The annotations in one of QuPath's exports: a FeatureCollection, a list of features, or one feature."""
    import shapely

    content = read_bytes(path, MAX_TABLE_BYTES)
    try:
        features = [each for each in _features(json.loads(content)) if each["geometry"]]
        shapes = [_shape(each) for each in features if not _is_detected(each)]
    except (ValueError, KeyError, TypeError, AttributeError, shapely.errors.ShapelyError) as error:
        raise InputError(f"{path}: not GeoJSON as QuPath exports it: {one_line(error)}") from error
    if features and not shapes:
        raise InputError(f"{path}: holds only detections, such as cells; export the annotations too")
    return [shape for shape in shapes if not shape.geometry.is_empty]


def _features(content: Any) -> Iterator[dict[str, Any]]:
    """Each one, and then those that an exported hierarchy nests in it."""
    for feature in content if isinstance(content, list) else content.get("features", [content]):
        yield feature
        yield from _features(_properties(feature).get("childObjects") or [])


def _properties(feature: dict[str, Any]) -> dict[str, Any]:
    return feature.get("properties") or {}


def _is_detected(feature: dict[str, Any]) -> bool:
    properties = _properties(feature)
    return (properties.get("objectType") or properties.get("object_type") or feature.get("id")) in _DETECTED


def _shape(feature: dict[str, Any]) -> Shape:
    import shapely

    named = _properties(feature).get("classification") or {}
    name = named if isinstance(named, str) else named.get("name") or ": ".join(named.get("names", ()))
    # "Tumor: Positive" is derived from "Tumor".
    parts = name.split(":") if name else []
    classes = tuple(":".join(parts[:count]) for count in range(len(parts), 0, -1))
    plane = feature["geometry"].get("plane") or {}
    return Shape(classes, shapely.geometry.shape(feature["geometry"]), int(plane.get("z", 0)))


def sealed_collection(features: list[dict[str, Any]]) -> dict[str, Any]:
    """A FeatureCollection with a digest, which QuPath's export of it lacks."""
    return {"type": "FeatureCollection", "features": features, _SEAL: _digest(features)}


def is_own_export(path: Path) -> bool:
    """Whether torchmil wrote these outlines, and nobody has changed them since."""
    if path.suffix.lower() not in GEOJSON_SUFFIXES:
        return False
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):  # reading it will give the cause
        return False
    return isinstance(content, dict) and content.get(_SEAL) == _digest(content.get("features"))


def _digest(features: Any) -> str:
    return hashlib.sha256(json.dumps(features, sort_keys=True).encode()).hexdigest()[:16]
