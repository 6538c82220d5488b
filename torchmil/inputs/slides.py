"""Whole slides, whose instances are tiles or fields."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torchmil.core.errors import InputError, OnError, reporting
from torchmil.extraction.views import Batch
from torchmil.inputs.base import Inputs, digest_of
from torchmil.io.files import is_own_export
from torchmil.io.images.pixels import PixelScale
from torchmil.io.images.reading import read_header
from torchmil.io.outlines.folders import find_tissue_outlines, outlined_tissue
from torchmil.io.slides.opening import open_slide, slide_files
from torchmil.io.slides.slide import Slide
from torchmil.io.slides.tiling import Tiling


class Slides(Inputs):
    """The files of some `Images`, read tile by tile.

    The extractor is a `TileExtractor`, or a `Sweep` for a model that was fitted on images.
    """

    unit = "slide"
    has_pixels = True
    most_per_block = 1
    _tissue_files: Sequence[Path | None] = ()

    def __init__(self, images: Any, tiling: Tiling) -> None:
        if not isinstance(tiling, Tiling):
            raise InputError(f"tiling must be a Tiling, such as Tiling(mpp=0.5), got {tiling!r}")
        self.items = images.items
        self.files = images.files
        self.names = images.names
        self.named = images.named
        self.where = images.where
        self.tiling = replace(tiling, tissue=None)
        if tiling.tissue is not None:
            self._tissue_files = find_tissue_outlines(Path(tiling.tissue), self.names)

    def read(self, positions: Sequence[int], on_error: OnError) -> Iterator[Batch]:
        for position in positions:
            with reporting(position, on_error):
                yield self._extract(position)

    def _extract(self, position: int) -> Batch:
        with self.open(position) as slide:
            bag, view = self.extractor.extract_slide(slide, self.tiling, self.progress)
        if slide.peak is not None:  # so that it is read on the same scale again
            opening = view.layout.opening | {"bits": self.extractor.scale.bits}
            view = view._replace(layout=replace(view.layout, opening=opening))
        return Batch([position], bag, [view])

    def pixel_scale(self, positions: Sequence[int], size: int) -> PixelScale:
        peaks = []
        for position in positions:
            if isinstance(self.items[position], str | os.PathLike) and read_header(self.items[position])[2]:
                with suppress(InputError), self.open(position) as slide:
                    peaks.append(slide.peak or 0)
        return PixelScale.of(peaks, [])

    def open(self, position: int) -> Slide:
        """One slide, as the tiling says to read it."""
        path = self.items[position]
        if not isinstance(path, str | os.PathLike):
            raise InputError(
                f"input {position}: a tiling needs the paths of slides, got {type(path).__name__}"
            )
        bits = None if self.extractor is None else self.extractor.scale.bits
        slide = open_slide(path, self.tiling.slide_mpp, **self.tiling.opening, bits=bits)
        if file := self.tissue_file(position):
            slide.mend_tissue = partial(outlined_tissue, file, slide.geometry, self.tiling.plane or 0)
        return slide

    def tissue_file(self, position: int) -> Path | None:
        """The outlines that a user has drawn of one slide's tissue."""
        file = self._tissue_files[position] if self._tissue_files else None
        return None if file is None or is_own_export(file) else file

    def digest(self, position: int) -> str:
        """A hash that changes when the slide does, or anything that is said of its file."""
        tiling = self.tiling
        parts = [digest_of(slide_files(Path(self.files[position]))), str(tiling.slide_mpp)]
        if tiling.scene is not None or tiling.plane is not None:
            parts.append(f"scene {tiling.scene} plane {tiling.plane}")
        if file := self.tissue_file(position):
            parts.append(digest_of([file]))
        return " ".join(parts)

    def cost(self, position: int) -> int:
        """The time that extraction takes. It follows the file's size, since glass compresses to little."""
        parts = slide_files(Path(self.files[position]))
        return 1 + sum(part.stat().st_size for part in parts if part.is_file())
