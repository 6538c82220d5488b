"""Minibatch gradient descent over whole bags, for the learners that have parameters."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from torchmil.bags import Bags, bag_spans
from torchmil.learners.core.scaling import ScaledBags
from torchmil.runtime import upload

_BAG_CAP = 1024  # a larger bag is a fresh random sample of its instances at every step
_STEP_INSTANCES = 8192


def labelled_bags(y: Tensor) -> np.ndarray:
    """The bags that have a known label."""
    return np.flatnonzero((~y.isnan()).any(1).tolist())


def minibatches(
    data: ScaledBags, y: Tensor, size: int, rng: np.random.Generator
) -> Iterator[tuple[Bags, Tensor]]:
    """Endless shuffled batches of labelled bags: at most ``size`` each, and fewer where they are large."""
    labelled = labelled_bags(y)
    while True:
        for batch in np.array_split(rng.permutation(labelled), -(-len(labelled) // size)):
            for span in bag_spans(np.minimum(data.sizes[batch], _BAG_CAP), _STEP_INSTANCES):
                yield data.take(batch[span], _BAG_CAP, rng), y[upload(batch[span], y.device)]


def descend(
    loss: Callable[[Bags, Tensor], Tensor],
    batches: Iterator[tuple[Bags, Tensor]],
    optimizer: torch.optim.Optimizer,
    steps: int,
    tolerance: float | None = None,
    window: int = 25,
) -> int:
    """Take up to ``steps`` steps, and return how many were taken.

    Once the mean loss of a ``window`` of steps improves by less than the share ``tolerance``, or the
    steps are nearly spent, one last window at a lower rate settles the noise.
    """
    best, total, last = float("inf"), None, steps
    cooling = steps - min(window, steps // 4)
    for step in range(steps):
        if step == cooling:
            for group in optimizer.param_groups:
                group["lr"] *= 0.25
        optimizer.zero_grad()
        with torch.enable_grad():
            value = loss(*next(batches))
            value.backward()
        optimizer.step()
        total = value.detach() if total is None else total + value.detach()
        if step + 1 == last:
            break
        if tolerance is not None and step + 1 < cooling and (step + 1) % window == 0:
            mean, total = total.item() / window, None  # the only read from the device
            if mean > best * (1 - tolerance):
                cooling, last = step + 1, min(steps, step + 1 + window)
            best = min(best, mean)
    optimizer.zero_grad()
    return last
