"""Annotate a set of inputs into files, in flat memory, in one process or several."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from torchmil.annotation import Annotation
from torchmil.annotator import Annotator
from torchmil.drawing.overlays import overlay
from torchmil.errors import InputError, OnError
from torchmil.inputs import Inputs
from torchmil.io.atomic import write_bytes
from torchmil.io.images.pixels import encode
from torchmil.report.html_report import Report
from torchmil.report.writers import (
    Writer,
    csv_writer,
    instance_writer,
    jsonl_writer,
    overlay_names,
    text_file,
)
from torchmil.runtime import spans
from torchmil.runtime.progress import progress_bar
from torchmil.runtime.ranks import Ranks


@dataclass
class Outputs:
    """Where the results go. Predictions without a path go to stdout."""

    predictions: Path | None = None
    instances: Path | None = None
    overlays: Path | None = None
    report: Path | None = None


def write_annotations(
    annotator: Annotator, inputs: Inputs, outputs: Outputs, ranks: Ranks, on_error: OnError
) -> int:
    """Returns how many were annotated. Each rank draws its own overlays; rank 0 writes the rest."""
    pictures = _overlay_paths(inputs, outputs.overlays)

    def work(blocks: list[range]) -> Iterator[tuple[list[Annotation], list[tuple[int, InputError]]]]:
        failures: list[tuple[int, InputError]] = []
        for batches in inputs.blocks(annotator.extractor_, blocks, lambda *failure: failures.append(failure)):
            results = []
            for batch in batches:
                for position, result in zip(batch.positions, annotator.annotate_batch(inputs, batch)):
                    if pictures:
                        write_bytes(pictures[position], encode(overlay(result), "PNG", compress_level=1))
                    # Only the report needs pictures, which are most of what would travel to rank 0.
                    results.append(result if outputs.report else replace(result, layout=None, source=None))
            yield results, failures.copy()
            failures.clear()

    # The same blocks for any number of ranks, so the same batches, and the same rounding.
    blocks = [
        range(len(inputs))[span]
        for span in spans(len(inputs), min(inputs.most_per_block, max(8, len(inputs) // 16)))
    ]
    leader, done = ranks.rank == 0, 0
    with (
        _writers(annotator, outputs if leader else None) as writers,
        progress_bar(len(inputs), "annotating", annotator.progress if leader else False) as bar,
    ):
        for results, failures in ranks.share(blocks, work):
            for failure in failures:
                on_error(*failure)
            for write in writers:
                for result in results:
                    write(result)
            done += len(results)
            bar.update(len(results) + len(failures))
        if not ranks.first(lambda: done):
            raise InputError(f"{inputs.where}: nothing could be read")
    return done


def _overlay_paths(inputs: Inputs, folder: Path | None) -> list[Path]:
    if folder is None:
        return []
    if not inputs.has_regions:
        raise InputError(
            f"{inputs.where}: bags of features have no picture to draw overlays on; use --instances"
        )
    paths = [folder / name for name in overlay_names(inputs.names)]
    if {p.resolve() for p in paths} & {Path(p).resolve() for p in inputs.files}:
        raise InputError(
            f"{folder}: overlays there would replace the images themselves; choose another folder"
        )
    return paths


@contextmanager
def _writers(annotator: Annotator, outputs: Outputs | None) -> Iterator[list[Writer]]:
    if outputs is None:
        yield []
        return
    terms, path = annotator.terms_, outputs.predictions
    report = Report(annotator)
    with ExitStack() as stack:
        file = sys.stdout if path is None else stack.enter_context(text_file(path))
        writers = [(jsonl_writer if path and path.suffix.lower() == ".jsonl" else csv_writer)(file, terms)]
        if outputs.instances:
            writers.append(instance_writer(stack.enter_context(text_file(outputs.instances)), terms))
        yield [*writers, report.add] if outputs.report else writers
    if outputs.report:
        report.write(outputs.report)
