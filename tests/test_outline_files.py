"""Outlines are read as their own tool shows them, and all that they leave unmarked is no term."""

import json

import numpy as np
import pytest
import shapely

from torchmil import InputError
from torchmil.io.outlines.drawn import rasterize
from torchmil.io.outlines.folders import MaskFolder

TERMS = ["tumor", "stroma"]


def feature(box, classes, kind="annotation", plane=0, children=()):
    geometry = shapely.geometry.mapping(shapely.box(*box)) | {"plane": {"c": -1, "z": plane, "t": 0}}
    properties = {"objectType": kind, "classification": {"names": classes}, "childObjects": children}
    return {"type": "Feature", "geometry": geometry, "properties": properties}


def areas(path, plane=0):
    """Each term's pixels, in a picture of 100 x 100."""
    labels = (
        MaskFolder(path.parent, None, TERMS).read(path, plane).draw((0, 0, 100, 100), (100, 100), (100, 100))
    )
    return [int((labels == column).sum()) for column in range(len(TERMS))]


@pytest.mark.parametrize(
    ("features", "expected"),
    [
        ([feature((0, 0, 50, 50), ["Tumor"]), feature((10, 10, 20, 20), ["Stroma"], "cell")], [2500, 0]),
        ([feature((0, 0, 50, 50), ["Tumor", "Positive"])], [2500, 0]),
        ([feature((0, 0, 50, 50), ["Stroma"], children=[feature((0, 0, 10, 10), ["Tumor"])])], [100, 2400]),
        ([feature((0, 0, 50, 50), ["Tumor"]), feature((50, 50, 90, 90), ["Stroma"], plane=2)], [2500, 0]),
    ],
    ids=["detections", "derived classes", "nested annotations", "focal planes"],
)
def test_qupaths_export(tmp_path, features, expected):
    (tmp_path / "a.geojson").write_text(json.dumps(features))
    assert areas(tmp_path / "a.geojson") == expected


def test_outlines_on_another_plane_alone_are_refused(tmp_path):
    (tmp_path / "a.geojson").write_text(json.dumps([feature((0, 0, 50, 50), ["Tumor"], plane=2)]))
    assert areas(tmp_path / "a.geojson", plane=2) == [2500, 0]
    with pytest.raises(InputError, match="focal plane 2"):
        areas(tmp_path / "a.geojson")


def test_asap_nests_its_groups_and_fills_what_a_ring_winds_around_twice(tmp_path):
    ring = [(0, 0), (60, 0), (60, 60), (0, 60), (0, 0), (40, 0), (40, 40), (0, 40)]
    points = "".join(f'<Coordinate Order="{i}" X="{x}" Y="{y}"/>' for i, (x, y) in enumerate(ring))
    (tmp_path / "a.xml").write_text(
        '<ASAP_Annotations><Annotations><Annotation Type="Polygon" PartOfGroup="focus 1">'
        f"<Coordinates>{points}</Coordinates></Annotation></Annotations><AnnotationGroups>"
        '<Group Name="focus 1" PartOfGroup="Tumor"/><Group Name="Tumor" PartOfGroup="None"/>'
        "</AnnotationGroups></ASAP_Annotations>"
    )
    assert areas(tmp_path / "a.xml") == [3600, 0]


def test_a_scribble_that_crosses_itself_all_the_time_marks_just_its_path():
    points = np.random.default_rng(0).uniform(20, 60, (20_000, 2))
    mask = rasterize([(1, shapely.LineString(points))], 100, 100)
    assert mask[21:59, 21:59].all() and mask.sum() == mask[20:60, 20:60].sum()
