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
from torchmil.core.devices import is_accelerator, on_device, upload
from torchmil.core.errors import InputError, OnError, reporting, reraise
from torchmil.core.layouts import RegionMap
from torchmil.core.memory import read_ahead, shrinking, spans
from torchmil.core.padding import padded_array
from torchmil.extraction.extractor import Extractor
from torchmil.extraction.features.backbones import early_maps
from torchmil.extraction.views import Batch, View
from torchmil.io.images.reading import ImageLike, ImageSequence, Picture, load_with_picture
from torchmil.kernels.regions import without_gaps

# Decode and upload the next window of images while the device works on this one.

_Loaded = tuple[Tensor, tuple[int, int], Picture]
Load = Callable[[ImageLike], _Loaded]
Frame = Callable[[Sequence[int]], tuple[int, int]]


class Stack(NamedTuple):
    """Some images that are padded to one shape.

    Attributes:
        pixels: ``(n, 3, H, W)`` on the device.
        extents: their own ``(n, 2)`` heights and widths at the working size.
    """

    positions: list[int]
    pixels: Tensor
    extents: np.ndarray

    def split(self, most: int) -> Iterator["Stack"]:
        """Into the fewest even parts that have at most that many images."""
        count = -(-len(self.positions) // most)
        for rows in np.array_split(np.arange(len(self.positions)), count):
            span = slice(rows[0], rows[-1] + 1)
            yield Stack(self.positions[span], self.pixels[span], self.extents[span])


class Window(NamedTuple):
    """Some images, decoded.

    Attributes:
        originals: by position and in order, each image's own height and width, and its picture.
    """

    stacks: list[Stack]
    originals: dict[int, tuple[tuple[int, int], Picture]]


def prefetch(
    images: ImageSequence,
    windows: Iterable[Sequence[int]],
    load: Load,
    frame: Frame,
    device: torch.device,
    on_error: OnError,
) -> Generator[Window, None, None]:
    """One `Window` for each list of positions, without the images that ``on_error`` is told of."""
    threads = torch.get_num_threads()
    # On a CPU, decoding is about a sixth of the work. Beyond 12 threads they only wait for Python's lock.
    decoders = ThreadPoolExecutor(-(-threads // 4) if device.type == "cpu" else min(12, max(4, threads)))
    stream = torch.Stream(device) if is_accelerator(device) else None
    loads = ({i: _begin(images[i], i, load, decoders) for i in window} for window in windows)
    stacked = read_ahead(lambda begun: (begun, _stack(begun, frame, device, stream)), loads, depth=1)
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


def _stack(
    loads: dict[int, Future[_Loaded]], frame: Frame, device: torch.device, stream: torch.Stream | None
) -> Window:
    loaded = {position: load.result() for position, load in loads.items() if load.exception() is None}
    by_shape = defaultdict(list)
    for position, (pixels, _, _) in loaded.items():
        by_shape[frame(pixels.shape[1:])].append(position)
    stacks = []
    for shape, group in by_shape.items():
        images = [loaded[i][0].numpy() for i in group]
        extents = np.array([image.shape[1:] for image in images])
        stacks.append(Stack(group, _to_device(images, shape, device, stream), extents))
    return Window(stacks, {position: (size, picture) for position, (_, size, picture) in loaded.items()})


def _to_device(
    images: list[np.ndarray], shape: tuple[int, int], device: torch.device, stream: torch.Stream | None
) -> Tensor:
    """Pad, stack and upload images. NumPy copies them, since torch would start more threads from this one."""
    arrays = [padded_array(image, shape) for image in images]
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
    windows = prefetch(images, chain.from_iterable(ahead), load, extractor.frame, extractor.device, on_error)
    with closing(windows):
        for block in behind:
            yield [
                _extract(extractor, window, images) for window in islice(windows, len(block)) if window.stacks
            ]


def _extract(extractor: Extractor, window: Window, images: ImageSequence) -> Batch:
    """A window's images, in their order."""

    def attempt(batch_size: int) -> list[Batch]:
        stacks = (part for stack in window.stacks for part in stack.split(batch_size))
        return [_extract_stack(extractor, stack, window, images) for stack in stacks]

    batches, extractor.batch_size = shrinking(attempt, extractor.batch_size or 1)
    stacked = [position for batch in batches for position in batch.positions]
    row_of = {position: row for row, position in enumerate(stacked)}
    order = [row_of[position] for position in window.originals]
    views = [view for batch in batches for view in batch.views]
    filters = [each for batch in batches for each in batch.filters]
    return Batch(
        list(window.originals),
        Bags.cat([batch.bags for batch in batches])[order],
        [views[row] for row in order],
        [filters[row] for row in order] if filters else (),
    )


def _extract_stack(extractor: Extractor, stack: Stack, window: Window, images: ImageSequence) -> Batch:
    positions, pixels, extents = stack
    frame = pixels.shape[2], pixels.shape[3]
    of_padded = upload(extents, pixels.device) if (extents != frame).any() else None
    with early_maps(extractor.features, *frame) as early:
        bags, regions, maps, filters = extractor.with_maps(pixels, of_padded)
    if maps:
        maps = {name: each.to("cpu", torch.bfloat16) for name, each in (maps | early).items()}
    most = bags.host_sizes.max() if of_padded is None else extractor.segmenter.regions
    regions = regions.to(torch.uint8 if most <= 256 else torch.int32).cpu()
    views = []
    for i, (position, (height, width)) in enumerate(zip(positions, extents)):
        ids = regions[i, :height, :width].contiguous()
        if (highest := int(ids.max())) >= bags.host_sizes[i]:  # some region lay in the padding alone
            ids = without_gaps(ids[None], highest + 1)[0]
        size, picture = window.originals[position]
        original = _original(images, position) if size != tuple(ids.shape) else None
        own_maps = {name: each[i].clone() for name, each in maps.items()}
        views.append(View(RegionMap(ids, size), picture, original, own_maps or None, frame=frame))
    return Batch(positions, bags, views, () if filters is None else filters.unbind())


def _original(images: ImageSequence, position: int) -> ImageLike | None:
    """The image to read again at full size. None for a Dataset, which might give another next time."""
    if isinstance(images, list | tuple) and not isinstance(images[position], tuple):
        return images[position]
    return None
