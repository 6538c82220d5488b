"""What the Annotator says about one image."""

import io
from dataclasses import dataclass, field

import numpy as np
from PIL import Image

import torchmil
from torchmil.io.images import Picture
from torchmil.io.shards import Cut
from torchmil.segmentation.base import enlarge


@dataclass(eq=False)
class Annotation:
    """One image's terms, and where they are. In a notebook it shows as a picture.

    Attributes:
        name: the file's name, or the image's position.
        terms: the terms that reached their thresholds, most confident first.
        scores: every term's confidence, in the order of the Annotator's ``terms_``.
        region_scores: ``(regions, terms)`` in 0..1; higher means more likely that term.
        coords: ``(regions, 2)`` for a bag that came with coordinates.
    """

    name: str
    terms: list[str]
    scores: dict[str, float] = field(repr=False)
    region_scores: np.ndarray = field(repr=False)
    coords: np.ndarray | None = field(default=None, repr=False)
    _cut: Cut | None = field(default=None, repr=False)
    _source: Picture | None = field(default=None, repr=False)

    @property
    def regions(self) -> np.ndarray | None:
        """``(H, W)`` int64 at the size of the user's image, enlarged on each access. None for plain bags."""
        return None if self._cut is None else self._regions_at(*self._cut.size).astype(np.int64)

    def top_region(self, term: str) -> int:
        """The region that did most to earn a term."""
        if term not in self.scores:
            raise KeyError(f"{term!r} is not one of the model's terms")
        return int(self.region_scores[:, list(self.scores).index(term)].argmax())

    def _regions_at(self, height: int, width: int) -> np.ndarray:
        assert self._cut is not None
        return enlarge(self._cut.regions, height, width).numpy()

    def _picture(self, side: int) -> Image.Image:
        """The image with its longer side at ``side``; plain grey if only its regions were stored."""
        if self._cut is None:
            raise torchmil.InputError(f"{self.name} is a bag of features, so there is no picture to draw on")
        height, width = (max(1, round(length * side / max(self._cut.size))) for length in self._cut.size)
        if self._source is None:
            return Image.new("RGB", (width, height), "grey")
        return self._source.open().resize((width, height), Image.Resampling.BICUBIC)

    def _repr_png_(self) -> bytes | None:
        return None if self._cut is None else encode(torchmil.report.overlay(self, side=420), "PNG")


def encode(picture: Image.Image, kind: str, **options: object) -> bytes:
    """A picture as the bytes of a file."""
    buffer = io.BytesIO()
    picture.save(buffer, kind, **options)
    return buffer.getvalue()
