"""The row of a comparison that has the covariates alone."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torchmil.bags import Bags
from torchmil.learners.core.base import Learner
from torchmil.learners.core.scaling import ScaledBags


@dataclass(eq=False, repr=False, kw_only=True)
class Clinic(Learner):
    """Gives every bag the same score, which leaves every learner's linear model of the covariates."""

    learns_outcomes = True

    def _fit(self, data: ScaledBags, y: Tensor, groups: np.ndarray | None) -> Tensor:
        return self.task.activate(torch.zeros_like(y))

    def _predict(self, bags: Bags) -> Tensor:
        return self.task.activate(bags.instances.new_zeros(len(bags), len(self.learned_)))

    def _floats_per_instance(self) -> int:
        return 1


def blank_bags(count: int) -> Bags:
    """What stands in for the slides."""
    return Bags.from_packed(torch.zeros(count, 1, device="cpu"), np.ones(count, dtype=np.int64))
