"""``torchmil suggest``."""

import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

from typer import Option

from torchmil.cli.options import BatchSize, Device, Encoding, ImageColumn, Images, LabelColumn, Model, Sheet
from torchmil.cli.paths import file_option
from torchmil.cli.printing import say
from torchmil.errors import InputError


def suggest(
    model: Model,
    images: Images,
    count: Annotated[int, Option(min=1, help="How many images to list.")] = 20,
    labels: Annotated[
        Path | None, Option(help="A table of images to skip. Those that the model was fitted on always are.")
    ] = None,
    out: Annotated[Path | None, file_option("A .csv file. [default: CSV on stdout]")] = None,
    label_column: LabelColumn = None,
    image_column: ImageColumn = None,
    encoding: Encoding = None,
    sheet: Sheet = None,
    batch_size: BatchSize = None,
    device: Device = "auto",
) -> None:
    """List the unlabelled images that are most worth labelling next."""
    import numpy as np

    from torchmil.cli.common import Failures, TableOptions, check_outputs, open_labelled, open_model
    from torchmil.evaluation import suggestion
    from torchmil.inputs import open_inputs
    from torchmil.report.writers import Table, as_list, as_text, text_file

    if out is not None and out.suffix.lower() not in (".csv", ""):
        raise InputError(f"{out}: --out must end in .csv")
    check_outputs([out], model, images, labels)
    table, labelled = TableOptions(labels, label_column, image_column, encoding, sheet, skip_missing=True), []
    if labels is None:
        table.refuse(["label_column", "image_column", "encoding", "sheet"], "a table as --labels")
        inputs = open_inputs([images])
    else:
        inputs, truth = open_labelled(images, table)
        positions, known, _ = inputs.pair(truth)
        labelled = [i for i, row in zip(positions, known.matrix) if not (len(row) and np.isnan(row).all())]
    annotator, failures = open_model(model, batch_size, device), Failures()
    chosen = suggestion.suggest(annotator, inputs, count, labelled=labelled, on_error=failures)
    with nullcontext(sys.stdout) if out is None else text_file(out) as file:
        rows = Table(file, ["image", "uncertainty", "predicted"], [])
        for each in chosen:
            rows.add([as_text(each.name), f"{each.uncertainty:.3f}", as_list(each.terms)])
    if len(chosen) < count:
        say(f"Only {len(chosen)} of the {len(inputs)} are left to label")
    if out is not None:
        say(f"Suggested {len(chosen)} of {len(inputs)}; wrote {out}")
    failures.finish()
