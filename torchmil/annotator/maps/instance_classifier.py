"""Which term a region or a tile shows. It is learned by labelling and refitting in turn."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchmil.core.bags import Bags, bag_sum
from torchmil.core.devices import TensorState
from torchmil.learners.common.scaling import area_means, area_shares

# Chosen by cross-validation on the training splits of MSRC and of the lung tiles.
_C = 0.015
_C_OF_NETWORKS = 0.003
_ROUNDS = 4
_STEPS = 30
_AXES = 200
_REGIONS = 2400  # fewer count as this many. A network's count as no more, or it learns the labels' errors
_MOST_BOOST = 30  # of an outlined instance's weight
_MOST_LIFT = 20
_FAIR_SHARE = 0.8  # each of an image's n terms gets at least this over n of its area


class InstanceClassifier(TensorState):
    """A softmax regression from an instance's features to the terms, and then none.

    Attributes:
        centre, factor: the learner's scaling of the features.
        context: this share of its bag's mean is taken off an instance, and with it much of the stain.
        weight, bias: ``(D, K)`` and ``(K,)``.
    """

    centre: Tensor
    factor: Tensor
    context: Tensor
    weight: Tensor
    bias: Tensor

    @classmethod
    def restore(cls, state: dict[str, Tensor], prefix: str) -> "InstanceClassifier":
        return cls({name: state[prefix + name] for name in ("centre", "factor", "context", "weight", "bias")})

    def inputs(self, bags: Bags) -> Bags:
        """The bags as the regression takes them, on its device."""
        bags = bags.to(self.centre.device, torch.float32)
        scaled = bags.with_instances((bags.instances - self.centre) * self.factor)
        return scaled.with_instances(scaled.instances - self.context * area_means(scaled)[scaled.bag_index])

    def forward(self, bags: Bags) -> Tensor:
        """``(total, K)`` probabilities."""
        return (self.inputs(bags).instances @ self.weight + self.bias).softmax(1)


class Evidence(NamedTuple):
    """What is known of some bags. The K columns are the terms, and then none.

    Attributes:
        allowed, required: ``(B, K)``: 1 for the columns that each bag may show, and for those that it must.
        outlines: ``(total, K)``: the columns' shares of an outlined instance, and zeros for the others.
        scores: ``(total, K - 1)`` from the learner. They start the labelling, and stay a vote in it.
        filled: ``(total, 1)``: the share of each instance that is not blank. Only that teaches.
    """

    allowed: Tensor
    required: Tensor
    outlines: Tensor
    scores: Tensor
    filled: Tensor


def train_classifier(bags: Bags, evidence: Evidence, networks: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The weights ``(D, K)`` and biases of a softmax regression over instances, and their last labels.

    Args:
        bags: scaled to a total variance of about one.
        networks: whether the features come from a network, which needs a stronger penalty.
    """
    allowed, required, outlines, scores, filled = evidence
    scores = torch.cat([scores, 1 - (scores * allowed[bags.bag_index, :-1]).amax(1, keepdim=True)], 1)
    x = bags.instances * bags.width**0.5
    origin = x.mean(0)
    areas = area_shares(bags) * filled.clamp_min(1e-6)
    areas = areas / bag_sum(areas, bags.sizes)[bags.bag_index]
    axes = torch.linalg.svd(x[:: 1 + len(x) // 8192] - origin, full_matrices=False).Vh[:_AXES].T
    design = torch.cat([(x - origin) @ axes, torch.ones_like(x[:, :1])], 1)
    weights = areas * (_REGIONS if networks else max(len(x), _REGIONS)) / len(bags)
    # However few they are, the outlined instances count as much as all the others.
    sure = outlines.any(1, keepdim=True).float()
    share = (areas * sure).sum() / len(bags)
    weights = weights * (1 + sure * (1 / share.clamp_min(1e-6) - 1).clamp(0, _MOST_BOOST))
    penalty = torch.cat(
        [torch.full_like(axes[0], 1 / (_C_OF_NETWORKS if networks else _C)), axes.new_zeros(1)]
    )[:, None]
    curvature = 0.5 if allowed.any(0).sum() < 3 else 0.25
    theta = x.new_zeros(design.shape[1], allowed.shape[1])
    theta[-1] = -20.0 * ~(allowed.any(0) | outlines.any(0))  # a column that nothing may show
    beliefs = scores
    for _ in range(_ROUNDS):
        guesses = _assign(beliefs.square() * scores, bags, allowed, required, areas)
        lifts = _lifts_against_none((guesses * weights).sum(0))
        targets = torch.lerp(guesses * lifts, outlines, sure) * weights
        counted = targets.sum(1, keepdim=True)
        # Along the principal axes this bounds the curvature, so Nesterov's steps need no line search.
        bound = curvature * (design.square() * counted).sum(0)[:, None] + penalty + 1e-6
        ahead = theta
        for step in range(_STEPS):
            gradient = design.T @ ((design @ ahead).softmax(1) * counted - targets) + penalty * ahead
            before = theta
            theta = ahead - gradient / bound
            ahead = theta + step / (step + 3) * (theta - before)
        beliefs = (design @ theta).softmax(1)
    head = axes @ theta[:-1]
    labels = torch.lerp(_assign(beliefs, bags, allowed, required, areas), outlines, sure)
    return head * bags.width**0.5, theta[-1] - origin @ head, labels


def _lifts_against_none(areas: Tensor) -> Tensor:
    """How much more each of K columns counts, from their ``(K,)`` areas.

    A model that learns from its own labels gives every doubtful place to the larger class, round after
    round, until a rare term has vanished. So a term that is smaller than none is lifted, by the root of
    their ratio. With the whole ratio, a lesion would spread over the tissue around it.
    """
    return (areas[-1] / areas.clamp_min(1e-9)).sqrt().clamp(1, _MOST_LIFT)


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
