"""Which bags are most worth labelling next."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchmil.kernels.tiles import squared_distance

_CANDIDATES = 4096


def most_useful(doubt: Tensor, looks: Tensor, count: int, labelled: Tensor | None = None) -> list[int]:
    """Choose up to ``count`` rows, best first, whose labels would remove the most uncertainty.

    A label is taken to settle the doubt about each bag as far as that looks like the labelled one. So the
    choice goes to doubtful bags with many doubtful likes, and to other kinds before a second of one.

    Args:
        doubt: ``(B,)`` from the task's ``uncertainty``.
        looks: ``(B, D)`` vectors that are close for bags that are alike.
        labelled: ``(L, D)``, the looks of bags that already have labels.
    """
    rows = doubt.argsort(descending=True, stable=True)[: max(_CANDIDATES, count)]
    centre = looks.mean(0)
    x = F.normalize(looks[rows] - centre, dim=1)
    weights = doubt[rows].square() + 1e-12
    squared = squared_distance(x, x)
    width = squared.mean().clamp_min(1e-12) / 2
    likeness = (squared / -width).exp_()
    settled = torch.zeros_like(weights)
    if labelled is not None and len(labelled):
        settled = (squared_distance(x, F.normalize(labelled - centre, dim=1)).amin(1) / -width).exp()
    free = torch.ones_like(weights, dtype=torch.bool)
    chosen = []
    for _ in range(min(count, len(rows))):
        gains = ((likeness - settled).clamp_min_(0) @ weights) * weights
        chosen.append(gains.where(free, -1).argmax()[None])
        settled = settled.maximum(likeness[chosen[-1]][0])
        free = free.index_fill(0, chosen[-1], False)
    return rows[torch.cat(chosen)].tolist() if chosen else []
