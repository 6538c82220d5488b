"""Where each term lies in an image, for everything that is drawn, exported or scored."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from torchmil.bags.layouts import RegionMap, enlarge
from torchmil.errors import InputError
from torchmil.features.glass import glass
from torchmil.io.images.reading import Picture, load_image
from torchmil.localization.labelling import best_terms
from torchmil.localization.outlines import outlines
from torchmil.localization.voting import Vote, weigh_by_colour, without_halo
from torchmil.runtime import full_precision, spans
from torchmil.segmentation.base import bounded_size

_MOST_PIXELS = 2**24  # borders follow the picture up to this size, and are enlarged beyond it
_COARSE_PIXELS = 2**14  # the guided filter's coefficients are found at about this size
_OUTSCORED = 0.3  # with a backbone, a pixel gets no term below this share of its best among all terms
_OF_TOP_REGION = 0.5  # without a vote, a region needs this share of a term's best score to have any term


class Localizer:
    """Turns an image's region scores into maps and a mask, only when asked.

    A pixel gets the best of the image's terms there. It gets none if it is bare glass, if it lies in a
    region unlike any in training, or if by a backbone a term that the image lacks fits it far better.

    Args:
        layout, region_scores: the regions, and their ``(regions, terms)`` scores.
        earned: the columns of the image's terms.
        picture: the image at the working size. Without it, borders are those of the regions.
        original: the image's file or array, for borders at its own resolution.
        vote: if given, it scores superpixels, which then stand in for the regions.
        glass_counts: whether bare glass may have a term.
    """

    tissue_mm2 = None  # an image has no known scale

    def __init__(
        self,
        layout: RegionMap,
        region_scores: np.ndarray,
        earned: list[int],
        picture: Picture | None = None,
        original: Any = None,
        vote: Vote | None = None,
        glass_counts: bool = False,
    ) -> None:
        self.layout = layout
        self.region_scores = region_scores
        self.earned = earned
        self.picture = picture
        self.original = original
        self.vote = vote
        self.glass_counts = glass_counts

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the vote's scores, without the networks that made them."""
        kept = self.original if isinstance(self.original, Path) else None
        return vars(self) | {"_pieces": self._pieces, "vote": None, "original": kept}

    @cached_property
    def _pieces(self) -> tuple[Tensor, Tensor]:
        """A map of pieces, and their scores, with a last column for having any of the image's terms."""
        if self.vote is not None and self.picture is not None:
            ids, scores, colour = self.vote(
                load_image(self.picture.open(), None)[0], self.region_scores.shape[1]
            )
            ours = scores[:, self.earned]
            any_term = scores[:, -1:]
            fits = (ours >= _OUTSCORED * bool(self.vote.cells) * scores[:, :-1].amax(1, keepdim=True)).any(1)
            rivals = torch.cat([F.normalize(ours, p=1) * any_term, 1 - any_term], 1)
            beliefs = weigh_by_colour(rivals, colour)
            scores[:, self.earned] = beliefs[:, :-1] * ours.sum(1, keepdim=True) / any_term.clamp_min(1e-6)
            scores[:, -1] = without_halo(1 - beliefs[:, -1], colour) * fits
            return ids, scores
        scores = torch.tensor(self.region_scores, dtype=torch.float32, device="cpu")
        ours = scores[:, self.earned]
        any_term = ((ours >= _OF_TOP_REGION * ours.amax(0)) & (ours > 0)).any(1, keepdim=True)
        return self.layout.ids.long(), torch.cat([scores, any_term], 1)

    def sharpest(self, height: int, width: int) -> Image.Image | None:
        """The working copy of the image, or the original if that size needs it and it is unchanged."""
        picture = None if self.picture is None else self.picture.open()
        if picture and self.original is not None and picture.height < min(height, self.layout.size[0]):
            with suppress(InputError):
                pixels, size = load_image(self.original, max(height, width))
                if tuple(size) == tuple(self.layout.size):
                    return Image.fromarray(pixels.permute(1, 2, 0).numpy())
        return picture

    def _guide(self, height: int, width: int) -> Tensor | None:
        """``(1, 3, height, width)`` in 0..1."""
        if (picture := self.sharpest(height, width)) is None:
            return None
        pixels = load_image(picture, None)[0]
        if pixels.shape[1:] == (height, width):
            return pixels[None].float() / 255
        return F.interpolate(pixels[None].float(), (height, width), mode="bilinear", antialias=True) / 255

    def _maps(self, columns: list[int], height: int, width: int) -> Iterator[Tensor]:
        """Each column's ``(height, width)`` map. He et al.'s guided filter moves its borders to the edges."""
        ids, scores = self._pieces
        guide = self._guide(height, width)
        ids = enlarge(ids, height, width)
        tissue = 1 if guide is None or self.glass_counts else ~_without_specks(glass(guide))[0]
        for span in spans(len(columns), _MOST_PIXELS // (3 * height * width)):
            maps = scores[:, columns[span]].T[:, ids]
            yield from maps if guide is None else _guided(guide, maps[None])[0] * tissue

    @full_precision
    def term_map(self, column: int, height: int, width: int) -> np.ndarray:
        """``(height, width)`` float32 in 0..1."""
        (found,) = self._maps([column], *bounded_size(height, width, _MOST_PIXELS))
        return enlarge(found, height, width).numpy()

    @full_precision
    def mask(self, height: int, width: int) -> np.ndarray:
        """``(height, width)`` int16: a term's column, or -1 for none."""
        if not self.earned:
            return np.full((height, width), -1, dtype=np.int16)
        maps = self._maps([-1, *self.earned], *bounded_size(height, width, _MOST_PIXELS))
        floor = np.where(next(maps).numpy() >= 0.5, np.float32(-1), np.float32("inf"))
        labels = best_terms(zip(self.earned, map(Tensor.numpy, maps)), floor)
        return enlarge(torch.from_numpy(labels), height, width).numpy()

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
        picture = self.sharpest(height, width) or Image.new("RGB", (1, 1), "grey")
        return picture.resize((width, height), Image.Resampling.BICUBIC), self.layout.at(height, width)


def _guided(guide: Tensor, maps: Tensor) -> Tensor:
    from kornia.filters import guided_blur

    height, width = guide.shape[2:]
    step = max(1, round(math.sqrt(height * width / _COARSE_PIXELS)))
    guide, maps = (F.pad(x, (0, -width % step, 0, -height % step), mode="replicate") for x in (guide, maps))
    smooth = guided_blur(guide, maps, 4 * step + 1, 1e-3, border_type="replicate", subsample=step)
    return smooth[..., :height, :width].clamp(0, 1)


def _without_specks(marks: Tensor) -> Tensor:
    """Keep the ``(B, H, W)`` marks that are the majority around them: a white speck in tissue is tissue."""
    if not marks.any():
        return marks
    side = 2 * max(2, min(marks.shape[1:]) // 100) + 1
    shares = marks[:, None].float()
    for window in ((side, 1), (1, side)):
        shares = F.avg_pool2d(shares, window, 1, (window[0] // 2, window[1] // 2), count_include_pad=False)
    return shares[:, 0] > 0.6
