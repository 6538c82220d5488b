"""Attention-based multiple-instance learning (Ilse, Tomczak and Welling)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torchmil.core.bags import Bags
from torchmil.learners.common.descent import Minibatches
from torchmil.learners.common.neural import NeuralLearner
from torchmil.nn.attention import AttentionNetwork


@dataclass(eq=False, repr=False, kw_only=True)
class AttentionMIL(NeuralLearner):
    """The gated attention network of Ilse, Tomczak and Welling, with one attention head per term.

    Each instance passes through one hidden layer, and a bag's logit is the attention-weighted mean of its
    instances' logits. `torchmil.nn.AttentionNetwork` is the same network for your own training loop.

    Args:
        hidden: the number of units in the hidden layer. The attention has half as many.
        epochs: the number of passes over the bags. Slides make fewer passes, since a step holds at most
            8,192 instances: ``history_`` tells how many.
        min_steps: the fewest steps that training takes, by default 200.
        batch_size: the number of bags per step.
        max_instances: in training, a larger bag is a fresh sample of this many instances. None takes all.
        learning_rate, weight_decay: the settings of the AdamW optimiser.
        dropout: the fraction of hidden units that is dropped in training.
        focus_penalty: the weight of a loss that keeps attention spread over bags of more than 64 instances.
        class_weight, standardize, seed, device, memory_budget: as for every `Learner`.

    Attributes:
        network_: the fitted `torchmil.nn.AttentionNetwork`.
        history_: the loss as training went, as a list of dicts.

    In this example, a bag is positive if it holds an instance near 5.

    >>> import numpy as np
    >>> bags = [np.array([[0.1 * i], [5.0 * (i % 2)]]) for i in range(8)]
    >>> model = AttentionMIL(hidden=8).fit(bags, [0, 1] * 4)
    >>> model.predict([np.array([[0.2], [4.9]]), np.array([[0.2], [0.1]])]).tolist()
    [1, 0]
    """

    learns_outcomes = True

    focus_penalty: float = 0.2

    def _loss(self, bags: Bags, y: Tensor, weights: Tensor, generator: torch.Generator) -> Tensor:
        logits, focus = self.network_.with_focus(bags, generator)
        return self.task.loss(logits, y, weights) + self.focus_penalty * self._columns_in_loss(y) * focus

    def _steps(self, batches: Minibatches) -> int:
        return max(batches.steps_per_epoch, self.epochs * math.ceil(len(batches.labelled) / self.batch_size))

    def _network(self, state: dict[str, Tensor] | None) -> AttentionNetwork:
        hidden = self.hidden if state is None else len(state["network_.encoder.weight"])
        return AttentionNetwork(self.n_features_in_, len(self.learned_), hidden, self.dropout)

    def _floats_per_instance(self) -> int:
        return self.n_features_in_ + 5 * self.network_.encoder.out_features + 6 * len(self.learned_)
