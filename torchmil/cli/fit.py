"""``torchmil fit``."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from torchmil.cli.options import (
    Affinity,
    BagBy,
    BatchSize,
    Device,
    Encoding,
    Features,
    Groups,
    ImageColumn,
    Images,
    JoinOn,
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
from torchmil.cli.printing import plain, say
from torchmil.cli.slide_options import KeepInk, Mpp, Overlap, SlideMpp, SlideOptions, Stain, Tile
from torchmil.cli.training import CheckpointFile, Epochs, Patience, TrainingOptions, Validation, conclude
from torchmil.errors import check_choice, listing
from torchmil.learners import LEARNERS

if TYPE_CHECKING:
    from torchmil.io.labels import Labels


def fit(
    images: Images,
    labels: LabelTable = None,
    label_column: LabelColumn = None,
    image_column: ImageColumn = None,
    encoding: Encoding = None,
    sheet: Sheet = None,
    slides: Slides = None,
    join_on: JoinOn = None,
    bag_by: BagBy = None,
    skip_missing: SkipMissing = False,
    task: Annotated[
        str, Option(help="terms (any number per image), classes (exactly one), or auto to go by the table.")
    ] = "auto",
    out: Annotated[Path, file_option("The model file to write.")] = Path("model.safetensors"),
    learner: Annotated[str, Option(help=f"{', '.join(LEARNERS)}.")] = "ensemble",
    features: Features = None,
    regions: Regions = None,
    segmenter: Segmenter = None,
    affinity: Affinity = None,
    size: Size = None,
    groups: Groups = None,
    mpp: Mpp = None,
    tile: Tile = None,
    slide_mpp: SlideMpp = None,
    overlap: Overlap = None,
    stain: Stain = False,
    keep_ink: KeepInk = False,
    epochs: Epochs = None,
    validation: Validation = None,
    patience: Patience = None,
    checkpoint: CheckpointFile = None,
    batch_size: BatchSize = None,
    device: Device = "auto",
    seed: Seed = 0,
) -> None:
    """Learn from images and their terms. Under torchrun, the ranks train a neural learner together."""
    from torchmil.annotator import Annotator
    from torchmil.cli.common import (
        Failures,
        Stages,
        TableOptions,
        check_outputs,
        open_labelled,
        warn_of_patients,
    )
    from torchmil.learners import learner_named
    from torchmil.runtime.ranks import join_ranks

    stages = Stages(features, regions, segmenter, size, seed, affinity)
    check_choice("--task", task, ("auto", "terms", "classes"))
    training = TrainingOptions(epochs, validation, patience, checkpoint)
    check_outputs([out, checkpoint], images, labels, slides, training.table)
    model = learner_named(learner).set_params(seed=stages.seed)
    training.configure(model)
    options = TableOptions(
        labels, label_column, image_column, encoding, sheet, slides, join_on, bag_by, skip_missing
    )
    with join_ranks(device) as ranks:
        if ranks.rank > 0 and "ranks" not in model.training_options():
            return
        if ranks.world > 1 and "ranks" not in model.training_options():
            say(f"warning: {learner} trains in one process; the neural learners use all {ranks.world}")
        (inputs, table), failures = open_labelled(images, options), Failures(quiet=ranks.rank > 0)
        tiling = SlideOptions(mpp, tile, slide_mpp, overlap, stain, keep_ink).tiling(inputs)
        kind = ("slides" if tiling else "images") if inputs.has_pixels and bag_by is None else "bags"
        if ranks.rank == 0:
            say(_summary(table, kind))
            warn_of_patients(table, groups)
        arguments = training.arguments(
            model, out, (inputs, table), lambda path: open_labelled(images, options._replace(labels=path))
        )
        annotator = Annotator(
            **stages.arguments(inputs, tiling),
            learner=model,
            task=task,
            batch_size=batch_size,
            device=ranks.device,
            seed=stages.seed,
            progress=ranks.rank == 0,
        )
        annotator.fit(
            inputs, table, groups=table.column(groups) if groups else None, on_error=failures, **arguments
        )
    if ranks.rank > 0:
        return
    annotator.save(out)
    conclude(annotator.learner_, arguments)
    print(plain(f"Learned {listing(table.terms, 30)} from {len(table) - failures.count} {kind}; wrote {out}"))
    print(
        "Task: classes, exactly one each" if annotator.task_ == "classes" else "Task: terms, any number each"
    )
    failures.finish()


def _summary(table: "Labels", kind: str) -> str:
    """Which columns were read, and how many images have each term."""
    source = f" from the column{'s' * (len(table.label_columns) > 1)} {listing(table.label_columns)}"
    counts = [f"{term!r} {count}" for term, count in zip(table.terms, (table.matrix == 1).sum(0))]
    if len(counts) > 50:
        counts[50:] = [f"and {len(counts) - 50} more terms"]
    unknown = int((table.matrix != table.matrix).all(1).sum()) if table.terms else 0
    return (
        f"Read the labels of {len(table)} {kind}{source if table.label_columns else ''}: "
        f"{', '.join(counts) or 'no terms'}{f'; unknown for {unknown}' if unknown else ''}"
    )
