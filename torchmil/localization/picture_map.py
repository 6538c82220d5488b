"""Where each term lies in an image, for everything that is drawn, exported or scored."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from torchmil.bags.layouts import RegionMap
from torchmil.errors import InputError
from torchmil.io.images.reading import Picture, load_image
from torchmil.localization.outlines import outlines

MOST_PIXELS = 2**24  # borders follow the picture up to this size, and are enlarged beyond it


class PictureMap(ABC):
    """An image's maps and its mask, which are worked out only when asked for.

    Args:
        layout, region_scores: the regions, and their ``(regions, terms)`` scores.
        earned: the columns of the image's terms.
        picture: the image at the working size, if it is at hand.
        original: the image's file or array, for borders at its own resolution.
    """

    tissue_mm2 = None  # an image has no known scale

    def __init__(
        self,
        layout: RegionMap,
        region_scores: np.ndarray,
        earned: list[int],
        picture: Picture | None = None,
        original: Any = None,
    ) -> None:
        self.layout = layout
        self.region_scores = region_scores
        self.earned = earned
        self.picture = picture
        self.original = original

    def __getstate__(self) -> dict[str, Any]:
        """An original that is an array may be large, and stays behind."""
        return vars(self) | {"original": self.original if isinstance(self.original, Path) else None}

    @abstractmethod
    def term_map(self, column: int, height: int, width: int) -> np.ndarray:
        """``(height, width)`` float32 in 0..1."""

    @abstractmethod
    def mask(self, height: int, width: int) -> np.ndarray:
        """``(height, width)`` int16: a term's column, or -1 for none."""

    def _sharpest(self, working: Tensor, height: int, width: int) -> Tensor:
        """The working copy's pixels, or the original's if that size needs them and they are unchanged."""
        if self.original is not None and working.shape[1] < min(height, self.layout.size[0]):
            with suppress(InputError):
                pixels, size = load_image(self.original, max(height, width))
                if tuple(size) == tuple(self.layout.size):
                    return pixels
        return working

    def _guide(self, working: Tensor, height: int, width: int) -> Tensor:
        """The picture as ``(1, 3, height, width)`` in 0..1."""
        pixels = self._sharpest(working, height, width)[None].float()
        if pixels.shape[2:] != (height, width):
            pixels = F.interpolate(pixels, (height, width), mode="bilinear", antialias=True)
        return pixels / 255

    @property
    def picture_shape(self) -> tuple[int, int]:
        return self.layout.size

    @property
    def area(self) -> float:
        """The number of pixels."""
        return math.prod(self.layout.size)

    @cached_property
    def full_mask(self) -> np.ndarray:
        return self.mask(*self.picture_shape)

    def shares(self) -> np.ndarray:
        """Each term's share of the image."""
        counts = np.bincount(self.full_mask.ravel() + 1, minlength=self.region_scores.shape[1] + 1)
        return counts[1:] / self.area

    def outlines(self, terms: Sequence[str]) -> dict[str, Any]:
        return outlines(self.full_mask, terms)

    def covered_by(self, regions: Sequence[int], values: np.ndarray) -> list[np.ndarray]:
        """Of a picture's ``(h, w)`` values, those that lie in each of some regions."""
        ids = self.layout.at(*values.shape)
        return [values[ids == region] for region in regions]

    def canvas(self, side: int | None) -> tuple[Image.Image, np.ndarray]:
        """The image with its longer side at ``side``, and its regions at that size, to draw on.

        The image is plain grey if only its regions were stored. Without a side, it has its own size.
        """
        scale = 1 if side is None else side / max(self.layout.size)
        height, width = (max(1, round(length * scale)) for length in self.layout.size)
        picture = Image.new("RGB", (1, 1), "grey")
        if self.picture is not None:
            pixels = self._sharpest(self.picture.pixels(), height, width)
            picture = Image.fromarray(pixels.permute(1, 2, 0).numpy())
        return picture.resize((width, height), Image.Resampling.BICUBIC), self.layout.at(height, width)
