"""The training loop that the neural learners share."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchmil.bags import Bags
from torchmil.errors import InputError, check_count, check_positive
from torchmil.learners.core.base import Learner
from torchmil.learners.core.descent import descend, labelled_bags, minibatches
from torchmil.learners.core.scaling import ScaledBags
from torchmil.runtime import seeded

_FEWEST_STEPS = 200


class NeuralLearner(Learner):
    """Trains a network with AdamW, on the task's loss. A subclass builds the network.

    The network maps `Bags`, and in training a generator for its dropout, to ``(B, T)`` logits. Its
    ``explain(bags)`` gives those logits and ``(total, T)`` evidence, above zero for a term and below against.
    """

    models_instances = True

    network_: Any
    epochs: int
    batch_size: int
    learning_rate: float
    weight_decay: float

    def _network(self, state: dict[str, Tensor] | None) -> torch.nn.Module:
        """A new network: from the settings, or shaped to take a saved ``state``."""
        raise NotImplementedError

    def _loss(self, bags: Bags, y: Tensor, generator: torch.Generator) -> Tensor:
        return self.task.loss(self.network_(bags, generator), y)

    def _build_children(self, state: dict[str, Tensor] | None) -> None:
        with seeded(self.seed):
            self.network_ = self._network(state).to(self.centre_.device, torch.float32)

    def _fit(self, data: ScaledBags, y: Tensor, groups: np.ndarray | None) -> None:
        check_count("epochs", self.epochs)
        check_count("batch_size", self.batch_size)
        check_positive("learning_rate", self.learning_rate)
        if self.weight_decay < 0:
            raise InputError(f"weight_decay must be at least 0, got {self.weight_decay}")
        self._build_children(None)
        self.network_.bias.copy_(y.nanmean(0).logit())
        generator = torch.Generator(data.device).manual_seed(int(self.seed))
        optimizer = torch.optim.AdamW(
            self.parameters(), self.learning_rate, weight_decay=self.weight_decay, fused=True
        )
        steps = max(_FEWEST_STEPS, self.epochs * math.ceil(len(labelled_bags(y)) / self.batch_size))
        batches = minibatches(data, y, self.batch_size, np.random.default_rng(self.seed))
        descend(
            lambda bags, labels: self._loss(_unit_columns(bags), labels, generator),
            batches,
            optimizer,
            steps,
            window=steps // 4,
        )

    def _predict(self, bags: Bags) -> Tensor:
        return self.task.activate(self.network_(_unit_columns(bags)))

    def _score_instances(self, bags: Bags) -> Tensor:
        return self._predict_and_score(bags)[1]

    def _predict_and_score(self, bags: Bags) -> tuple[Tensor, Tensor]:
        logits, evidence = self.network_.explain(_unit_columns(bags))
        # Unlike a sigmoid, this keeps large values apart.
        return self.task.activate(logits), 0.5 + evidence / (2 * (2 + evidence.abs()))


def _unit_columns(bags: Bags) -> Bags:
    """Scaled bags have a total variance of one; a network starts best with that much in each column."""
    return bags.with_instances(bags.instances * math.sqrt(bags.width))
