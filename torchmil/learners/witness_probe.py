"""A linear model of the few instances that earn a large bag its term."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchmil.core.bags import Bags, bag_max
from torchmil.core.devices import upload
from torchmil.core.errors import check_count
from torchmil.core.folds import assign_folds
from torchmil.functional import kmeans
from torchmil.kernels.distances import squared_distance
from torchmil.learners.common.base import Learner
from torchmil.learners.common.calibration import Calibrator
from torchmil.learners.common.scaling import ScaledBags

_SAMPLED = 8192  # instances that say what is usual
_CENTRES = 32
_ODDEST = 8  # instances of each bag, that the probe starts from
_CANDIDATES = 32  # instances of each bag, that a round is fitted on
_MOST_FLOATS = 2**25  # of all the candidates
_SHRINKAGE = 0.1  # of the covariance, towards the mean variance
_STEPS = 30
_PENALTY = 0.003


@dataclass(eq=False, repr=False, kw_only=True)
class WitnessProbe(Learner):
    """A logistic regression on each bag's best instance, which is its witness.

    It finds a few marked tiles among thousands, which a mean or a sample of the bag would miss. It starts
    from each bag's oddest instances, and then in turn finds the best instances and is fitted to those.

    Args:
        rounds: how often it reads the bags again, to find their best instances.
        folds: for held-out predictions. They never split a group.
        standardize, seed, device, memory_budget: as for every `Learner`.

    >>> bags = np.random.default_rng(0).normal(size=(12, 500, 8))
    >>> bags[6:, :3] += 5
    >>> WitnessProbe().fit(list(bags), [0] * 6 + [1] * 6).predict(list(bags[5:7])).tolist()
    [0, 1]
    """

    models_instances = True

    rounds: int = 3
    folds: int = 3

    def _fit(self, data: ScaledBags, y: Tensor, groups: np.ndarray | None) -> Tensor:
        check_count("rounds", self.rounds)
        check_count("folds", self.folds, 2)
        several = groups is not None and groups.max() > 0
        folds = assign_folds(y.cpu().numpy(), groups if several else None, self.folds, self.seed)
        folds_there = upload(folds, y.device)
        # One probe without each fold, and a last one on everything, side by side as (B, probes * T).
        seen = folds_there[:, None] != torch.arange(self.folds + 1, device=y.device)
        labels = y[:, None].where(seen[..., None], torch.nan).flatten(1)

        usual = data.rows(data.sample(_SAMPLED, np.random.default_rng(self.seed)))
        whitening = _whitening(usual)
        centres = kmeans(usual @ whitening, _CENTRES, iterations=5, seed=self.seed)
        odd = _top_rows(
            data, lambda x: squared_distance(x @ whitening, centres).amin(1, keepdim=True), _ODDEST
        )
        odd = odd @ whitening
        weights = _difference_of_means(odd.mean(1), labels)
        count = int(np.clip(_MOST_FLOATS // (len(data) * data.width), _ODDEST, _CANDIDATES))
        for _ in range(self.rounds):
            probes = whitening @ weights
            best = _top_rows(
                data, partial(F.linear, weight=probes.T), max(count, min(len(probes.T), 4 * count))
            )
            weights, bias = _descend(torch.cat([odd, best @ whitening], 1), labels, weights)

        probes = whitening @ weights
        logits = data.per_bag(lambda bags: bag_max(bags.instances @ probes, bags.sizes), len(probes.T)) + bias
        held_out = logits.unflatten(1, (-1, y.shape[1])).take_along_dim(folds_there[:, None, None], 1)[:, 0]
        self.weights_ = probes[:, -y.shape[1] :].clone()
        self.bias_ = bias[-y.shape[1] :].clone()
        self.link_ = Calibrator(1, y.shape[1], y.device)
        return self.link_.fit(held_out[None], y, self.task)

    def _build_children(self, state: dict[str, Tensor]) -> None:
        self.link_ = Calibrator(1, len(self.learned_), self.learned_.device)

    def _floats_per_instance(self) -> int:
        return 3 * len(self.bias_)

    def _predict(self, bags: Bags) -> Tensor:
        logits = bag_max(bags.instances @ self.weights_, bags.sizes) + self.bias_
        return self.task.activate(self.link_(logits[None]))

    def _score_instances(self, bags: Bags) -> Tensor:
        return (bags.instances @ self.weights_ + self.bias_).sigmoid()


def _whitening(usual: Tensor) -> Tensor:
    """``(D, D)``. After it, a direction in which the instances seldom vary counts as much as any."""
    variances, axes = torch.linalg.eigh((usual.T @ usual).double() / len(usual))
    return (axes * (variances + _SHRINKAGE * variances.mean() + 1e-12).rsqrt()).float()


def _top_rows(data: ScaledBags, score: Callable[[Tensor], Tensor], count: int) -> Tensor:
    """``(B, count, D)``: each bag's best instances, by each of the columns of ``score`` in turn."""

    def of_chunk(bags: Bags) -> Tensor:
        scores = score(bags.instances)
        padded = nn.utils.rnn.pad_sequence(bags.split(scores), True, -torch.inf)
        ranks = torch.arange(-(-count // scores.shape[1]), device=scores.device)
        order = padded.topk(min(len(ranks), padded.shape[1]), 1).indices
        order = order.take_along_dim((ranks % bags.sizes[:, None])[..., None], 1)  # a small bag repeats
        starts = bags.sizes.cumsum(0) - bags.sizes
        return bags.instances[order.flatten(1)[:, :count] + starts[:, None]]

    return data.per_bag(of_chunk, data.width + _CENTRES)


def _difference_of_means(means: Tensor, labels: Tensor) -> Tensor:
    """``(D, probes)`` unit vectors, from the negative bags' ``(B, D)`` to the positive ones'."""
    positive, negative = (F.normalize((labels == value).float(), 1, 0) for value in (1, 0))
    return F.normalize(means.T @ (positive - negative), dim=0)


def _descend(candidates: Tensor, labels: Tensor, start: Tensor) -> tuple[Tensor, Tensor]:
    """Weights and biases that tell the labels from the mean of the best two of ``(B, n, D)`` candidates."""
    known = F.normalize((~labels.isnan()).float(), 1, 0)
    weights = start.clone().requires_grad_()
    shift = start.new_zeros(start.shape[1], requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [weights, shift], max_iter=_STEPS, history_size=10, line_search_fn="strong_wolfe"
    )

    def pooled() -> tuple[Tensor, Tensor]:
        best = (candidates @ weights).topk(2, 1).values.mean(1)
        return best, shift - (best * known).sum(0)

    def closure() -> Tensor:
        optimizer.zero_grad()
        losses = F.binary_cross_entropy_with_logits(
            torch.add(*pooled()), labels.nan_to_num(), known, reduction="sum"
        )
        loss = losses + _PENALTY * weights.square().sum()
        loss.backward()
        return loss

    optimizer.step(closure)
    return weights.detach(), pooled()[1].detach()
