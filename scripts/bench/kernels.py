"""The kernels against their references, on composed photographs, so that no data set is needed."""

import os
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import product
from pathlib import Path
from unittest.mock import patch

import torch
from PIL import Image

from bench.tables import duration, heading, row
from bench.timing import Clock
from torchmil import Annotator, Bags, NCut, RegionFeatures
from torchmil.demo import make_mosaics
from torchmil.functional import average_hausdorff
from torchmil.io import read_image
from torchmil.kernels.dispatch import REFERENCES, compiled_version


def _both(clock: Clock, name: str, work: Callable[[], object], items: int) -> None:
    ours = clock.median(work, 1) / items
    with patch.dict(os.environ, TORCHMIL_KERNELS="reference"):
        plain = clock.median(work, 1) / items
    row(name, duration(ours), f"{1 / ours:,.0f}", duration(plain), f"{plain / ours:.1f}x")


def distances(clock: Clock) -> None:
    """The kernel for distances between bags against a matrix product, where the choice is close."""
    heading("Distances, per pair of bags", "Instances", "Columns", "Kernel", "Product", "Ratio")
    on_cpu = clock.device.type == "cpu"
    version = compiled_version("bag_distances", "cpu" if on_cpu else "gpu")
    for size, width in product((10, 16, 17, 32, 64, 256), (9, 128, 563)):
        a, b = (
            Bags(x)
            for x in torch.randn(2, (1024 if on_cpu else 8192) // size, size, width, device=clock.device)
        )
        with nullcontext() if on_cpu else patch("torchmil.kernels.gpu.distances._LARGEST_WIDE_BAG", 256):
            ours, plain = (
                clock.median(partial(f, a, b), 0.2) for f in (version, REFERENCES["bag_distances"])
            )
        row(
            size,
            width,
            *(f"{1e6 * each / len(a) ** 2:.3g} µs" for each in (ours, plain)),
            f"{plain / ours:.1f}x",
        )


def _captured(cut: NCut, images: torch.Tensor) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        cut(images)
    return graph.replay


def kernels(clock: Clock) -> None:
    """The kernels against their references, on composed 384x256 JPEGs."""
    heading("Kernels against references, per image", "Stage", "Kernels", "Per second", "References", "Ratio")
    mosaics, on_cpu = make_mosaics(500), clock.device.type == "cpu"
    with tempfile.TemporaryDirectory() as scratch:
        paths = [Path(scratch, f"{i}.jpg") for i in range(500)]
        for path, image in zip(paths, mosaics.images):
            Image.fromarray(image).resize((384, 256)).save(path, quality=90)
        images = torch.stack([read_image(path) for path in paths[: 8 if on_cpu else 64]]).to(clock.device)
        regions, files = NCut()(images), paths[:128] if on_cpu else 4 * paths
        _both(clock, "`NCut()`", partial(NCut(), images), len(images))
        for spec in ("dwt", "pool", "classic"):
            _both(clock, f'"{spec}"', partial(RegionFeatures(spec), images, regions), len(images))
        bags = Bags(torch.randn(500, 10, 563, device=clock.device))
        _both(clock, "A bag against 500", partial(average_hausdorff, bags[:64], bags), 64)
        annotator = Annotator(device=clock.device).fit(paths, mosaics.terms)
        _both(clock, "JPEG to terms", partial(annotator.annotate, files), len(files))
    if clock.device.type == "cuda":
        seconds = clock.median(_captured(NCut(), images), 1) / len(images)
        row("`NCut()` as a CUDA graph", duration(seconds), f"{1 / seconds:,.0f}", "", "")
