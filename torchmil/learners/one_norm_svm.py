"""The 1-norm SVM on a prototype map (Bi, Chen and Wang), and MILES (Chen, Bi and Wang)."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from torchmil.core.bags import Bags
from torchmil.core.errors import InputError, check_choice, check_count, check_positive
from torchmil.functional import prototype_similarity
from torchmil.learners.common.base import Learner
from torchmil.learners.common.scaling import ScaledBags, refuse_if_too_slow
from torchmil.learners.ebmil import positive_rows


@dataclass(eq=False, repr=False, kw_only=True)
class OneNormSVM(Learner):
    """Bi, Chen and Wang's sparse linear SVM on each bag's similarities to prototype instances.

    It minimises a class-balanced hinge loss with an L1 penalty. Each term is a linear program, which is
    solved on the CPU. The model keeps only the prototypes whose weight is not zero.

    Args:
        prototypes: "positive" takes the instances of the positive bags as candidates. "all" takes those
            of all bags, which is Chen, Bi and Wang's MILES.
        penalty: the weight of the L1 norm against the summed hinge losses. More keeps fewer prototypes.
        delta2: the width of the similarity exp(-d^2 / delta2), as a multiple of the mean squared distance
            between instances.
        max_prototypes: a term with more candidates than this uses a random sample of them.
        standardize, seed, device, memory_budget: as for every `Learner`.

    In this example, a bag is positive if it holds an instance near 5.

    >>> bags = [np.array([[0.1 * i], [5.0 * (i % 2)]]) for i in range(8)]
    >>> model = OneNormSVM().fit(bags, [0, 1] * 4)
    >>> model.predict([np.array([[0.2], [4.9]]), np.array([[0.2], [0.1]])]).tolist()
    [1, 0]
    """

    prototypes: Literal["positive", "all"] = "positive"
    penalty: float = 0.3
    delta2: float = 0.5
    max_prototypes: int = 4096

    def _fit(self, data: ScaledBags, y: Tensor, groups: np.ndarray | None) -> None:
        check_choice("prototypes", self.prototypes, ("positive", "all"))
        check_positive("penalty", self.penalty)
        check_positive("delta2", self.delta2)
        check_count("max_prototypes", self.max_prototypes)
        labels = y.cpu().numpy().T
        self.width_ = 2 * self.delta2
        donors = labels if self.prototypes == "positive" else ~np.isnan(labels)
        rows = [positive_rows(data, marks, self.max_prototypes, self.seed) for marks in donors]
        per_prototype = 5.0 * data.total * (data.width + 32) + 1000.0 * len(data) ** 2  # the map, the program
        refuse_if_too_slow(self, data, sum(map(len, rows)) * per_prototype)
        solutions = []
        for term, mine in enumerate(rows):
            if term == 0 or not np.array_equal(mine, rows[term - 1]):
                vectors = data.rows(mine)
                mapped = (
                    torch.cat([self._map(chunk, vectors) for chunk in data.chunks()]).double().cpu().numpy()
                )
            known = ~np.isnan(labels[term])
            solutions.append(_solve(mapped[known], 2.0 * labels[term, known] - 1, self.penalty))
        kept = np.unique(np.concatenate([mine[w != 0] for mine, (w, _) in zip(rows, solutions)]))
        weights = np.zeros((len(kept), len(rows)), dtype=np.float32)
        for term, (mine, (w, _)) in enumerate(zip(rows, solutions)):
            weights[np.searchsorted(kept, mine[w != 0]), term] = w[w != 0]
        self.prototypes_ = data.rows(kept)
        self.weights_ = torch.as_tensor(weights, device=data.device)
        self.bias_ = y.new_tensor([bias for _, bias in solutions])

    def holds_training_features(self) -> bool:
        return True

    def _map(self, bags: Bags, vectors: Tensor) -> Tensor:
        return prototype_similarity(bags, vectors, self.width_, memory_budget=self._tile_budget)

    def _floats_per_instance(self) -> int:
        return 3 * len(self.prototypes_) + 2 * len(self.bias_)

    def _predict(self, bags: Bags) -> Tensor:
        return (self._map(bags, self.prototypes_) @ self.weights_ + self.bias_).sigmoid()


def _solve(x: np.ndarray, y: np.ndarray, penalty: float) -> tuple[np.ndarray, float]:
    """min penalty |w|_1 + sum_i cost_i max(0, 1 - y_i (x_i w + b)), for y in -1 and +1.

    Few weights are above zero, so this solves the dual over a growing set of columns, until no other
    column violates its bound. The weights are the multipliers of those bounds.
    """
    from scipy.optimize import linprog

    cost = len(y) / (2 * np.where(y > 0, (y > 0).sum(), (y < 0).sum()))
    signed = (x * y[:, None]).T
    multipliers = cost
    used = np.zeros(0, dtype=np.int64)
    weights = np.zeros(x.shape[1])
    bias = 0.0
    while True:
        excess = np.abs(signed @ multipliers) - penalty * (1 + 1e-6)
        excess[used] = 0
        worst = np.argsort(-excess, kind="stable")[:32]
        if excess[worst[0]] <= 0:
            return weights, bias
        used = np.concatenate([used, worst[excess[worst] > 0]])
        result = linprog(
            -np.ones(len(y)),
            A_ub=np.concatenate([signed[used], -signed[used]]),
            b_ub=np.full(2 * len(used), penalty),
            A_eq=y[None],
            b_eq=[0.0],
            bounds=np.stack([np.zeros(len(y)), cost], 1),
            method="highs-ds",
            options={"presolve": False},
        )
        if not result.success:
            raise InputError(f"the 1-norm SVM's linear program failed: {result.message}")
        upper, lower = np.split(result.ineqlin.marginals, 2)
        multipliers = result.x
        weights[used] = lower - upper
        bias = -float(result.eqlin.marginals[0])
