"""What every source yields: bags, and what is known of each input beside its bag."""

from typing import Any, NamedTuple

from torch import Tensor

from torchmil.bags import Bags
from torchmil.bags.layouts import Layout
from torchmil.io.images.reading import Picture


class View(NamedTuple):
    """What it takes to show where an input's terms are. Whatever the input lacks is None or empty.

    Attributes:
        layout: where its instances lie.
        picture: an image at the working size.
        original: that image's file or array, for borders at its own resolution.
        cells: its networks' last maps and the first backbone's early ones, where the cut shared them.
        swept: the `SlideMap` of a slide that a model of images went across.
        parts: a patient's files, in the order of their instances in the bag.
    """

    layout: Layout | None = None
    picture: Picture | None = None
    original: Any = None
    cells: dict[str, Tensor] | None = None
    swept: Any = None
    parts: tuple["Part", ...] = ()


class Part(NamedTuple):
    """One of a patient's files, and how many instances it has."""

    name: str
    size: int
    view: View


class Batch(NamedTuple):
    """Some of a source's inputs: their positions, and a bag and a view for each."""

    positions: list[int]
    bags: Bags
    views: list[View]

    @property
    def layouts(self) -> list[Layout | None]:
        return [view.layout for view in self.views]

    @property
    def by_file(self) -> Bags:
        """The bags, with each patient's split into those of their files."""
        sizes = [part.size for view in self.views for part in view.parts]
        return self.bags.regroup(sizes) if sizes else self.bags
