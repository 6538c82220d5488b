"""Any number of images through an extractor, in flat memory."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import chain, islice, tee
from typing import Any

import torch
from torch import Tensor

from torchmil.bags import Bags
from torchmil.bags.layouts import RegionMap
from torchmil.errors import OnError, reraise
from torchmil.extraction.batches import Batch, View
from torchmil.extraction.pipeline import Extractor
from torchmil.extraction.prefetch import Window, prefetch
from torchmil.features.early_maps import early_maps
from torchmil.io.images.reading import load_with_picture
from torchmil.runtime import shrinking, spans


def window_size(extractor: Extractor) -> int:
    """How many images to decode at a time: enough that those of one shape fill batches."""
    return max(32, 2 * (extractor.batch_size or 1))


def stream(
    extractor: Extractor, images: Any, blocks: Iterable[Sequence[int]], on_error: OnError = reraise
) -> Iterator[list[Batch]]:
    """The batches of each block of positions. Decoding runs ahead, from one block into the next."""
    step = window_size(extractor)
    ahead, behind = tee([block[span] for span in spans(len(block), step)] for block in blocks)
    load = partial(
        load_with_picture, size=extractor.size, scale=extractor.scale, keeps_oblongs=extractor.keeps_oblongs
    )
    windows = prefetch(images, chain.from_iterable(ahead), load, extractor.device, on_error)
    with closing(windows):
        for block in behind:
            yield [
                _extract(extractor, window, images) for window in islice(windows, len(block)) if window.stacks
            ]


def _extract(extractor: Extractor, window: Window, images: Any) -> Batch:
    def attempt(batch_size: int) -> tuple[Bags, list[Tensor], list[dict[str, Tensor]]]:
        parts = []
        regions = list[Tensor]()
        cells = []
        for _, pixels in window.stacks:
            for batch in pixels.tensor_split(-(-len(pixels) // batch_size)):
                with early_maps(extractor.features, *batch.shape[2:]) as early:
                    bags, cut, maps = extractor.with_maps(batch)
                if maps:
                    maps = {name: each.to("cpu", torch.bfloat16) for name, each in (maps | early).items()}
                cells += [{name: each[i].clone() for name, each in maps.items()} for i in range(len(batch))]
                parts.append(bags)
                regions += cut.to(torch.uint8 if bags.host_sizes.max() <= 256 else torch.int32).cpu()
        return Bags.cat(parts), regions, cells

    (bags, regions, cells), extractor.batch_size = shrinking(attempt, extractor.batch_size or 1)
    stacked = chain.from_iterable(positions for positions, _ in window.stacks)
    row_of = {position: row for row, position in enumerate(stacked)}
    views = [
        View(
            RegionMap(regions[row_of[position]], size),
            picture,
            _original(images, position) if size != tuple(regions[row_of[position]].shape) else None,
            cells[row_of[position]] if extractor.shares_networks else None,
        )
        for position, (size, picture) in window.originals.items()
    ]
    return Batch(list(window.originals), bags[[row_of[position] for position in window.originals]], views)


def _original(images: Any, position: int) -> Any:
    """The image to read again at full size. None for a Dataset, which might give another next time."""
    if isinstance(images, list | tuple) and not isinstance(images[position], tuple):
        return images[position]
    return None
