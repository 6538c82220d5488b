"""Diverse Density (Maron and Lozano-Perez)."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torchmil.core.bags import Bags, bag_sum
from torchmil.core.errors import check_count, check_positive
from torchmil.functional import prototype_distance
from torchmil.learners.common.arguments import ClassWeight
from torchmil.learners.common.base import Learner
from torchmil.learners.common.descent import Minibatches, descend
from torchmil.learners.common.scaling import ScaledBags

_CANDIDATES = 8  # tried per start


@dataclass(eq=False, repr=False, kw_only=True)
class DiverseDensity(Learner):
    """One concept per term: a point near some instance of each positive bag and far from the negatives.

    An instance has the term with probability exp(-|scales * (x - point)|^2), and a bag by the noisy-or
    of its instances. Points and scales climb the likelihood from several starts, all at once.

    Args:
        starts: starts per term, the most promising among a sample of its positive instances.
        steps: Adam steps, each on up to 256 bags.
        learning_rate: Adam's.
        class_weight, standardize, seed, device, memory_budget: as for every `Learner`.

    >>> bags = [np.array([[0.0], [value]]) for value in (0.5, 1.0, 1.5, 8.0, 8.5, 9.0)]
    >>> DiverseDensity().fit(bags, [0, 0, 0, 1, 1, 1]).predict(bags).tolist()
    [0, 0, 0, 1, 1, 1]
    """

    models_instances = True

    starts: int = 8
    steps: int = 100
    learning_rate: float = 0.1
    class_weight: ClassWeight = None

    def training_options(self) -> frozenset[str]:
        return frozenset({"validation", "callback", "checkpoint"})

    def _fit(self, data: ScaledBags, y: Tensor, groups: np.ndarray | None) -> None:
        check_count("starts", self.starts)
        check_count("steps", self.steps)
        check_positive("learning_rate", self.learning_rate)
        rng = np.random.default_rng(self.seed)
        labels = y.cpu().numpy()
        rows = [
            rng.choice(data.rows_of(np.flatnonzero(term == 1)), _CANDIDATES * self.starts)
            for term in labels.T
        ]
        candidates = data.rows(np.concatenate(rows)).view(len(rows), -1, data.width)
        # Narrow enough at first that a bag of typical size is not positive by its size alone.
        start = float(np.sqrt(1 + np.log(data.sizes.mean())))
        promising = _total_loss(data, y, candidates, torch.full_like(candidates, start)).argsort(stable=True)
        # The likelihood at that width overlooks a far, loose cluster, so half the starts go by separation.
        apart = _separation(data, y, candidates).argsort(descending=True, stable=True)
        chosen = torch.cat([promising[:, : self.starts // 2], apart[:, : self.starts - self.starts // 2]], 1)
        points = candidates.take_along_dim(chosen[..., None], 1).requires_grad_()
        scales = torch.full_like(points, start).requires_grad_()
        groups_ = [{"params": [points], "lr": self.learning_rate / data.width**0.5}, {"params": [scales]}]

        def keep_best_start() -> None:
            best = _total_loss(data, y, points, scales).argmin(1)[:, None, None]
            self.points_ = points.take_along_dim(best, 1)
            self.scales_ = scales.take_along_dim(best, 1)

        monitor = self._monitor(data, y, keep_best_start)
        descend(
            lambda bags, marks, weights: _loss(bags, marks, points, scales, weights).sum() / len(bags),
            Minibatches(data, y, 256, rng, weights=self._label_weights(y)),
            torch.optim.Adam(groups_, self.learning_rate, fused=True),
            self.steps,
            monitor,
        )
        keep_best_start()
        self.history_ = monitor.history

    def _floats_per_instance(self) -> int:
        return self.n_features_in_ + 4 * len(self.points_)

    def _predict(self, bags: Bags) -> Tensor:
        return -_log_absent(bags, self.points_, self.scales_)[..., 0].expm1()


def _log_absent(bags: Bags, points: Tensor, scales: Tensor) -> Tensor:
    """``(B, T, starts)``: log P(no instance has the term), for concepts ``(T, starts, D)``."""
    x = bags.instances
    weights = scales.flatten(0, 1).square()
    centres = points.flatten(0, 1)
    squared = x.square() @ weights.T - 2 * x @ (weights * centres).T + (weights * centres.square()).sum(1)
    present = (-squared.clamp(1e-4, 50.0)).exp()
    return bag_sum(torch.log1p(-present), bags.sizes).unflatten(1, points.shape[:2])


def _loss(bags: Bags, y: Tensor, points: Tensor, scales: Tensor, weights: Tensor | float = 1.0) -> Tensor:
    """``(T, starts)`` negative log likelihood."""
    absent = _log_absent(bags, points, scales)
    positive, negative = (((y == label) * weights)[..., None] for label in (1, 0))
    return -(positive * (-absent.expm1()).log() + negative * absent).sum(0)


def _total_loss(data: ScaledBags, y: Tensor, points: Tensor, scales: Tensor) -> Tensor:
    total = points.new_zeros(points.shape[:2])
    done = 0
    for chunk in data.chunks(4 * total.numel()):
        total += _loss(chunk, y[done : done + len(chunk)], points, scales)
        done += len(chunk)
    return total


def _separation(data: ScaledBags, y: Tensor, points: Tensor) -> Tensor:
    """``(T, n)``: how much nearer the positive bags come to each point than the negative ones, on average."""
    contrast = (y == 0) / (y == 0).sum(0) - (y == 1) / (y == 1).sum(0)
    total = points.new_zeros(points.shape[:2])
    done = 0
    for chunk in data.chunks(4 * total.numel()):
        distances = prototype_distance(chunk, points.flatten(0, 1)).unflatten(1, points.shape[:2])
        total += (distances * contrast[done : done + len(chunk), :, None]).sum(0)
        done += len(chunk)
    return total
