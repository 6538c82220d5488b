"""``torchmil evaluate``."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Option

from torchmil.cli.decision_options import Coverage, TopK
from torchmil.cli.options import (
    BagBy,
    BatchSize,
    Device,
    Encoding,
    ImageColumn,
    Images,
    JoinOn,
    Json,
    LabelColumn,
    LabelTable,
    Model,
    ReportFile,
    Seed,
    Sheet,
    SkipMissing,
    Slides,
)
from torchmil.cli.printing import print_json, print_scores, say
from torchmil.cli.slide_options import KeepInk, Mpp, Overlap, SlideFolder, SlideMpp, SlideOptions, Tile
from torchmil.errors import InputError


def evaluate(
    model: Model,
    images: Images,
    labels: LabelTable = None,
    masks: Annotated[
        Path | None, Option(help="A folder of masks or GeoJSON, named like their images.")
    ] = None,
    mask_values: Annotated[Path | None, Option(help="A table of value,term for the masks.")] = None,
    groups: Annotated[
        str | None,
        Option(metavar="COLUMN", help="A column, such as the patient, for the intervals to resample."),
    ] = None,
    top_k: TopK = None,
    coverage: Coverage = None,
    label_column: LabelColumn = None,
    image_column: ImageColumn = None,
    encoding: Encoding = None,
    sheet: Sheet = None,
    slides: Slides = None,
    join_on: JoinOn = None,
    bag_by: BagBy = None,
    skip_missing: SkipMissing = False,
    as_json: Json = False,
    report: ReportFile = None,
    mpp: Mpp = None,
    tile: Tile = None,
    slide_mpp: SlideMpp = None,
    overlap: Overlap = None,
    keep_ink: KeepInk = False,
    slide_folder: SlideFolder = None,
    batch_size: BatchSize = None,
    device: Device = "auto",
    seed: Seed = 0,
) -> None:
    """Score a model on labelled images, overall and per term, with confidence intervals."""
    from torchmil.cli.common import Failures, TableOptions, check_outputs, open_labelled, open_model
    from torchmil.evaluation.assessment import assess
    from torchmil.report import Report

    if mask_values and not masks:
        raise InputError("--masks and --mask-values go together")
    outlines = (masks, mask_values) if masks else None
    check_outputs([report], model, images, labels, slides, mask_values)
    table = TableOptions(
        labels, label_column, image_column, encoding, sheet, slides, join_on, bag_by, skip_missing
    )
    (inputs, truth), failures = open_labelled(images, table), Failures()
    if masks and not inputs.has_regions:
        raise InputError(f"{inputs.where}: these bags have no regions to hold against --masks")
    annotator = open_model(model, batch_size, device)
    annotator.set_params(top_k=top_k or annotator.top_k)
    SlideOptions(mpp, tile, slide_mpp, overlap, keep_ink=keep_ink).apply(annotator, inputs, slide_folder)
    page = Report(annotator)
    scores = assess(
        annotator,
        inputs,
        truth,
        outlines,
        failures,
        page.add if report else None,
        groups=truth.column(groups) if groups else None,
        coverage=coverage,
        seed=seed,
    )
    if groups is None and (patients := truth.patient_columns()):
        say(
            f"warning: several images share a value of {patients[0]!r}, so intervals that take them as "
            f"independent are too narrow; resample them together with --groups {shlex.quote(patients[0])}"
        )
    (print_json if as_json else print_scores)(scores)
    if report:
        page.write(report, scores)
    failures.finish()
