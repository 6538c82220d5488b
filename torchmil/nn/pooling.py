"""Layers that turn each bag into one vector."""

from typing import Literal

import torch
from torch import Tensor, nn

from torchmil.bags import Bags
from torchmil.errors import check_choice, check_positive
from torchmil.functional.prototypes import prototype_similarity
from torchmil.functional.segments import bag_log_softmax, bag_logsumexp, bag_max, bag_mean, bag_sum
from torchmil.runtime import at_least_float32

_POOLS = {"mean": bag_mean, "max": bag_max, "sum": bag_sum, "logsumexp": bag_logsumexp}


class BagPool(nn.Module):
    """`Bags` to ``(B, D)``, column by column.

    >>> BagPool("max")(Bags([torch.tensor([[1.0], [3.0]]), torch.tensor([[2.0]])])).tolist()
    [[3.0], [2.0]]
    """

    def __init__(self, mode: Literal["mean", "max", "sum", "logsumexp"] = "mean") -> None:
        super().__init__()
        check_choice("mode", mode, _POOLS)
        self.mode = mode

    def forward(self, bags: Bags) -> Tensor:
        return _POOLS[self.mode](at_least_float32(bags.instances), bags.sizes)  # type: ignore[operator]


class GatedAttentionPool(nn.Module):
    """Ilse et al.'s gated attention with one head per term: `Bags` to ``(B, terms)`` logits.

    A head's weights are a = softmax over the bag of w . (tanh(V x) * sigmoid(U x)). A linear
    classifier of sum(a x) equals sum(a logit(x)), which needs no (bags, terms, features) tensor.
    """

    def __init__(self, features: int, terms: int, hidden: int = 64) -> None:
        super().__init__()
        self.gates = nn.Linear(features, 2 * hidden)
        self.heads = nn.Linear(hidden, terms, bias=False)
        self.classifier = nn.Linear(features, terms)

    def instance_terms(self, bags: Bags) -> tuple[Tensor, Tensor]:
        """Each instance's log attention weight and its logit, both ``(total, terms)``."""
        content, gate = self.gates(bags.instances).chunk(2, -1)
        energy = at_least_float32(self.heads(torch.tanh(content) * torch.sigmoid(gate)))
        return bag_log_softmax(energy, bags.sizes), at_least_float32(self.classifier(bags.instances))

    def forward(self, bags: Bags) -> Tensor:
        log_weights, logits = self.instance_terms(bags)
        return bag_sum(log_weights.clamp_min(-60).exp() * logits, bags.sizes)


class PrototypeMap(nn.Module):
    """`Bags` to ``(B, P)`` similarities exp(-d^2 / delta2), with trainable prototypes and width."""

    def __init__(self, prototypes: Tensor, delta2: float = 1.0) -> None:
        super().__init__()
        check_positive("delta2", delta2)
        self.prototypes = nn.Parameter(at_least_float32(prototypes).detach().clone())
        self.log_delta2 = nn.Parameter(self.prototypes.new_tensor(delta2).log())

    def forward(self, bags: Bags) -> Tensor:
        return prototype_similarity(bags, self.prototypes, self.log_delta2.exp())
