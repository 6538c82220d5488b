"""Decode and upload the next window of images while the device works on this one."""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from os import PathLike
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchmil.errors import InputError, OnError, reporting
from torchmil.io.images.reading import Picture
from torchmil.runtime import is_accelerator, on_device
from torchmil.runtime.ahead import read_ahead

_Loaded = tuple[Tensor, tuple[int, int], Picture]
Load = Callable[[Any], _Loaded]


class Window(NamedTuple):
    """Some images, decoded.

    Attributes:
        stacks: for each shape, the images' positions and their ``(n, 3, h, w)`` pixels on the device.
        originals: by position and in order, each image's own height and width, and its picture.
    """

    stacks: list[tuple[list[int], Tensor]]
    originals: dict[int, tuple[tuple[int, int], Picture]]


def prefetch(
    images: Any, windows: Iterable[Sequence[int]], load: Load, device: torch.device, on_error: OnError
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


def _begin(item: Any, position: int, load: Load, decoders: ThreadPoolExecutor) -> Future[_Loaded]:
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


def _stack(loads: dict[int, Future[_Loaded]], device: torch.device, stream: Any) -> Window:
    loaded = {position: load.result() for position, load in loads.items() if load.exception() is None}
    by_shape = defaultdict(list)
    for position, (pixels, _, _) in loaded.items():
        by_shape[pixels.shape].append(position)
    stacks = [
        (group, _to_device([loaded[i][0] for i in group], device, stream)) for group in by_shape.values()
    ]
    return Window(stacks, {position: (size, picture) for position, (_, size, picture) in loaded.items()})


def _to_device(images: list[Tensor], device: torch.device, stream: Any) -> Tensor:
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
