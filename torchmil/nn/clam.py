"""The network of Lu et al.'s clustering-constrained attention MIL."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchmil.bags import Bags
from torchmil.bags.segments import bag_sum, spread
from torchmil.errors import InputError, check_count
from torchmil.nn.attention import AttentionNetwork, focus
from torchmil.nn.pooling import GatedAttentionPool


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
