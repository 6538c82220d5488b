"""Annotate some inputs into files."""

import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from torchmil.annotator.annotation import Annotation
from torchmil.annotator.covariates import CovariatesLike
from torchmil.annotator.estimator import Annotator
from torchmil.annotator.predicting import warn_of_unfamiliar
from torchmil.annotator.preparing import prepare
from torchmil.core.errors import InputError, OnError, listing
from torchmil.core.memory import spans
from torchmil.core.progress import progress_bar
from torchmil.core.ranks import Ranks
from torchmil.inputs.opening import InputsLike
from torchmil.io.files import PathLike
from torchmil.report.html_report import Report
from torchmil.report.outputs import (
    ImageFiles,
    SetOf,
    Writer,
    answer_writer,
    csv_writer,
    instance_writer,
    jsonl_writer,
    text_file,
)


@dataclass
class Outputs:
    """Where the results go. Predictions without a path go to stdout."""

    predictions: Path | None = None
    instances: Path | None = None
    overlays: Path | None = None
    report: PathLike | None = None
    masks: Path | None = None
    outlines: Path | None = None
    areas: bool = False  # whether the predictions have each term's share of the image
    overlay_side: int | None = 640

    @property
    def show_masks(self) -> bool:
        return bool(self.overlays or self.masks or self.outlines or self.areas or self.report)


class _Block(NamedTuple):
    """What a rank made of one block of inputs."""

    results: list[Annotation]
    failures: list[tuple[int, InputError]]
    undrawn: list[InputError]


def write_annotations(
    annotator: Annotator,
    images: InputsLike,
    outputs: Outputs,
    ranks: Ranks,
    on_error: OnError,
    coverage: float | None = None,
    times: Sequence[float] = (),
    covariates: CovariatesLike | None = None,
    report: Report | None = None,
    announce: Callable[[str], object] = print,
) -> int:
    """Returns how many were annotated. Each rank draws its own overlays; rank 0 writes the rest.

    With ``coverage``, the predictions have each image's set, and with ``times`` its survival. An overlay
    that cannot be written raises its error only after everything else is saved. ``report`` is the one to
    fill, and ``announce`` is told its size.
    """
    inputs, predictor = prepare(annotator, images, covariates)
    predictor.ask_for(coverage, times)
    answer = list(predictor.answer_columns(np.zeros((0, 1))))
    coverage = None if answer else coverage  # an outcome's intervals are among its answer
    report = report or Report(annotator, coverage=coverage)
    folders = {"overlays": outputs.overlays, "masks": outputs.masks, "outlines": outputs.outlines}
    files = ImageFiles(inputs.parts, folders, outputs.overlay_side, annotator.terms_)
    named = {
        Path(path).resolve() for path in (outputs.predictions, outputs.instances, outputs.report) if path
    }
    if clashing := [path for path in files.paths if path.resolve() in named]:
        raise InputError(f"{clashing[0]}: would be written twice; give that output another name")
    if outputs.areas and not inputs.has_places():
        raise InputError(f"{inputs.where}: bags without coordinates have no areas; leave out --areas")

    def work(blocks: list[range]) -> Iterator[_Block]:
        failures: list[tuple[int, InputError]] = []
        for batches in inputs.read_blocks(blocks, lambda *failure: failures.append(failure)):
            results, undrawn = [], []
            for _, result in predictor.annotate(inputs, batches):
                undrawn += [error for part in result.parts or [result] for error in files.write(part)]
                results.append(_for_rank_zero(result, outputs))
            yield _Block(results, failures.copy(), undrawn)
            failures.clear()

    # The same blocks for any number of ranks, so the same batches, and the same rounding.
    step = min(inputs.most_per_block, max(8, len(inputs) // 16))
    blocks = [range(len(inputs))[span] for span in spans(len(inputs), step)]
    leader = ranks.rank == 0
    done = 0
    errors: list[InputError] = []
    unfamiliar: list[str] = []
    not_outlined: list[str] = []
    unscaled: list[str] = []
    sets: dict[Annotation, list[str] | None] = {}
    set_of = None if coverage is None else sets.pop
    mm2 = outputs.areas and not inputs.parts.has_regions
    with (
        _writers(annotator, outputs if leader else None, set_of, mm2, answer) as writers,
        progress_bar(len(inputs), "annotating", annotator.progress if leader else False, inputs.unit) as bar,
    ):
        for results, failures, undrawn in ranks.share(blocks, work):
            errors += undrawn
            for failure in failures:
                on_error(*failure)
            if coverage is not None and leader:  # a block at a time, since each call finds the cut again
                confidences = [list(result.scores.values()) for result in results]
                sets.update(zip(results, predictor.model.sets_from(confidences, coverage)))
            unfamiliar += [result.name for result in results if result.unfamiliar]
            if mm2:
                unscaled += [result.name for result in results if result.areas_mm2 is None]
            if outputs.show_masks:
                not_outlined += [f"{each.name} ({term})" for each in results for term in each.not_outlined]
            for write in writers:
                for result in results:
                    write(result)
            for result in results if outputs.report else ():
                report.add(result)
            done += len(results)
            bar.update(len(results) + len(failures))
        if not ranks.first(lambda: done):
            raise InputError(f"{inputs.where}: none of these could be used")
    warn_of_unfamiliar(unfamiliar, done)
    if not_outlined:
        warnings.warn(
            f"{len(not_outlined)} terms were called although no place was outlined for them, so check these "
            f"by eye: {listing(not_outlined)}",
            stacklevel=2,
        )
    if unscaled:
        warnings.warn(
            f"{listing(unscaled, 3)}: no mm², since the true resolution is not known, and a magnification "
            "such as 20x is too rough; give --slide-folder or --slide-mpp",
            stacklevel=2,
        )
    if leader:
        files.write_values()
    if outputs.report:
        of_ranks = ranks.everyone(lambda: list(report.notes))
        report.notes += [*chain.from_iterable(of_ranks[1:]), *map(str, errors)]
    if outputs.report and leader:
        report.write(outputs.report, announce=announce)
    if errors and leader:
        raise InputError(
            f"{errors[0]}; {len(errors)} of the files for {done} images are missing, and all else is saved"
        )
    return done


def _for_rank_zero(result: Annotation, outputs: Outputs) -> Annotation:
    """Only what the tables and the report need, since masks and pictures would be most of what travels."""
    parts = tuple(_for_rank_zero(part, outputs) for part in result.parts) if outputs.report else ()
    light = replace(result, parts=parts)
    if not outputs.report:
        light = replace(light, located=None, layout=None, source=None)
    else:
        light = replace(light, located=result.score_map)
    if outputs.show_masks:
        light.not_outlined = result.not_outlined
    if outputs.areas:
        light.areas = result.areas
        light.areas_mm2 = result.areas_mm2
    if outputs.instances:
        light.centres = result.centres
    return light


@contextmanager
def _writers(
    annotator: Annotator, outputs: Outputs | None, set_of: SetOf | None, mm2: bool, answer: list[str]
) -> Iterator[list[Writer]]:
    if outputs is None:
        yield []
        return
    terms = annotator.terms_
    path = outputs.predictions
    with ExitStack() as stack:
        file = sys.stdout if path is None else stack.enter_context(text_file(path))
        if path and path.suffix.lower() == ".jsonl":
            writers = [jsonl_writer(file, terms, set_of, outputs.areas, mm2)]
        elif answer:
            writers = [answer_writer(file, answer, terms[0], outputs.areas, mm2)]
        else:
            writers = [csv_writer(file, terms, set_of, outputs.areas, mm2)]
        if outputs.instances:
            writers.append(instance_writer(stack.enter_context(text_file(outputs.instances)), terms))
        yield writers
