"""Find a slide's tiles, and read them."""

import os
import sys
import warnings
from collections.abc import Generator
from contextlib import closing

import numpy as np
import torch
from torch import Tensor

from torchmil.bags.layouts import Tiles
from torchmil.errors import InputError
from torchmil.io.slides.slide import Slide
from torchmil.runtime import spans
from torchmil.runtime.ahead import read_ahead
from torchmil.runtime.progress import Progress, progress_bar
from torchmil.slides.stain import Stains, estimate_stains
from torchmil.slides.tiling import Tiling, tile_corners

_STAIN_TILES = 48


def lay_tiles(slide: Slide, tiling: Tiling, *, to_edges: bool = False) -> Tiles:
    """Where the tiles that hold tissue lie. A slide without any is an error."""
    mpp = slide.known_mpp()
    extent = slide.extent(tiling)
    tissue = slide.tissue(tiling)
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
    slide: Slide, layout: Tiles, size: int, step: int, device: torch.device, progress: Progress
) -> Generator[Tensor, None, None]:
    """``(step, 3, size, size)`` uint8 batches on the device. Threads read ahead while it works."""
    extent = layout.extent
    assert extent is not None
    pin = device.type == "cuda"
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
    pixels = np.stack([slide.view((x, y, extent, extent), (tiling.size,) * 2)[::4, ::4] for x, y in chosen])
    stains = None if tissue.fluorescent else estimate_stains(pixels.reshape(-1, 3), tissue.background)
    if stains is None:
        warnings.warn(
            f"{slide.path}: does not show two stains, so its colours stay as they are", stacklevel=2
        )
    return stains
