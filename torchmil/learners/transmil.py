"""A transformer over each bag's instances (Shao et al.)."""

import math
import warnings
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from torchmil.core.bags import Bags
from torchmil.core.errors import check_count
from torchmil.core.types import Record
from torchmil.learners.common.neural import NeuralLearner
from torchmil.learners.common.scaling import ScaledBags
from torchmil.nn.transmil import TransMILNetwork


@dataclass(eq=False, repr=False, kw_only=True)
class TransMIL(NeuralLearner):
    """Shao et al.'s TransMIL: instances attend to each other, and a class token reads them.

    If the training bags have ``coords``, each tile also learns of its surroundings. Time and memory are
    linear in the instances. `torchmil.nn.TransMILNetwork` is the same network for your own training loop.

    Args:
        hidden: the width of a token.
        heads: the number of attention heads, which must divide ``hidden``.
        landmarks: the rank of the Nystrom attention. Bags of under four times as many get exact attention.
        positions: whether to use the bags' coordinates, if they have any. The slides of a merged patient
            lie on top of each other there.
        epochs, min_steps: the number of passes over the bags, and the fewest steps, by default 200.
        batch_size: the number of bags per step. A step is split if it has over 8,192 instances.
        max_instances: in training, a larger bag is a fresh sample of this many instances. None takes all.
        learning_rate, weight_decay: the settings of the AdamW optimiser.
        dropout: the fraction of hidden units that is dropped in training.
        class_weight, standardize, seed, device, memory_budget: as for every `Learner`.

    Attributes:
        network_: the fitted `torchmil.nn.TransMILNetwork`.
        history_: the loss as training went, as a list of dicts.

    In this example, a bag is positive if it holds an instance near 5.

    >>> import numpy as np
    >>> bags = [np.array([[0.1 * i], [5.0 * (i % 2)]]) for i in range(8)]
    >>> model = TransMIL(hidden=8).fit(bags, [0, 1] * 4)
    >>> model.predict([np.array([[0.2], [4.9]]), np.array([[0.2], [0.1]])]).tolist()
    [1, 0]
    """

    learns_outcomes = True

    heads: int = 4
    landmarks: int = 32
    positions: bool = True
    learning_rate: float = 1e-3

    def _fit(self, data: ScaledBags, y: Tensor, groups: np.ndarray | None) -> Tensor | None:
        check_count("max_instances", self.max_instances, optional=True)
        self.architecture_: Record = {
            "hidden": self.hidden,
            "heads": self.heads,
            "landmarks": self.landmarks,
            "positions": bool(self.positions) and data.store.first.coords is not None,
            # A whole slide then has the cells that its samples had in training.
            "grid": self.max_instances and math.ceil(math.sqrt(self.max_instances)),
        }
        return super()._fit(data, y, groups)

    def _network(self, state: dict[str, Tensor] | None) -> TransMILNetwork:
        return TransMILNetwork(
            self.n_features_in_, len(self.learned_), dropout=self.dropout, **self.architecture_
        )

    def uses_coords(self) -> bool:
        return self.architecture_["positions"]

    def _floats_per_instance(self) -> int:
        shape = self.architecture_
        attention = 16 * shape["heads"] * shape["landmarks"]
        return self.n_features_in_ + 24 * shape["hidden"] + attention + 4 * len(self.learned_)

    def _warn_without_coords(self, bags: Bags) -> None:
        if self.uses_coords() and bags.coords is None:
            warnings.warn(
                "the model was fitted on bags with coordinates, but these have none, "
                "so its answers are less accurate",
                stacklevel=2,
            )

    def _predict(self, bags: Bags) -> Tensor:
        self._warn_without_coords(bags)
        return super()._predict(bags)

    def _predict_and_score(self, bags: Bags) -> tuple[Tensor, Tensor]:
        self._warn_without_coords(bags)
        return super()._predict_and_score(bags)
