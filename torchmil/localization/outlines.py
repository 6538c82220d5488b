"""A mask as polygons, in the GeoJSON that QuPath imports."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from torchmil.bags.geometry import SlideGeometry
from torchmil.colors import term_color
from torchmil.io.geojson import sealed_collection

_TOLERANCE = 0.6  # pixels of the mask that a simplified border may stray by


def outlines(
    mask: np.ndarray,
    terms: Sequence[str],
    scale: tuple[float, float] = (1.0, 1.0),
    geometry: SlideGeometry | None = None,
) -> dict[str, Any]:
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


def _polygons(inside: np.ndarray) -> list[Any]:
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
