"""Bags against prototypes: the feature mapping of EBMIL and MILES."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from torchmil.bags import Bags, as_bags
from torchmil.errors import InputError, check_positive
from torchmil.kernels.distances import nearest_instances
from torchmil.kernels.tiles import root
from torchmil.runtime import at_least_float32, full_precision


def prototype_distance(
    bags: Bags | Iterable[Any], prototypes: Tensor, *, memory_budget: int | None = None
) -> Tensor:
    """Compute the Euclidean distance from each prototype to each bag's nearest instance.

    It is differentiable. Data with many columns goes through a matrix product in the input's precision,
    so in float32 a distance below about 0.2% of the prototypes' spread may come out as zero.

    Args:
        bags: `Bags`, or a list of B matrices of shape ``(instances, D)``.
        prototypes: ``(P, D)`` points.
        memory_budget: bytes of working memory for one tile of instance distances.

    Returns:
        ``(B, P)`` distances.

    >>> prototype_distance([torch.tensor([[0.0, 0.0], [3.0, 0.0]])], torch.tensor([[3.0, 4.0]]))
    tensor([[4.]])
    """
    return root(nearest_squared(as_bags(bags), prototypes, memory_budget))


def prototype_similarity(
    bags: Bags | Iterable[Any],
    prototypes: Tensor,
    delta2: float | Tensor,
    *,
    memory_budget: int | None = None,
) -> Tensor:
    """Compute exp(-d^2 / delta2), where d is the `prototype_distance`. It is differentiable.

    Args:
        bags: `Bags`, or a list of B matrices of shape ``(instances, D)``.
        prototypes: ``(P, D)`` points.
        delta2: the width, in units of squared distance. It is a positive number, or a tensor that
            broadcasts to ``(B, P)``.
        memory_budget: bytes of working memory for one tile of instance distances.

    Returns:
        ``(B, P)`` similarities in 0..1. A bag that contains the prototype gets 1.

    >>> prototype_similarity([torch.tensor([[0.0], [3.0]])], torch.tensor([[3.0], [5.0]]), delta2=4.0)
    tensor([[1.0000, 0.3679]])
    """
    if not isinstance(delta2, Tensor):
        check_positive("delta2", delta2)
    return torch.exp(-nearest_squared(as_bags(bags), prototypes, memory_budget) / delta2)


@full_precision
def nearest_squared(bags: Bags, prototypes: Tensor, memory_budget: int | None = None) -> Tensor:
    """The square of `prototype_distance`."""
    prototypes = at_least_float32(torch.as_tensor(prototypes, device=bags.device))
    if prototypes.ndim != 2 or prototypes.shape[1] != bags.width:
        raise InputError(f"prototypes must have the shape (P, {bags.width}), got {tuple(prototypes.shape)}")
    check_positive("memory_budget", memory_budget, optional=True)
    if bags.sizes.shape[0] == 0 or prototypes.shape[0] == 0:
        dtype = torch.promote_types(prototypes.dtype, bags.instances.dtype)
        return prototypes.new_empty((len(bags), len(prototypes)), dtype=dtype)
    return nearest_instances(bags, prototypes, memory_budget)
