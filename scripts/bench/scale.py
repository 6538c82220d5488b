"""Time and memory on large jobs. Each runs in a new process, whose peak memory Linux reports."""

import re
import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.metrics import roc_auc_score

import torchmil
from bench import datasets
from bench.tables import duration, heading, row
from bench.timing import Clock
from torchmil import Annotator, Bags, RegionFeatures
from torchmil.cli import main
from torchmil.functional import average_hausdorff
from torchmil.io import find_images
from torchmil.learners import learner_named

Device = torch.device
_BRIEF = {torchmil.GPMIL: {"max_steps": 10}}


def _resident(key: str) -> float:
    return int(re.findall(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e9


def _measure(name: str, work: Callable[[], str], device: Device) -> None:
    """Prints the time, the memory before and at the peak, and the note that ``work`` returns."""
    before, start = _resident("VmRSS"), time.perf_counter()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    note = work()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        note += f" GPU peak {torch.cuda.max_memory_allocated(device) / 1e9:.2f} GB"
    row(name, duration(time.perf_counter() - start), f"{before:.2f}", f"{_resident('VmHWM'):.2f}", note)


def _hausdorff(device: Device) -> None:
    bags = Bags(torch.randn(20_000, 10, 9)).to(device)
    _measure(
        "`average_hausdorff`, 20,000 bags of 10",
        lambda: f"the result is {average_hausdorff(bags).nbytes / 1e9} GB",
        device,
    )


def _many_terms(learner: str, settings: dict[str, Any], device: Device) -> None:
    pool = RegionFeatures("pool")(torch.zeros(1, 3, 8, 8), torch.zeros(1, 8, 8, dtype=torch.int64))
    rng = np.random.default_rng(0)
    y, x = rng.random((5000, 260)) < 3.5 / 260, rng.standard_normal((5000, 10, 494), dtype=np.float32)
    bag, term = np.nonzero(y)
    x[bag, term % 10] += rng.standard_normal((260, 494), dtype=np.float32)[term]
    bags = Bags.from_packed(torch.from_numpy(x).flatten(0, 1), [10] * 5000, sources=pool.sources)
    model = getattr(torchmil, learner)(**settings, device=device)
    name = f"`{learner}`, 5,000 x 10 x 494, 260 terms"
    _measure(name, lambda: f"training MAP {model.fit(bags, y).score(bags, y):.2f}", device)


def _slide_bags(sizes: np.ndarray, seed: int) -> tuple[Bags, np.ndarray]:
    """Mixtures of 16 tissue types. In every other bag, 2% of the instances are of a seventeenth."""
    types = torch.randn(17, 1024, generator=torch.Generator().manual_seed(0))
    generator = torch.Generator().manual_seed(seed)
    bags = Bags.from_packed(torch.randn(int(sizes.sum()), 1024, generator=generator), sizes)
    y = np.arange(len(sizes)) % 2
    for bag, positive in zip(bags, y):
        kinds = torch.rand(16, generator=generator).multinomial(len(bag), True, generator=generator)
        kinds[: positive * len(bag) // 50] = 16
        bag += types[kinds]
    return bags, y


def _slides(learner: str, device: Device) -> None:
    bags, y = _slide_bags(np.linspace(2000, 50_000, 100).astype(int), 1)
    unseen, truth = _slide_bags(np.full(20, 2000), 2)

    def work() -> str:
        model = getattr(torchmil, learner)(device=device).fit(bags, y)
        model.predict_proba(bags)
        return f"ROC AUC {roc_auc_score(truth, model.predict_proba(unseen)[:, 1]):.2f} on unseen bags"

    _measure(f"`{learner}`, 100 slides of 2,000 to 50,000 x 1,024", work, device)


def _annotate(count: int, scratch: Path, device: Device) -> None:
    paths, images = find_images(datasets.folder("corel1000")), scratch / str(count)
    images.mkdir()
    for i in range(count):
        shutil.copy(paths[i % len(paths)], images / f"{i}.jpg")

    def work() -> str:
        start = time.perf_counter()
        main(
            [
                "annotate",
                str(scratch / "model"),
                str(images),
                "--out",
                f"{images}.csv",
                "--device",
                str(device),
            ]
        )
        return f"{duration((time.perf_counter() - start) / count)} per image"

    _measure(f"`torchmil annotate`, {count:,} images", work, device)


def _in_new_process(job: Callable[..., None], *arguments: object) -> None:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        pool.submit(job, *arguments).result()


def cohort(clock: Clock) -> None:
    """The default learner on 100 slides in memory, which take 11 GB."""
    heading("Slides in memory", "Job", "Time", "GB before", "GB at peak", "")
    _in_new_process(_slides, "Ensemble", clock.device)


def write_cohort(folder: Path, count: int) -> None:
    """Composed float16 slides of 10,000 x 1,024. Beyond twenty, they are links, to spare the disk."""
    (folder / "slides").mkdir()
    for i in range(count):
        path = folder / "slides" / f"{i}.npy"
        if i >= 20:
            path.hardlink_to(path.with_stem(str(i % 20)))
        else:
            np.save(path, _slide_bags(np.full(2, 10_000), i)[0][i % 2].half().numpy())
    (folder / "labels.csv").write_text("image,tumour\n" + "".join(f"{i}.npy,{i % 2}\n" for i in range(count)))


def fit_cohort(folder: Path, learner: str, device: Device) -> None:
    """Only the start of each training run: its memory is the same at every step."""
    model = learner_named(learner)
    options = {"callback": lambda entry: True} if "callback" in model.training_options() else {}
    if learner == "ensemble":
        model.members = [
            member.set_params(**_BRIEF.get(type(member), {})) for member in model._unfitted_members()
        ]

    def work() -> str:
        Annotator(learner=model, device=device).fit(folder / "slides", folder / "labels.csv", **options)
        return ""

    _measure(f"`{learner}`, {len(list(folder.glob('slides/*'))):,} slides", work, device)


def _from_disk(clock: Clock, count: int, learners: tuple[str, ...]) -> None:
    heading("Slides on disk, in fits of a few steps", "Job", "Time", "GB before", "GB at peak", "")
    with tempfile.TemporaryDirectory() as scratch:
        write_cohort(Path(scratch), count)
        for learner in learners:
            _in_new_process(fit_cohort, Path(scratch), learner, clock.device)


def disk(clock: Clock) -> None:
    """The memory of fitting 100 slides of 10,000 x 1,024 from their files."""
    _from_disk(clock, 100, ("linear-probe", "gpmil", "ensemble", "clam", "transmil"))


def disk1000(clock: Clock) -> None:
    """The same for 1,000 slides."""
    _from_disk(clock, 1000, ("linear-probe", "ensemble", "clam"))


def scale(clock: Clock) -> None:
    """Large jobs. The slides alone take 11 GB."""
    heading("Large jobs", "Job", "Time", "GB before", "GB at peak", "")
    _in_new_process(_hausdorff, clock.device)
    for learner, settings in (("GPMIL", {}), ("EBMIL", {"rounds": 20})):
        _in_new_process(_many_terms, learner, settings, clock.device)
    for learner in ("GPMIL", "AttentionMIL", "Ensemble"):
        _in_new_process(_slides, learner, clock.device)
    with tempfile.TemporaryDirectory() as scratch:
        images, labels = datasets.folder("corel1000") / "images", datasets.labels("corel1000", "train")
        Annotator(device=clock.device).fit(images, labels).save(Path(scratch) / "model")
        for count in (1000, 10_000):
            _in_new_process(_annotate, count, Path(scratch), clock.device)
