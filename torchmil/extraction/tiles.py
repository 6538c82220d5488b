"""Slides to bags, with tiles as the instances."""

from contextlib import closing
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchmil.bags import Bags
from torchmil.errors import InputError
from torchmil.extraction.batches import View
from torchmil.extraction.pipeline import Extractor
from torchmil.extraction.tile_laying import lay_tiles
from torchmil.extraction.tile_reading import find_stains, most_tiles, read_tiles
from torchmil.features.backbones import Backbone
from torchmil.features.region_features import RegionFeatures
from torchmil.runtime import shrinking, spans
from torchmil.runtime.progress import Progress
from torchmil.slides.slide import Slide
from torchmil.slides.stain import normalize_stains
from torchmil.slides.tiling import Tiling


class TileExtractor(Extractor):
    """A tiling and features: all that decides what bag a slide becomes. A tile is one whole region."""

    tiling: Tiling

    def __init__(self, tiling: Tiling, features: Any) -> None:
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
