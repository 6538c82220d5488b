"""Column scaling, and a view of the training bags that applies it a chunk at a time."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from torchmil.bags import Bags, BagStore, bag_spans, packed_rows
from torchmil.errors import InputError
from torchmil.functional.segments import bag_sum, spread
from torchmil.runtime import spans, upload


def check_finite(store: BagStore) -> None:
    """Name the first bag that holds NaN or infinity."""
    ends = store.host_sizes.cumsum()
    for span in spans(int(store.host_sizes.sum()), 2**26 // max(1, store.width)):
        x = store.read_rows(span)
        bad = ~(x.amin(1).isfinite() & x.amax(1).isfinite())  # needs nothing as large as x
        if bad.any():
            bag = np.searchsorted(ends, span.start + int(bad.nonzero()[0]), side="right")
            raise InputError(f"{store.label(int(bag))} contains NaN or infinite values")


def fit_scaling(
    bags: BagStore, standardize: bool, device: torch.device, budget: int
) -> tuple[Tensor, Tensor]:
    """A float64 centre and factor per column that give the instances a total variance of one.

    Each source gets an equal share, and so does each column of a source without a shared unit.
    Constant columns get the factor zero. Without ``standardize`` one factor serves all columns.
    """
    x, count = bags.read_rows(slice(0, 1)), int(bags.host_sizes.sum())
    first = x[0].to(device, torch.float64)  # measured from a row, a constant column is exactly zero
    total, squares = torch.zeros_like(first), torch.zeros_like(first)
    for span in spans(count, budget // (64 * bags.width)):
        part = bags.read_rows(span).to(device) - first
        total += part.sum(0)
        squares += part.square_().sum(0)
    mean = total / count
    variance = (squares / count - mean.square()).clamp_min(0)
    varies = variance.sqrt() > torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps * first.abs()
    factor = varies.double()
    if standardize:
        for name, columns in bags.sources.items():
            run = slice(columns.start, columns.stop)
            if name not in bags.shared_units:
                factor[run] = torch.where(varies[run], variance[run].rsqrt(), 0)
            factor[run] = _to_unit_variance(factor[run], variance[run])
    return first + mean, _to_unit_variance(factor, variance)


def _to_unit_variance(factor: Tensor, variance: Tensor) -> Tensor:
    total = (factor.square() * variance).sum()
    return torch.where(total > 0, factor * total.rsqrt(), 0)


class ScaledBags:
    """The user's bags, left where they are. What is taken from them is scaled, float32 and on the device."""

    def __init__(self, bags: BagStore, centre: Tensor, factor: Tensor, budget: int) -> None:
        self.store, self.centre, self.factor, self.budget = bags, centre, factor, budget
        self.device, self.width, self.sizes = centre.device, bags.width, bags.host_sizes
        self.total, self.starts = int(self.sizes.sum()), self.sizes.cumsum() - self.sizes
        self.sources = {name: slice(run.start, run.stop) for name, run in bags.sources.items()}

    def __len__(self) -> int:
        return len(self.store)

    def _scale(self, x: Tensor, columns: slice = slice(None)) -> Tensor:
        dtype = torch.promote_types(x.dtype, torch.float32)
        centred = upload(x[:, columns], self.device) - self.centre[columns].to(dtype)
        return centred.mul_(self.factor[columns].to(dtype)).float()

    def rows(self, index: np.ndarray) -> Tensor:
        """Instances by row number."""
        return self._scale(self.store.read_rows(index))

    def rows_of(self, bags: np.ndarray) -> np.ndarray:
        """The row numbers of some bags' instances."""
        return packed_rows(self.starts[bags], self.sizes[bags])

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Up to ``count`` different row numbers, in order."""
        return np.sort(rng.choice(self.total, min(count, self.total), replace=False))

    def take(self, bags: np.ndarray, cap: int, rng: np.random.Generator) -> Bags:
        """Some bags; one of more than ``cap`` instances is represented by a random ``cap`` of them."""
        starts, sizes = self.starts[bags], self.sizes[bags]
        kept = np.minimum(sizes, cap)
        rows = packed_rows(starts, kept)
        for i in np.flatnonzero(sizes > cap):
            at = kept[:i].sum()
            rows[at : at + cap] = starts[i] + rng.choice(sizes[i], cap, replace=False)
        return Bags.from_packed(self.rows(rows), kept)

    def whole(self, span: slice = slice(None), columns: slice = slice(None)) -> Bags:
        """A run of bags, by default all: for learners whose model is the training set."""
        bags = self.store.read_bags(span)
        return bags.with_instances(self._scale(bags.instances, columns))

    def chunks(self, floats_per_instance: int = 0, columns: slice = slice(None)) -> Iterator[Bags]:
        """All bags in order, in runs that fit the budget with that much working memory per instance."""
        for span in bag_spans(self.sizes, self.budget // (4 * (2 * self.width + floats_per_instance))):
            yield self.whole(span, columns)


def area_shares(bags: Bags) -> Tensor:
    """``(total, 1)``: each instance's share of its bag's area; without areas, an even share."""
    areas = torch.ones_like(bags.instances[:, :1]) if bags.areas is None else bags.areas.sum(1, keepdim=True)
    return areas / spread(bag_sum(areas, bags.sizes), bags.sizes, len(areas)).clamp_min(1e-12)


def area_means(bags: Bags) -> Tensor:
    """``(B, D)``: the picture as a whole."""
    return bag_sum(bags.instances * area_shares(bags), bags.sizes)
