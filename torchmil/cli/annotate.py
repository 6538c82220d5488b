"""``torchmil annotate`` and ``export``, which put a fitted model to use."""

from pathlib import Path
from typing import Annotated

from typer import Option

from torchmil.cli.options import (
    Coverage,
    Device,
    InputOptions,
    Lesion,
    ModelFile,
    ReportPath,
    Seed,
    Sensitivity,
    TopK,
    file_option,
)
from torchmil.cli.printing import plain, say
from torchmil.core.errors import InputError, reraise


def annotate(
    model: ModelFile,
    options: InputOptions,
    out: Annotated[Path | None, file_option("A .csv or .jsonl file. [default: CSV on stdout]")] = None,
    overlays: Annotated[
        Path | None, Option(help="A folder for pictures of which region earned each term.")
    ] = None,
    full_size: Annotated[bool, Option("--full-size", help="Draw overlays at each image's own size.")] = False,
    masks: Annotated[Path | None, Option(help="A folder for a palette PNG of each image's terms.")] = None,
    outlines: Annotated[Path | None, Option(help="A folder for each image's outlines, for QuPath.")] = None,
    areas: Annotated[bool, Option("--areas", help="Add each term's share of the image.")] = False,
    report: ReportPath = None,
    instances: Annotated[
        Path | None, file_option("A CSV of every instance's scores and coordinates.")
    ] = None,
    top_k: TopK = None,
    lesion: Lesion = None,
    coverage: Coverage = None,
    sensitivity: Sensitivity = None,
    times: Annotated[
        str | None,
        Option(
            metavar="T,T", help="For survival: when to give the chance of no event. [default: by the data]"
        ),
    ] = None,
    device: Device = "auto",
    seed: Seed = 0,
) -> None:
    """Give new images their terms, or their number, grade or risk. Also runs under torchrun."""
    from torchmil.cli.annotating import Outputs, write_annotations
    from torchmil.cli.opening import (
        covariate_names,
        load_model,
        open_with_covariates,
        placing,
        set_up,
        warn_of_no_effect,
    )
    from torchmil.cli.outputs import (
        Failures,
        check_apart,
        check_outputs,
        check_suffix,
        new_report,
        report_page,
    )
    from torchmil.core.ranks import join_ranks
    from torchmil.io import check_writable

    check_suffix(out, ".csv", ".jsonl")
    check_outputs([out, instances, report_page(report, options)], model, *options.paths)
    for folder in filter(None, (overlays, masks)):
        check_apart(folder, options.images)
    if outlines is not None:
        check_writable(outlines, folder=True)
    if full_size and overlays is None:
        warn_of_no_effect(["--full-size"], "without --overlays DIR")
    if seed:
        warn_of_no_effect(["--seed"], "here, since a fitted model keeps the one that fit was given")
    outputs = Outputs(out, instances, overlays, report, masks, outlines, areas, None if full_size else 640)
    with join_ranks(device) as ranks:
        annotator = load_model(model)
        inputs, covariates = open_with_covariates(options, covariate_names(annotator, options))
        set_up(annotator, inputs, options, ranks.device, top_k, lesion, sensitivity)
        if not outputs.show_masks:
            warn_of_no_effect(
                placing(inputs, options), "without a map, such as --outlines DIR or --report FILE"
            )
        failures = Failures(quiet=ranks.rank > 0)
        on_error = failures if len(inputs) > 1 else reraise
        page = new_report(annotator, model, options, coverage)
        done = write_annotations(
            annotator, inputs, outputs, ranks, on_error, coverage, _times(times), covariates, page, say
        )
    written = [str(path) for path in vars(outputs).values() if isinstance(path, Path | str)]
    if ranks.rank == 0 and written:
        say(f"Annotated {done} of {len(inputs)}; wrote {', '.join(written)}")
    failures.finish()


def _times(text: str | None) -> list[float]:
    try:
        return [] if text is None else [float(part) for part in text.split(",")]
    except ValueError as error:
        raise InputError(
            f"--times must be numbers with commas between, as in 365,1825; got {text!r}"
        ) from error


def export(
    model: ModelFile,
    out: Annotated[Path, file_option("A .pt2 or .onnx file.")],
    tiles: Annotated[
        bool, Option("--tiles", help="For a model of slides with a backbone: take tiles, not features.")
    ] = False,
    images: Annotated[
        tuple[int, int] | None,
        Option(metavar="HEIGHT WIDTH", help="Take images of this size, and give their confidences and maps."),
    ] = None,
) -> None:
    """Write a model as a PyTorch or an ONNX file. By default, it takes one bag of any size."""
    from torchmil.annotator import export as job
    from torchmil.annotator.estimator import load
    from torchmil.cli.outputs import check_outputs

    check_outputs([out], model)
    loaded = load(model, "cpu")
    record = job.export(loaded, out, tiles=tiles, images=images)
    inputs = ", ".join(f"{name} {tuple(shape)}".replace("'", "") for name, shape in record["inputs"].items())
    print(plain(f"Wrote {out}, which takes {inputs}, and gives {' and '.join(record['outputs'])}"))
