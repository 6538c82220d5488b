"""Any number of images through an extractor, in flat memory."""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import chain, islice, tee
from os import PathLike
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchmil.core.bags import Bags
from torchmil.core.devices import is_accelerator, on_device
from torchmil.core.errors import InputError, OnError, reporting, reraise
from torchmil.core.layouts import RegionMap
from torchmil.core.memory import read_ahead, shrinking, spans
from torchmil.extraction.extractor import Batch, Extractor, View
from torchmil.extraction.features.backbones import early_maps
from torchmil.io.images.reading import ImageLike, ImageSequence, Picture, load_with_picture

# Decode and upload the next window of images while the device works on this one.

_Loaded = tuple[Tensor, tuple[int, int], Picture]
Load = Callable[[ImageLike], _Loaded]


class Window(NamedTuple):
    """Some images, decoded.

    Attributes:
        stacks: for each shape, the images' positions and their ``(n, 3, h, w)`` pixels on the device.
        originals: by position and in order, each image's own height and width, and its picture.
    """

    stacks: list[tuple[list[int], Tensor]]
    originals: dict[int, tuple[tuple[int, int], Picture]]


def prefetch(
    images: ImageSequence,
    windows: Iterable[Sequence[int]],
    load: Load,
    device: torch.device,
    on_error: OnError,
) -> Generator[Window, None, None]:
    """One `Window` for each list of positions, without the images that ``on_error`` is told of."""
    threads = torch.get_num_threads()
    # On a CPU, decoding is about a sixth of the work. Beyond 12 threads they only wait for Python's lock.
    decoders = ThreadPoolExecutor(-(-threads // 4) if device.type == "cpu" else min(12, max(4, threads)))
    stream = torch.Stream(device) if is_accelerator(device) else None
    loads = ({i: _begin(images[i], i, load, decoders) for i in window} for window in windows)
    stacked = read_ahead(lambda begun: (begun, _stack(begun, device, stream)), loads, depth=1)
    try:
        for begun, window in stacked:
            for position, future in begun.items():
                with reporting(position, on_error):
                    future.result()
            yield window
            if stream is not None:  # or its next upload could reuse memory that is still being read
                stream.wait_stream(torch.accelerator.current_stream(device))
    finally:
        decoders.shutdown(cancel_futures=True)
        stacked.close()


def _begin(item: ImageLike, position: int, load: Load, decoders: ThreadPoolExecutor) -> Future[_Loaded]:
    """Decode a file on a thread. Other images are decoded here, since they may not be thread-safe."""
    image = item[0] if isinstance(item, tuple) and item else item  # it may be (image, label)
    if isinstance(image, str | PathLike):
        return decoders.submit(load, image)
    future: Future[_Loaded] = Future()
    try:
        future.set_result(load(image))
    except InputError as error:
        future.set_exception(InputError(f"image {position}: {error}"))
    return future


def _stack(loads: dict[int, Future[_Loaded]], device: torch.device, stream: torch.Stream | None) -> Window:
    loaded = {position: load.result() for position, load in loads.items() if load.exception() is None}
    by_shape = defaultdict(list)
    for position, (pixels, _, _) in loaded.items():
        by_shape[pixels.shape].append(position)
    stacks = [
        (group, _to_device([loaded[i][0] for i in group], device, stream)) for group in by_shape.values()
    ]
    return Window(stacks, {position: (size, picture) for position, (_, size, picture) in loaded.items()})


def _to_device(images: list[Tensor], device: torch.device, stream: torch.Stream | None) -> Tensor:
    """Stack and upload images. NumPy copies them, since torch would start more threads from this one."""
    arrays = [image.numpy() for image in images]
    if stream is None:
        return torch.from_numpy(np.stack(arrays)).to(device)
    with on_device(device), stream:
        pinned = torch.empty(
            (len(arrays), *arrays[0].shape), dtype=torch.uint8, device="cpu", pin_memory=True
        )
        np.stack(arrays, out=pinned.numpy())
        uploaded = pinned.to(device, non_blocking=True)
    stream.synchronize()  # only this thread waits
    return uploaded


def window_size(extractor: Extractor) -> int:
    """How many images to decode at a time: enough that those of one shape fill batches."""
    return max(32, 2 * (extractor.batch_size or 1))


def stream(
    extractor: Extractor, images: ImageSequence, blocks: Iterable[Sequence[int]], on_error: OnError = reraise
) -> Iterator[list[Batch]]:
    """The batches of each block of positions. Decoding runs ahead, from one block into the next."""
    step = window_size(extractor)
    ahead, behind = tee([block[span] for span in spans(len(block), step)] for block in blocks)
    load = partial(
        load_with_picture, size=extractor.size, scale=extractor.scale, adapts_shapes=extractor.adapts_shapes
    )
    windows = prefetch(images, chain.from_iterable(ahead), load, extractor.device, on_error)
    with closing(windows):
        for block in behind:
            yield [
                _extract(extractor, window, images) for window in islice(windows, len(block)) if window.stacks
            ]


def _extract(extractor: Extractor, window: Window, images: ImageSequence) -> Batch:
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


def _original(images: ImageSequence, position: int) -> ImageLike | None:
    """The image to read again at full size. None for a Dataset, which might give another next time."""
    if isinstance(images, list | tuple) and not isinstance(images[position], tuple):
        return images[position]
    return None
