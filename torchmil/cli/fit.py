"""``torchmil fit`` and ``fit-masks``."""

import time
import warnings
from dataclasses import dataclass, replace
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
    ModelFile,
    Outlines,
    Seed,
    TaskName,
    file_option,
)
from torchmil.cli.printing import plain, say
from torchmil.core.errors import InputError, listing
from torchmil.core.types import Record
from torchmil.learners import LEARNERS, learner_named

if TYPE_CHECKING:
    from torchmil.inputs.base import Inputs
    from torchmil.io.labels import Labels

if TYPE_CHECKING:
    from torchmil.learners.common.base import Learner

# The options of ``fit`` that steer a learner's training.

_QUIET_SECONDS = 10.0  # a shorter fit prints no progress, and writes no checkpoint unasked


@dataclass(frozen=True)
class TrainingOptions:
    """How long to train, when to stop early, and where to keep the state."""

    epochs: Annotated[
        int | None, Option(min=1, help="Passes over the bags, for a neural learner. [default: 30]")
    ] = None
    validation: Annotated[
        str | None,
        Option(
            metavar="SHARE|TABLE",
            help="Stop early on held-out images: a share such as 0.2, or a table like --labels of others.",
        ),
    ] = None
    patience: Annotated[
        int | None,
        Option(
            min=1, help="With --validation, stop after this many checks with no better loss. [default: 10]"
        ),
    ] = None
    checkpoint: Annotated[
        Path | None,
        file_option("Where a long fit keeps its state, to resume after a kill. [default: OUT.checkpoint]"),
    ] = None

    @property
    def share(self) -> float | None:
        try:
            return float(self.validation or "")
        except ValueError:
            return None

    @property
    def table(self) -> Path | None:
        return Path(self.validation) if self.validation is not None and self.share is None else None

    def configure(self, learner: "Learner") -> None:
        """Set the learner's epochs, and refuse what it would ignore."""
        learner.check_training(validation=self.validation is not None, checkpoint=self.checkpoint is not None)
        if self.patience is not None and self.validation is None:
            raise InputError("--patience needs --validation")
        if self.share is not None and not 0 < self.share <= 0.5:
            raise InputError(
                f"--validation must be a table, or above 0 and at most 0.5; got {self.validation}"
            )
        if self.epochs is not None:
            if "epochs" not in learner.get_params():
                raise InputError("--epochs needs a neural learner: attention-mil, clam or transmil")
            learner.set_params(epochs=self.epochs)

    def arguments(self, learner: "Learner", out: Path) -> Record:
        """For ``Annotator.fit``, apart from a validation table."""
        from torchmil.learners.common.training import Checkpoint

        able = learner.training_options()
        found: Record = {
            "validation": self.share,
            "patience": self.patience or 10,
            "distributed": "ranks" in able,
        }
        if "callback" in able:
            found["callback"] = _Narrator()
        if self.checkpoint is not None:
            found["checkpoint"] = Checkpoint(self.checkpoint)
        elif "checkpoint" in able and (out.is_file() or not out.exists()):
            found["checkpoint"] = Checkpoint(f"{out.resolve()}.checkpoint", after=_QUIET_SECONDS)
        return found


class _Narrator:
    """Prints an entry of the history now and then."""

    def __init__(self) -> None:
        self.last: float | None = None

    def __call__(self, entry: dict[str, float]) -> None:
        self.last = self.last or time.monotonic()
        if time.monotonic() - self.last >= _QUIET_SECONDS:
            self.last = time.monotonic()
            say(
                "training: "
                + ", ".join(f"{name.replace('_', ' ')} {round(value, 3)}" for name, value in entry.items())
            )


def conclude(learner: "Learner", arguments: Record) -> None:
    """Say how training ended, and remove the checkpoint. Call it once the model is saved."""
    if (checkpoint := arguments.get("checkpoint")) is not None:
        if checkpoint.resumed:
            say(f"Resumed from {checkpoint.path}")
        checkpoint.remove()
    if judged := [entry for entry in learner.history_ if "validation_loss" in entry]:
        best = min(judged, key=lambda entry: entry["validation_loss"])
        say(
            f"Kept step {best['step']} of {judged[-1]['step']}, with a validation loss of "
            f"{best['validation_loss']:.3f} and a score of {best['validation_score']:.3f}"
        )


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
    from torchmil.annotator.estimator import Annotator
    from torchmil.cli.opening import locate_slides, open_labelled, stage_settings
    from torchmil.cli.outputs import Failures, check_outputs
    from torchmil.core.ranks import join_ranks
    from torchmil.io.model_files import check_private_file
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
    from torchmil.io.files import back_up
    from torchmil.io.model_files import private_file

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


def fit_masks(
    model: ModelFile,
    options: InputOptions,
    out: Annotated[Path, file_option("The new model file.")],
    masks: Outlines = None,
    mask_values: MaskValues = None,
    mask_steps: MaskSteps = None,
    device: Device = "auto",
) -> None:
    """Learn a model's masks again from its training inputs and some outlines. Its confidences stay."""
    from torchmil.cli.opening import load_model, open_labelled, set_up
    from torchmil.cli.outputs import Failures, check_outputs
    from torchmil.io.model_files import check_private_file

    check_outputs([], masks, mask_values, *options.paths, model=out)
    check_private_file(out)
    annotator = load_model(model).set_params(mask_steps=mask_steps)
    inputs, labels = open_labelled(options, annotator.task_, annotator.reading_of_tables)
    set_up(annotator, inputs, options, device)
    failures = Failures()
    annotator.fit_masks(inputs, labels, masks, mask_values=mask_values, on_error=failures).save(out)
    print(plain(f"Learned the masks again; wrote {out}"))
    failures.finish()
