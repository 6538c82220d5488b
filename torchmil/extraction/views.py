"""What is known of each input beside its bag: where its instances lie, and its picture."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchmil.core.bags import Bags
from torchmil.core.devices import constant, upload
from torchmil.core.errors import InputError
from torchmil.core.layouts import Layout, RegionMap
from torchmil.core.memory import images_per_chunk, spans
from torchmil.core.padding import is_padding, padded
from torchmil.io.images.reading import ImageLike, Picture

_BYTES_PER_PIXEL = 160  # of working memory, for an image's maps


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
        frame: the height and width to which the picture is padded. Its ``cells`` and maps cover all of that.
    """

    layout: Layout | None = None
    picture: Picture | None = None
    original: ImageLike | None = None
    cells: dict[str, Tensor] | None = None
    swept: Any = None
    parts: tuple["Part", ...] = ()
    look_again: "Callable[[], View | None] | None" = None
    frame: tuple[int, int] | None = None

    @property
    def extent(self) -> tuple[int, int]:
        """An image's own height and width at the working size."""
        assert isinstance(self.layout, RegionMap)
        return self.layout.ids.shape[0], self.layout.ids.shape[1]

    @property
    def batch_shape(self) -> tuple[int, int]:
        return self.frame or self.extent

    @property
    def covered(self) -> tuple[float, float]:
        """The shares of the `batch_shape`'s height and width that are the image's own."""
        return self.extent[0] / self.batch_shape[0], self.extent[1] / self.batch_shape[1]

    def padded_pixels(self) -> Tensor:
        """An image's ``(3, H, W)`` uint8 pixels in its `batch_shape`."""
        if self.picture is None:
            raise InputError("an image has changed since its bag was extracted; run torchmil extract again")
        return padded(self.picture.pixels(), self.batch_shape)

    def padded_regions(self) -> Tensor:
        """An image's ``(H, W)`` regions in its `batch_shape`."""
        assert isinstance(self.layout, RegionMap)
        return padded(self.layout.ids[None], self.batch_shape)[0]

    def with_picture(self) -> "View":
        """The view with the image's pixels and maps, if it lacks them and the image is still there."""
        again = self.look_again and self.look_again()
        return self if again is None else again._replace(layout=self.layout)


def by_shape(views: Sequence[View], device: torch.device) -> Iterator[list[int]]:
    """The positions of some images, in groups of one shape whose maps a device can work on at once."""
    positions = defaultdict(list)
    for position, view in enumerate(views):
        positions[view.batch_shape].append(position)
    for shape, group in positions.items():
        step = images_per_chunk(None, device, _BYTES_PER_PIXEL * math.prod(shape))
        yield from (group[span] for span in spans(len(group), step))


class Pictures(NamedTuple):
    """Some pictures that are padded to one shape, with what their cells are made from.

    Attributes:
        pixels: ``(B, 3, H, W)`` uint8.
        extents: their own ``(B, 2)`` heights and widths.
        maps: their networks' maps by name, if the cut has read those.
        filters: their filters, if the cut has left them.
    """

    pixels: Tensor
    extents: Tensor
    maps: Mapping[str, Tensor]
    filters: Tensor | None = None

    def padding(self, grid: Sequence[int]) -> Tensor:
        """``(B, 1, *grid)`` booleans: the places of a grid over the pictures that lie on the padding."""
        height, width = self.pixels.shape[2:]
        scales = constant((grid[0] / height, grid[1] / width), self.extents, torch.float32)
        return is_padding((self.extents * scales).round(), grid)[:, None]


def stacked(views: Sequence[View], device: torch.device) -> Pictures:
    """The pictures of some images that have one `batch_shape`."""
    pixels = torch.stack([view.padded_pixels() for view in views])
    extents = np.array([view.extent for view in views])
    maps = [view.cells or {} for view in views]
    by_name = {name: upload(torch.stack([each[name] for each in maps]), device) for name in maps[0]}
    return Pictures(upload(pixels, device), upload(extents, device), by_name)


class Part(NamedTuple):
    """One of a patient's files, and how many instances it has."""

    name: str
    size: int
    view: View


class Batch(NamedTuple):
    """Some of the inputs: their positions, and a bag and a view for each.

    Attributes:
        filters: each image's, on the device, if the cut has read them. They are too large to keep in a view.
    """

    positions: list[int]
    bags: Bags
    views: list[View]
    filters: Sequence[Tensor] = ()

    def filters_of(self, rows: Sequence[int]) -> Tensor | None:
        """Those of some images of one shape, as a batch."""
        return torch.stack([self.filters[row] for row in rows]) if self.filters else None

    @property
    def layouts(self) -> list[Layout | None]:
        return [view.layout for view in self.views]

    @property
    def by_file(self) -> Bags:
        """The bags, with each patient's split into those of their files."""
        sizes = [part.size for view in self.views for part in view.parts]
        return self.bags.regroup(sizes) if sizes else self.bags
