"""Slides to bags, with tiles as the instances."""

import os
import sys
import warnings
from collections.abc import Generator
from contextlib import closing
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from torchmil.core.bags import Bags
from torchmil.core.devices import is_accelerator
from torchmil.core.errors import InputError
from torchmil.core.layouts import Tiles
from torchmil.core.memory import read_ahead, shrinking, spans
from torchmil.core.progress import Progress, progress_bar
from torchmil.extraction.extractor import Extractor
from torchmil.extraction.features.backbones import Backbone
from torchmil.extraction.features.region_features import Features, RegionFeatures
from torchmil.extraction.views import View
from torchmil.io.slides.slide import Slide
from torchmil.io.slides.stain import Stains, estimate_stains, normalize_stains, unmarked
from torchmil.io.slides.tiling import Tiling, covered, tile_corners

# Lay a slide's tiles, and say when they miss much of what looks like tissue.

_MUCH = 0.25  # of what looks like tissue
_OUTLINE_IT = "torchmil preview shows what is kept, and `Tiling.tissue` takes your own outlines"


class Coverage(NamedTuple):
    """Masks over a slide's overview: what its tiles hold, and what is left out for each cause."""

    kept: np.ndarray
    pen: np.ndarray
    untiled: np.ndarray

    @property
    def dropped(self) -> np.ndarray:
        return self.pen | self.untiled

    @property
    def dropped_share(self) -> float:
        return float(self.dropped.sum() / max(1, (self.kept | self.dropped).sum()))

    @property
    def cause(self) -> str:
        """Why most of it is left out, and the option that keeps it."""
        if not self.dropped.any():
            return "nothing on it has the colour or the texture of tissue"
        if self.pen.sum() > self.untiled.sum():
            return "it looks like pen; if it is not, use `Tiling.keep_ink`"
        return "it fills too little of its tiles; lower `Tiling.min_tissue`"


def survey_tiles(slide: Slide, tiling: Tiling) -> tuple[Tiles, Coverage]:
    """Where the tiles that hold tissue lie, and how much of it they hold. There may be none."""
    extent = slide.extent(tiling)
    tissue = slide.tissue(tiling)
    corners = tile_corners(tissue, slide.size, extent, tiling)
    path = os.path.abspath(slide.path)
    tiles = Tiles(corners, extent, slide.geometry, path, tissue.mask, tissue.ink, tiling.opening)
    held = covered(tissue.mask.shape, slide.size, corners, extent)
    return tiles, Coverage(tissue.mask & held, tissue.ink, tissue.mask & ~held)


def lay_tiles(slide: Slide, tiling: Tiling) -> Tiles:
    """The tiles of `survey_tiles`. A slide without any is an error."""
    tiles, coverage = survey_tiles(slide, tiling)
    check_tiles(slide, tiling, tiles, coverage)
    return tiles


def check_tiles(slide: Slide, tiling: Tiling, tiles: Tiles, coverage: Coverage) -> None:
    if not len(tiles.coords):
        raise InputError(f"{slide.path}: no tissue found ({coverage.cause}); {_OUTLINE_IT}")
    if coverage.dropped_share > _MUCH:
        warnings.warn(
            f"{slide.path}: {coverage.dropped_share:.0%} of what may be tissue is left out "
            f"({coverage.cause}); {_OUTLINE_IT}",
            stacklevel=2,
        )
    if slide.known_mpp() > 1.5 * tiling.mpp:
        warnings.warn(
            f"{slide.path}: has {slide.mpp:.3g} microns per pixel, so tiles at {tiling.mpp:g} are blurred",
            stacklevel=2,
        )


# Read a slide's tiles, and estimate its stains from them.

_STAIN_TILES = 48


def most_tiles(wanted: int, size: int) -> int:
    """The batch size, lowered for tiles of over 512 pixels so that they take no more memory."""
    return max(1, min(wanted, wanted * 512**2 // size**2))


def read_tiles(
    slide: Slide, layout: Tiles, size: int, step: int, device: torch.device, progress: Progress
) -> Generator[Tensor, None, None]:
    """``(step, 3, size, size)`` uint8 batches on the device. Threads read ahead while it works."""
    extent = layout.extent
    assert extent is not None
    pin = is_accelerator(device)
    threads = -(-torch.get_num_threads() // 8) if device.type == "cpu" else min(12, os.cpu_count() or 1)

    def read(span: slice) -> Tensor:
        corners = layout.coords[span].tolist()
        batch = torch.empty(len(corners), size, size, 3, dtype=torch.uint8, device="cpu", pin_memory=pin)
        for pixels, (x, y) in zip(batch.numpy(), corners):
            pixels[:] = slide.view((x, y, extent, extent), (size, size))
        return batch

    bar = progress_bar(len(layout.coords), slide.path.name, progress, "tile")
    bar.leave = False
    if sys.stderr is None or not sys.stderr.isatty():
        bar.pos = 0  # on a terminal it lies below the bar of all slides, but a log has no cursor to move
    with bar, closing(read_ahead(read, spans(len(layout.coords), step), threads + 1, threads)) as batches:
        for batch in batches:
            yield batch.to(device, non_blocking=pin).permute(0, 3, 1, 2)
            bar.update(len(batch))


def find_stains(slide: Slide, layout: Tiles, tiling: Tiling) -> Stains | None:
    """The slide's two stains, from a sample of its tiles; None, with a warning, if it has no two."""
    tissue = slide.tissue(tiling)
    extent = slide.extent(tiling)
    chosen = layout.coords[np.unique(np.linspace(0, len(layout.coords) - 1, _STAIN_TILES).astype(int))]
    samples = (slide.view((x, y, extent, extent), (tiling.size,) * 2)[::4, ::4] for x, y in chosen)
    pixels = np.concatenate([unmarked(sample) for sample in samples])
    stains = None if tissue.fluorescent else estimate_stains(pixels, tissue.background)
    if stains is None:
        warnings.warn(
            f"{slide.path}: does not show two stains, so its colours stay as they are", stacklevel=2
        )
    return stains


class TileExtractor(Extractor):
    """A tiling and features: all that decides what bag a slide becomes. A tile is one whole region."""

    tiling: Tiling

    def __init__(self, tiling: Tiling, features: Features) -> None:
        super().__init__(nn.Identity(), features, tiling.size, tiling.stain)
        self.tiling = tiling
        self.segmenter = None

    def extract_slide(self, slide: Slide, tiling: Tiling, progress: Progress) -> tuple[Bags, View]:
        """One bag. ``tiling`` is this extractor's own, with what is said of the slide's file."""
        layout = lay_tiles(slide, tiling)
        stains = find_stains(slide, layout, tiling) if self.tiling.stain else None
        count = len(layout.coords)

        def attempt(step: int) -> Bags:
            instances = None  # filled in place, so that the features are never held twice
            with closing(read_tiles(slide, layout, tiling.size, step, self.device, progress)) as batches:
                for span, tiles in zip(spans(count, step), batches, strict=True):
                    if stains is not None:
                        tiles = normalize_stains(tiles, stains, self.stain_reference)
                    part = self(tiles)[0]
                    if instances is None:
                        instances = part.instances.new_empty(count, part.width)
                    instances[span] = part.instances
            assert instances is not None
            coords = torch.from_numpy(layout.coords)
            return Bags.from_packed(
                instances, [count], sources=part.sources, shared_units=part.shared_units, coords=coords
            )

        step = most_tiles(self.batch_size or 1, tiling.size)
        bags, fitting = shrinking(attempt, step)
        if fitting < step:
            self.batch_size = fitting
        return bags, View(layout)

    @torch.no_grad()
    def forward(self, images: Tensor) -> tuple[Bags, Tensor]:
        """``(B, 3, H, W)`` uint8 tiles to bags of one instance. Backbones pool as their authors do."""
        regions = images.new_zeros((), dtype=torch.int64).expand(images[:, 0].shape)
        if type(self.features) is not RegionFeatures:
            return self.features(images.contiguous(), regions.contiguous()), regions
        vectors = {
            name: source.embed(images) if isinstance(source, Backbone) else _embed(source, images)
            for name, source in zip(self.features.names, self.features.sources)
            if isinstance(source, nn.Module)
        }
        if len(vectors) < len(self.features.names):
            cells = {name: vector[:, :, None, None] for name, vector in vectors.items()}
            return self.features(images.contiguous(), regions, cells), regions
        edges = np.cumsum([0, *(vector.shape[1] for vector in vectors.values())]).tolist()
        sources = {name: range(edges[i], edges[i + 1]) for i, name in enumerate(vectors)}
        instances = torch.cat(list(vectors.values()), 1)
        return Bags.from_packed(instances, np.ones(len(images), np.int64), sources=sources), regions


def _embed(network: nn.Module, tiles: Tensor) -> Tensor:
    out = network(tiles / 255)
    if not isinstance(out, Tensor) or out.ndim not in (2, 4) or len(out) != len(tiles):
        raise InputError(f"{type(network).__name__} must return (B, C) vectors or a (B, C, h, w) feature map")
    return (out.mean((2, 3)) if out.ndim == 4 else out).float()
