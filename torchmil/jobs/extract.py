"""Extract images or slides into a folder. One loop serves every format, and resumes after a kill."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import tee
from pathlib import Path
from typing import Any, NamedTuple

from torchmil.errors import InputError, OnError
from torchmil.jobs.h5_folder import H5Writer
from torchmil.jobs.h5_layouts import LAYOUTS
from torchmil.jobs.shard_folder import ShardWriter
from torchmil.runtime.progress import progress_bar
from torchmil.runtime.ranks import Ranks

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
