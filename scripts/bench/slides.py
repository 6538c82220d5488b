"""Slide to features against the network alone and LazySlide, and the memory that a giant slide takes.

LazySlide needs an environment of its own: name its interpreter in LAZYSLIDE_PYTHON.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

from bench.tables import duration, heading, row
from bench.timing import Clock
from torchmil import Annotator, Tiling
from torchmil.demo import GLASS, compose_slide, paint_tissue, write_pyramid
from torchmil.extraction.features.backbones import computes_in_half
from torchmil.extraction.tiles import TileExtractor
from torchmil.io import open_slide

_LAZYSLIDE = """
import sys, time, lazyslide as zs, torch
from lazyslide_models import TimmModel
from wsidata import open_wsi
path, device, threads = sys.argv[1:]
torch.set_num_threads(int(threads))
model = TimmModel("resnet18.a1_in1k")
seconds = []
for _ in range(2):
    start = time.perf_counter()
    slide = open_wsi(path, reader="openslide", attach_thumbnail=False)
    zs.pp.find_tissues(slide)
    zs.pp.tile_tissues(slide, 224, mpp=0.5)
    zs.tl.feature_extraction(slide, model, device=device, pbar=False, key_added="features")
    seconds.append(time.perf_counter() - start)
print(len(slide["tiles"]), min(seconds))
"""

_PEAK = """
import resource, sys
from torchmil.cli import main
main(sys.argv[1:])
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


def _pieces(rng: np.random.Generator) -> tuple[list[np.ndarray], list[np.ndarray]]:
    return [paint_tissue(False, rng) for _ in range(8)], [paint_tissue(True, rng) for _ in range(8)]


def slides(clock: Clock, size: tuple[int, int] = (5600, 4480)) -> None:
    """Slide to resnet18 features, against the network alone and LazySlide."""
    rng = np.random.default_rng(0)
    extractor = TileExtractor(Tiling(), "timm:resnet18.a1_in1k").place(clock.device, None)
    network = extractor.features.sources[0].network
    batch = torch.rand(extractor.batch_size, 3, 224, 224, device=clock.device)
    batch = batch.contiguous(memory_format=torch.channels_last)
    heading(
        "Slide to resnet18 features (composed slide)", "Program", "Tiles", "Per tile", "Of the network's rate"
    )
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        path = Path(folder, "slide.tif")
        write_pyramid(path, compose_slide(*_pieces(rng), size, rng, pen=False).pixels, 0.5)

        def extract() -> None:
            with open_slide(path) as slide:
                extractor.extract_slide(slide, extractor.tiling, None)

        count = len(open_slide(path).tiles(Tiling()))
        batches, half = count // len(batch), computes_in_half(clock.device)

        def run_network() -> None:
            with torch.autocast(clock.device.type, torch.bfloat16, enabled=half):
                for _ in range(batches):
                    network(batch)

        extract()
        turns = [
            (clock.once(run_network) / batches / len(batch), clock.once(extract) / count) for _ in range(3)
        ]
        alone, ours = np.min(turns, 0)
        row(f"The network alone, in {'bfloat16' if half else 'float32'}", "", duration(alone), "100%")
        row("torchmil", count, duration(ours), f"{alone / ours:.0%}")
        if python := os.environ.get("LAZYSLIDE_PYTHON"):
            command = [python, "-c", _LAZYSLIDE, path, str(clock.device), str(torch.get_num_threads())]
            tiles, seconds = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.split()[-2:]
            theirs = float(seconds) / int(tiles)
            row("LazySlide", int(tiles), duration(theirs), f"{alone / theirs:.0%}")
            print(f"\ntorchmil takes tiles at {theirs / ours:.2f}x the rate of LazySlide.")


def write_giant(path: Path, radius: float, size: tuple[int, int] = (100_000, 80_000)) -> None:
    """A disc of tissue around a lesion, at 0.25 microns per pixel, from a few tiles that are encoded once."""
    import imagecodecs
    import tifffile
    from PIL import Image

    pieces = [
        np.full((256, 256, 3), GLASS, np.uint8),
        *(each[0] for each in _pieces(np.random.default_rng(0))),
    ]
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        for step in (1, 4, 16, 64):
            small = [np.asarray(Image.fromarray(piece).resize((512 // step,) * 2)) for piece in pieces]
            encoded = [imagecodecs.jpeg8_encode(np.tile(each, (step, step, 1)), 80) for each in small]
            width, height = size[0] // step, size[1] // step
            y, x = (np.mgrid[: -(-height // 512), : -(-width // 512)] + 0.5) * 512 * step
            distance = np.hypot(x - size[0] / 2, y - size[1] / 2)
            kinds = (distance < radius).astype(int) + (distance < radius / 3)
            tiff.write(
                (encoded[kind] for kind in kinds.ravel()),
                shape=(height, width, 3),
                dtype="uint8",
                tile=(512, 512),
                compression="jpeg",
                photometric="ycbcr",
                subsampling=(2, 2),
                resolution=(4e4 / step,) * 2,
                resolutionunit="CENTIMETER",
                subfiletype=int(step > 1),
                metadata=None,
            )


def giant(clock: Clock, radius: float = 14_000, features: str = "classic") -> None:
    """The peak memory of annotating a composed slide of 100,000 x 80,000 pixels, with every output."""
    rng = np.random.default_rng(0)
    tissue, lesion = _pieces(rng)
    heading("A composed slide of 100,000 x 80,000 pixels", "Features", "Tiles", "Time", "Peak memory")
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{i}.tif") for i in range(10)]
        for i, path in enumerate(paths):
            write_pyramid(path, compose_slide(tissue, lesion * (i % 2), (1344, 1120), rng).pixels, 0.5)
        model = Annotator(features=features, tiling=Tiling(), device=clock.device)
        model.fit(paths, [["lesion"] * (i % 2) for i in range(10)]).save(Path(folder, "model"))
        write_giant(Path(folder, "giant.tif"), radius)
        arguments = "annotate model giant.tif --out p.csv --outlines o --masks m --overlays v --report r.html"
        command = [sys.executable, "-c", _PEAK, *arguments.split(), "--device", str(clock.device)]
        peak: list[bytes] = []
        seconds = clock.once(lambda: peak.append(subprocess.check_output(command, cwd=folder)))
        count = len(open_slide(Path(folder, "giant.tif")).tiles(Tiling()))
        row(features, count, duration(seconds), f"{int(peak[0]) * 1024 / 1e9:.2f} GB")
