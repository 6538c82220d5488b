"""``torchmil evaluate``."""

from pathlib import Path
from typing import Annotated

from typer import Option

from torchmil.cli.options import (
    BatchSize,
    Device,
    Images,
    Json,
    LabelTable,
    Model,
    ReportFile,
    Seed,
)
from torchmil.cli.printing import print_json, print_scores
from torchmil.errors import InputError


def evaluate(
    model: Model,
    images: Images,
    labels: LabelTable = None,
    masks: Annotated[Path | None, Option(help="A folder of masks, named like their images.")] = None,
    mask_values: Annotated[Path | None, Option(help="A table of value,term for the masks.")] = None,
    as_json: Json = False,
    report: ReportFile = None,
    batch_size: BatchSize = None,
    device: Device = "auto",
    seed: Seed = 0,
) -> None:
    """Score a model on labelled images, overall and per term."""
    from torchmil.cli.common import Failures, check_outputs, open_labels, open_model
    from torchmil.evaluation.assessment import assess
    from torchmil.inputs import open_inputs
    from torchmil.report import Report

    if (masks is None) != (mask_values is None):
        raise InputError("--masks and --mask-values go together")
    outlines = (masks, mask_values) if masks and mask_values else None
    check_outputs([report], model, images, labels)
    inputs, failures = open_inputs([images]), Failures()
    table, annotator = open_labels(labels, inputs), open_model(model, batch_size, device)
    page = Report(annotator)
    scores = assess(annotator, inputs, table, outlines, failures, page.add if report else None)
    (print_json if as_json else print_scores)(scores)
    if report:
        page.write(report)
    failures.finish()
