"""The passes over the training bags that every learner needs, made once for a whole fit."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchmil.bags import Bags, BagStore
from torchmil.bags.disk import DiskBags
from torchmil.bags.statistics import are_large, column_statistics
from torchmil.errors import InputError
from torchmil.runtime import spans, upload


class Moments(NamedTuple):
    """Of each column over all instances, in float64. ``varies`` is false where only rounding does."""

    mean: Tensor
    variance: Tensor
    varies: Tensor


class CachedStore:
    """A `BagStore` that remembers what was found out about another, for an ensemble's members and folds.

    Attributes:
        large: whether the bags are like slides.
        on_disk: whether reads are worth making in advance, and give copies.
    """

    def __init__(self, store: BagStore) -> None:
        self.store, self.host_sizes, self.width, self.device = (
            store,
            store.host_sizes,
            store.width,
            store.device,
        )
        self.sources, self.shared_units, self.label = store.sources, store.shared_units, store.label
        self.read_rows, self.read_bags = store.read_rows, store.read_bags
        self.large, self.on_disk = are_large(self.host_sizes), isinstance(store, DiskBags)
        self._finite = False
        self._moments: dict[torch.device, Moments] = {}

    def __len__(self) -> int:
        return len(self.host_sizes)

    @cached_property
    def statistics(self) -> Tensor:
        """``(B, 4, D)``: each bag's `column_statistics`. For large bags, they answer for several passes."""
        if isinstance(self.store, DiskBags):
            return self.store.statistics()
        return torch.stack(
            [column_statistics(self.read_bags(span).instances) for span in spans(len(self), 1)]
        )

    @cached_property
    def first(self) -> Bags:
        """The first bag, which shows whether they have coordinates and areas."""
        bag = self.read_bags(slice(0, 1))
        return bag.with_instances(bag.instances[:, :1].clone())

    def read_coords(self, rows: np.ndarray) -> Tensor | None:
        """The coordinates of some instances, if there are any."""
        if isinstance(self.store, DiskBags):
            return self.store.read_coords(rows)
        if self.first.coords is None:
            return None
        if isinstance(self.store, Bags):
            assert self.store.coords is not None
            return self.store.coords[upload(rows, self.device)]
        ends = self.host_sizes.cumsum()
        bags, owner = np.unique(np.searchsorted(ends, rows, side="right"), return_inverse=True)
        whole = self.read_bags(bags)
        assert whole.coords is not None
        return whole.coords[upload(rows + (whole.host_sizes.cumsum() - ends[bags])[owner], whole.device)]

    def select(self, bags: np.ndarray) -> BagStore:
        """Some of the bags, which stay on disk if they are there."""
        return self.store[bags] if isinstance(self.store, DiskBags) else self.read_bags(bags)

    def sample_of(self, bag: int, count: int, rng: np.random.Generator) -> Bags:
        """One bag, of at most ``count`` of its instances."""
        if (size := int(self.host_sizes[bag])) <= count:
            return self.read_bags(slice(bag, bag + 1))
        rows = self.host_sizes[:bag].sum() + np.sort(rng.choice(size, count, replace=False))
        return Bags.from_packed(self.read_rows(rows), [count], coords=self.read_coords(rows))

    def check_finite(self) -> None:
        """`check_finite`, once."""
        if not self._finite and not (self.large and self.statistics[:, 2:].isfinite().all()):
            check_finite(self.store)
        self._finite = True

    def moments(self, device: torch.device, budget: int) -> Moments:
        if device not in self._moments:
            x = self.read_rows(slice(0, 1))
            first = x[0].to(device, torch.float64)  # measured from a row, a constant column is exactly zero
            total, squares = self._pooled_sums(first) if self.large else self._sums(first, budget)
            mean = total / int(self.host_sizes.sum())
            variance = (squares / int(self.host_sizes.sum()) - mean.square()).clamp_min(0)
            rounding = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps * first.abs()
            self._moments[device] = Moments(first + mean, variance, variance.sqrt() > rounding)
        return self._moments[device]

    def _pooled_sums(self, first: Tensor) -> tuple[Tensor, Tensor]:
        means, deviations = upload(self.statistics[:, :2], first.device).double().unbind(1)
        if not deviations.isfinite().all():  # the squares were too large for float32
            return self._sums(first, 2**28)
        sizes, means = upload(self.host_sizes, first.device).double(), means - first
        return sizes @ means, sizes @ (means.square() + deviations.square())

    def _sums(self, first: Tensor, budget: int) -> tuple[Tensor, Tensor]:
        total, squares = torch.zeros_like(first), torch.zeros_like(first)
        for span in spans(int(self.host_sizes.sum()), budget // (64 * self.width)):
            part = self.read_rows(span).to(first.device) - first
            total += part.sum(0)
            squares += part.square_().sum(0)
        return total, squares


def cached_store(store: BagStore) -> CachedStore:
    """The store as a `CachedStore`, which it may be already."""
    return store if isinstance(store, CachedStore) else CachedStore(store)


def check_finite(store: BagStore) -> None:
    """Name the first bag that holds NaN or infinity."""
    if isinstance(store, DiskBags):  # its files were checked when they were opened
        return
    ends = store.host_sizes.cumsum()
    for span in spans(int(store.host_sizes.sum()), 2**26 // max(1, store.width)):
        x = store.read_rows(span)
        bad = ~(x.amin(1).isfinite() & x.amax(1).isfinite())  # needs nothing as large as x
        if bad.any():
            bag = np.searchsorted(ends, span.start + int(bad.nonzero()[0]), side="right")
            raise InputError(f"{store.label(int(bag))} contains NaN or infinite values")
