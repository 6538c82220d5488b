"""The loss that the head is trained on."""

from torch import Tensor

from torchmil.localization.head.examples import Examples

_PRESENCE_WEIGHT = 0.3
_TOP_SHARE = 0.1


def mask_loss(logits: Tensor, batch: Examples, teacher_weight: float) -> Tensor:
    """For ``(B, K, h, w)`` logits: the two losses below, and cross-entropy with teacher and outlines."""
    log_p = logits.contiguous().log_softmax(1)
    p = log_p.exp()
    return (
        permission_loss(p, batch.allowed)
        + _PRESENCE_WEIGHT * presence_loss(p, batch.required)
        + teacher_weight * cross_entropy(log_p, batch.teacher)
        + cross_entropy(log_p, batch.outlines)
    )


def permission_loss(p: Tensor, allowed: Tensor) -> Tensor:
    """Each cell shows one of the allowed columns: the mean of -log(sum of their probabilities)."""
    return -(p * allowed).sum(1).clamp_min(1e-8).log().mean()


def presence_loss(p: Tensor, required: Tensor) -> Tensor:
    """Each required term shows somewhere: the mean of -log(mean probability of its best tenth of cells)."""
    cells = p.flatten(2)
    best = cells.topk(max(1, round(_TOP_SHARE * cells.shape[2])), sorted=False).values.mean(2)
    return -(best.clamp_min(1e-8).log() * required).sum() / required.sum().clamp_min(1)


def cross_entropy(log_p: Tensor, targets: Tensor) -> Tensor:
    """The mean over the cells that have a target. Those that have none hold zeros."""
    return -(log_p * targets).sum() / targets.sum().clamp_min(1)
