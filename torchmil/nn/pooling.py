"""Layers that turn each bag into one vector."""

from typing import Literal

import torch
from torch import Tensor, nn

from torchmil.core.bags import Bags, bag_log_softmax, bag_logsumexp, bag_max, bag_mean, bag_sum
from torchmil.core.devices import at_least_float32
from torchmil.core.errors import InputError, check_choice, check_positive
from torchmil.functional import prototype_similarity

# What the layers ask of their input.


def check_bags(layer: nn.Module, bags: object, width: int | None = None) -> None:
    """Require `Bags` of that width, and say how to make them from what was given."""
    name = type(layer).__name__
    if isinstance(bags, Bags):
        if width is not None and bags.width != width:
            raise InputError(f"{name} was built for {width} features, but the bags have {bags.width}")
        return
    if not isinstance(bags, Tensor):
        given, cure = f"a {type(bags).__name__}", "pack one (instances, D) matrix per bag with Bags(matrices)"
    else:
        given = f"a tensor of shape {tuple(bags.shape)}"
        cure = (
            "pass Bags(x) for bags of one size, or Bags.from_padded(x, mask) for padded ones"
            if bags.ndim == 3
            else "pass Bags([x]) for one bag, or Bags.from_packed(x, sizes) for several"
        )
    raise InputError(f"{name} takes torchmil.Bags, but got {given}: {cure}")


def check_dropout(dropout: float) -> None:
    if not 0 <= dropout < 1:
        raise InputError(f"dropout must be at least 0 and below 1, got {dropout}")


# Dropout that leaves torch's global generator alone.


def drop(x: Tensor, share: float, generator: torch.Generator | None) -> Tensor:
    """Zero that share of the values, and scale up the rest."""
    if not share:
        return x
    return x * torch.empty_like(x).uniform_(generator=generator).ge_(share).div_(1 - share)


# The layers.

_POOLS = {"mean": bag_mean, "max": bag_max, "sum": bag_sum, "logsumexp": bag_logsumexp}


class BagPool(nn.Module):
    """Reduce each bag to one vector, column by column. It has no parameters.

    Call it on B `Bags` with D columns. It returns ``(B, D)``.

    Args:
        mode: the reduction over a bag's instances: "mean", "max", "sum" or "logsumexp".

    >>> BagPool("max")(Bags([torch.tensor([[1.0], [3.0]]), torch.tensor([[2.0]])])).tolist()
    [[3.0], [2.0]]
    """

    def __init__(self, mode: Literal["mean", "max", "sum", "logsumexp"] = "mean") -> None:
        super().__init__()
        check_choice("mode", mode, _POOLS)
        self.mode = mode

    def forward(self, bags: Bags) -> Tensor:
        check_bags(self, bags)
        return _POOLS[self.mode](at_least_float32(bags.instances), bags.sizes)  # type: ignore[operator]


class GatedAttentionPool(nn.Module):
    """Ilse, Tomczak and Welling's gated attention and a linear classifier, with one head per term.

    Call it on B `Bags`. It returns ``(B, terms)`` logits, not pooled features or probabilities. Train it
    with ``binary_cross_entropy_with_logits``, and apply a sigmoid for probabilities. `embed` gives the
    pooled features.

    A head's weights a are the softmax over the bag of w . (tanh(V x) * sigmoid(U x)). The bag's logit is
    the sum of a times each instance's logit, which equals classifying the weighted mean of the instances.

    Args:
        features: the number of columns per instance.
        terms: the number of terms.
        hidden: the number of units in the attention.
        shared: whether one head serves all the terms.

    All the attention of a bag of one goes to its instance, so the result is that instance's logits:

    >>> pool, x = GatedAttentionPool(features=4, terms=3), torch.ones(1, 4)
    >>> logits = pool(Bags([x, torch.zeros(5, 4)]))
    >>> tuple(logits.shape), torch.allclose(logits[:1], pool.classifier(x), atol=1e-6)
    ((2, 3), True)
    """

    def __init__(self, features: int, terms: int, hidden: int = 64, *, shared: bool = False) -> None:
        super().__init__()
        self.gates = nn.Linear(features, 2 * hidden)
        self.heads = nn.Linear(hidden, 1 if shared else terms, bias=False)
        self.classifier = nn.Linear(features, terms)

    def _log_weights(self, bags: Bags) -> Tensor:
        check_bags(self, bags, self.gates.in_features)
        content, gate = self.gates(bags.instances).chunk(2, -1)
        energy = at_least_float32(self.heads(torch.tanh(content) * torch.sigmoid(gate)))
        return bag_log_softmax(energy, bags.sizes)

    def instance_terms(self, bags: Bags) -> tuple[Tensor, Tensor]:
        """Return each instance's log attention weight and its logit, both ``(instances, terms)``."""
        log_weights, logits = self._log_weights(bags), at_least_float32(self.classifier(bags.instances))
        return log_weights.expand_as(logits), logits

    def embed(self, bags: Bags) -> Tensor:
        """Return ``(B, heads, features)``: each head's weighted mean of the instances, which it classifies.

        >>> tuple(GatedAttentionPool(features=4, terms=3).embed(Bags([torch.ones(5, 4)])).shape)
        (1, 3, 4)
        """
        weights = self._log_weights(bags).clamp_min(-60).exp()
        return torch.stack([bag_sum(head[:, None] * bags.instances, bags.sizes) for head in weights.T], 1)

    def forward(self, bags: Bags) -> Tensor:
        log_weights, logits = self.instance_terms(bags)
        return bag_sum(log_weights.clamp_min(-60).exp() * logits, bags.sizes)


class PrototypeMap(nn.Module):
    """Describe each bag by its similarities to trainable prototypes.

    Call it on B `Bags` with D columns. It returns ``(B, P)`` values exp(-d^2 / delta2), where d is the
    distance from a prototype to the bag's nearest instance.

    Args:
        prototypes: ``(P, D)`` starting points, which are copied into the parameter ``prototypes``.
        delta2: the starting width, which is trained as the parameter ``log_delta2``.

    >>> layer = PrototypeMap(torch.tensor([[3.0], [5.0]]), delta2=4.0)
    >>> layer(Bags([torch.tensor([[0.0], [3.0]])])).detach()
    tensor([[1.0000, 0.3679]])
    """

    def __init__(self, prototypes: Tensor, delta2: float = 1.0) -> None:
        super().__init__()
        check_positive("delta2", delta2)
        self.prototypes = nn.Parameter(at_least_float32(prototypes).detach().clone())
        self.log_delta2 = nn.Parameter(self.prototypes.new_tensor(delta2).log())

    def forward(self, bags: Bags) -> Tensor:
        check_bags(self, bags)
        return prototype_similarity(bags, self.prototypes, self.log_delta2.exp())
