"""``torchmil suggest``."""

import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

from typer import Option

from torchmil.cli.options import Device, InputOptions, ModelFile, file_option
from torchmil.cli.printing import say


def suggest(
    model: ModelFile,
    options: InputOptions,
    count: Annotated[int, Option(min=1, help="How many images to list.")] = 20,
    out: Annotated[Path | None, file_option("A .csv file. [default: CSV on stdout]")] = None,
    device: Device = "auto",
) -> None:
    """List the images most worth labelling next, apart from the training set and those in --labels."""
    from torchmil.cli.opening import load_model, placing, set_up, warn_of_no_effect
    from torchmil.cli.outputs import Failures, check_outputs, check_suffix
    from torchmil.cli.tables import open_partly_labelled
    from torchmil.evaluation import suggestion
    from torchmil.report.writers import ScoreTable, as_list, as_text, text_file

    check_suffix(out, ".csv")
    check_outputs([out], model, *options.paths)
    annotator = load_model(model)
    inputs, labelled, covariates = open_partly_labelled(options, annotator)
    set_up(annotator, inputs, options, device)
    warn_of_no_effect(placing(inputs, options), "on feature files here, since suggest draws no map")
    failures = Failures()
    chosen = suggestion.suggest(
        annotator, inputs, count, labelled=labelled, on_error=failures, covariates=covariates
    )
    with nullcontext(sys.stdout) if out is None else text_file(out) as file:
        rows = ScoreTable(file, ["image", "uncertainty", "predicted"], [])
        for each in chosen:
            rows.add([as_text(each.name), f"{each.uncertainty:.3f}", as_list(each.terms)])
    if len(chosen) < count:
        say(f"Only {len(chosen)} of the {len(inputs)} are left to label")
    if out is not None:
        say(f"Suggested {len(chosen)} of {len(inputs)}; wrote {out}")
    failures.finish()
