"""``torchmil fit``."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from torchmil.cli.options import (
    CutOptions,
    Device,
    Features,
    Groups,
    InputOptions,
    MaskSteps,
    MaskValues,
    Outlines,
    Seed,
    TaskName,
    file_option,
)
from torchmil.cli.printing import plain, say
from torchmil.cli.training import TrainingOptions, conclude
from torchmil.errors import InputError, listing
from torchmil.learners import LEARNERS, learner_named

if TYPE_CHECKING:
    from torchmil.io.labels import Labels
    from torchmil.sources import Inputs


def fit(
    options: InputOptions,
    cut: CutOptions,
    training: TrainingOptions,
    out: Annotated[
        Path | None, file_option("The model file. [default: model.safetensors; an earlier one gets a backup]")
    ] = None,
    learner: Annotated[str, Option(help=f"{', '.join(LEARNERS)}.")] = "ensemble",
    features: Features = None,
    task: TaskName = "auto",
    groups: Groups = None,
    masks: Outlines = None,
    mask_values: MaskValues = None,
    mask_steps: MaskSteps = None,
    device: Device = "auto",
    seed: Seed = 0,
) -> None:
    """Learn from images and their terms. Under torchrun, the ranks train a neural learner together."""
    from torchmil.annotator import Annotator
    from torchmil.cli.opening import locate_slides, stage_settings
    from torchmil.cli.outputs import Failures, check_outputs
    from torchmil.cli.tables import open_labelled
    from torchmil.io.model_files import check_private_file
    from torchmil.runtime.ranks import join_ranks
    from torchmil.tasks import TASKS

    keeps_earlier = out is None
    out = out or Path("model.safetensors")
    check_outputs([training.checkpoint], training.table, masks, mask_values, *options.paths, model=out)
    check_private_file(out)
    model = learner_named(learner).set_params(seed=seed)
    training.configure(model)
    with join_ranks(device) as ranks:
        leader = ranks.rank == 0
        if not leader:
            warnings.simplefilter("ignore")  # every rank reads the same inputs
        if ranks.world > 1 and "ranks" not in model.training_options():
            if not leader:
                return
            say(f"warning: {learner} trains in one process; the neural learners use all {ranks.world}")
        inputs, labels = open_labelled(options, task)
        stages = stage_settings(inputs, locate_slides(inputs, options), cut, seed, features)
        unit = inputs.tiled(stages["tiling"]).unit
        if leader:
            say(_summary(labels, unit))
        arguments = training.arguments(model, out)
        if training.table is not None:
            same = {"grades": labels.grades or None}
            arguments["validation"] = open_labelled(replace(options, labels=training.table), task, same)
            _check_apart((inputs, labels), arguments["validation"])
        failures = Failures(quiet=not leader)
        annotator = Annotator(
            **stages, learner=model, task=task, mask_steps=mask_steps, device=ranks.device, progress=leader
        )
        annotator.fit(
            inputs,
            labels,
            groups=groups and labels.column(groups),
            covariates=options.covariate,
            masks=masks,
            mask_values=mask_values,
            on_error=failures,
            **arguments,
        )
    if not leader:
        return
    if keeps_earlier and out.is_file():
        _keep_earlier(out)
    annotator.save(out)
    conclude(annotator.learner_, arguments)
    used = len(labels) - failures.count
    print(plain(f"Learned {listing(annotator.terms_, 30)} from {used} {unit}s; wrote {out}"))
    print(f"Task: {TASKS[annotator.task_].description}")
    failures.finish()


def _keep_earlier(model: Path) -> None:
    from torchmil.io.model_files import private_file
    from torchmil.io.own_files import back_up

    private = private_file(model)
    backup = back_up(model)
    if private.exists():
        private.rename(private_file(backup))
    say(f"Kept the earlier {model} as {backup}; --out names a file to replace")


def _check_apart(training: tuple["Inputs", "Labels"], validation: tuple["Inputs", "Labels"]) -> None:
    first, second = (
        {inputs.names[i] for i in inputs.pair(labels).positions} for inputs, labels in (training, validation)
    )
    if shared := sorted(first & second):
        raise InputError(f"{validation[1].path}: shares {listing(shared, 3)} with the training labels")


def _counts(table: "Labels") -> list[str]:
    """How many have each term or grade, or the range of the numbers and the count of the events."""
    if table.task is None:
        return [f"{term!r} {count}" for term, count in zip(table.terms, (table.matrix == 1).sum(0))]
    known = table.matrix[(table.matrix == table.matrix).all(1)]
    if table.grades or not len(known):
        return [" < ".join(f"{grade!r} {(known == i).sum()}" for i, grade in enumerate(table.grades))]
    extent = f"{known[:, 0].min():g} to {known[:, 0].max():g}"
    return [extent, *(f"with {int(events.sum())} events" for events in known.T[1:])]


def _summary(table: "Labels", unit: str) -> str:
    """Which columns were read, and how many images have each term."""
    inputs = f" from the column{'s' * (len(table.label_columns) > 1)} {listing(table.label_columns)}"
    counts = _counts(table)
    if len(counts) > 50:
        counts[50:] = [f"and {len(counts) - 50} more terms"]
    gaps = table.matrix != table.matrix
    unknown = int(gaps.any(1).sum() if table.task else gaps.all(1).sum()) if table.terms else 0
    patients = "".join(f"; each {header!r} stays whole" for header in table.patient_columns()[:1])
    return (
        f"Read the labels of {len(table)} {unit}s{inputs if table.label_columns else ''}: "
        f"{', '.join(counts) or 'no terms'}{f'; unknown for {unknown}' if unknown else ''}{patients}"
    )
