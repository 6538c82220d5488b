"""What a learner may ask of its training bags."""

from typing import Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from torchmil.bags.packed import Bags


@runtime_checkable
class BagStore(Protocol):
    """Bags that are read a part at a time, so they need not all be in memory. `Bags` is the simplest one.

    Rows are numbered through all the bags, one bag after another.
    """

    shared_units: frozenset[str]

    @property
    def host_sizes(self) -> np.ndarray: ...

    @property
    def sources(self) -> dict[str, range]: ...

    @property
    def width(self) -> int: ...

    @property
    def device(self) -> torch.device: ...

    def __len__(self) -> int: ...

    def label(self, index: int) -> str:
        """How messages refer to a bag."""

    def read_rows(self, index: np.ndarray | slice) -> Tensor:
        """``(rows, width)`` instances."""

    def read_bags(self, index: np.ndarray | slice) -> Bags:
        """Whole bags."""
