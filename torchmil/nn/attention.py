"""The attention networks of Ilse, Tomczak and Welling, and of Lu et al. (CLAM)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchmil.core.bags import Bags, bag_mean, bag_sum, spread
from torchmil.core.errors import InputError, check_count
from torchmil.nn.pooling import GatedAttentionPool, check_bags, check_dropout, drop

# Ilse, Tomczak and Welling's attention network.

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


# The network of Lu et al.'s clustering-constrained attention MIL.


class CLAMNetwork(AttentionNetwork):
    """The network of `torchmil.CLAM`: an `AttentionNetwork` with a classifier of instances for each term.

    Call it on B `Bags`. It returns ``(B, terms)`` logits. In training, call `with_instance_loss` instead.

    Args:
        features: the number of columns per instance.
        terms: the number of terms.
        hidden: the number of units in the hidden layer. The attention has half as many.
        dropout: the fraction of hidden units that is dropped in training.
        multi_branch: whether each term has its own attention (CLAM-MB), or all share one (CLAM-SB).
        k: how many instances at each end of the attention get a label in the instance loss. It is at most a
            quarter of the bag, and at least one.

    >>> network, bags = CLAMNetwork(4, terms=2), Bags([torch.eye(4), torch.ones(9, 4)])
    >>> logits, loss = network.with_instance_loss(bags, torch.eye(2))
    >>> tuple(logits.shape), tuple(loss.shape)
    ((2, 2), ())
    """

    def __init__(
        self,
        features: int,
        terms: int,
        hidden: int = 128,
        dropout: float = 0.25,
        *,
        multi_branch: bool = True,
        k: int = 8,
    ) -> None:
        super().__init__(features, terms, hidden, dropout)
        check_count("k", k)
        self.pool = GatedAttentionPool(hidden, terms, hidden // 2, shared=not multi_branch)
        self.instance_classifier, self.k = nn.Linear(hidden, terms), k

    def with_instance_loss(
        self, bags: Bags, y: Tensor, generator: torch.Generator | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the ``(B, terms)`` logits and the instance loss, a mean over the bags and the terms.

        In a bag that has a term, the k most attended instances count as positive and the k least attended as
        negative. In a bag without it, the k most attended count as negative. The loss is the smooth hinge.

        Args:
            bags: B `Bags`.
            y: ``(B, terms)`` of 1, 0, or NaN for unknown, which adds nothing.
            generator: draws the dropout.
        """
        return self.losses(bags, y, generator)[:2]

    def losses(
        self, bags: Bags, y: Tensor, generator: torch.Generator | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """What `with_instance_loss` gives, and the `focus` of the attention."""
        encoded = self._encode(bags, generator)
        pooled, logits, log_attention = self._parts(encoded)
        if y.shape != (bags.sizes.shape[0], logits.shape[1]):
            raise InputError(
                f"y must be (bags, terms) = {(len(bags), logits.shape[1])}, got {tuple(y.shape)}"
            )
        owner, sizes = bags.bag_index, bags.sizes
        ranks = _ranks_in_bags(log_attention.detach(), owner, sizes)
        k, labels = (sizes // 4).clamp(1, self.k)[owner, None], y[owner]
        most = ranks < k
        least = (ranks >= sizes[owner, None] - k) & ~most & (labels == 1)
        chosen = ((most & ~labels.isnan()) | least).to(logits.dtype)
        margins = self.instance_classifier(encoded.instances) * torch.where(most & (labels == 1), 1, -1)
        losses = bag_sum(F.softplus(1 - margins) * chosen, sizes) / bag_sum(chosen, sizes).clamp_min(1)
        return pooled, losses.mean(), focus(log_attention, sizes)


def _ranks_in_bags(values: Tensor, owner: Tensor, sizes: Tensor) -> Tensor:
    """For each column of ``(total, T)`` values, each row's place in its bag, from 0 for the largest."""
    order = values.argsort(dim=0, descending=True, stable=True)
    order = order.gather(0, owner[order].argsort(dim=0, stable=True))
    places = torch.arange(values.shape[0], device=values.device) - spread(
        sizes.cumsum(0) - sizes, sizes, values.shape[0]
    )
    return torch.empty_like(order).scatter_(0, order, places[:, None].expand_as(order))
