"""MI-Boosting (Xu and Frank)."""

from dataclasses import KW_ONLY, dataclass

import numpy as np
import torch
from torch import Tensor

from torchmil.core.bags import Bags, bag_mean
from torchmil.core.errors import check_count
from torchmil.kernels.distances import squared_distance
from torchmil.learners.common.base import Learner
from torchmil.learners.common.boosting import follow_rounds, quantile_edges
from torchmil.learners.common.scaling import ScaledBags

_LARGEST_STEP = 4.0


@dataclass(eq=False, repr=False)
class MIBoosting(Learner):
    """AdaBoost in which a bag's answer is the mean of a decision stump's answers on its instances.

    Each round gives every instance its bag's label and an equal part of its weight, takes the best
    stump, and finds its step c by minimising sum w exp(c (2 e - 1)), e being a bag's share of errors.

    Args:
        rounds: boosting rounds.
        cuts: thresholds tried per column, at its quantiles.
        prototypes: a stump may also cut the distance to one of this many training instances, which gives
            it some of the reach of the paper's decision trees. With 0 it cuts only the features.
        standardize, seed, device, memory_budget: as for every `Learner`.

    >>> bags = [np.full((2, 1), value) for value in (0.0, 0.5, 1.0, 8.0, 8.5, 9.0)]
    >>> MIBoosting(rounds=5).fit(bags, [0, 0, 0, 1, 1, 1]).predict(bags).tolist()
    [0, 0, 0, 1, 1, 1]
    """

    rounds: int = 100
    _: KW_ONLY
    cuts: int = 15
    prototypes: int = 512

    def training_options(self) -> frozenset[str]:
        return frozenset({"validation", "callback"})

    def _fit(self, data: ScaledBags, y: Tensor, groups: np.ndarray | None) -> None:
        check_count("rounds", self.rounds)
        check_count("cuts", self.cuts)
        sample = data.rows(data.sample(4096, np.random.default_rng(self.seed)))
        check_count("prototypes", self.prototypes, 0)
        self.prototypes_ = data.rows(data.sample(self.prototypes, np.random.default_rng(self.seed)))
        edges = quantile_edges(self._columns(sample).T, self.cuts + 1)
        # Every stump's mean answer on every bag, once; a round is then one matrix product.
        answers = data.per_bag(
            lambda chunk: _stump_means(chunk.with_instances(self._columns(chunk.instances)), edges),
            4 * len(edges),
        )
        answers = torch.cat([answers, torch.ones_like(answers[:, :1])], 1)  # the last one always says yes
        sign = (2 * y - 1).nan_to_num()
        self.bias_ = y.nanmean(0).logit() / 2
        weights = (-sign * self.bias_).exp() * sign.abs()
        picks = []
        steps = []
        for _ in range(self.rounds):
            weights = weights / weights.sum(0)
            picks.append(((weights * sign).T @ answers).abs_().mul_(2**16).round_().argmax(1))
            margins = sign * answers[:, picks[-1]]
            steps.append(_line_search(weights, margins))
            weights = (weights * (-steps[-1] * margins).exp()).clamp_min(1e-15) * sign.abs()
        pick = torch.stack(picks, 1)
        self.steps_ = torch.stack(steps, 1)
        self.columns_ = (pick // self.cuts).clamp_max(len(edges) - 1)
        self.cuts_ = torch.cat([edges.flatten(), edges.new_full((1,), -torch.inf)])[pick]
        monitor = self._monitor(data, y)
        kept = follow_rounds(self._votes, self.rounds, self._floats_per_instance(), data, y, monitor)
        self.steps_, self.columns_, self.cuts_ = (
            x[:, :kept] for x in (self.steps_, self.columns_, self.cuts_)
        )
        self.history_ = monitor.history

    def holds_training_features(self) -> bool:
        return True

    def _votes(self, bags: Bags) -> Tensor:
        """``(B, T, rounds)``: what each round adds to the logits. The first has the bias too."""
        above = self._columns(bags.instances)[:, self.columns_].gt_(self.cuts_)
        votes = (2 * bag_mean(above, bags.sizes) - 1) * self.steps_
        votes[..., 0] += self.bias_
        return 2 * votes

    def _columns(self, x: Tensor) -> Tensor:
        """The features, then the squared distances to the prototypes."""
        if not len(self.prototypes_):
            return x
        return torch.cat([x, squared_distance(x, self.prototypes_)], 1)

    def _floats_per_instance(self) -> int:
        return 3 * self.steps_.numel() + self.n_features_in_ + 2 * self.prototypes

    def _predict(self, bags: Bags) -> Tensor:
        above = self._columns(bags.instances)[:, self.columns_].gt_(self.cuts_)
        score = bag_mean(((2 * above - 1) * self.steps_).sum(-1), bags.sizes) + self.bias_
        return (2 * score).sigmoid()


def _stump_means(bags: Bags, edges: Tensor) -> Tensor:
    """``(B, D x cuts)``: the mean of +1 above the cut and -1 below it."""
    shares = [bag_mean((bags.instances > edge).float(), bags.sizes) for edge in edges.unbind(1)]
    return 2 * torch.stack(shares, -1).flatten(1) - 1


def _line_search(weights: Tensor, margins: Tensor) -> Tensor:
    """Newton's method on the convex sum w exp(-c margin), for each term."""
    step = torch.zeros_like(weights[0])
    for _ in range(6):
        slope = weights * (-step * margins).exp() * margins
        move = slope.sum(0) / (slope * margins).sum(0).clamp_min(1e-12)
        step = (step + move.clamp(-1, 1)).clamp(-_LARGEST_STEP, _LARGEST_STEP)
    return step
