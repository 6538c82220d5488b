"""Slides to bags, with tiles as the instances."""

import os
import sys
import warnings
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchmil.bags import Bags
from torchmil.bags.layouts import Tiles
from torchmil.errors import InputError, MissingExtraError, OnError, reraise
from torchmil.extraction.pipeline import Extractor
from torchmil.extraction.streaming import Batch
from torchmil.features.backbones import Backbone
from torchmil.features.region_features import RegionFeatures
from torchmil.io.slides.opening import open_slide
from torchmil.io.slides.slide import Slide
from torchmil.runtime import shrinking, spans
from torchmil.runtime.progress import Progress, progress_bar
from torchmil.slides.stain import REFERENCE, Stains, estimate_stains, normalize_stains
from torchmil.slides.tiling import Tiling, tile_corners

_STAIN_TILES = 48


class TileExtractor(Extractor):
    """A tiling and features: all that decides what bag a slide becomes. A tile is one whole region."""

    stain_reference: Tensor
    progress: Progress = None

    def __init__(self, tiling: Tiling, features: Any) -> None:
        if not isinstance(tiling, Tiling):
            raise InputError(f"tiling must be a Tiling, such as Tiling(mpp=0.5), got {tiling!r}")
        super().__init__(nn.Identity(), features, tiling.size)
        self.tiling, self.segmenter = tiling, None
        if tiling.stain:
            self.register_buffer("stain_reference", torch.tensor(REFERENCE, device="cpu"))

    def expect(self, tiling: Tiling | None, progress: Progress) -> None:
        """Take what describes the next files. The rest of the tiling is fixed."""
        ours = self.tiling.settings()
        if tiling is not None and (keys := [k for k, value in tiling.settings().items() if value != ours[k]]):
            raise InputError(
                f"the model was fitted with {keys[0]}={ours[keys[0]]}, so it cannot take tiles with "
                f"{keys[0]}={getattr(tiling, keys[0])}"
            )
        self.tiling, self.progress = (
            replace(self.tiling, slide_mpp=tiling.slide_mpp if tiling else None),
            progress,
        )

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


def open_item(item: Any, position: int, tiling: Tiling) -> Slide:
    """One of the inputs as a slide."""
    if not isinstance(item, str | os.PathLike):
        raise InputError(f"input {position}: a tiling needs the paths of slides, got {type(item).__name__}")
    return open_slide(item, tiling.slide_mpp)


def lay_tiles(slide: Slide, tiling: Tiling, *, to_edges: bool = False) -> Tiles:
    """Where the tiles that hold tissue lie. A slide without any is an error."""
    mpp, extent, tissue = slide.known_mpp(), slide.extent(tiling), slide.tissue(tiling)
    corners = tile_corners(tissue.mask, slide.size, extent, tiling, to_edges=to_edges)
    inked = tissue.ink.sum() > tissue.mask.sum()
    advice = "most of its colour looks like pen; if that is a blue or green stain, use --keep-ink"
    if not len(corners):
        cause = "tissue is told from glass by its colour"
        if inked or tissue.mask.any():
            cause = advice if inked else "the pieces are too small for a tile; lower --tile or --mpp"
        raise InputError(f"{slide.path}: no tissue found ({cause})")
    if inked:
        warnings.warn(f"{slide.path}: {advice}", stacklevel=2)
    if mpp > 1.5 * tiling.mpp:
        warnings.warn(
            f"{slide.path}: has {mpp:.3g} microns per pixel, so tiles at {tiling.mpp:g} are blurred",
            stacklevel=2,
        )
    return Tiles(corners, extent, slide.size, mpp, os.path.abspath(slide.path), tissue.mask, tissue.ink)


def read_tiles(
    slide: Slide, layout: Tiles, size: int, step: int, device: torch.device
) -> Generator[Tensor, None, None]:
    """``(step, 3, size, size)`` uint8 batches on the device. Threads read ahead while it works."""
    assert layout.extent is not None
    extent, pin = layout.extent, device.type == "cuda"
    threads = -(-torch.get_num_threads() // 8) if device.type == "cpu" else min(12, os.cpu_count() or 1)

    def read(corners: np.ndarray) -> Tensor:
        batch = torch.empty(len(corners), size, size, 3, dtype=torch.uint8, device="cpu", pin_memory=pin)
        for pixels, (x, y) in zip(batch.numpy(), corners.tolist()):
            pixels[:] = slide.view((x, y, extent, extent), (size, size))
        return batch

    readers, waiting = ThreadPoolExecutor(threads), deque[Future[Tensor]]()
    try:
        for span in spans(len(layout.coords), step):
            waiting.append(readers.submit(read, layout.coords[span]))
            if len(waiting) > threads + 1:
                yield waiting.popleft().result().to(device, non_blocking=pin).permute(0, 3, 1, 2)
        while waiting:
            yield waiting.popleft().result().to(device, non_blocking=pin).permute(0, 3, 1, 2)
    finally:
        readers.shutdown(cancel_futures=True)


def tile_progress(slide: Slide, count: int, progress: Progress) -> Any:
    """One slide's bar. It lies below that of all slides on a terminal; a log has no cursor to move."""
    bar = progress_bar(count, slide.path.name, progress, "tile")
    bar.leave = False
    if sys.stderr is None or not sys.stderr.isatty():
        bar.pos = 0
    return bar


def _stains(slide: Slide, layout: Tiles, tiling: Tiling) -> Stains | None:
    tissue, extent, size = slide.tissue(tiling), slide.extent(tiling), tiling.size
    chosen = layout.coords[np.unique(np.linspace(0, len(layout.coords) - 1, _STAIN_TILES).astype(int))]
    pixels = np.stack([slide.view((x, y, extent, extent), (size, size))[::4, ::4] for x, y in chosen])
    stains = None if tissue.fluorescent else estimate_stains(pixels.reshape(-1, 3), tissue.background)
    if stains is None:
        warnings.warn(
            f"{slide.path}: does not show two stains, so its colours stay as they are", stacklevel=2
        )
    return stains


def extract_slide(extractor: TileExtractor, slide: Slide) -> tuple[Bags, Tiles]:
    """One bag, filled in place so that the features are never held twice."""
    tiling = extractor.tiling
    layout = lay_tiles(slide, tiling)
    stains = _stains(slide, layout, tiling) if tiling.stain else None
    count = len(layout.coords)

    def attempt(step: int) -> Bags:
        instances, at = None, 0
        with (
            closing(read_tiles(slide, layout, tiling.size, step, extractor.device)) as batches,
            tile_progress(slide, count, extractor.progress) as bar,
        ):
            for tiles in batches:
                if stains is not None:
                    tiles = normalize_stains(tiles, stains, extractor.stain_reference)
                part = extractor(tiles)[0]
                if instances is None:
                    instances = part.instances.new_empty(count, part.width)
                instances[at : at + len(tiles)] = part.instances
                at += len(tiles)
                bar.update(len(tiles))
        assert instances is not None
        coords = torch.from_numpy(layout.coords)
        return Bags.from_packed(
            instances, [count], sources=part.sources, shared_units=part.shared_units, coords=coords
        )

    bags, extractor.batch_size = shrinking(attempt, extractor.batch_size or 1)
    return bags, layout


def stream_slides(
    extractor: TileExtractor, items: Any, positions: Iterable[int], on_error: OnError | None
) -> Iterator[Batch]:
    """A batch for each slide that can be read."""
    for position in positions:
        try:
            with open_item(items[position], position, extractor.tiling) as slide:
                bags, layout = extract_slide(extractor, slide)
        except MissingExtraError:
            raise
        except InputError as error:
            (on_error or reraise)(position, error)
        else:
            yield Batch([position], bags, [layout])
