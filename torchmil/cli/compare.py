"""``torchmil compare``."""

from pathlib import Path
from typing import Annotated

from typer import Option

from torchmil.cli.options import (
    FEATURES,
    Affinity,
    BagBy,
    Device,
    Encoding,
    Groups,
    ImageColumn,
    Images,
    JoinOn,
    Json,
    LabelColumn,
    LabelTable,
    Regions,
    Seed,
    Segmenter,
    Sheet,
    Size,
    SkipMissing,
    Slides,
)
from torchmil.cli.paths import file_option
from torchmil.cli.printing import print_comparison, print_json
from torchmil.errors import InputError


def compare(
    images: Images,
    labels: LabelTable = None,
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
    task: Annotated[str, Option(help="auto, terms or classes, as in fit.")] = "auto",
    out: Annotated[
        Path | None, file_option("A .csv file for the folds and the out-of-fold predictions.")
    ] = None,
    label_column: LabelColumn = None,
    image_column: ImageColumn = None,
    encoding: Encoding = None,
    sheet: Sheet = None,
    slides: Slides = None,
    join_on: JoinOn = None,
    bag_by: BagBy = None,
    skip_missing: SkipMissing = False,
    regions: Regions = None,
    segmenter: Segmenter = None,
    affinity: Affinity = None,
    size: Size = None,
    as_json: Json = False,
    device: Device = "auto",
    seed: Seed = 0,
) -> None:
    """Cross-validate features x learners on your data, extracting once. Also runs under torchrun."""
    from torchmil.cli.common import (
        Failures,
        Stages,
        TableOptions,
        check_outputs,
        open_labelled,
        warn_of_patients,
    )
    from torchmil.evaluation import comparison
    from torchmil.report import write_folds
    from torchmil.runtime.ranks import join_ranks

    if out is not None and out.suffix.lower() not in (".csv", ""):
        raise InputError(f"{out}: --out must end in .csv")
    check_outputs([out], images, labels, slides)
    stages = Stages(None, regions, segmenter, size, seed, affinity)
    specs, learners = (
        [part.strip() for value in values or () for part in value.split(",")]
        for values in (features, learner)
    )
    table = TableOptions(
        labels, label_column, image_column, encoding, sheet, slides, join_on, bag_by, skip_missing
    )
    with join_ranks(device) as ranks:
        (inputs, truth), failures = open_labelled(images, table), Failures(quiet=ranks.rank > 0)
        if ranks.rank == 0:
            warn_of_patients(truth, groups)
        rows = comparison.compare(
            inputs,
            truth,
            **{**stages.arguments(inputs), "features": specs},
            learners=learners,
            groups=truth.column(groups) if groups else None,
            folds=folds,
            task=task,
            device=ranks.device,
            seed=stages.seed,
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
