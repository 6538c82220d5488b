"""Images, whose instances are regions."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

from torchmil.core.errors import OnError
from torchmil.core.memory import spans
from torchmil.extraction.streaming import stream, window_size
from torchmil.extraction.views import Batch
from torchmil.inputs.base import Inputs, digest_of
from torchmil.inputs.slides import Slides
from torchmil.io.images.pixels import PixelScale
from torchmil.io.images.reading import ImageSequence, has_deep_pixels, load_image, read_header, read_peak
from torchmil.io.slides.tiling import Tiling


class Images(Inputs):
    """Paths, PIL images, arrays or tensors, in a sequence or a Dataset.

    Named pictures that have no file of their own come from the one file that ``where`` is the path of.
    """

    unit = "image"
    has_pixels = True
    has_regions = True

    def __init__(
        self, items: ImageSequence, names: list[str] | None = None, where: object = "the images"
    ) -> None:
        self.items = items
        self.where = where
        self.named = names is not None
        named_items = (items[i] for i in range(len(names or ())))
        self.files = [
            Path(item if isinstance(item, str | os.PathLike) else str(where)) for item in named_items
        ]
        self.names = [str(i) for i in range(len(items))] if names is None else names

    def tiled(self, tiling: Tiling | None) -> Inputs:
        return self if tiling is None else Slides(self, tiling)

    def pixel_scale(self, positions: Sequence[int], size: int) -> PixelScale:
        peaks: list[int] = []
        scales = []
        for position in positions:
            item = self.items[position]
            image = item[0] if isinstance(item, tuple) and item else item  # it may be (image, label)
            if isinstance(image, str | os.PathLike):
                mpp, side, is_deep = read_header(image)
                scales.append(mpp and mpp * max(1, side / size))
            else:
                is_deep = has_deep_pixels(image)
                if not (is_deep or peaks or isinstance(self.items, list | tuple)):
                    break  # each image of a Dataset may be costly, and they are of one kind
            if is_deep:
                peaks.append(read_peak(image, size) or 0)
        return PixelScale.of(peaks, scales)

    def read(self, positions: Sequence[int], on_error: OnError) -> Iterator[Batch]:
        windows = [positions[span] for span in spans(len(positions), window_size(self.extractor))]
        return chain.from_iterable(self.read_blocks(windows, on_error))

    def read_blocks(self, blocks: Iterable[Sequence[int]], on_error: OnError) -> Iterator[list[Batch]]:
        return stream(self.extractor, self.items, blocks, on_error)

    def digest(self, position: int) -> str:
        """A hash that changes when the image does."""
        item = self.items[position]
        if isinstance(item, str | os.PathLike):
            return digest_of([Path(item)])
        return hashlib.sha256(load_image(item, None)[0].numpy().tobytes()).hexdigest()

    def cost(self, position: int) -> int:
        """The time that extraction takes, beside the others. It is about the same for every image."""
        return 1
