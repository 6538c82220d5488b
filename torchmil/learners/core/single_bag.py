"""A fitted learner as a plain module of one bag."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchmil.bags import Bags
from torchmil.runtime.tracing import traced

_EXAMPLE_SIZE = 7
_BANDS = 3


def example_inputs(learner: Any, *, areas: bool = False, coords: bool = False) -> dict[str, Tensor]:
    """What `single_bag_module` takes, in order."""
    like = learner.thresholds_
    shapes = {
        "features": (_EXAMPLE_SIZE, learner.n_features_in_),
        "areas": (_EXAMPLE_SIZE, _BANDS) if areas else None,
        "coords": (_EXAMPLE_SIZE, 2) if coords else None,
        "covariates": (learner.n_covariates,) if learner.n_covariates else None,
    }
    return {name: like.new_ones(shape) for name, shape in shapes.items() if shape}


def answer_one(learner: Any, names: Sequence[str], inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The learner's own prediction, in a form that can be traced for any size of bag."""
    given = dict(zip(names, inputs))
    x = given["features"]
    bag = Bags.unchecked(
        x, x.new_full((1,), x.shape[0], dtype=torch.long), given.get("coords"), given.get("areas")
    )
    per_term, instances = learner.predict_terms_and_instances(bag)
    values = learner.fuse(per_term, given.get("covariates", x.new_zeros(0)).double()[None])
    if learner.task.grades is not None:
        values = learner.scale_.probabilities(values).float()
    return values[0], learner.shown(instances)


def single_bag_module(learner: Any, *, areas: bool, coords: bool) -> nn.Module:
    examples = example_inputs(learner, areas=areas, coords=coords)
    return traced(
        lambda *inputs: answer_one(learner, list(examples), inputs), learner, list(examples.values())
    )
