"""The training loop that the neural learners share."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchmil.bags import Bags
from torchmil.errors import InputError, check_count, check_positive
from torchmil.learners.core.base import Learner
from torchmil.learners.core.descent import Loss, descend
from torchmil.learners.core.minibatches import BAG_CAP, Minibatches
from torchmil.learners.core.monitor import OPTIONS
from torchmil.learners.core.scaling import ScaledBags
from torchmil.learners.core.weighting import ClassWeight
from torchmil.runtime import seeded, upload
from torchmil.runtime.buffers import empty_matrix
from torchmil.runtime.folds import calibration_folds

_FEWEST_STEPS = 200
_PATIENCE = 8
_MORE_STEPS = 1.5  # for all the bags, and for the last quarter of the steps at a lower rate


@dataclass(eq=False, repr=False, init=False, kw_only=True)
class NeuralLearner(Learner):
    """Trains a network with AdamW, on the task's loss. A subclass builds the network.

    The network maps `Bags`, and in training a generator for its dropout, to ``(B, T)`` logits. Its
    ``explain(bags)`` gives those logits and ``(total, T)`` evidence, above zero for a term and below against.
    For outcomes, its ``contributions(bags)`` gives them and each instance's signed part in them.
    """

    models_instances = True

    hidden: int = 128
    epochs: int = 30
    min_steps: int | None = None
    batch_size: int = 32
    max_instances: int | None = BAG_CAP
    learning_rate: float = 2e-3
    weight_decay: float = 0.1
    dropout: float = 0.25
    class_weight: ClassWeight = None

    def training_options(self) -> frozenset[str]:
        return frozenset(OPTIONS)

    def _network(self, state: dict[str, Tensor] | None) -> torch.nn.Module:
        """A new network: from the settings, or shaped to take a saved ``state``."""
        raise NotImplementedError

    def _loss(self, bags: Bags, y: Tensor, weights: Tensor, generator: torch.Generator) -> Tensor:
        return self.task.loss(self.network_(bags, generator), y, weights)

    def _columns_in_loss(self, y: Tensor) -> int:
        """The loss of terms is a sum over them, and that of classes is not."""
        return 1 if self.task.exclusive else y.shape[1]

    def _prepared(self, bags: Bags) -> Bags:
        return _unit_columns(bags)

    def _steps(self, batches: Minibatches) -> int:
        return self.epochs * batches.steps_per_epoch

    def _build_children(self, state: dict[str, Tensor] | None) -> None:
        with seeded(self.seed):
            self.network_: Any = self._network(state).to(self.centre_.device, torch.float32)

    def _fit(self, data: ScaledBags, y: Tensor, groups: np.ndarray | None) -> Tensor | None:
        check_count("epochs", self.epochs)
        check_count("min_steps", self.min_steps, optional=True)
        check_count("batch_size", self.batch_size)
        check_count("max_instances", self.max_instances, optional=True)
        check_positive("learning_rate", self.learning_rate)
        if self.weight_decay < 0:
            raise InputError(f"weight_decay must be at least 0, got {self.weight_decay}")
        held_out = None
        enough = None
        if self.task.is_outcome and self._training.validation is None:
            held_out, enough = self._stop_early_in_folds(data, y, groups)
        self._build_children(None)
        self.network_.bias.copy_(self.task.starting_bias(y))
        generator = torch.Generator(data.device).manual_seed(int(self.seed))
        rng = np.random.default_rng(self.seed)
        optimizer = torch.optim.AdamW(
            self.parameters(), self.learning_rate, weight_decay=self.weight_decay, fused=True
        )
        unit = ScaledBags(data.store, data.centre, data.factor * math.sqrt(data.width), data.budget)
        batches = Minibatches(
            unit, y, self.batch_size, rng, self.max_instances, self.uses_coords(), self._label_weights(y)
        )
        planned = max(self.min_steps or _FEWEST_STEPS, self._steps(batches))
        steps = min(planned, enough or planned)
        monitor = self._monitor(data, y)
        objective = _Objective(self.network_, partial(self._loss, generator=generator))
        loss = monitor.ranks.replicate(objective)
        descend(loss, batches, optimizer, steps, monitor, window=steps // 4, generator=generator)
        self.history_ = monitor.history
        return held_out

    def _stop_early_in_folds(
        self, data: ScaledBags, y: Tensor, groups: np.ndarray | None
    ) -> tuple[Tensor, int | None]:
        """Held-out scores, and how many steps to train. A network soon learns a noisy outcome by heart."""
        labels = y.cpu().numpy()
        folds = calibration_folds(labels, groups, self.seed)
        held_out = torch.full_like(y, torch.nan)
        best_steps = []
        for rows, inner in self.fit_folds(
            data.store, labels, groups, folds, self.task, self.source_weights_, self._training, _PATIENCE
        ):
            if len(inner.learned_):
                held_out[upload(rows, y.device)] = inner.predict_terms(data.store.select(rows))
                best_steps.append(min(inner.history_, key=lambda entry: entry["validation_loss"])["step"])
        return held_out, round(_MORE_STEPS * np.mean(best_steps)) if best_steps else None

    def _predict(self, bags: Bags) -> Tensor:
        return self.task.activate(self.network_(self._prepared(bags)))

    def _score_instances(self, bags: Bags) -> Tensor:
        return self._predict_and_score(bags)[1]

    def _predict_and_score(self, bags: Bags) -> tuple[Tensor, Tensor]:
        if self.task.is_outcome:
            return self.network_.contributions(self._prepared(bags))
        logits, evidence = self.network_.explain(self._prepared(bags))
        # Unlike a sigmoid, this keeps large values apart.
        return self.task.activate(logits), 0.5 + evidence / (2 * (2 + evidence.abs()))


class _Objective(torch.nn.Module):
    """A network whose forward pass is its whole loss, as ``DistributedDataParallel`` needs."""

    def __init__(self, network: torch.nn.Module, loss: Loss) -> None:
        super().__init__()
        self.network = network
        self.loss = loss

    def forward(self, bags: Bags, y: Tensor, weights: Tensor) -> Tensor:
        return self.loss(bags, y, weights)


def _unit_columns(bags: Bags) -> Bags:
    """Rescale bags from a total variance of one to one in each column, where a network starts best."""
    if torch.compiler.is_compiling():
        return bags.with_instances(bags.instances * math.sqrt(bags.width))
    out = empty_matrix(len(bags.instances), bags.width, bags.instances.dtype, bags.device)
    return bags.with_instances(torch.mul(bags.instances, math.sqrt(bags.width), out=out))
