"""Ilse, Tomczak and Welling's attention network."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchmil.bags import Bags
from torchmil.bags.segments import bag_mean, bag_sum, spread
from torchmil.errors import check_count
from torchmil.nn.checks import check_bags, check_dropout
from torchmil.nn.dropout import drop
from torchmil.nn.pooling import GatedAttentionPool

_SMALL_BAG, _LARGE_BAG = 64, 192


def focus(log_attention: Tensor, sizes: Tensor) -> Tensor:
    """How far attention is from even in large bags, as a mean divergence, from ``(instances, T)`` log(n a).

    Among hundreds of instances, some are odd by chance. Attention that is free to settle on those learns the
    training bags by heart before it finds what marks them. Small bags have no such risk, and count nothing.
    """
    weights = ((sizes - _SMALL_BAG) / (_LARGE_BAG - _SMALL_BAG)).clamp(0, 1)
    divergences = bag_mean(log_attention.clamp_min(-60).exp() * log_attention, sizes)
    return (weights[:, None] * divergences).mean()


class AttentionNetwork(nn.Module):
    """The network of `torchmil.AttentionMIL`: one hidden layer per instance, then `GatedAttentionPool`.

    Call it on B `Bags`. It returns ``(B, terms)`` logits.

    Args:
        features: the number of columns per instance.
        terms: the number of terms. Each has its own attention head.
        hidden: the number of units in the hidden layer. The attention has half as many.
        dropout: the fraction of hidden units that is dropped in training.

    The order of a bag's instances makes no difference:

    >>> network, x = AttentionNetwork(4, terms=3).eval(), torch.eye(4)
    >>> logits = network(Bags([x, x.flip(0)]))
    >>> tuple(logits.shape), torch.allclose(logits[0], logits[1], atol=1e-6)
    ((2, 3), True)
    """

    def __init__(self, features: int, terms: int, hidden: int = 128, dropout: float = 0.25) -> None:
        super().__init__()
        check_count("hidden", hidden, 2)
        check_dropout(dropout)
        self.encoder, self.dropout = nn.Linear(features, hidden), dropout
        self.pool = GatedAttentionPool(hidden, terms, hidden // 2)

    @property
    def bias(self) -> Tensor:
        """``(terms,)``: what is added to every bag's logits."""
        return self.pool.classifier.bias

    def _encode(self, bags: Bags, generator: torch.Generator | None) -> Bags:
        check_bags(self, bags, self.encoder.in_features)
        hidden = F.relu(self.encoder(bags.instances))
        return bags.with_instances(drop(hidden, self.dropout * self.training, generator))

    def forward(self, bags: Bags, generator: torch.Generator | None = None) -> Tensor:
        """Return ``(B, terms)`` logits. ``generator`` draws the dropout, and must be on the bags' device."""
        return self.pool(self._encode(bags, generator))

    def with_focus(self, bags: Bags, generator: torch.Generator | None = None) -> tuple[Tensor, Tensor]:
        """Return the ``(B, terms)`` logits, and the `focus` of the attention to add to their loss."""
        pooled, _, log_attention = self._parts(self._encode(bags, generator))
        return pooled, focus(log_attention, bags.sizes)

    def explain(self, bags: Bags) -> tuple[Tensor, Tensor]:
        """Return the ``(B, terms)`` logits, and ``(instances, terms)`` evidence for each term.

        An instance's evidence is its own logit plus log(n a), where a is its attention weight and n is the
        size of its bag. Attention above the average therefore raises it.
        """
        pooled, logits, log_attention = self._parts(self._encode(bags, None))
        return pooled, logits + log_attention

    def contributions(self, bags: Bags) -> tuple[Tensor, Tensor]:
        """As `explain`, but with each instance's logit times n a. Their mean is the bag's logit."""
        pooled, logits, log_attention = self._parts(self._encode(bags, None))
        return pooled, logits * log_attention.exp()

    def _parts(self, bags: Bags) -> tuple[Tensor, Tensor, Tensor]:
        """For encoded bags: their logits, the instances' logits, and log(n a)."""
        log_weights, logits = self.pool.instance_terms(bags)
        pooled = bag_sum(log_weights.clamp_min(-60).exp() * logits, bags.sizes)
        return pooled, logits, log_weights + spread(bags.sizes, bags.sizes, logits.shape[0]).log()[:, None]
