"""An outline as a drawing tool saves it."""

from typing import Any, NamedTuple


class Shape(NamedTuple):
    """One annotation.

    Attributes:
        classes: its own class, and then each wider one that it belongs to. It is empty without a class.
        geometry: a Shapely geometry as it was drawn, so a ring may cross itself.
        plane: the focal plane that it was drawn on.
    """

    classes: tuple[str, ...]
    geometry: Any
    plane: int = 0
