"""The options of ``fit`` that steer a learner's training."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from torchmil.cli.options import file_option
from torchmil.cli.printing import say
from torchmil.errors import InputError

if TYPE_CHECKING:
    from torchmil.learners.core.base import Learner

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

    def arguments(self, learner: "Learner", out: Path) -> dict[str, Any]:
        """For ``Annotator.fit``, apart from a validation table."""
        from torchmil.learners.core.checkpoints import Checkpoint

        able = learner.training_options()
        found: dict[str, Any] = {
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


def conclude(learner: "Learner", arguments: dict[str, Any]) -> None:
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
