"""Column scaling, and a view of the training bags that applies it a chunk at a time."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from torchmil.bags import Bags, BagStore, bag_spans, packed_rows
from torchmil.bags.segments import bag_mean, bag_sum, spread
from torchmil.bags.statistics import are_large
from torchmil.errors import InputError
from torchmil.functional.shared_centres import owners_of, shared_centres
from torchmil.learners.core.survey import cached_store
from torchmil.runtime import upload
from torchmil.runtime.ahead import read_ahead
from torchmil.runtime.buffers import empty_matrix

_CPU_REACH = 1e14  # arithmetic operations: a quarter of an hour on two cores


def fit_scaling(
    bags: BagStore, standardize: bool, device: torch.device, budget: int
) -> tuple[Tensor, Tensor]:
    """A float64 centre and factor per column that give the instances a total variance of one.

    Each source gets an equal share, and so does each column of a source without a shared unit.
    Constant columns get the factor zero. Without ``standardize`` one factor serves all columns.
    """
    mean, variance, varies = cached_store(bags).moments(device, budget)
    factor = varies.double()
    if standardize:
        for name, columns in bags.sources.items():
            run = slice(columns.start, columns.stop)
            if name not in bags.shared_units:
                factor[run] = torch.where(varies[run], variance[run].rsqrt(), 0)
            factor[run] = _to_unit_variance(factor[run], variance[run])
    return mean.clone(), _to_unit_variance(factor, variance)


def _to_unit_variance(factor: Tensor, variance: Tensor) -> Tensor:
    total = (factor.square() * variance).sum()
    return torch.where(total > 0, factor * total.rsqrt(), 0)


class ScaledBags:
    """The user's bags, left where they are. What is taken from them is scaled, float32 and on the device."""

    def __init__(self, bags: BagStore, centre: Tensor, factor: Tensor, budget: int) -> None:
        self.store, self.centre, self.factor, self.budget = cached_store(bags), centre, factor, budget
        self.device, self.width, self.sizes = centre.device, bags.width, bags.host_sizes
        self.total, self.starts = int(self.sizes.sum()), self.sizes.cumsum() - self.sizes
        self.sources = {name: slice(run.start, run.stop) for name, run in bags.sources.items()}

    def __len__(self) -> int:
        return len(self.store)

    def scale(self, x: Tensor, columns: slice = slice(None), owned: bool = False) -> Tensor:
        """Rows as read, whose type is kept until they are on the device. If ``owned``, they may be reused."""
        dtype = torch.promote_types(x.dtype, torch.float32)
        there, centre = upload(x[:, columns], self.device), self.centre[columns].to(dtype)
        if x.dtype != dtype:
            centred = empty_matrix(len(x), len(centre), dtype, self.device).copy_(there).sub_(centre)
        else:
            centred = torch.sub(
                there, centre, out=there if owned else empty_matrix(len(x), len(centre), dtype, self.device)
            )
        return centred.mul_(self.factor[columns].to(dtype)).float()

    def rows(self, index: np.ndarray) -> Tensor:
        """Instances by row number."""
        return self.scale(self.store.read_rows(index), owned=True)

    def rows_of(self, bags: np.ndarray) -> np.ndarray:
        """The row numbers of some bags' instances."""
        return packed_rows(self.starts[bags], self.sizes[bags])

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Up to ``count`` different row numbers, in order."""
        return np.sort(rng.choice(self.total, min(count, self.total), replace=False))

    def centres(self, count: int, rows: np.ndarray, groups: np.ndarray | None, seed: int) -> Tensor:
        """Up to ``count`` `shared_centres` of some rows."""
        bags = np.searchsorted(self.starts, rows, side="right") - 1
        return shared_centres(self.rows(rows), owners_of(bags, groups), count, seed)

    def whole(self, span: slice = slice(None), columns: slice = slice(None)) -> Bags:
        """A run of bags, by default all: for learners whose model is the training set."""
        return self._prepare(self.store.read_bags(span), columns)

    def _prepare(self, bags: Bags, columns: slice) -> Bags:
        return bags.with_instances(self.scale(bags.instances, columns, owned=self.store.on_disk))

    def chunks(
        self, floats_per_instance: int = 0, columns: slice = slice(None), only: np.ndarray | None = None
    ) -> Iterator[Bags]:
        """All bags or ``only`` some, in runs that fit the budget with that much memory per instance."""
        instances = self.budget // (4 * (2 * self.width + floats_per_instance))
        runs = [
            span if only is None else only[span]
            for span in bag_spans(self.sizes if only is None else self.sizes[only], instances)
        ]
        for bags in read_ahead(self.store.read_bags, runs, int(self.store.on_disk)):
            yield self._prepare(bags, columns)

    def per_bag(
        self, function: Callable[[Bags], Tensor], floats_per_instance: int = 0, dim: int = 0
    ) -> Tensor:
        """A function's results for all the `chunks`, joined along the ``dim`` that runs over the bags.

        They are filled in place: small results kept between large temporaries would fragment the heap.
        """
        joined = None
        done = 0
        for part in map(function, self.chunks(floats_per_instance)):
            if joined is None:
                joined = part.new_empty(*part.shape[:dim], len(self), *part.shape[dim + 1 :])
            joined.narrow(dim, done, part.shape[dim]).copy_(part)
            done += part.shape[dim]
        assert joined is not None
        return joined

    def means(self) -> Tensor:
        """``(B, D)``: each bag's mean instance."""
        if self.store.large:
            return self.scale(self.store.statistics[:, 0])
        return self.per_bag(lambda chunk: bag_mean(chunk.instances, chunk.sizes))

    def area_means(self) -> Tensor:
        """``(B, D)``: `area_means` of every bag."""
        if self.store.large and self.store.first.areas is None:
            return self.means()
        return self.per_bag(area_means)


class UnscaledBags(ScaledBags):
    """Only moves the bags to the device, for a learner that scales them in its own way."""

    def _prepare(self, bags: Bags, columns: slice) -> Bags:
        return bags.with_instances(upload(bags.instances, self.device))

    def means(self) -> Tensor:
        return upload(self.store.statistics[:, 0], self.device) if self.store.large else super().means()


def area_shares(bags: Bags) -> Tensor:
    """``(total, 1)``: each instance's share of its bag's area; without areas, an even share."""
    areas = torch.ones_like(bags.instances[:, :1]) if bags.areas is None else bags.areas.sum(1, keepdim=True)
    return areas / spread(bag_sum(areas, bags.sizes), bags.sizes, areas.shape[0]).clamp_min(1e-12)


def area_means(bags: Bags) -> Tensor:
    """``(B, D)``: the picture as a whole."""
    if not torch.compiler.is_compiling() and are_large(bags.host_sizes) and len(bags) <= 64:
        # One product, and no copy of the instances.
        members = bags.bag_index == torch.arange(len(bags), device=bags.device)[:, None]
        return (members * area_shares(bags).T).to(bags.instances.dtype) @ bags.instances
    return bag_sum(bags.instances * area_shares(bags), bags.sizes)


def refuse_if_too_slow(learner: object, data: ScaledBags, operations: float) -> None:
    """Say at once that a fit would take hours."""
    if operations > _CPU_REACH * (1 if data.device.type == "cpu" else 100):
        raise InputError(
            f"{type(learner).__name__} would need about {operations:.0e} operations for {data.total:,} "
            f"instances of {data.width} features, which is out of reach; "
            "GPMIL, AttentionMIL and Ensemble fit bags this large"
        )
