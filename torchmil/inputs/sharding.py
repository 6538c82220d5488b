"""Extract a folder of images into shards, resumably.

A shard is named by a hash of its extractor and of its images' names and bytes. So a shard that exists
is up to date, a changed image renames its shard, and no order of kills or ranks can alter the result.
"""

import hashlib
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import tee
from pathlib import Path
from typing import NamedTuple

from torchmil.bags import Bags
from torchmil.errors import InputError, OnError, listing
from torchmil.extraction import Extractor, TileExtractor, files
from torchmil.inputs.base import Inputs
from torchmil.io.atomic import PARTIAL
from torchmil.io.bags.shards import (
    EXTRACTOR_FILE,
    MANIFEST_FILE,
    SHARD_NAME,
    ShardFolder,
    read_shard,
    write_manifest,
    write_shard,
)
from torchmil.io.model_files import to_json
from torchmil.io.slides.opening import slide_digest, slide_files
from torchmil.runtime.progress import Progress, progress_bar
from torchmil.runtime.ranks import Ranks

_SMALLEST, _TYPICAL, _LARGEST = 16, 48, 256


class _Outcome(NamedTuple):
    file: str
    names: list[str]
    reused: bool
    failures: list[tuple[int, InputError]]


def extract_to_folder(
    images: Inputs, extractor: Extractor, folder: Path, ranks: Ranks, on_error: OnError, progress: Progress
) -> tuple[int, int]:
    """Bring ``folder`` up to date. Returns how many bags it holds, and how many were already there.

    Only rank 0 gets these counts, and is told of the failures.
    """
    with sole_writer(folder, ranks):
        return _extract(images, extractor, folder, ranks, on_error, progress)


@contextmanager
def sole_writer(folder: Path, ranks: Ranks) -> Iterator[None]:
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


def work_costs(images: Inputs, extractor: Extractor, runs: list[range]) -> list[int]:
    """Images take alike. A slide's bytes follow its tissue, since glass compresses to little."""
    if not isinstance(extractor, TileExtractor):
        return list(map(len, runs))
    parts = ([part for i in run for part in slide_files(Path(images.files[i]))] for run in runs)
    return [1 + sum(part.stat().st_size for part in each if part.is_file()) for each in parts]


def _extract(
    images: Inputs, extractor: Extractor, folder: Path, ranks: Ranks, on_error: OnError, progress: Progress
) -> tuple[int, int]:
    fingerprint = ranks.first(lambda: _claim(folder, extractor))
    ranks.first(lambda: _check_dropped(folder, images.names))
    slides, outcomes = isinstance(extractor, TileExtractor), []
    runs = [range(i, i + 1) for i in range(len(images))] if slides else list(_runs(images.names))
    shown = progress if ranks.rank == 0 else False
    with progress_bar(len(images), "extracting", shown, "slide" if slides else "image") as bar:
        work = partial(_shards, images, extractor, fingerprint, folder)
        for outcome in ranks.share(runs, work, work_costs(images, extractor, runs), ahead=len(runs)):
            outcomes.append(outcome)
            for position, error in outcome.failures:
                on_error(position, error)
            bar.update(len(outcome.names) + len(outcome.failures))
    shards = {outcome.file: outcome.names for outcome in outcomes if outcome.names}
    unreadable = [images.names[position] for outcome in outcomes for position, _ in outcome.failures]
    ranks.first(lambda: _finish(folder, fingerprint, shards, unreadable))
    return sum(map(len, shards.values())), sum(len(outcome.names) for outcome in outcomes if outcome.reused)


def _claim(folder: Path, extractor: Extractor) -> str:
    """Record the configuration in a new folder, or check the one that is there. Returns its fingerprint."""
    if (folder / EXTRACTOR_FILE).exists():
        stored = files.read_extractor(folder / EXTRACTOR_FILE)
        if differing := files.differences(extractor, stored.extractor):
            raise InputError(
                f"{folder}: holds bags of another configuration (different {' and '.join(differing)}); "
                "use the same options, or another folder"
            )
        return stored.fingerprint
    if (folder / MANIFEST_FILE).exists():
        raise InputError(
            f"{folder}: already has a {MANIFEST_FILE}, and no {EXTRACTOR_FILE}; use another folder"
        )
    files.write_extractor(folder / EXTRACTOR_FILE, extractor)
    return files.fingerprint(extractor)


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


def _runs(names: list[str]) -> Iterator[range]:
    """Cut where a name's hash says so. An added or removed image then disturbs few shards, mostly one."""
    start = 0
    for stop, name in enumerate(names, 1):
        marked = zlib.crc32(name.encode(errors="replace")) % _TYPICAL == 0 and stop - start >= _SMALLEST
        if marked or stop - start == _LARGEST or stop == len(names):
            yield range(start, stop)
            start = stop


def source_hash(path: Path, extractor: Extractor) -> str:
    """Changes when a file does, or the resolution that a slide is said to have."""
    if isinstance(extractor, TileExtractor):
        return f"{slide_digest(Path(path))} {extractor.tiling.slide_mpp}"
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return "unreadable"  # decoding will name the cause


def _plan(
    images: Inputs, extractor: Extractor, fingerprint: str, folder: Path, run: range
) -> tuple[range, str, bool]:
    """A run, its shard's name, and whether that shard is already whole."""
    members = [(images.names[i], source_hash(images.files[i], extractor)) for i in run]
    file = f"shard-{hashlib.sha256(to_json([fingerprint, members]).encode()).hexdigest()[:24]}.safetensors"
    try:
        # A shard with failures is not whole, so they are tried, and reported, again.
        return run, file, len(read_shard(folder / file, fingerprint)[0]) == len(run)
    except InputError:
        return run, file, False  # absent or damaged


def _shards(
    images: Inputs, extractor: Extractor, fingerprint: str, folder: Path, runs: list[range]
) -> Iterator[_Outcome]:
    """One stream of images serves all the runs, so decoding never stops between shards."""
    plans, ahead = tee(map(partial(_plan, images, extractor, fingerprint, folder), runs))
    failures: list[tuple[int, InputError]] = []
    blocks = images.blocks(
        extractor,
        (() if whole else run for run, _, whole in ahead),
        lambda *failure: failures.append(failure),
    )
    for (run, file, whole), batches in zip(plans, blocks):
        names = [
            images.names[i] for i in (run if whole else (i for batch in batches for i in batch.positions))
        ]
        if batches:
            bags = Bags.cat([batch.bags for batch in batches])
            bags.names = names
            write_shard(
                folder / file, bags, [each for batch in batches for each in batch.layouts], fingerprint
            )
        yield _Outcome(file, names, whole, failures.copy())
        failures.clear()


def _finish(folder: Path, fingerprint: str, shards: dict[str, list[str]], unreadable: list[str]) -> None:
    """Switch to the new list in one step; only then remove outdated shards, and what kills left behind."""
    if not shards:
        raise InputError("none of the images could be read")
    write_manifest(folder, fingerprint, shards, unreadable)
    for path in folder.iterdir():
        left_behind = (
            path.name.startswith((".shard-", f".{EXTRACTOR_FILE}", f".{MANIFEST_FILE}"))
            and path.suffix == PARTIAL
        )
        if left_behind or (SHARD_NAME.fullmatch(path.name) and path.name not in shards):
            path.unlink(missing_ok=True)
