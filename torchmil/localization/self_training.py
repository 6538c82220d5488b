"""Learn which term a region shows from image-level terms alone, by labelling and refitting in turn."""

import torch
from torch import Tensor

from torchmil.bags import Bags
from torchmil.functional.segments import bag_sum
from torchmil.learners.core.scaling import area_shares

# Chosen by cross-validation on the training splits of MSRC and of the lung tiles.
_C, _C_OF_NETWORKS = 0.015, 0.003
_ROUNDS, _STEPS, _AXES = 4, 30, 200
_REGIONS = 2400  # fewer count as this many. A network's count as no more, or it learns the labels' errors
_FAIR_SHARE = 0.8  # each of an image's n terms gets at least this over n of its area


def train_head(bags: Bags, y: Tensor, scores: Tensor, networks: bool) -> tuple[Tensor, Tensor]:
    """The weights ``(D, columns)`` and biases of a softmax regression over regions.

    Args:
        bags: scaled to a total variance of about one.
        y: ``(B, T)`` labels. If an image has no term, a last column is "none", which any image may hold.
        scores: ``(total, T)`` from the learner. They start the labelling, and stay a vote in it.
        networks: whether the features come from a network, which needs a stronger penalty.
    """
    allowed = required = (y == 1).float()
    if (y == 0).all(1).any():
        allowed = torch.cat([allowed, (~y.isnan()).all(1, keepdim=True).float()], 1)
        required = torch.cat([required, torch.zeros_like(y[:, :1])], 1)
        scores = torch.cat([scores, 1 - (scores * required[bags.bag_index, :-1]).amax(1, keepdim=True)], 1)
    x = bags.instances * bags.width**0.5
    origin, areas = x.mean(0), area_shares(bags)
    axes = torch.linalg.svd(x[:: 1 + len(x) // 8192] - origin, full_matrices=False).Vh[:_AXES].T
    design = torch.cat([(x - origin) @ axes, torch.ones_like(x[:, :1])], 1)
    weights = areas * (_REGIONS if networks else max(len(x), _REGIONS)) / len(bags)
    penalty = torch.cat(
        [torch.full_like(axes[0], 1 / (_C_OF_NETWORKS if networks else _C)), axes.new_zeros(1)]
    )[:, None]
    # Along the principal axes this bounds the curvature, so Nesterov's steps need no line search.
    bound = (
        (design.square() * weights).sum(0)[:, None] * (0.5 if allowed.shape[1] < 3 else 0.25) + penalty + 1e-6
    )
    theta, beliefs = x.new_zeros(design.shape[1], allowed.shape[1]), scores
    for _ in range(_ROUNDS):
        targets = _assign(beliefs.square() * scores, bags, allowed, required, areas)
        counted, ahead = targets.sum(1, keepdim=True) * weights, theta
        for step in range(_STEPS):
            gradient = design.T @ (((design @ ahead).softmax(1) - targets) * counted) + penalty * ahead
            theta, before = ahead - gradient / bound, theta
            ahead = theta + step / (step + 3) * (theta - before)
        beliefs = (design @ theta).softmax(1)
    head = axes @ theta[:-1]
    return head * bags.width**0.5, theta[-1] - origin @ head


def _assign(beliefs: Tensor, bags: Bags, allowed: Tensor, required: Tensor, areas: Tensor) -> Tensor:
    """Soft labels among each image's own terms. Without the fair share, one term takes everything."""
    need = _FAIR_SHARE * required / allowed.sum(1, keepdim=True).clamp_min(1)
    need = torch.where((allowed > required).any(1, keepdim=True), 0.1 * need, need)  # a lesion may be small
    labels = _normalised(beliefs.clamp_min(1e-6) * allowed[bags.bag_index])
    for _ in range(5):
        boost = (need / bag_sum(labels * areas, bags.sizes).clamp_min(1e-9)).clamp(1, 100)
        labels = _normalised(labels * boost[bags.bag_index])
    return labels


def _normalised(rows: Tensor) -> Tensor:
    return rows / rows.sum(1, keepdim=True).clamp_min(1e-20)
