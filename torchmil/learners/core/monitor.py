"""Follow a training run: its history, its validation, when to stop, and its checkpoint."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchmil.bags import BagStore
from torchmil.identity import Origin
from torchmil.learners.core.checkpoints import Checkpoint, Saved
from torchmil.runtime.ranks import Ranks
from torchmil.tasks import Task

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
        dropped: dict[str, Any] = {name: None for name in OPTIONS if name not in options}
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
        self._entries: list[dict[str, Any]] = []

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

    def report(self, entry: dict[str, Any], probabilities: Tensor | None = None) -> bool:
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


def _is_true(answer: Any) -> bool:
    """Whether a callback asks to stop. A logger may return something else, such as a count of bytes."""
    return isinstance(answer, bool | np.bool_) and bool(answer)
