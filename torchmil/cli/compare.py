"""``torchmil compare``."""

import warnings
from pathlib import Path
from typing import Annotated

from typer import Option

from torchmil.cli.options import (
    FEATURES,
    By,
    Curves,
    CutOptions,
    Device,
    Groups,
    InputOptions,
    Json,
    Seed,
    Sensitivity,
    TaskName,
    file_option,
)
from torchmil.cli.printing import print_json
from torchmil.cli.scores import print_comparison
from torchmil.errors import InputError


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
    from torchmil.cli.opening import stage_settings
    from torchmil.cli.outputs import Failures, check_curves, check_outputs, check_suffix, write_curves
    from torchmil.cli.tables import open_labelled
    from torchmil.evaluation import comparison
    from torchmil.io.splits import split_files
    from torchmil.report import write_folds
    from torchmil.runtime.ranks import join_ranks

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
