"""Outlines from ASAP, whose XML the CAMELYON slides come with."""

from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from torchmil.errors import InputError, one_line
from torchmil.io.shapes import Shape
from torchmil.io.tables import read_bytes
from torchmil.limits import MAX_TABLE_BYTES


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


def _geometry(annotation: ElementTree.Element) -> Any:
    import shapely

    corners = sorted(annotation.iter("Coordinate"), key=lambda corner: int(corner.get("Order", 0)))
    # ASAP writes numbers as its user's language does, so some have a decimal comma.
    points = [[float(corner.attrib[axis].replace(",", ".")) for axis in "XY"] for corner in corners]
    if annotation.get("Type") in ("Dot", "PointSet") or len(points) < 3:
        return shapely.MultiPoint(points)
    return shapely.Polygon(points)
