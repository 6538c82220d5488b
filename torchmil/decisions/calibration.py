"""From held-out scores to probabilities that mean what they say."""

import torch
from torch import Tensor, nn

from torchmil.tasks import Task

_STEPS = 200


class Calibrator(nn.Module):
    """Scores ``(members, B, T)`` to logits ``(B, T)``, by a regression on the task's loss.

    The members' weights are positive, and the terms share them and one offset. That is all, unless it is
    ``by_term``. Then a prior lets each term depart a little from the rest:

    - A member's scores are measured from the term's usual score, and added to the term's base rate.
    - A term has a slope and an offset of its own, and a member's weight may rise or fall with its rarity.
    - A term is lowered by its strongest rival, and raised by the terms that it goes with.
    - A member that is no better than chance gets no weight.
    """

    spread: Tensor
    usual: Tensor
    base_rates: Tensor
    company: Tensor

    def __init__(self, members: int, terms: int, device: torch.device, by_term: bool = False) -> None:
        super().__init__()
        self.by_term = by_term
        self.register_buffer("spread", torch.ones(members, device=device, dtype=torch.float32))
        zeros = self.spread.new_zeros
        self.log_weights = nn.Parameter(zeros(members))
        self.offset = nn.Parameter(zeros(()))
        if by_term:
            self.register_buffer("usual", zeros(members, 1, terms))
            self.register_buffer("base_rates", zeros(terms))  # as logits
            self.register_buffer("company", zeros(terms, terms))
            self.rivalry = nn.Parameter(zeros(()))
            self.term_log_slopes = nn.Parameter(zeros(terms))
            self.term_offsets = nn.Parameter(zeros(terms))
            self.rarity_slopes = nn.Parameter(zeros(members, 1, 1))
            self.base_weight = nn.Parameter(self.spread.new_ones(()))
            self.company_weight = nn.Parameter(zeros(()))

    @property
    def shares(self) -> Tensor:
        """How much of the combined score comes from each member."""
        return self.log_weights.softmax(0)

    def forward(self, scores: Tensor) -> Tensor:
        if not self.by_term:
            return self._pooled(scores)
        rarity = self.base_rates.mean() - self.base_rates
        logits = self._pooled((scores - self.usual) * (self.rarity_slopes * rarity).exp())
        logits = logits * self.term_log_slopes.exp() + self.term_offsets
        if logits.shape[1] > 1:
            first, second = logits.topk(2).values.split(1, 1)
            logits = logits - self.rivalry * torch.where(logits == first, second, first)
        logits = logits + self.base_weight * self.base_rates
        others = logits.detach().sigmoid()
        count = others.sum(1, keepdim=True).clamp_min(1)
        return logits + self.company_weight * (others @ self.company) / count

    def _pooled(self, scores: Tensor) -> Tensor:
        return (scores * (self.log_weights.exp() / self.spread)[:, None, None]).sum(0) + self.offset

    def _prior(self, evenness: float, strength: float) -> Tensor:
        prior = strength * (self.log_weights.square().sum() / 8 + self.offset.square() / 200)
        prior = prior + evenness * (self.log_weights - self.log_weights.mean()).square().sum()
        if not self.by_term:
            return prior
        slopes = self.term_log_slopes.square().sum() + self.rarity_slopes.square().sum()
        shifts = self.term_offsets.square().sum() + (self.base_weight - 1).square()
        return prior + 20 * slopes + shifts + 10 * self.rivalry.square() + 20 * self.company_weight.square()

    def _measure_terms(self, scores: Tensor, y: Tensor) -> None:
        marks = y.nan_to_num()
        counts = marks.sum(0)
        rates = (counts + 0.5) / ((~y.isnan()).sum(0) + 1)
        self.usual.copy_(scores.mean(1, keepdim=True))
        self.base_rates.copy_(rates.logit())
        centred = scores - self.usual
        informative = (centred * (y - y.nanmean(0)).nan_to_num()).sum((1, 2)) > 1e-3
        self.spread.copy_(centred.flatten(1).std(1).clamp_min(0.1).where(informative, torch.inf))
        # How much likelier each term is beside another than anywhere. A pair seen once counts for nothing,
        # or a bag's own labels would vouch for each other.
        together = (marks.T @ marks - 1).clamp_min(0) + 5 * rates
        self.company.copy_((together / (counts[:, None] + 5) / rates).log().fill_diagonal_(0))

    def fit(
        self,
        scores: Tensor,
        y: Tensor,
        task: Task,
        weights: Tensor | float = 1.0,
        evenness: float = 0.0,
        strength: float = 1.0,
    ) -> Tensor:
        """Fit held-out scores, in which NaN is missing. Returns their probabilities.

        Args:
            weights: how much each label counts.
            evenness, strength: of the priors that hold the members' weights together, and near one.
        """
        known = ~(y.isnan() | scores.isnan().any(0))
        scores = torch.where(scores.isnan(), scores.nanmean((1, 2), keepdim=True).nan_to_num(), scores)
        if self.by_term:
            self._measure_terms(scores, y)
        else:
            self.spread.copy_(scores.flatten(1).std(1).clamp_min(1e-3))
        targets = task.softened(y).where(known, torch.nan)
        optimizer = torch.optim.Adam(self.parameters(), lr=0.1, betas=(0.8, 0.95), fused=True)
        for step in range(_STEPS):
            optimizer.param_groups[0]["lr"] = 0.2 * (1 - step / _STEPS)
            with torch.enable_grad():
                optimizer.zero_grad()
                loss = task.loss(self(scores), targets, weights) * len(y)
                (loss + self._prior(evenness, strength)).backward()
            optimizer.step()
        self.zero_grad()
        return task.activate(self(scores))
