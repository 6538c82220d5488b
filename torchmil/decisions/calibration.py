"""From held-out scores to probabilities that mean what they say."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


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

    def fit(self, scores: Tensor, y: Tensor, steps: int = 200) -> Tensor:
        """Fit held-out scores, in which NaN is missing. Returns their probabilities."""
        known = ~(y.isnan() | scores.isnan().any(0))
        scores = torch.where(scores.isnan(), scores.nanmean((1, 2), keepdim=True).nan_to_num(), scores)
        self.spread.copy_(scores.flatten(1).std(1).clamp_min(1e-3))
        # Platt's softened targets keep the slope finite when the scores separate the labels.
        positives, negatives = (y == 1).sum(), (y == 0).sum()
        targets = torch.where(y == 1, (positives + 1) / (positives + 2), 1 / (negatives + 2))
        optimizer = torch.optim.Adam(self.parameters(), lr=0.1, betas=(0.8, 0.95), fused=True)
        for step in range(steps):
            optimizer.param_groups[0]["lr"] = 0.2 * (1 - step / steps)
            with torch.enable_grad():
                losses = F.binary_cross_entropy_with_logits(self(scores), targets, reduction="none")
                prior = self.log_weights.square().sum() / 8 + self.offset.square() / 200
                if self.per_term:
                    prior = (
                        prior + 20 * self.term_log_slopes.square().sum() + self.term_offsets.square().sum()
                    )
                    prior = prior + 10 * self.rivalry.square()
                optimizer.zero_grad()
                ((losses * known).sum() + prior).backward()
            optimizer.step()
        self.zero_grad()
        return self(scores).sigmoid()
