"""Clustering-constrained attention multiple-instance learning (Lu et al.)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchmil.core.bags import Bags
from torchmil.core.errors import InputError
from torchmil.learners.common.neural import NeuralLearner
from torchmil.nn.attention import CLAMNetwork


@dataclass(eq=False, repr=False, kw_only=True)
class CLAM(NeuralLearner):
    """Lu et al.'s CLAM: gated attention, and a second loss that sets the most attended instances apart.

    `torchmil.nn.CLAMNetwork` is the same network for your own training loop, and describes that loss.

    Args:
        hidden: the number of units in the hidden layer. The attention has half as many.
        multi_branch: whether each term has its own attention (CLAM-MB), or all share one (CLAM-SB).
        k: how many instances at each end of the attention the instance loss takes from a bag.
        instance_weight: the instance loss's share of the whole. The bags' loss has the rest. Survival
            has no instance loss, since its labels are too noisy to pass on to instances.
        epochs, min_steps: the number of passes over the bags, and the fewest steps, by default 200.
        batch_size: the number of bags per step. A step is split if it has over 8,192 instances.
        max_instances: in training, a larger bag is a fresh sample of this many instances. None takes all.
        learning_rate, weight_decay: the settings of the AdamW optimiser.
        dropout: the fraction of hidden units that is dropped in training.
        focus_penalty: the weight of a loss that keeps attention spread over bags of more than 64 instances.
        class_weight, standardize, seed, device, memory_budget: as for every `Learner`.

    Attributes:
        network_: the fitted `torchmil.nn.CLAMNetwork`.
        history_: the loss as training went, as a list of dicts.

    In this example, a bag is positive if it holds an instance near 5.

    >>> import numpy as np
    >>> bags = [np.array([[0.1 * i], [5.0 * (i % 2)]]) for i in range(8)]
    >>> model = CLAM(hidden=8).fit(bags, [0, 1] * 4)
    >>> model.predict([np.array([[0.2], [4.9]]), np.array([[0.2], [0.1]])]).tolist()
    [1, 0]
    """

    learns_outcomes = True

    multi_branch: bool = True
    k: int = 8
    instance_weight: float = 0.3
    focus_penalty: float = 0.2

    def _network(self, state: dict[str, Tensor] | None) -> CLAMNetwork:
        if not 0 <= self.instance_weight < 1:
            raise InputError(f"instance_weight must be at least 0 and below 1, got {self.instance_weight}")
        hidden = self.hidden if state is None else len(state["network_.encoder.weight"])
        several = self.multi_branch if state is None else len(state["network_.pool.heads.weight"]) > 1
        return CLAMNetwork(
            self.n_features_in_, len(self.learned_), hidden, self.dropout, multi_branch=several, k=self.k
        )

    def _loss(self, bags: Bags, y: Tensor, weights: Tensor, generator: torch.Generator) -> Tensor:
        marks = y.sign().clamp_min(0).where(~y.isnan(), y)  # a number above the mean counts as a term
        logits, instance_loss, focus = self.network_.losses(bags, marks, generator)
        columns = self._columns_in_loss(y)
        bag_loss = self.task.loss(logits, y, weights) + self.focus_penalty * columns * focus
        return torch.lerp(
            bag_loss, columns * instance_loss, 0.0 if self.task.noise == "extreme" else self.instance_weight
        )

    def _floats_per_instance(self) -> int:
        return self.n_features_in_ + 5 * self.network_.encoder.out_features + 6 * len(self.learned_)
