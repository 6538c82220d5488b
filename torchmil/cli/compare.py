"""``torchmil compare``."""

import warnings
from pathlib import Path
from typing import Annotated

from typer import Option

from torchmil.cli.options import (
    FEATURES,
    CutOptions,
    Device,
    Groups,
    InputOptions,
    Json,
    Seed,
    TaskName,
    file_option,
)
from torchmil.cli.printing import print_comparison, print_json


def compare(
    inputs: InputOptions,
    cut: CutOptions,
    features: Annotated[
        list[str] | None, Option(help=f"{FEATURES} Repeat it, or use commas. [default: dwt,classic]")
    ] = None,
    learner: Annotated[
        list[str] | None,
        Option(
            "--learner",
            "--learners",
            help="Repeat it, or use commas; linear-probe is always added. "
            "[default: citation-knn,gpmil,ebmil,ensemble]",
        ),
    ] = None,
    folds: Annotated[int, Option(min=2, help="How many folds.")] = 5,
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
    from torchmil.cli.opening import FLATTERING_FOLDS, groups_of, open_labelled, stage_settings
    from torchmil.cli.outputs import Failures, check_outputs, check_suffix
    from torchmil.evaluation import comparison
    from torchmil.report import write_folds
    from torchmil.runtime.ranks import join_ranks

    check_suffix(out, ".csv")
    check_outputs([out], *inputs.paths)
    with join_ranks(device) as ranks:
        if ranks.rank > 0:
            warnings.simplefilter("ignore")  # every rank reads the same inputs
        source, labels = open_labelled(inputs, task)
        failures = Failures(quiet=ranks.rank > 0)
        stages = stage_settings(source, inputs, cut, seed)
        stages["features"] = _listed(features)
        rows = comparison.compare(
            source,
            labels,
            **stages,
            learners=_listed(learner),
            groups=groups_of(labels, groups, FLATTERING_FOLDS),
            folds=folds,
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
    failures.finish()


def _listed(values: list[str] | None) -> list[str]:
    return [part.strip() for value in values or () for part in value.split(",")]
