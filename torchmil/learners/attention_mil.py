"""Attention-based multiple-instance learning (Ilse, Tomczak and Welling)."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchmil.bags import Bags
from torchmil.errors import InputError, check_count, check_positive
from torchmil.functional.segments import bag_sum, spread
from torchmil.learners.base import Learner
from torchmil.learners.descent import descend, labelled_bags, minibatches
from torchmil.learners.scaling import ScaledBags
from torchmil.nn.pooling import GatedAttentionPool
from torchmil.runtime import Device, seeded


class AttentionMIL(Learner):
    """One hidden layer over instances, then gated attention with one head per term.

    Args:
        hidden: units in that layer; the attention has half as many.
        epochs: passes over the bags, but at least 200 steps.
        batch_size: bags per step.
        learning_rate, weight_decay: AdamW's.
        dropout: the share of hidden units dropped in training.
    """

    _models_instances = True

    def __init__(
        self,
        *,
        hidden: int = 128,
        epochs: int = 30,
        batch_size: int = 32,
        learning_rate: float = 2e-3,
        weight_decay: float = 0.1,
        dropout: float = 0.25,
        standardize: bool = True,
        seed: int = 0,
        device: Device = None,
        memory_budget: int | None = None,
    ) -> None:
        super().__init__(standardize, seed, device, memory_budget)
        self.hidden, self.epochs, self.batch_size = hidden, epochs, batch_size
        self.learning_rate, self.weight_decay, self.dropout = learning_rate, weight_decay, dropout

    def _make_layers(self, hidden: int) -> None:
        with seeded(self.seed):
            self.encoder_ = nn.Linear(self.n_features_in_, hidden).to(self.centre_.device, torch.float32)
            self.pool_ = GatedAttentionPool(hidden, len(self.learned_), hidden // 2).to(self.encoder_.weight)

    def _build_children(self, state: dict[str, Tensor]) -> None:
        self._make_layers(len(state["encoder_.weight"]))

    def _encode(self, bags: Bags) -> Tensor:
        return F.relu(self.encoder_(bags.instances * math.sqrt(bags.width)))  # columns of unit variance

    def _fit(self, data: ScaledBags, y: Tensor, groups: np.ndarray | None) -> None:
        check_count("hidden", self.hidden, 2)
        check_count("epochs", self.epochs)
        check_count("batch_size", self.batch_size)
        check_positive("learning_rate", self.learning_rate)
        if not 0 <= self.dropout < 1 or self.weight_decay < 0:
            raise InputError(
                f"need 0 <= dropout < 1 and weight_decay >= 0, got {self.dropout}, {self.weight_decay}"
            )
        self._make_layers(self.hidden)
        self.pool_.classifier.bias.copy_(y.nanmean(0).logit())
        generator = torch.Generator(data.device).manual_seed(int(self.seed))

        def loss(bags: Bags, labels: Tensor) -> Tensor:
            chances = bags.instances.new_empty(len(bags.instances), self.hidden).uniform_(generator=generator)
            kept = chances.ge_(self.dropout) / (1 - self.dropout)
            logits = self.pool_(bags.with_instances(self._encode(bags) * kept))
            losses = F.binary_cross_entropy_with_logits(logits, labels.nan_to_num(), reduction="none")
            return (losses * ~labels.isnan()).sum() / len(bags)

        optimizer = torch.optim.AdamW(
            self.parameters(), self.learning_rate, weight_decay=self.weight_decay, fused=True
        )
        steps = max(200, self.epochs * math.ceil(len(labelled_bags(y)) / self.batch_size))
        batches = minibatches(data, y, self.batch_size, np.random.default_rng(self.seed))
        descend(loss, batches, optimizer, steps, window=steps // 4)

    def _floats_per_instance(self) -> int:
        return self.n_features_in_ + 5 * self.encoder_.out_features + 6 * len(self.learned_)

    def _predict(self, bags: Bags) -> Tensor:
        return self.pool_(bags.with_instances(self._encode(bags))).sigmoid()

    def _score_instances(self, bags: Bags) -> Tensor:
        return self._predict_and_score(bags)[1]

    def _predict_and_score(self, bags: Bags) -> tuple[Tensor, Tensor]:
        """An instance scores its own logit, moved by how much more attention it gets than an even share."""
        log_weights, logits = self.pool_.instance_terms(bags.with_instances(self._encode(bags)))
        pooled = bag_sum(log_weights.clamp_min(-60).exp() * logits, bags.sizes)
        evidence = logits + log_weights + spread(bags.sizes, bags.sizes, len(logits)).log()[:, None]
        # Unlike a sigmoid, this keeps large values apart.
        return pooled.sigmoid(), 0.5 + evidence / (2 * (2 + evidence.abs()))
