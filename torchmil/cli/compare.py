"""``torchmil compare``."""

from typing import Annotated

from typer import Option

from torchmil.cli.options import (
    FEATURES,
    Device,
    Groups,
    Images,
    Json,
    LabelTable,
    Regions,
    Seed,
    Segmenter,
    Size,
)
from torchmil.cli.printing import print_comparison, print_json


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
            help="Repeat it, or use commas. [default: citation-knn,gpmil,ebmil,ensemble]",
        ),
    ] = None,
    folds: Annotated[int, Option(min=2, help="How many folds.")] = 5,
    groups: Groups = None,
    regions: Regions = None,
    segmenter: Segmenter = None,
    size: Size = None,
    as_json: Json = False,
    device: Device = "auto",
    seed: Seed = 0,
) -> None:
    """Cross-validate features x learners on your data, extracting once."""
    from torchmil.cli.common import Failures, Stages, open_labels
    from torchmil.evaluation import comparison
    from torchmil.inputs import open_inputs

    stages = Stages(None, regions, segmenter, size, seed)
    specs, learners = (
        [part.strip() for value in values or () for part in value.split(",")]
        for values in (features, learner)
    )
    inputs, failures = open_inputs([images]), Failures()
    table = open_labels(labels, inputs)
    rows = comparison.compare(
        inputs,
        table,
        **{**stages.arguments(inputs), "features": specs},
        learners=learners,
        groups=table.column(groups) if groups else None,
        folds=folds,
        device=device,
        seed=stages.seed,
        on_error=failures,
        progress=True,
    )
    (print_json if as_json else print_comparison)(rows)
    failures.finish()
