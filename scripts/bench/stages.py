"""Each stage against its peers and its floor."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from bench import datasets, peers
from bench.counters import count_ops, peak_bytes, watch
from bench.references import PerRegion, sparse_graph
from bench.tables import duration, heading, row
from bench.timing import Clock
from torchmil import Annotator, Bags, NCut, RegionFeatures
from torchmil.extraction.features.region_features import PRESETS
from torchmil.extraction.segmentation.ncut import default_cut
from torchmil.functional import average_hausdorff, prototype_distance
from torchmil.kernels.color import rgb_to_luv
from torchmil.learners.common.boosting import bin_columns, boost, quantile_edges

COLUMNS = ("Stage", "Ours", "Peer", "Its time", "Ratio", "Floor", "Ops", "Host reads", "Peak MiB")


@dataclass
class Stage:
    """``work`` does ``items`` things; each peer returns its seconds for one.

    The floor is the larger of the matrix arithmetic over the machine's rate, and of the bytes that must
    come in and go out over its copy rate. Arithmetic that torch's counter cannot see is in ``flops``.
    """

    name: str
    work: Callable[[], object]
    bytes: float
    peers: dict[str, Callable[[], float]] = field(default_factory=dict)
    items: int = 1
    flops: float = 0

    def report(self, clock: Clock) -> None:
        theirs = {name: measure() for name, measure in self.peers.items()}
        # A shared machine's speed drifts, so the rates are the better of those just before and just after.
        before, ours, after = clock.rates(), clock.median(self.work, 3) / self.items, clock.rates()
        flops, copied = map(max, before, after)
        with FlopCounterMode(display=False) as counter, patch.dict(os.environ, TORCHMIL_KERNELS="reference"):
            self.work()
        floor = max((counter.get_total_flops() + self.flops) / flops, self.bytes / copied)
        against = [(name, duration(seconds), f"{seconds / ours:.1f}x") for name, seconds in theirs.items()]
        first, *others = against or [("", "", "")]
        counts = count_ops(self.work), len(watch(self.work).reads), round(peak_bytes(self.work) / 2**20)
        row(self.name, duration(ours), *first, duration(floor / self.items), *counts)
        for other in others:
            row("", "", *other, "", "", "", "")


def _arrays(images: Tensor) -> list[np.ndarray]:
    return list(images[:8].permute(0, 2, 3, 1).contiguous().cpu().numpy())


def _batch(clock: Clock) -> Tensor:
    return datasets.photographs(16 if clock.device.type == "cpu" else 64).to(clock.device)


def _cuts(clock: Clock, skimage_seconds: float) -> Iterator[Stage]:
    images = _batch(clock)
    small = torch.nn.functional.interpolate(images, (150, 200), mode="bilinear", antialias=True)[:4]
    pixels = NCut(nodes="pixels")
    graphs = [sparse_graph(pixels._pixel_spectrum(rgb_to_luv(image[None]))[0]) for image in small]
    others = {"scikit-image": lambda: skimage_seconds}
    if find_spec("pyamg"):
        amg = partial(peers.spectral_cut, solver="amg")
        others["scikit-learn, amg, 200x150"] = partial(clock.median_over, amg, graphs)
    if find_spec("ncut_pytorch"):
        rival = partial(peers.ncut_pytorch, device=clock.device)
        others["ncut-pytorch"] = partial(clock.median_over, rival, _arrays(images))
    yield Stage(
        "`NCut`",
        partial(NCut(), images),
        images.numel() * 11 / 3,
        others,
        len(images),
        len(images) * (384**3 / 3 + 8 * 24 * 384**2),  # the Cholesky factor and the solves
    )
    yield Stage(
        "The default model's cut",
        partial(default_cut(), images),
        images.numel() * 11 / 3,
        {"scikit-image": lambda: skimage_seconds},
        len(images),
    )
    arpack = partial(clock.median_over, partial(peers.spectral_cut, solver="arpack"), graphs)
    yield Stage(
        "`NCut`, pixels, 200x150",
        partial(pixels, small),
        small.numel() * 11 / 3,
        {"scikit-learn, arpack": arpack},
        4,
    )


def _features(clock: Clock) -> Iterator[Stage]:
    images = _batch(clock)
    regions = NCut()(images)
    pairs = list(zip(_arrays(images), regions.cpu().numpy()))

    def per_region(sources: list[str]) -> float:
        return clock.median_over(lambda pair: PerRegion(pair[0]).describe(pair[1], sources), 3 * pairs)

    rivals = {
        "dwt": {"NumPy, per region": partial(per_region, ["dwt"])},
        "pool": {"NumPy, per region": partial(per_region, PRESETS["pool"])},
        "sift": {"OpenCV": partial(clock.median_over, peers.opencv_sift, 3 * _arrays(images))}
        if find_spec("cv2")
        else {},
        "classic": {},
    }
    for spec, others in rivals.items():
        work = partial(RegionFeatures(spec), images, regions)
        yield Stage(f'"{spec}"', work, images.numel() * 11 / 3, others, len(images))


def _distances(clock: Clock) -> Iterator[Stage]:
    generator = torch.Generator().manual_seed(0)
    for width in (9, 128):
        x = torch.randn(1000, 10, width, generator=generator).to(clock.device)
        cdist = {"`cdist` + minima": partial(clock.median, partial(peers.cdist_hausdorff, x))}
        yield Stage(f"`average_hausdorff`, {width}-d", partial(average_hausdorff, Bags(x)), 4e6, cdist)
    for width in (128, 494):
        x = torch.randn(1000, 10, width, generator=generator).to(clock.device)
        prototypes = torch.randn(5000, width, generator=generator).to(clock.device)
        cdist = {"`cdist` + minima": partial(clock.median, partial(peers.cdist_prototypes, x, prototypes))}
        yield Stage(
            f"`prototype_distance`, {width}-d", partial(prototype_distance, Bags(x), prototypes), 2e7, cdist
        )


def _boosting(clock: Clock) -> Stage:
    table = np.random.default_rng(0).random((1000, 5000), dtype=np.float32)
    y = table[:, :10].sum(1) > 5.5
    columns = torch.tensor(table.T, device=clock.device).contiguous()
    labels = torch.tensor(y, device=clock.device).float()[None]

    def work() -> object:
        return boost(bin_columns(columns, quantile_edges(columns, 4))[None], labels, 4, 60)

    stumps = partial(clock.median, partial(peers.boosted_stumps, table, y, 4, 60))
    return Stage(
        "EBMIL's binning and boosting", work, table.size * (4 + 60), {"scikit-learn's stumps": stumps}
    )


def _annotating(clock: Clock, skimage_seconds: float) -> Stage:
    root, test = datasets.folder("corel1000") / "images", datasets.labels("corel1000", "test")
    annotator = Annotator(device=clock.device).fit(root, datasets.labels("corel1000", "train"))
    paths = [root / name for name in test.images[::4]]
    pixels = sum(np.prod(Image.open(path).size) for path in paths)
    return Stage(
        "`annotate`, JPEG to terms",
        partial(annotator.annotate, paths),
        float(4 * pixels),
        {"scikit-image's cut alone": lambda: skimage_seconds},
        len(paths),
    )


def stages(clock: Clock) -> None:
    """Every stage against its peers and its floor."""
    heading("Stages (images: time for one, counts for a batch)", *COLUMNS)
    skimage_seconds = clock.median_over(peers.skimage_cut, _arrays(_batch(clock)))
    for stage in (*_cuts(clock, skimage_seconds), *_features(clock), *_distances(clock), _boosting(clock)):
        stage.report(clock)
    _annotating(clock, skimage_seconds).report(clock)


def batches(clock: Clock) -> None:
    """Time per image and dispatched ops, by batch size."""
    sizes = (1, 4, 8, 16, 64) if clock.device.type == "cpu" else (1, 8, 32, 64, 128, 256)
    heading(
        "Time per image by batch size (ops, with a budget that holds the batch)", "Stage", *map(str, sizes)
    )
    images = datasets.photographs(64).repeat(4, 1, 1, 1)[: sizes[-1]].to(clock.device)
    regions = NCut()(images)
    for name in ("NCut", "pool", "classic"):
        make = NCut if name == "NCut" else partial(RegionFeatures, name)
        cells = []
        for size in sizes:
            given = (images[:size],) if name == "NCut" else (images[:size], regions[:size])
            seconds = clock.median(partial(make(), *given), 1) / size
            cells.append(f"{duration(seconds)} ({count_ops(partial(make(memory_budget=2**34), *given))})")
        row(name, *cells)


def compiled(clock: Clock) -> None:
    """The stateless stages under torch.compile."""
    heading("Under `torch.compile`", "Stage", "Eager", "Compiled", "First call")
    images = _batch(clock)
    regions, bags = NCut()(images), Bags(torch.randn(200, 10, 128).to(clock.device))
    for name, function, given, items in (
        ("`NCut`", NCut(), (images,), len(images)),
        ('"dwt"', RegionFeatures("dwt"), (images, regions), len(images)),
        ('"pool"', RegionFeatures("pool"), (images, regions), len(images)),
        ("`average_hausdorff`, 200 bags", average_hausdorff, (bags,), 1),
    ):
        torch.compiler.reset()  # or earlier stages use up the allowance of recompilations
        fast = partial(torch.compile(function), *given)
        first = clock.once(fast)
        times = (clock.median(work) / items for work in (partial(function, *given), fast))
        row(name, *map(duration, times), duration(first))
