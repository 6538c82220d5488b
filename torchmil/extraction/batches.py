"""What all `Inputs` yield: bags, and what is known of each input beside its bag."""

from collections.abc import Callable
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
        swept: the `Swept` answer for a slide that a model of images went across.
        parts: a patient's files, in the order of their instances in the bag.
        look_again: for a bag that was extracted from an image, what gives that image's own view.
    """

    layout: Layout | None = None
    picture: Picture | None = None
    original: Any = None
    cells: dict[str, Tensor] | None = None
    swept: Any = None
    parts: tuple["Part", ...] = ()
    look_again: "Callable[[], View | None] | None" = None

    def with_picture(self) -> "View":
        """The view with the image's pixels and maps, if it lacks them and the image is still there."""
        again = self.look_again and self.look_again()
        return self if again is None else again._replace(layout=self.layout)


class Part(NamedTuple):
    """One of a patient's files, and how many instances it has."""

    name: str
    size: int
    view: View


class Batch(NamedTuple):
    """Some of the inputs: their positions, and a bag and a view for each."""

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
