"""``torchmil annotate``."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from torchmil.cli.decision_options import Coverage, TopK
from torchmil.cli.options import (
    INPUTS,
    BagBy,
    BatchSize,
    Device,
    Encoding,
    ImageColumn,
    Model,
    ReportFile,
    Seed,
    Sheet,
    SkipMissing,
    Slides,
)
from torchmil.cli.paths import file_option
from torchmil.cli.printing import say
from torchmil.cli.slide_options import KeepInk, Mpp, Overlap, SlideFolder, SlideMpp, SlideOptions, Tile
from torchmil.errors import InputError, reraise


def annotate(
    model: Model,
    images: Annotated[
        list[Path], Argument(metavar="IMAGES...", help=f"Image or feature files. Or: {INPUTS}")
    ],
    out: Annotated[Path | None, file_option("A .csv or .jsonl file. [default: CSV on stdout]")] = None,
    overlays: Annotated[
        Path | None, Option(help="A folder for pictures of which region earned each term.")
    ] = None,
    full_size: Annotated[bool, Option("--full-size", help="Draw overlays at each image's own size.")] = False,
    masks: Annotated[Path | None, Option(help="A folder for a palette PNG of each image's terms.")] = None,
    outlines: Annotated[Path | None, Option(help="A folder for each image's outlines, for QuPath.")] = None,
    areas: Annotated[bool, Option("--areas", help="Add each term's share of the image.")] = False,
    report: ReportFile = None,
    instances: Annotated[
        Path | None, file_option("A CSV of every instance's scores and coordinates.")
    ] = None,
    top_k: TopK = None,
    coverage: Coverage = None,
    image_column: ImageColumn = None,
    encoding: Encoding = None,
    sheet: Sheet = None,
    slides: Slides = None,
    bag_by: BagBy = None,
    skip_missing: SkipMissing = False,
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
    """Give new images their terms. Also runs under torchrun."""
    from torchmil.cli.common import Failures, TableOptions, check_outputs, open_model, open_unlabelled
    from torchmil.io import check_writable
    from torchmil.report.outputs import Outputs, write_annotations
    from torchmil.runtime.ranks import join_ranks

    outputs = Outputs(out, instances, overlays, report, masks, outlines, areas, None if full_size else 640)
    path = outputs.predictions
    if path is not None and path.suffix.lower() not in (".csv", ".jsonl", ""):
        raise InputError(f"{path}: --out must end in .csv or .jsonl")
    check_outputs([path, outputs.instances, outputs.report], model, slides, *images)
    table = TableOptions(
        slides=slides,
        bag_by=bag_by,
        image_column=image_column,
        encoding=encoding,
        sheet=sheet,
        skip_missing=skip_missing,
    )
    for folder in filter(None, (overlays, masks, outlines)):
        check_writable(folder, folder=True)
        if folder != outlines and any(source.resolve() in folder.resolve().parents for source in images):
            say(f"warning: {folder} lies among the images, so later runs will read its pictures too")
    with join_ranks(device) as ranks:
        inputs, failures = open_unlabelled(images, table), Failures(quiet=ranks.rank > 0)
        annotator = open_model(model, batch_size, ranks.device)
        annotator.set_params(top_k=top_k or annotator.top_k)
        SlideOptions(mpp, tile, slide_mpp, overlap, keep_ink=keep_ink).apply(annotator, inputs, slide_folder)
        done = write_annotations(
            annotator, inputs, outputs, ranks, failures if len(inputs) > 1 else reraise, coverage
        )
    if ranks.rank == 0 and (
        written := [str(path) for path in vars(outputs).values() if isinstance(path, Path)]
    ):
        say(f"Annotated {done} of {len(inputs)}; wrote {', '.join(written)}")
    failures.finish()
