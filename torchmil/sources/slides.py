"""Whole slides, whose instances are tiles or fields."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from torchmil.errors import InputError, OnError, reporting
from torchmil.extraction import Batch
from torchmil.io.slides.opening import open_slide, slide_digest, slide_files
from torchmil.slides.tiling import Tiling
from torchmil.sources.base import Source


class Slides(Source):
    """The files of some `Images`, read tile by tile.

    The extractor is a `TileExtractor`, or a `Sweep` for a model that was fitted on images.
    """

    unit = "slide"
    has_pixels = True
    most_per_block = 1

    def __init__(self, images: Any, tiling: Tiling) -> None:
        if not isinstance(tiling, Tiling):
            raise InputError(f"tiling must be a Tiling, such as Tiling(mpp=0.5), got {tiling!r}")
        self.items = images.items
        self.files = images.files
        self.names = images.names
        self.named = images.named
        self.where = images.where
        self.tiling = tiling

    def read(self, positions: Sequence[int], on_error: OnError) -> Iterator[Batch]:
        for position in positions:
            with reporting(position, on_error):
                yield self._extract(position)

    def _extract(self, position: int) -> Batch:
        path = self.items[position]
        if not isinstance(path, str | os.PathLike):
            raise InputError(
                f"input {position}: a tiling needs the paths of slides, got {type(path).__name__}"
            )
        with open_slide(path, self.tiling.slide_mpp) as slide:
            bag, view = self.extractor.extract_slide(slide, self.tiling, self.progress)
        return Batch([position], bag, [view])

    def digest(self, position: int) -> str:
        """A hash that changes when the slide does, or the resolution that it is said to have."""
        return f"{slide_digest(Path(self.files[position]))} {self.tiling.slide_mpp}"

    def cost(self, position: int) -> int:
        """The time that extraction takes. It follows the file's size, since glass compresses to little."""
        parts = slide_files(Path(self.files[position]))
        return 1 + sum(part.stat().st_size for part in parts if part.is_file())
