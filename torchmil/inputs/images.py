"""Images and slides, which become bags on the way."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

from torchmil.errors import InputError, OnError
from torchmil.extraction import Batch, Extractor
from torchmil.extraction.streaming import stream, window_size
from torchmil.extraction.tiles import TileExtractor, stream_slides
from torchmil.inputs.base import Inputs
from torchmil.runtime import spans


class Images(Inputs):
    """Paths, PIL images, arrays or tensors, in a sequence or a Dataset."""

    has_pixels = has_regions = True

    def __init__(self, items: Any, names: list[str] | None = None, where: object = "the images") -> None:
        self.items, self.where = items, where
        self.named, self.files = names is not None, () if names is None else items
        self.names = [str(i) for i in range(len(items))] if names is None else names

    def batches(
        self, extractor: Extractor | None, positions: Sequence[int], on_error: OnError | None
    ) -> Iterator[Batch]:
        if isinstance(extractor, TileExtractor):
            return stream_slides(extractor, self.items, positions, on_error)
        windows = [
            positions[span] for span in spans(len(positions), window_size(extractor) if extractor else 1)
        ]
        return chain.from_iterable(self.blocks(extractor, windows, on_error))

    def blocks(
        self, extractor: Extractor | None, blocks: Iterable[Sequence[int]], on_error: OnError | None
    ) -> Iterator[list[Batch]]:
        if extractor is None:
            raise InputError("this model was fitted on bags of features, so it cannot read images")
        if isinstance(extractor, TileExtractor):
            return super().blocks(extractor, blocks, on_error)
        return stream(extractor, self.items, blocks, on_error)
