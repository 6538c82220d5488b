"""The history of a boosted model, whose every earlier state is a part of the last."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from torchmil.bags import Bags
from torchmil.learners.core.minibatches import labelled_bags
from torchmil.learners.core.monitor import Monitor, log_loss
from torchmil.learners.core.scaling import ScaledBags
from torchmil.runtime import upload

_ENTRIES = 20
_MOST_BAGS = 256  # for the training loss


def follow_rounds(
    votes: Callable[[Bags], Tensor], rounds: int, floats: int, data: ScaledBags, y: Tensor, monitor: Monitor
) -> int:
    """Report the model after a growing number of its rounds, and return how many to keep.

    Args:
        votes: ``(B, T, rounds)``: what each round adds to the logits of some scaled bags.
        floats: its working memory per instance.
    """
    marks = np.unique(np.ceil(np.arange(1, _ENTRIES + 1) * rounds / _ENTRIES).astype(np.int64))
    last = upload(marks - 1, y.device)

    def staged(bags: ScaledBags, only: np.ndarray | None = None) -> Tensor:
        chunks = bags.chunks(floats, only=only)
        return torch.cat([votes(chunk).cumsum(2).index_select(2, last) for chunk in chunks]).sigmoid()

    some = labelled_bags(y)
    some = np.sort(np.random.default_rng(0).permutation(some)[:_MOST_BAGS])
    seen, truth, unseen = staged(data, some), y[upload(some, y.device)], None
    if (validation := monitor.training.validation) is not None:
        unseen = staged(ScaledBags(validation[0], data.centre, data.factor, data.budget))
    task = monitor.task
    for i, mark in enumerate(marks.tolist()):
        entry = {"step": mark, "loss": log_loss(task, seen[..., i], truth)}
        if monitor.report(entry, None if unseen is None else unseen[..., i]):
            break
    return int((monitor.best or entry)["step"])
