"""Extract images or slides into a folder, or preview that. One loop serves every format, and resumes."""

import hashlib
import json
import os
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import tee
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from torchmil.annotator.drawing import tissue_picture
from torchmil.cli.h5_folder import LAYOUTS, H5Writer
from torchmil.core.bags import Bags
from torchmil.core.errors import InputError, OnError, listing, reporting
from torchmil.core.origin import differences
from torchmil.core.progress import progress_bar
from torchmil.core.ranks import Ranks
from torchmil.extraction.extractor import Extractor
from torchmil.extraction.stages import (
    fingerprint,
    go_on_as,
    origin_of,
    read_extractor,
    write_extractor,
    write_scale,
)
from torchmil.extraction.tiles import check_tiles, survey_tiles
from torchmil.extraction.views import Batch
from torchmil.inputs.slides import Slides
from torchmil.io.bags import shards
from torchmil.io.bags.shards import EXTRACTOR_FILE, MANIFEST_FILE, SHARD_NAME, ShardFolder
from torchmil.io.files import PARTIAL, check_own, write_own
from torchmil.io.images.pixels import encode
from torchmil.io.model_files import read_file, to_json
from torchmil.io.outlines.shapes import outlines
from torchmil.report.outputs import overlay_names

# Extracted bags as shards, with their extractor and a list of the shards.
# A shard is named by a hash of its extractor and of its inputs' names and bytes. So a shard that exists is up
# to date, a changed image renames its shard, and no order of kills or ranks can alter the result.

_SMALLEST, _TYPICAL, _LARGEST = 16, 48, 256  # images in a shard


class ShardWriter:
    """The writer for `extract_to_folder`. A run's key is the name of its shard."""

    def __init__(self, inputs: Any, folder: Path, ranks: Ranks) -> None:
        self.inputs = inputs
        self.folder = folder
        self.fingerprint = ranks.first(lambda: _claim(folder, inputs.extractor))
        # A folder goes on as it was begun.
        stored = read_file(folder / EXTRACTOR_FILE, "extractor")[0]["extractor"]
        go_on_as(inputs.extractor, stored)
        ranks.first(lambda: _check_dropped(folder, inputs.names))

    def runs(self) -> list[range]:
        """Cut where a name's hash says so. An added or removed image then disturbs few shards, mostly one."""
        largest = _LARGEST if self.inputs.has_regions else 1  # a slide has a shard of its own
        runs = []
        start = 0
        for stop, name in enumerate(self.inputs.names, 1):
            marked = zlib.crc32(name.encode(errors="replace")) % _TYPICAL == 0 and stop - start >= _SMALLEST
            if marked or stop - start == largest or stop == len(self.inputs):
                runs.append(range(start, stop))
                start = stop
        return runs

    def plan(self, run: range) -> tuple[str, bool]:
        members = [(self.inputs.names[i], self.inputs.digest(i)) for i in run]
        digest = hashlib.sha256(to_json([self.fingerprint, members]).encode()).hexdigest()
        file = f"shard-{digest[:24]}.safetensors"
        try:
            # A shard with failures is not whole, so they are tried, and reported, again.
            return file, len(shards.read_shard(self.folder / file, self.fingerprint)[0]) == len(run)
        except InputError:
            return file, False  # absent or damaged

    def write(self, key: str, batches: list[Batch]) -> None:
        bags = Bags.cat([batch.bags for batch in batches])
        bags.names = [self.inputs.names[i] for batch in batches for i in batch.positions]
        layouts = [layout for batch in batches for layout in batch.layouts]
        shards.write_shard(self.folder / key, bags, layouts, self.fingerprint)

    def finish(self, written: dict[str, list[str]], unreadable: dict[str, str]) -> None:
        """Switch to the new list in one step; only then remove outdated shards and partial files."""
        if not written:
            raise InputError(f"none of the {self.inputs.unit}s could be read")
        paths = map(os.path.abspath, self.inputs.files if self.inputs.has_regions else ())
        shards.write_manifest(
            self.folder, self.fingerprint, written, unreadable, dict(zip(self.inputs.names, paths))
        )
        for path in self.folder.iterdir():
            ours = path.name.startswith((".shard-", f".{EXTRACTOR_FILE}", f".{MANIFEST_FILE}"))
            outdated = SHARD_NAME.fullmatch(path.name) and path.name not in written
            if outdated or (ours and path.suffix == PARTIAL):
                path.unlink(missing_ok=True)


def _claim(folder: Path, extractor: Extractor) -> str:
    """Record the configuration in a new folder, or check the one that is there. Returns its fingerprint."""
    if (folder / EXTRACTOR_FILE).exists():
        stored = read_extractor(folder / EXTRACTOR_FILE)
        theirs, ours = ({"bits": 16} | origin_of(each) for each in (stored.extractor, extractor))
        if how := differences(theirs, ours, exact=True):
            raise InputError(
                f"{folder}: holds bags of another configuration, with {how}; "
                f"use the same options ({how.options}), or another folder"
            )
        if stored.extractor.scale != extractor.scale:  # the images have changed
            write_scale(folder / EXTRACTOR_FILE, extractor.scale)
        return stored.fingerprint
    if (folder / MANIFEST_FILE).exists():
        raise InputError(
            f"{folder}: already has a {MANIFEST_FILE}, and no {EXTRACTOR_FILE}; use another folder"
        )
    write_extractor(folder / EXTRACTOR_FILE, extractor)
    return fingerprint(extractor)


def _check_dropped(folder: Path, names: list[str]) -> None:
    """The folder follows its inputs, so bags whose input is gone are removed, but never unannounced."""
    try:
        held = ShardFolder(folder).names
    except InputError:
        return  # new, unfinished or damaged
    gone = sorted(set(held).difference(names))
    if 2 * len(gone) > len(held):
        raise InputError(
            f"{folder}: holds the bags of other inputs, such as {listing(gone, 3)}, and would lose "
            f"{len(gone)} of its {len(held)}; use another folder, or delete this one first"
        )
    if gone:
        warnings.warn(f"{folder}: removing the bags of {listing(gone)}, whose files are gone", stacklevel=2)


# The loop.

# A writer claims the folder when it is made. It has ``runs()`` of positions, each of which becomes one file;
# ``plan(run)``, which gives that file's key and whether it is up to date; ``write``; and ``finish``.
FORMATS: dict[str, Callable[..., ShardWriter | H5Writer]] = {
    "shards": ShardWriter,
    **{layout: partial(H5Writer, layout=layout) for layout in LAYOUTS},
}


class _Outcome(NamedTuple):
    key: str
    names: list[str]
    reused: bool
    failures: list[tuple[int, InputError]]


def extract_to_folder(
    inputs: Any, folder: Path, ranks: Ranks, on_error: OnError, kind: str = "shards"
) -> tuple[int, int]:
    """Bring ``folder`` up to date with `Images` or `Slides` that have their extractor.

    Returns how many bags it holds, and how many were already there. Only rank 0 gets these counts, and is
    told of the failures.
    """
    outcomes = []
    with (
        _sole_writer(folder, ranks),
        progress_bar(len(inputs), "extracting", inputs.progress, inputs.unit) as bar,
    ):
        writer = FORMATS[kind](inputs, folder, ranks)
        runs = writer.runs()
        costs = [sum(map(inputs.cost, run)) for run in runs]
        for outcome in ranks.share(runs, partial(_extract, inputs, writer), costs, ahead=len(runs)):
            outcomes.append(outcome)
            for position, error in outcome.failures:
                on_error(position, error)
            bar.update(len(outcome.names) + len(outcome.failures))
        written = {outcome.key: outcome.names for outcome in outcomes if outcome.names}
        unreadable = {
            inputs.names[position]: str(error).removeprefix(f"{inputs.files[position]}: ")
            for outcome in outcomes
            for position, error in outcome.failures
        }
        ranks.first(lambda: writer.finish(written, unreadable))
    total = sum(len(outcome.names) for outcome in outcomes)
    return total, sum(len(outcome.names) for outcome in outcomes if outcome.reused)


def _extract(inputs: Any, writer: ShardWriter | H5Writer, runs: list[range]) -> Iterator[_Outcome]:
    """One stream serves all the runs, so decoding never stops between files."""
    plans, ahead = tee((run, *writer.plan(run)) for run in runs)
    failures: list[tuple[int, InputError]] = []
    missing = (() if done else run for run, _, done in ahead)
    for (run, key, done), batches in zip(
        plans, inputs.read_blocks(missing, lambda *each: failures.append(each))
    ):
        if batches:
            writer.write(key, batches)
        stored = run if done else [position for batch in batches for position in batch.positions]
        yield _Outcome(key, [inputs.names[position] for position in stored], done, failures.copy())
        failures.clear()


@contextmanager
def _sole_writer(folder: Path, ranks: Ranks) -> Iterator[None]:
    """Keep other runs out of a folder. The system frees the lock of a run that is killed."""
    from filelock import FileLock, Timeout

    lock = FileLock(folder / ".lock", blocking=False)

    def acquire() -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise InputError(
                f"{folder}: another torchmil extract is writing here; wait for it, or use another folder"
            ) from None
        except (OSError, NotImplementedError) as error:  # some network file systems have no locks
            warnings.warn(f"{folder}: cannot be locked ({error}); run one extract at a time", stacklevel=2)

    try:
        ranks.first(acquire)
        yield
    finally:
        lock.release()


# Show what an extraction would keep of each slide, from its overview alone.

_SIDE = 1600


class Preview(NamedTuple):
    """A slide's number of tiles, the tissue in them, and the share of likely tissue that they miss."""

    name: str
    tiles: int
    mm2: float
    dropped_share: float


def write_previews(slides: Slides, folder: Path, on_error: OnError) -> Iterator[Preview]:
    """Write a picture and the tissue's outlines for each slide. One without any tile gets its files too."""
    pictures = [folder / name for name in overlay_names(slides.names, ".jpg")]
    shapes = {
        position: folder / name
        for position, name in enumerate(overlay_names(slides.names, ".geojson"))
        if slides.tissue_file(position) is None
    }
    check_own([*pictures, *shapes.values()])
    for position, name in enumerate(slides.names):
        with reporting(position, on_error), slides.open(position) as slide:
            tiles, coverage = survey_tiles(slide, slides.tiling)
            picture = tissue_picture(slide.overview(_SIDE), tiles, coverage.kept, coverage.dropped)
            write_own(pictures[position], encode(picture, "JPEG", quality=85))
            tissue = slide.tissue(slides.tiling).mask
            across, down = np.divide(slide.size, tissue.shape[::-1]).tolist()
            found = outlines(np.where(tissue, 0, -1), ["Tissue"], (across, down), slide.geometry)
            if position in shapes:
                write_own(shapes[position], json.dumps(found).encode())
            mm2 = slide.geometry.mm2(coverage.kept.sum() * across * down)
            yield Preview(name, len(tiles.coords), float(mm2 or 0), coverage.dropped_share)
            check_tiles(slide, slides.tiling, tiles, coverage)
