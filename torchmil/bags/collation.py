"""Bags from a ``DataLoader``."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from torchmil.bags.packed import Bags


def collate(batch: Sequence[Any]) -> Any:
    """Pack bags of different sizes into `Bags`. Pass it to a ``DataLoader`` as ``collate_fn``.

    Args:
        batch: the data set's items. Each is a bag (an ``(instances, D)`` tensor or array, or `Bags`), or
            a tuple or dict that holds bags. Every 2-D field counts as a bag.

    Returns:
        The structure of one item, with each field of bags as `Bags`. Lists of terms stay lists, and other
        fields are stacked as torch does by default.

    >>> bags, y = collate([(torch.zeros(2, 4), 1), (torch.zeros(3, 4), 0)])
    >>> bags.sizes.tolist(), y.tolist()
    ([2, 3], [1, 0])
    """
    first = batch[0]
    if isinstance(first, Bags):
        return Bags.cat(batch)
    if isinstance(first, Tensor | np.ndarray) and first.ndim == 2:
        return Bags(batch)
    if isinstance(first, Mapping):
        return {key: collate([item[key] for item in batch]) for key in first}
    if isinstance(first, tuple | list):
        if first and all(isinstance(value, int | float) for value in first):
            return torch.tensor(batch, device="cpu")
        if all(isinstance(value, str) for item in batch for value in item):
            return list(batch)  # each item's terms
        return tuple(collate(field) for field in zip(*batch, strict=True))
    return default_collate(list(batch))
