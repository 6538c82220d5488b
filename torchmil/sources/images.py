"""Images, whose instances are regions."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

from torchmil.errors import OnError
from torchmil.extraction import Batch
from torchmil.extraction.streaming import stream, window_size
from torchmil.runtime import spans
from torchmil.slides.tiling import Tiling
from torchmil.sources.base import Source
from torchmil.sources.slides import Slides


class Images(Source):
    """Paths, PIL images, arrays or tensors, in a sequence or a Dataset."""

    unit = "image"
    has_pixels = True
    has_regions = True

    def __init__(self, items: Any, names: list[str] | None = None, where: object = "the images") -> None:
        self.items = items
        self.where = where
        self.named = names is not None
        self.files = () if names is None else items
        self.names = [str(i) for i in range(len(items))] if names is None else names

    def tiled(self, tiling: Tiling | None) -> Source:
        return self if tiling is None else Slides(self, tiling)

    def read(self, positions: Sequence[int], on_error: OnError) -> Iterator[Batch]:
        windows = [positions[span] for span in spans(len(positions), window_size(self.extractor))]
        return chain.from_iterable(self.read_blocks(windows, on_error))

    def read_blocks(self, blocks: Iterable[Sequence[int]], on_error: OnError) -> Iterator[list[Batch]]:
        return stream(self.extractor, self.items, blocks, on_error)

    def digest(self, position: int) -> str:
        """A hash that changes when the image's file does."""
        try:
            with self.files[position].open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        except OSError:
            return "unreadable"  # decoding will name the cause

    def cost(self, position: int) -> int:
        """The time that extraction takes, beside the others. It is about the same for every image."""
        return 1
