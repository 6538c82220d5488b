"""Read a slide's tiles, and estimate its stains from them."""

import os
import sys
import warnings
from collections.abc import Generator
from contextlib import closing

import numpy as np
import torch
from torch import Tensor

from torchmil.bags.layouts import Tiles
from torchmil.runtime import is_accelerator, spans
from torchmil.runtime.ahead import read_ahead
from torchmil.runtime.progress import Progress, progress_bar
from torchmil.slides.slide import Slide
from torchmil.slides.stain import Stains, estimate_stains, unmarked
from torchmil.slides.tiling import Tiling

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
