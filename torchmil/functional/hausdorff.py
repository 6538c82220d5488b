"""The average Hausdorff distance between bags."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from torchmil.bags import Bags, as_bags
from torchmil.errors import InputError, check_positive
from torchmil.kernels.distances import bag_distances
from torchmil.runtime import full_precision


@full_precision
def average_hausdorff(
    a: Bags | Iterable[Any], b: Bags | Iterable[Any] | None = None, *, memory_budget: int | None = None
) -> Tensor:
    """Compute the average Hausdorff distance between every bag of ``a`` and every bag of ``b``.

    AHD(A, B) = (sum_a min_b d(a, b) + sum_b min_a d(a, b)) / (|A| + |B|), where d is Euclidean. It stays
    accurate for near-duplicates and for data far from the origin, and it is differentiable.

    Args:
        a: `Bags`, or a list of matrices of shape ``(instances, D)``.
        b: more bags with D columns. By default, the bags of ``a`` are compared with each other.
        memory_budget: bytes of working memory for one tile of instance distances.

    Returns:
        ``(len(a), len(b))`` distances, in float32 unless the input is float64.

    >>> average_hausdorff([torch.tensor([[0.0], [3.0]])], [torch.tensor([[6.0]])])  # (6 + 3 + 3) / 3
    tensor([[4.]])
    """
    check_positive("memory_budget", memory_budget, optional=True)
    a = as_bags(a)
    b = a if b is None else as_bags(b)
    if a.sizes.shape[0] == 0 or b.sizes.shape[0] == 0:
        double = torch.float64 in (a.instances.dtype, b.instances.dtype)
        return a.instances.new_zeros((len(a), len(b)), dtype=torch.float64 if double else torch.float32)
    if a.width != b.width:
        raise InputError(f"a has {a.width} columns and b has {b.width}")
    return bag_distances(a, b, False, memory_budget)[0]
