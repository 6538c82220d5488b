"""From held-out scores to probabilities that mean what they say."""

import torch
from torch import Tensor, nn

from torchmil.tasks import Task, Terms


class Calibrator(nn.Module):
    """Scores ``(members, B, T)`` to logits ``(B, T)``: a logistic regression with pooled parameters.

    The members' weights are positive and shared by the terms. With ``per_term``, each term adjusts the
    slope and the offset, held near the common ones by a prior so that rare terms borrow from the
    rest; and a term is lowered by its strongest rival to the extent that terms exclude each other.
    """

    spread: Tensor

    def __init__(self, members: int, terms: int, device: torch.device, per_term: bool) -> None:
        super().__init__()
        self.per_term = per_term
        self.register_buffer("spread", torch.ones(members, device=device, dtype=torch.float32))
        self.log_weights = nn.Parameter(self.spread.new_zeros(members))
        self.offset = nn.Parameter(self.spread.new_zeros(()))
        self.rivalry = nn.Parameter(self.spread.new_zeros(()))
        self.term_log_slopes = nn.Parameter(self.spread.new_zeros(terms))
        self.term_offsets = nn.Parameter(self.spread.new_zeros(terms))

    @property
    def shares(self) -> Tensor:
        """How much of the combined score comes from each member."""
        return self.log_weights.softmax(0)

    def forward(self, scores: Tensor) -> Tensor:
        logits = (scores * (self.log_weights.exp() / self.spread)[:, None, None]).sum(0) + self.offset
        if not self.per_term:
            return logits
        logits = logits * self.term_log_slopes.exp() + self.term_offsets
        if logits.shape[1] < 2:
            return logits
        first, second = logits.topk(2).values.split(1, 1)
        return logits - self.rivalry * torch.where(logits == first, second, first)

    def _prior(self) -> Tensor:
        prior = self.log_weights.square().sum() / 8 + self.offset.square() / 200
        if not self.per_term:
            return prior
        by_term = 20 * self.term_log_slopes.square().sum() + self.term_offsets.square().sum()
        return prior + by_term + 10 * self.rivalry.square()

    def _prepare(self, scores: Tensor, y: Tensor) -> None:
        self.spread.copy_(scores.flatten(1).std(1).clamp_min(1e-3))

    def fit(
        self,
        scores: Tensor,
        y: Tensor,
        task: Task | None = None,
        steps: int = 200,
        weights: Tensor | float = 1.0,
    ) -> Tensor:
        """Fit held-out scores, in which NaN is missing. Returns their probabilities."""
        task = task or Terms()
        known = ~(y.isnan() | scores.isnan().any(0))
        scores = torch.where(scores.isnan(), scores.nanmean((1, 2), keepdim=True).nan_to_num(), scores)
        self._prepare(scores, y)
        targets = task.softened(y).where(known, torch.nan)
        optimizer = torch.optim.Adam(self.parameters(), lr=0.1, betas=(0.8, 0.95), fused=True)
        for step in range(steps):
            optimizer.param_groups[0]["lr"] = 0.2 * (1 - step / steps)
            with torch.enable_grad():
                optimizer.zero_grad()
                (task.loss(self(scores), targets, weights) * len(y) + self._prior()).backward()
            optimizer.step()
        self.zero_grad()
        return task.activate(self(scores))


class Averager(Calibrator):
    """A `Calibrator` of one outcome, whose members' weights are held together by a weak prior."""

    def __init__(self, members: int, device: torch.device) -> None:
        super().__init__(members, 1, device, per_term=False)

    def _prior(self) -> Tensor:
        uneven = (self.log_weights - self.log_weights.mean()).square().sum()
        return 0.3 * uneven + super()._prior() / len(self.log_weights)


class Stacker(Calibrator):
    """A `Calibrator` that also knows how frequent each term is, and which terms go together.

    Each member's scores are measured from the term's usual score, and added to the term's base rate. A
    member's weight may rise or fall with a term's rarity. A member that is no better than chance gets none.

    Args:
        bags_per_group: the larger, the closer together the weights are held, as a patient's bags are alike.
    """

    usual: Tensor
    base_rates: Tensor
    company: Tensor

    def __init__(self, members: int, terms: int, device: torch.device, bags_per_group: float = 1.0) -> None:
        super().__init__(members, terms, device, per_term=True)
        self.bags_per_group = bags_per_group
        self.register_buffer("usual", self.spread.new_zeros(members, 1, terms))
        self.register_buffer("base_rates", self.spread.new_zeros(terms))  # as logits
        self.register_buffer("company", self.spread.new_zeros(terms, terms))
        self.rarity_slopes = nn.Parameter(self.spread.new_zeros(members, 1, 1))
        self.base_weight = nn.Parameter(self.spread.new_ones(()))
        self.company_weight = nn.Parameter(self.spread.new_zeros(()))

    def _prepare(self, scores: Tensor, y: Tensor) -> None:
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

    def forward(self, scores: Tensor) -> Tensor:
        rarity = self.base_rates.mean() - self.base_rates
        slopes = (self.rarity_slopes * rarity).exp()
        logits = super().forward((scores - self.usual) * slopes) + self.base_weight * self.base_rates
        others = logits.detach().sigmoid()
        count = others.sum(1, keepdim=True).clamp_min(1)
        return logits + self.company_weight * (others @ self.company) / count

    def _prior(self) -> Tensor:
        uneven = (self.log_weights - self.log_weights.mean()).square().sum() * (self.bags_per_group - 1) / 8
        shifts = (self.base_weight - 1).square() + 20 * self.company_weight.square()
        return super()._prior() + uneven + shifts + 20 * self.rarity_slopes.square().sum()
