"""Any number of images through an extractor, in flat memory."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import chain, islice, tee
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchmil.bags import Bags
from torchmil.bags.layouts import Layout, RegionMap
from torchmil.errors import OnError
from torchmil.extraction.pipeline import Extractor
from torchmil.extraction.prefetch import Window, prefetch
from torchmil.io.images.reading import Picture
from torchmil.runtime import shrinking, spans


class Batch(NamedTuple):
    """Some of the inputs as bags, with where their instances lie and their pictures, if they have any."""

    positions: list[int]
    bags: Bags
    layouts: Sequence[Layout | None] = ()
    pictures: Sequence[Picture] = ()
    cells: Sequence[dict[str, Tensor]] = ()  # each image's feature maps, where the cut shared them


def window_size(extractor: Extractor) -> int:
    """How many images to decode at a time: enough that those of one shape fill batches."""
    return max(32, 2 * (extractor.batch_size or 1))


def stream(
    extractor: Extractor, images: Any, blocks: Iterable[Sequence[int]], on_error: OnError | None = None
) -> Iterator[list[Batch]]:
    """The batches of each block of positions. Decoding runs ahead, from one block into the next."""
    step = window_size(extractor)
    ahead, behind = tee([block[span] for span in spans(len(block), step)] for block in blocks)
    with closing(
        prefetch(images, chain.from_iterable(ahead), extractor.size, extractor.device, on_error)
    ) as windows:
        for block in behind:
            yield [_extract(extractor, window) for window in islice(windows, len(block)) if window.stacks]


def _extract(extractor: Extractor, window: Window) -> Batch:
    def attempt(batch_size: int) -> tuple[Bags, list[Tensor], list[dict[str, Tensor]]]:
        parts, regions, cells = [], list[Tensor](), []
        for _, pixels in window.stacks:
            for batch in pixels.tensor_split(-(-len(pixels) // batch_size)):
                bags, cut, maps = extractor.with_maps(batch)
                maps = {name: each.to("cpu", torch.bfloat16) for name, each in maps.items()}
                cells += [{name: each[i].clone() for name, each in maps.items()} for i in range(len(batch))]
                parts.append(bags)
                regions += cut.to(torch.uint8 if bags.host_sizes.max() <= 256 else torch.int32).cpu()
        return Bags.cat(parts), regions, cells

    (bags, regions, cells), extractor.batch_size = shrinking(attempt, extractor.batch_size or 1)
    place = {
        position: i for i, position in enumerate(chain.from_iterable(group for group, _ in window.stacks))
    }
    return Batch(
        list(window.originals),
        bags[np.array([place[position] for position in window.originals])],
        [RegionMap(regions[place[position]], size) for position, (size, _) in window.originals.items()],
        [picture for _, picture in window.originals.values()],
        [cells[place[position]] for position in window.originals] if extractor.shares_networks else (),
    )
