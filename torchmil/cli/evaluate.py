"""``torchmil evaluate``."""

from pathlib import Path
from typing import Annotated

from typer import Option

from torchmil.cli.options import (
    By,
    Coverage,
    Curves,
    Device,
    Groups,
    InputOptions,
    Json,
    Lesion,
    MaskValues,
    ModelFile,
    ReportPath,
    Seed,
    Sensitivity,
    TopK,
)
from torchmil.cli.printing import print_json, say
from torchmil.cli.scores import print_scores
from torchmil.errors import InputError


def evaluate(
    model: ModelFile,
    options: InputOptions,
    masks: Annotated[
        Path | None, Option(help="A folder of masks, GeoJSON or ASAP XML, named like their images.")
    ] = None,
    mask_values: MaskValues = None,
    groups: Groups = None,
    top_k: TopK = None,
    lesion: Lesion = None,
    coverage: Coverage = None,
    sensitivity: Sensitivity = None,
    by: By = None,
    kaplan_meier: Curves = None,
    as_json: Json = False,
    report: ReportPath = None,
    device: Device = "auto",
    seed: Seed = 0,
) -> None:
    """Score a model on labelled images, overall and per term, with confidence intervals."""
    from torchmil.cli.opening import load_model, placing, set_up, warn_of_no_effect
    from torchmil.cli.outputs import Failures, check_curves, check_outputs, write_curves
    from torchmil.cli.reporting import new_report, report_page
    from torchmil.cli.tables import covariate_names, open_labelled
    from torchmil.evaluation.assessment import assess

    if mask_values and not masks:
        raise InputError("--masks and --mask-values go together")
    check_outputs([report_page(report, options), kaplan_meier], model, masks, mask_values, *options.paths)
    annotator = load_model(model)
    check_curves(kaplan_meier, annotator.task_)
    covariate_names(annotator, options)
    inputs, labels = open_labelled(options, annotator.task_, annotator.reading_of_tables)
    set_up(annotator, inputs, options, device, top_k, lesion, sensitivity)
    if not (masks or report):
        warn_of_no_effect(placing(inputs, options), "without --masks DIR or --report FILE")
    page = new_report(annotator, model, options, coverage)
    failures = Failures()
    scores = assess(
        annotator,
        inputs,
        labels,
        (masks, mask_values) if masks else None,
        failures,
        page.add if report else None,
        groups=groups and labels.column(groups),
        coverage=coverage,
        seed=seed,
        by=by,
        observes_masks=True,
    )
    (print_json if as_json else print_scores)(scores)
    if report:
        page.write(report, scores, announce=say)
    write_curves(kaplan_meier, scores)
    failures.finish()
