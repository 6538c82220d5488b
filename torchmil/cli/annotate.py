"""``torchmil annotate``."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from torchmil.cli.options import (
    INPUTS,
    BatchSize,
    Device,
    Model,
    ReportFile,
    Seed,
)
from torchmil.cli.printing import say
from torchmil.errors import InputError, reraise


def annotate(
    model: Model,
    images: Annotated[
        list[Path], Argument(metavar="IMAGES...", help=f"Image or feature files. Or: {INPUTS}")
    ],
    out: Annotated[Path | None, Option(help="A .csv or .jsonl file. [default: CSV on stdout]")] = None,
    overlays: Annotated[
        Path | None, Option(help="A folder for pictures of which region earned each term.")
    ] = None,
    report: ReportFile = None,
    instances: Annotated[
        Path | None, Option(help="A CSV of every instance's scores and coordinates.")
    ] = None,
    batch_size: BatchSize = None,
    device: Device = "auto",
    seed: Seed = 0,
) -> None:
    """Give new images their terms. Also runs under torchrun."""
    from torchmil.cli.common import Failures, check_outputs, open_model
    from torchmil.inputs import open_inputs
    from torchmil.io import check_writable
    from torchmil.report.outputs import Outputs, write_annotations
    from torchmil.runtime.ranks import join_ranks

    outputs = Outputs(out, instances, overlays, report)
    path = outputs.predictions
    if path is not None and path.suffix.lower() not in (".csv", ".jsonl", ""):
        raise InputError(f"{path}: --out must end in .csv or .jsonl")
    check_outputs([path, outputs.instances, outputs.report], model, *images)
    if outputs.overlays:
        check_writable(outputs.overlays, folder=True)
        if any(folder.resolve() in outputs.overlays.resolve().parents for folder in images):
            say(
                f"warning: {outputs.overlays} lies among the images, so later runs will read the overlays too"
            )
    with join_ranks(device) as ranks:
        inputs, failures = open_inputs(images), Failures(quiet=ranks.rank > 0)
        annotator = open_model(model, batch_size, ranks.device)
        done = write_annotations(annotator, inputs, outputs, ranks, failures if len(inputs) > 1 else reraise)
    if ranks.rank == 0 and (written := [str(path) for path in vars(outputs).values() if path]):
        say(f"Annotated {done} of {len(inputs)}; wrote {', '.join(written)}")
    failures.finish()
