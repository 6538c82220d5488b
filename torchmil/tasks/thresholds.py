"""Which terms a bag gets: those above their thresholds, or its best few."""

import torch
import torch.nn.functional as F
from torch import Tensor

_RARITY = 0.5  # chosen by cross-validation on Corel-5k's training images


def choose_thresholds(probabilities: Tensor, y: Tensor) -> Tensor:
    """``(T,)``: the cut with the best F1, at most 0.5, so that rare terms are still predicted.

    F1 alone would give a term that cannot be learned to every image, so a cut may accept at most
    three times as many bags as truly have the term.
    """
    known = ~(y.isnan() | probabilities.isnan())
    ranked, order = torch.where(known, probabilities, 0).sort(dim=0, descending=True, stable=True)
    hits = (y.nan_to_num() * known).gather(0, order).cumsum(0)
    accepted = known.gather(0, order).cumsum(0)
    following = F.pad(ranked[1:], (0, 0, 0, 1))
    possible = (ranked > following) & (accepted <= 3 * hits[-1])
    f1 = torch.where(possible, 2 * hits / (accepted + hits[-1]).clamp_min(1), 0)
    best = ((ranked + following) / 2).gather(0, f1.argmax(0, keepdim=True))[0]
    # With no hit to go by, accept as many bags as have the term.
    count = (y == 1).sum(0, keepdim=True)
    by_count = ranked.gather(0, (count - 1).clamp_min(0))[0]
    cut = torch.where(f1.amax(0) > 0, best, by_count)
    return torch.where((count[0] > 0) & (cut > 0), cut.clamp_max(0.5), 0.5)


def top_terms(probabilities: Tensor, frequencies: Tensor | None, count: int) -> Tensor:
    """``(B, T)`` booleans: each bag's ``count`` best terms, where a rare term needs less confidence."""
    ranks = probabilities if frequencies is None else probabilities / frequencies.clamp_min(1e-9) ** _RARITY
    best = ranks.argsort(dim=1, descending=True, stable=True)[:, :count]
    return torch.zeros_like(probabilities, dtype=torch.bool).scatter_(1, best, True)
