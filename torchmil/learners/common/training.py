"""Follow a training run: its history, its validation, when to stop, and its checkpoint."""

import time
import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchmil.core.bags import Bags, BagStore
from torchmil.core.errors import InputError
from torchmil.core.origin import Origin, differences
from torchmil.core.ranks import Ranks
from torchmil.core.types import Record
from torchmil.io.files import PathLike, check_writable
from torchmil.io.model_files import checksum, read_file, write_file
from torchmil.learners.common.scaling import ScaledBags, signatures
from torchmil.tasks import Task

# A file from which a fit that was killed goes on.

_COST = 0.05  # the most of a fit's time that goes to writing
_NUMBERS = ("training", "validation")  # the facts of a run's origin that are tensors


class Saved(NamedTuple):
    """One training run, as far as it has come."""

    record: Record
    tensors: dict[str, Tensor]


def run_origin(
    settings: str, data: ScaledBags, y: Tensor, validation: tuple[BagStore, np.ndarray] | None
) -> Origin:
    """What a training run is made from. Each bag counts by its content and its place, and not by its name."""
    labels = {"y": y.nan_to_num(-1)}
    held_out = torch.zeros(0, dtype=torch.float64, device="cpu")
    if validation is not None:
        labels["validation"] = torch.from_numpy(np.nan_to_num(validation[1], nan=-1).copy())
        held_out = _content(ScaledBags(validation[0], data.centre, data.factor, data.budget))
    return {
        "learner": settings,
        "labels": checksum({}, labels),
        "training": _content(data),
        "validation": held_out,
    }


def _content(bags: ScaledBags) -> Tensor:
    """A few numbers for each bag, and the scaling that they were taken at."""
    means = Bags.from_packed(bags.means(), np.ones(len(bags), dtype=np.int64))
    parts = signatures(means).flatten(), torch.from_numpy(bags.sizes), bags.centre * bags.factor, bags.factor
    return torch.cat([part.to("cpu", torch.float64) for part in parts])


def _key(origin: Origin) -> str:
    """What tells one fit's runs apart. Their bags are compared later, since those allow for rounding."""
    return checksum({name: origin[name] for name in ("learner", "labels")}, {})[:16]


class Checkpoint:
    """Keeps every training run of one fit, since an ensemble makes several, under a digest of its settings.

    Args:
        path: the file. If it exists, it must be a checkpoint.
        after: the seconds before the first write, so that a short fit makes none.

    Attributes:
        resumed: whether the fit went on from what the file held.
    """

    def __init__(self, path: PathLike, after: float = 0.0) -> None:
        self.path, self.resumed, self._due = Path(path), False, time.monotonic() + after
        self._runs: dict[str, Saved] = {}
        check_writable(self.path)
        if self.path.exists():
            try:
                record, tensors = read_file(self.path, "checkpoint")
            except InputError as error:
                raise InputError(f"{error}. Remove it, or name another file as the checkpoint") from error
            for key, run in record["runs"].items():
                own = {name[len(key) :]: value for name, value in tensors.items() if name.startswith(key)}
                self._runs[key] = Saved(run, own)
        self._unchecked = bool(self._runs)

    def find(self, origin: Origin) -> Saved | None:
        """The run that has this origin. A file that was made from something else gets a warning."""
        key = _key(origin)
        first = self._unchecked
        self._unchecked = False
        if key not in self._runs and not first:
            return None
        saved = self._runs.get(key) or next(iter(self._runs.values()))
        recorded = saved.record["origin"] | {name: saved.tensors.get(name) for name in _NUMBERS}
        how = differences(recorded, origin)
        if how or key not in self._runs:
            warnings.warn(f"{self.path}: was made with {how}; starting afresh", stacklevel=2)
            self._runs.clear()
            return None
        self.resumed |= first
        return saved

    @property
    def due(self) -> bool:
        return time.monotonic() >= self._due

    def keep(self, origin: Origin, saved: Saved) -> None:
        """Remember a run, and write the file if that is due."""
        tensors = {name: value.detach().to("cpu", copy=True) for name, value in saved.tensors.items()}
        tensors |= {name: origin[name] for name in _NUMBERS}
        words = {name: value for name, value in origin.items() if name not in _NUMBERS}
        self._runs[_key(origin)] = Saved(saved.record | {"origin": words}, tensors)
        if self.due:
            start = time.monotonic()
            write_file(
                self.path,
                "checkpoint",
                {"runs": {key: run.record for key, run in self._runs.items()}},
                {key + name: value for key, run in self._runs.items() for name, value in run.tensors.items()},
            )
            self._due = start + (time.monotonic() - start) / _COST

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)


# The options of a run, and its monitor.

Entry = dict[str, float]
Callback = Callable[[Entry], Any]
OPTIONS = ("validation", "callback", "checkpoint", "ranks")


@dataclass(frozen=True)
class Training:
    """What the caller of ``fit`` asked for beyond the labels. The validation labels are a checked matrix."""

    validation: tuple[BagStore, np.ndarray] | None = None
    patience: int | None = None
    callback: Callback | None = None
    checkpoint: Checkpoint | None = None
    ranks: Ranks | None = None
    weights: np.ndarray | None = None  # of the training labels

    def only(self, options: Collection[str]) -> "Training":
        """A copy in which all but these options are switched off."""
        dropped: Record = {name: None for name in OPTIONS if name not in options}
        return replace(self, **dropped)

    def for_terms(self, columns: np.ndarray) -> "Training":
        """A copy with the weights and the validation labels of only some terms."""
        validation = self.validation and (self.validation[0], self.validation[1][:, columns])
        return replace(
            self, validation=validation, weights=None if self.weights is None else self.weights[:, columns]
        )


def log_loss(task: Task, probabilities: Tensor, y: Tensor) -> Tensor:
    """The task's loss per bag that has a label."""
    logits = task.to_logits(probabilities)
    return task.loss(logits, y) * len(y) / (~y.isnan()).any(1).sum().clamp_min(1)


class Monitor:
    """Records each period of training, and says whether to go on.

    Losses stay on the device until someone needs them, so an unwatched run never waits for it.

    Args:
        predict: gives the model's present probabilities for the validation bags.
        origin: gives what the run is made from, by which a checkpoint knows it.

    Attributes:
        best: the entry with the least validation loss.
    """

    def __init__(
        self,
        training: Training,
        task: Task,
        predict: Callable[[], Tensor],
        origin: Callable[[], Origin],
        device: torch.device,
    ) -> None:
        self.training = training
        self.task = task
        self.predict = predict
        self._origin = cache(origin)
        self.ranks = training.ranks or Ranks(device)
        self._entries: list[Record] = []

    @property
    def history(self) -> list[Entry]:
        if waiting := [entry for entry in self._entries if isinstance(entry["loss"], Tensor)]:
            for entry, loss in zip(waiting, torch.stack([entry["loss"] for entry in waiting]).tolist()):
                entry["loss"] = loss
        return self._entries

    @property
    def best(self) -> Entry | None:
        judged = [entry for entry in self._entries if np.isfinite(entry.get("validation_loss", np.nan))]
        return min(judged, key=lambda entry: entry["validation_loss"], default=None)

    def report(self, entry: Record, probabilities: Tensor | None = None) -> bool:
        """Add an entry, with the validation's ``probabilities`` if they are at hand. True means stop."""
        self._entries.append(entry)
        training = self.training
        if training.validation is not None:
            found = (self.predict() if probabilities is None else probabilities).cpu()
            y = training.validation[1]
            measures = {
                "validation_loss": float(log_loss(self.task, found, torch.from_numpy(y))),
                "validation_score": self.task.validation_score(y, found.numpy())
                if found.isfinite().all()
                else float("nan"),
            }
            entry |= self.ranks.first(lambda: measures)  # all ranks must stop together
        asked = False
        if (callback := training.callback) is not None or training.ranks is not None:
            with torch.random.fork_rng(devices=[]):
                asked = self.ranks.first(
                    lambda: callback is not None and _is_true(callback({**self.history[-1]}))
                )
        if training.patience is None or (best := self.best) is None:
            return asked
        return asked or sum(each["step"] > best["step"] for each in self._entries) >= training.patience

    def resume(self) -> Saved | None:
        """What `save` last kept of this run."""
        checkpoint = self.training.checkpoint
        saved = self.ranks.first(lambda: checkpoint.find(self._origin()) if checkpoint else None)
        if saved is not None:
            self._entries = [dict(entry) for entry in saved.record["history"]]
        return saved

    def save(self, state: Callable[[], Saved], final: bool) -> None:
        """Keep the run's state, if there is a checkpoint, and it is due or the run is over."""
        checkpoint = self.training.checkpoint
        if checkpoint is not None and self.ranks.rank == 0 and (final or checkpoint.due):
            record, tensors = state()
            record = record | {"history": list(self.history)}
            checkpoint.keep(self._origin(), Saved(record, tensors))


def _is_true(answer: object) -> bool:
    """Whether a callback asks to stop. A logger may return something else, such as a count of bytes."""
    return isinstance(answer, bool | np.bool_) and bool(answer)
