"""Balanced real AdaBoost over binned columns, batched over terms, and the history of its rounds."""

import math
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from torchmil.core.bags import Bags
from torchmil.core.devices import upload
from torchmil.learners.common.descent import labelled_bags
from torchmil.learners.common.scaling import ScaledBags
from torchmil.learners.common.training import Monitor, log_loss

_EDGE_SAMPLE = 256


def quantile_edges(columns: Tensor, bins: int) -> Tensor:
    """``(C, N)`` values to ``(C, bins - 1)`` edges, midway between values of an even sample of the N."""
    count = columns.shape[1]
    kept = min(count, max(_EDGE_SAMPLE, 8 * bins))
    sample = columns.index_select(1, torch.arange(kept, device=columns.device) * count // kept).sort().values
    above = (torch.arange(1, bins, device=columns.device) * kept // bins).clamp(min(1, kept - 1), kept - 1)
    edges = (sample[:, (above - 1).clamp_min(0)] + sample[:, above]) / 2
    return edges + 1e-5 * edges.abs()  # an edge between equal values stays clear of their rounding


def bin_columns(columns: Tensor, edges: Tensor) -> Tensor:
    """``(C, N)`` uint8: how many of its column's edges each value lies above."""
    if torch.compiler.is_compiling():  # ONNX cannot view booleans as bytes
        return (columns[..., None] > edges[..., None, :]).sum(-1)
    bins = torch.zeros_like(columns, dtype=torch.uint8)
    for edge in edges.unbind(-1):
        bins += (columns > edge[..., None]).view(torch.uint8)
    return bins


def _joint_codes(binned: Tensor, positive: Tensor, bins: int, pack: int) -> Tensor:
    """``(turns, G, C / pack, N)``: the label and the bins of ``pack`` columns as the digits of one number."""
    binned = torch.cat([binned, binned[:, :, :1].expand(-1, -1, -binned.shape[2] % pack, -1)], 2)
    codes = positive[:, None].to(torch.int16)
    for digit in binned.unflatten(2, (-1, pack)).unbind(3):
        codes = codes * bins + digit
    return codes.long()


def boost(
    binned: Tensor,
    y: Tensor,
    bins: int,
    rounds: int,
    criterion: str = "z",
    shrinkage: float = 1.0,
    turns: int = 1,
) -> tuple[Tensor, Tensor]:
    """Boost each of G terms over its own ``(G, C, N)`` binned columns, for labels ``(G, N)``.

    A weak learner answers h = 1/2 log((W+ + eps) / (W- + eps)) in each bin of one column. Each round
    takes the column of least weighted error, or of least Z = sum sqrt(W+ W-) (Schapire and Singer).
    The columns are ``turns`` equal runs, and each round chooses within the next run.

    Returns the chosen columns ``(G, rounds)`` and their answers ``(G, rounds, bins)``.
    """
    terms, columns, count = len(binned), binned.shape[1] // turns, binned.shape[2]
    sides = torch.stack([y == 0, y == 1], 1).float()  # unknown labels are on neither
    sign = sides[:, 1] - sides[:, 0]
    epsilon = 1 / sides.sum((1, 2))[:, None]
    # One scatter fills the joint histograms of several columns, which cuts its work by that factor.
    pack = max(1, min(int(math.log(max(2, count / 3), bins)), int(math.log(256.5, bins))))
    codes = _joint_codes(binned.unflatten(1, (turns, columns)).transpose(0, 1), y == 1, bins, pack)
    cells = torch.arange(bins**pack, device=y.device)
    digits = cells[:, None] // bins ** torch.arange(pack - 1, -1, -1, device=y.device) % bins
    # Bin by bin, so that the sums over bins run over an outer axis.
    to_marginals = (torch.arange(bins, device=y.device)[:, None, None] == digits.T).float().flatten(0, 1)
    to_marginals = torch.block_diag(to_marginals, to_marginals)
    joint = sides.new_empty(terms, codes.shape[2], 2 * len(cells))
    weights, choices, answers = sides.sum(1), [], []
    for turn in (number % turns for number in range(rounds)):
        weights = (sides * (0.5 * F.normalize(sides * weights[:, None], 1, -1, 1e-30))).sum(1)
        joint.zero_().scatter_add_(2, codes[turn], weights[:, None].expand_as(codes[turn]))
        mass = (to_marginals @ joint.flatten(0, 1).T).view(2, bins, pack, terms, -1)
        loss = (mass[0] * mass[1]).sqrt_() if criterion == "z" else torch.minimum(mass[0], mass[1])
        # Rounded, so that columns that tie go to the first, however their sums were added up.
        choice = loss.sum(0).mul_(2**18).round_().permute(1, 2, 0).flatten(1)[:, :columns].argmin(1)
        term = torch.arange(terms, device=y.device)
        negative, positive = mass[:, :, choice % pack, term, choice // pack].mT
        choice = choice + turn * columns
        answer = shrinkage * 0.5 * ((positive + epsilon) / (negative + epsilon)).log()
        weights = (weights * (-sign * answer.gather(1, binned[term, choice].long())).exp()).clamp_min_(1e-15)
        choices.append(choice)
        answers.append(answer)
    return torch.stack(choices, 1), torch.stack(answers, 1)


# The history of a boosted model, whose every earlier state is a part of the last.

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
