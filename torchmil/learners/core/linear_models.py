"""Many L2-penalised linear models at once, on any task's loss."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from torchmil.tasks import Task

_STEPS = 25


def fit_linear(
    x: Tensor, y: Tensor, used: Tensor, penalties: Sequence[float], task: Task
) -> Iterator[tuple[Tensor, Tensor]]:
    """For each C in rising order, the weights ``(F, D, T)`` and the biases ``(F, 1, T)`` of F fits.

    Fit f minimises C x its loss on the centred ``x (B, D)``, plus half the squared weights. Each label counts
    as much as ``used (F, B, T)`` says. It takes conjugate gradient steps along the principal axes of x, where
    the curvature is nearly diagonal, and starts from the solution for the C before.
    """
    left, singular, axes = torch.linalg.svd(x, full_matrices=False)
    design = torch.cat([left * singular, torch.ones_like(x[:, :1])], 1)
    known = used * ~y.isnan()
    target = y.nan_to_num()
    rate = ((target * known).sum(1) + 0.5) / (known.sum(1) + 1)
    coupled = task.coupled
    theta = x.new_zeros(len(used), design.shape[1], y.shape[1])
    theta[:, -1] = task.to_logits(rate)
    logits = design @ theta
    lengths = design.square().sum(0)[:, None]

    def total(values: Tensor) -> Tensor:
        """Each term is a problem of its own, unless a softmax couples them."""
        return values.sum((1, 2) if coupled else 1, keepdim=True)

    for c in penalties:
        penalty = torch.cat([torch.full_like(singular, 1 / c), singular.new_full((1,), 1e-6)])[:, None]
        direction = torch.zeros_like(theta)
        before = torch.zeros_like(theta)
        progress = theta.new_ones(())
        for _ in range(_STEPS):
            slopes, curvature = (each * known for each in task.derivatives(logits, target))
            gradient = design.T @ slopes + penalty * theta
            scaled = gradient / (lengths * curvature.mean(1, keepdim=True) + penalty)
            direction = (total(scaled * (gradient - before)) / progress).clamp(0, 10) * direction - scaled
            before = gradient
            progress = total(scaled * gradient).clamp_min(1e-20)
            change = design @ direction
            bend = curvature * change.square()
            if coupled:
                p = task.activate(logits)
                bend = p * known * (change - (p * change).sum(2, keepdim=True)).square()
            step = -total(gradient * direction) / (
                total(bend) + total(penalty * direction.square())
            ).clamp_min(1e-20)
            # Newton's step overshoots where the curvature changes along it, so logits move by at most 4.
            limit = 4 / change.abs().amax((1, 2) if coupled else 1, keepdim=True).clamp_min(1e-10)
            step = step.clamp(-limit, limit)
            theta = theta + step * direction
            logits = logits + step * change
        yield axes.T @ theta[:, :-1], theta[:, -1:]
