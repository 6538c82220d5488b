"""Outlines as polygons: read from QuPath's GeoJSON and ASAP's XML, and traced from a mask for QuPath."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from xml.etree import ElementTree

import numpy as np

from torchmil.core.errors import MAX_TABLE_BYTES, InputError, one_line
from torchmil.core.layouts import SlideGeometry
from torchmil.core.style import term_color
from torchmil.core.types import Record
from torchmil.io.files import sealed_collection
from torchmil.io.tables import read_bytes

if TYPE_CHECKING:
    from shapely import Geometry

# An outline as a drawing tool saves it.


class Shape(NamedTuple):
    """One annotation.

    Attributes:
        classes: its own class, and then each wider one that it belongs to. It is empty without a class.
        geometry: a Shapely geometry as it was drawn, so a ring may cross itself.
        plane: the focal plane that it was drawn on.
    """

    classes: tuple[str, ...]
    geometry: Geometry
    plane: int = 0


# Outlines from QuPath.

GEOJSON_SUFFIXES = frozenset({".geojson", ".json"})
# The objects that QuPath's analyses make, by their types and by the ids that older versions gave them.
_DETECTED = {"cell", "detection", "tile", "PathCellObject", "PathDetectionObject", "PathTileObject"}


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


def _features(content: Any) -> Iterator[Record]:
    """Each one, and then those that an exported hierarchy nests in it."""
    for feature in content if isinstance(content, list) else content.get("features", [content]):
        yield feature
        yield from _features(_properties(feature).get("childObjects") or [])


def _properties(feature: Record) -> Record:
    return feature.get("properties") or {}


def _is_detected(feature: Record) -> bool:
    properties = _properties(feature)
    return (properties.get("objectType") or properties.get("object_type") or feature.get("id")) in _DETECTED


def _shape(feature: Record) -> Shape:
    import shapely

    named = _properties(feature).get("classification") or {}
    name = named if isinstance(named, str) else named.get("name") or ": ".join(named.get("names", ()))
    # "Tumor: Positive" is derived from "Tumor".
    parts = name.split(":") if name else []
    classes = tuple(":".join(parts[:count]) for count in range(len(parts), 0, -1))
    plane = feature["geometry"].get("plane") or {}
    return Shape(classes, shapely.geometry.shape(feature["geometry"]), int(plane.get("z", 0)))


# Outlines from ASAP, whose XML the CAMELYON slides come with.


def read_asap(path: Path) -> list[Shape]:
    """The annotations. The classes of each are its group, and the groups that that one is nested in."""
    content = read_bytes(path, MAX_TABLE_BYTES)
    try:
        root = ElementTree.fromstring(content)
        if root.tag != "ASAP_Annotations":
            raise ValueError(f"it starts with <{root.tag}>, and not with <ASAP_Annotations>")
        annotations = [each for each in root.iter("Annotation") if each.get("Type") != "Measurement"]
        parents = {group.get("Name"): group.get("PartOfGroup") for group in root.iter("Group")}
        shapes = [Shape(_groups(each.get("PartOfGroup"), parents), _geometry(each)) for each in annotations]
    except (ElementTree.ParseError, ValueError, KeyError) as error:
        raise InputError(f"{path}: not XML as ASAP saves it: {one_line(error)}") from error
    return [shape for shape in shapes if not shape.geometry.is_empty]


def _groups(group: str | None, parents: dict[str | None, str | None]) -> tuple[str, ...]:
    groups: list[str] = []
    while group and group != "None" and group not in groups:
        groups.append(group)
        group = parents.get(group)
    return tuple(groups)


def _geometry(annotation: ElementTree.Element) -> Geometry:
    import shapely

    corners = sorted(annotation.iter("Coordinate"), key=lambda corner: int(corner.get("Order", 0)))
    # ASAP writes numbers as its user's language does, so some have a decimal comma.
    points = [[float(corner.attrib[axis].replace(",", ".")) for axis in "XY"] for corner in corners]
    if annotation.get("Type") in ("Dot", "PointSet") or len(points) < 3:
        return shapely.MultiPoint(points)
    return shapely.Polygon(points)


# A mask as polygons, in the GeoJSON that QuPath imports.

_TOLERANCE = 0.6  # pixels of the mask that a simplified border may stray by


def outlines(
    mask: np.ndarray,
    terms: Sequence[str],
    scale: tuple[float, float] = (1.0, 1.0),
    geometry: SlideGeometry | None = None,
) -> Record:
    """A FeatureCollection with a valid polygon, holes included, for each connected piece of each term.

    Args:
        mask: ``(h, w)`` columns of ``terms``, or -1 for none.
        scale: the width and height of one of the mask's pixels, in full-resolution pixels.
        geometry: of the slide that the mask covers. It gives QuPath's origin, and areas in square microns.

    >>> square = outlines(np.pad(np.zeros((20, 20), int), 2, constant_values=-1), ["tumour"])["features"][0]
    >>> round(square["properties"]["measurements"]["Area px^2"], -2)
    400.0
    """
    import shapely

    geometry = geometry or SlideGeometry()
    features = []
    for column in np.unique(mask[mask >= 0]).tolist():
        for piece in _polygons(mask == column):
            placed = shapely.set_precision(
                shapely.transform(piece, lambda xy: xy * scale - geometry.origin), 0.01
            )
            for polygon in (part for part in shapely.get_parts(placed) if part.area > 0):
                area = {"Area px^2": round(polygon.area, 2)}
                if mm2 := geometry.mm2(polygon.area):
                    area["Area µm^2"] = round(mm2 * 1e6, 2)
                rings = [
                    shapely.get_coordinates(ring).round(2).tolist() for ring in shapely.get_rings(polygon)
                ]
                classification = {"name": terms[column], "color": list(term_color(column))}
                properties = {
                    "objectType": "annotation",
                    "classification": classification,
                    "measurements": area,
                }
                features.append(
                    {
                        "type": "Feature",
                        "geometry": {"type": "Polygon", "coordinates": rings},
                        "properties": properties,
                    }
                )
    return sealed_collection(features)


def _polygons(inside: np.ndarray) -> list[Geometry]:
    """Borders run midway between pixel centres, and along the image's edge."""
    import contourpy
    import shapely

    # The added samples lie on the edge itself, so a piece that touches it fills the corners too.
    y, x = (np.concatenate([[0], np.arange(side) + 0.5, [side]]) for side in inside.shape)
    contours = contourpy.contour_generator(
        x, y, np.pad(inside, 1, mode="edge").astype(np.float32), fill_type="OuterOffset"
    )
    found = []
    for points, starts in zip(*contours.filled(0.5001, 2)):  # just over a half keeps diagonal pixels apart
        outer, *holes = np.split(points, starts[1:-1])
        simple = shapely.make_valid(shapely.Polygon(outer, holes).simplify(_TOLERANCE))
        found += [
            part for part in shapely.get_parts(shapely.get_parts(simple)) if part.geom_type == "Polygon"
        ]
    return found
