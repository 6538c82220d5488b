"""Many L2-penalised logistic regressions at once."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from torchmil.decisions.tasks import Task

_STEPS = 60


def fit_logistic(
    x: Tensor, y: Tensor, used: Tensor, penalties: Sequence[float], task: Task
) -> Iterator[tuple[Tensor, Tensor]]:
    """For each C in rising order, the weights ``(F, D, T)`` and the biases ``(F, 1, T)`` of F fits.

    Fit f minimises C x its loss on the rows ``used[f]`` of the centred ``x (B, D)``, plus half the squared
    weights. Nesterov's steps are scaled by a bound on the curvature (Boehning's), which is diagonal along
    the principal axes of x. So they need no line search, and the host never waits.
    """
    left, singular, axes = torch.linalg.svd(x, full_matrices=False)
    design = torch.cat([left * singular, torch.ones_like(x[:, :1])], 1)
    known, target = used[..., None] & ~y.isnan(), y.nan_to_num()
    rate = ((target * known).sum(1) + 0.5) / (known.sum(1) + 1)
    exclusive = task.name == "classes"
    theta = x.new_zeros(len(used), design.shape[1], y.shape[1])
    theta[:, -1] = rate.log() if exclusive else rate.logit()
    bound = design.square().sum(0)[:, None] * (0.5 if exclusive else 0.25)
    for c in penalties:
        penalty = torch.cat([torch.full_like(singular, 1 / c), singular.new_zeros(1)])[:, None]
        ahead = theta
        for step in range(_STEPS):
            logits = design @ ahead
            errors = (task.activate(logits.flatten(0, 1)).view_as(logits) - target) * known
            theta, before = ahead - (design.T @ errors + penalty * ahead) / (bound + penalty), theta
            ahead = theta + step / (step + 3) * (theta - before)
        yield axes.T @ theta[:, :-1], theta[:, -1:]
