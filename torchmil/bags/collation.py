"""Bags from a ``DataLoader``."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from torchmil.bags.packed import Bags


def collate(batch: Sequence[Any]) -> Any:
    """A ``collate_fn`` that packs the 2-D items of a batch into `Bags`.

    Items may be bags, or tuples and dicts that hold them. Other fields are stacked as usual.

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
