"""Whole slides, whose instances are tiles or fields."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torchmil.errors import InputError, OnError, reporting
from torchmil.extraction import Batch
from torchmil.io.slides.opening import open_slide, slide_files
from torchmil.localization.mask_folder import is_own_export
from torchmil.localization.tissue_outlines import find_tissue_outlines, outlined_tissue
from torchmil.slides.slide import Slide
from torchmil.slides.tiling import Tiling
from torchmil.sources.base import Source

_BLOCK = 2**16
_BLOCKS = 128


class Slides(Source):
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
        return Batch([position], bag, [view])

    def open(self, position: int) -> Slide:
        """One slide, as the tiling says to read it."""
        path = self.items[position]
        if not isinstance(path, str | os.PathLike):
            raise InputError(
                f"input {position}: a tiling needs the paths of slides, got {type(path).__name__}"
            )
        slide = open_slide(path, self.tiling.slide_mpp, **self.tiling.opening)
        if file := self.tissue_file(position):
            slide.mend_tissue = partial(outlined_tissue, file, slide.geometry)
        return slide

    def tissue_file(self, position: int) -> Path | None:
        """The outlines that a user has drawn of one slide's tissue."""
        file = self._tissue_files[position] if self._tissue_files else None
        return None if file is None or is_own_export(file) else file

    def digest(self, position: int) -> str:
        """A hash that changes when the slide does, or anything that is said of its file."""
        tiling = self.tiling
        parts = [_sampled_digest(slide_files(Path(self.files[position]))), str(tiling.slide_mpp)]
        if tiling.scene is not None or tiling.plane is not None:
            parts.append(f"scene {tiling.scene} plane {tiling.plane}")
        if file := self.tissue_file(position):
            parts.append(_sampled_digest([file]))
        return " ".join(parts)

    def cost(self, position: int) -> int:
        """The time that extraction takes. It follows the file's size, since glass compresses to little."""
        parts = slide_files(Path(self.files[position]))
        return 1 + sum(part.stat().st_size for part in parts if part.is_file())


def _sampled_digest(files: list[Path]) -> str:
    """A hash of each file's length and of 8 MB spread over it, so that resuming reads little."""
    digest = hashlib.sha256()
    try:
        for path in files:
            length = path.stat().st_size
            digest.update(str(length).encode())
            with path.open("rb") as file:
                for start in [*range(0, length, max(_BLOCK, length // _BLOCKS)), max(0, length - _BLOCK)]:
                    file.seek(start)
                    digest.update(file.read(_BLOCK))
    except OSError:
        return "unreadable"  # opening it will name the cause
    return digest.hexdigest()
