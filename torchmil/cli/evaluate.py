"""``torchmil evaluate``, ``compare`` and ``suggest``."""

import sys
import warnings
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

from typer import Option

from torchmil.cli.options import (
    FEATURES,
    By,
    Coverage,
    Curves,
    CutOptions,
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
    TaskName,
    TopK,
    file_option,
)
from torchmil.cli.printing import print_comparison, print_json, print_scores, say
from torchmil.core.errors import InputError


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
    from torchmil.cli.opening import (
        covariate_names,
        load_model,
        open_labelled,
        placing,
        set_up,
        warn_of_no_effect,
    )
    from torchmil.cli.outputs import (
        Failures,
        check_curves,
        check_outputs,
        new_report,
        report_page,
        write_curves,
    )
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
        by=by or (labels.hospital_column() if report else None),
        observes_masks=True,
    )
    (print_json if as_json else print_scores)(scores)
    if report:
        page.write(report, scores, announce=say)
    write_curves(kaplan_meier, scores)
    failures.finish()


def compare(
    options: InputOptions,
    cut: CutOptions,
    features: Annotated[
        list[str] | None, Option(help=f"{FEATURES} Repeat it, or use commas. [default: classic]")
    ] = None,
    learner: Annotated[
        list[str] | None,
        Option(
            "--learner",
            "--learners",
            help="Repeat it, or use commas; linear-probe is always added. "
            "[default: citation-knn,gpmil,ebmil,ensemble; for an outcome, ensemble]",
        ),
    ] = None,
    folds: Annotated[int | None, Option(min=2, help="How many folds. [default: 5]")] = None,
    splits: Annotated[
        Path | None,
        Option(help="Given folds: a table with the columns train and test or val, or a folder of them."),
    ] = None,
    by: By = None,
    sensitivity: Sensitivity = None,
    kaplan_meier: Curves = None,
    groups: Groups = None,
    task: TaskName = "auto",
    out: Annotated[
        Path | None, file_option("A .csv file for the folds and the out-of-fold predictions.")
    ] = None,
    as_json: Json = False,
    device: Device = "auto",
    seed: Seed = 0,
) -> None:
    """Cross-validate features x learners on your data. Also runs under torchrun."""
    from torchmil.cli.opening import open_labelled, stage_settings
    from torchmil.cli.outputs import Failures, check_curves, check_outputs, check_suffix, write_curves
    from torchmil.core.ranks import join_ranks
    from torchmil.evaluation import comparison
    from torchmil.evaluation.splits import split_files
    from torchmil.report import write_folds

    check_suffix(out, ".csv")
    check_outputs([out, kaplan_meier], *(split_files(splits) if splits else ()), *options.paths)
    if folds and splits:
        raise InputError("--splits gives the folds, so --folds does not apply; leave it out")
    with join_ranks(device) as ranks:
        if ranks.rank > 0:
            warnings.simplefilter("ignore")  # every rank reads the same inputs
        inputs, labels = open_labelled(options, task)
        check_curves(kaplan_meier, labels.task or task)
        failures = Failures(quiet=ranks.rank > 0)
        stages = stage_settings(inputs, options, cut, seed)
        stages["features"] = _listed(features)
        rows = comparison.compare(
            inputs,
            labels,
            **stages,
            learners=_listed(learner),
            groups=groups and labels.column(groups),
            folds=folds or 5,
            splits=splits,
            by=by,
            sensitivity=sensitivity,
            covariates=options.covariate,
            task=task,
            device=ranks.device,
            on_error=failures,
            progress=ranks.rank == 0,
            distributed=True,
        )
    if ranks.rank > 0:
        return
    (print_json if as_json else print_comparison)(rows)
    if out is not None:
        write_folds(rows, out)
    write_curves(kaplan_meier, rows[0])
    failures.finish()


def _listed(values: list[str] | None) -> list[str]:
    return [part.strip() for value in values or () for part in value.split(",")]


def suggest(
    model: ModelFile,
    options: InputOptions,
    count: Annotated[int, Option(min=1, help="How many images to list.")] = 20,
    out: Annotated[Path | None, file_option("A .csv file. [default: CSV on stdout]")] = None,
    device: Device = "auto",
) -> None:
    """List the images most worth labelling next, apart from the training set and those in --labels."""
    from torchmil.cli.opening import load_model, open_partly_labelled, placing, set_up, warn_of_no_effect
    from torchmil.cli.outputs import Failures, check_outputs, check_suffix
    from torchmil.evaluation import suggestion
    from torchmil.report.outputs import ScoreTable, as_list, as_text, text_file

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
