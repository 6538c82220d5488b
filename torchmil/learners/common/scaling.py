"""The training bags as a learner reads them: checked once, and scaled a chunk at a time."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchmil.core.bags import Bags, BagStore, bag_mean, bag_spans, bag_sum, packed_rows, spread
from torchmil.core.devices import upload
from torchmil.core.disk_bags import DiskBags, are_large, column_statistics
from torchmil.core.errors import InputError
from torchmil.core.memory import empty_matrix, read_ahead, spans
from torchmil.functional import owners_of, shared_centres

# The passes over the training bags that every learner needs, made once for a whole fit.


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
        if not np.isfinite(torch.stack(x.aminmax()).tolist()).all():  # needs nothing as large as x
            bad = ~x.isfinite().all(1)
            bag = np.searchsorted(ends, span.start + int(bad.nonzero()[0]), side="right")
            raise InputError(f"{store.label(int(bag))} contains NaN or infinite values")


# Column scaling, and a view of the training bags that applies it a chunk at a time.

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


# Recognise the bags that a model was trained on, whatever their names.


def signatures(scaled: Bags) -> Tensor:
    """``(B, 4)``: a fixed projection of each bag's mean instance, which rounding barely moves."""
    columns = torch.arange(1, 4 * scaled.width + 1, device=scaled.device, dtype=torch.float64)
    return bag_mean(scaled.instances, scaled.sizes) @ columns.square().sin().view(-1, 4).float()


def is_among(found: Tensor, known: Tensor) -> np.ndarray:
    """``(B,)`` booleans: whether each signature is one of the ``known`` ones."""
    nearest = torch.cdist(found, known, p=1).amin(1)
    return (nearest < 1e-3 * known.std(0, correction=0).sum()).cpu().numpy()
