"""Ragged bags of instances, which are the one data type between stages, and reductions over each bag."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, Protocol, overload, runtime_checkable

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.utils import _pytree
from torch.utils.data import default_collate

from torchmil.core.devices import upload
from torchmil.core.errors import InputError
from torchmil.core.memory import empty_matrix, spans
from torchmil.core.types import Record

# Reductions over the instances of each bag, for values ``(total, ...)`` packed as in `Bags`.


def _owners(sizes: Tensor, values: Tensor) -> Tensor:
    return torch.repeat_interleave(sizes, output_size=values.shape[0])


def _traced_as(count: int, other: int) -> bool:
    """Whether two sizes are always equal in the graph that is being traced.

    One bag, or bags of one, then need no scatter, which ONNX runs slowly.
    """
    if not torch.compiler.is_compiling():
        return False
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(count == other)


def _per_bag(sizes: Tensor, values: Tensor) -> Tensor:
    return sizes.to(values.dtype).view(-1, *[1] * (values.ndim - 1))


def bag_sum(values: Tensor, sizes: Tensor) -> Tensor:
    """``(B, ...)`` sums."""
    if _traced_as(sizes.shape[0], values.shape[0]):
        return values
    if _traced_as(sizes.shape[0], 1):
        return values.sum(0, keepdim=True)
    return values.new_zeros(sizes.shape[0], *values.shape[1:]).index_add(0, _owners(sizes, values), values)


def bag_mean(values: Tensor, sizes: Tensor) -> Tensor:
    """``(B, ...)`` means."""
    return bag_sum(values, sizes) / _per_bag(sizes, values)


def bag_max(values: Tensor, sizes: Tensor) -> Tensor:
    """``(B, ...)`` maxima. ``segment_reduce`` has wrong gradients at ties; ``scatter_reduce`` is right."""
    if _traced_as(sizes.shape[0], values.shape[0]):
        return values
    if _traced_as(sizes.shape[0], 1):
        return values.amax(0, keepdim=True)
    index = _owners(sizes, values).view(-1, *[1] * (values.ndim - 1)).expand_as(values)
    lowest = values.new_full((sizes.shape[0], *values.shape[1:]), -torch.inf)
    return lowest.scatter_reduce(0, index, values, "amax")


def spread(per_bag: Tensor, sizes: Tensor, total: int) -> Tensor:
    """Repeat each bag's row for each of its instances."""
    if _traced_as(sizes.shape[0], total):
        return per_bag
    if _traced_as(sizes.shape[0], 1):
        return per_bag.expand(total, *per_bag.shape[1:])
    return torch.repeat_interleave(per_bag, sizes, dim=0, output_size=total)


def bag_logsumexp(values: Tensor, sizes: Tensor, *, mean: bool = False) -> Tensor:
    """``(B, ...)`` log of the sum, or of the mean, of exp(values)."""
    peak = bag_max(values.detach(), sizes)
    # The floor keeps exp() clear of denormal numbers, which CPUs handle slowly.
    shifted = (values - spread(peak, sizes, values.shape[0])).clamp_min(-60).exp()
    return (bag_mean if mean else bag_sum)(shifted, sizes).log() + peak


def bag_log_softmax(values: Tensor, sizes: Tensor) -> Tensor:
    """``(total, ...)`` log of each instance's softmax weight within its bag."""
    return values - spread(bag_logsumexp(values, sizes), sizes, values.shape[0])


# The bags.

Columns = range | slice | Sequence[int]


class Bags:
    """Bags of any sizes, packed one after another into a single matrix.

    Args:
        bags: one ``(instances, D)`` array or tensor per bag. Tensors keep their gradients.
        sources: feature source name -> its run of columns. By default, one source.
        names: one name per bag.
        coords: one ``(instances, 2)`` array per bag, such as the positions of a slide's patches.
        shared_units: the sources whose columns share one unit, and so are scaled by one factor.
        areas: one array per bag of how much of its image each instance covers: ``(instances,)``, or
            ``(instances, bands)`` for horizontal bands from the top. Learners then weigh instances by it.

    Attributes:
        instances: ``(total, D)``.
        sizes: ``(B,)`` int64, on the same device.
        host_sizes: the sizes as a NumPy array, for planning chunks without waiting for the device.
        coords: ``(total, 2)`` or None, packed like the instances.
        areas: ``(total, bands)`` or None. `RegionFeatures` gives shares of the image, in three bands.

    >>> bags = Bags([np.zeros((2, 3)), np.ones((5, 3))], names=["a", "b"])
    >>> len(bags), bags.sizes.tolist(), tuple(bags[1].shape), bags[::-1].names
    (2, [2, 5], (5, 3), ['b', 'a'])
    """

    areas: Tensor | None = None
    names: list[str] | None = None
    shared_units: frozenset[str] = frozenset()

    def __init__(
        self,
        bags: Iterable[ArrayLike],
        *,
        sources: Mapping[str, Columns] | None = None,
        names: Sequence[str] | None = None,
        coords: Iterable[ArrayLike] | None = None,
        shared_units: Iterable[str] = (),
        areas: Iterable[ArrayLike] | None = None,
    ) -> None:
        if isinstance(bags, Bags):
            sources = sources or bags.sources
            shared_units = shared_units or bags.shared_units
            names = bags.names if names is None else names
            if coords is None and bags.coords is not None:
                coords = bags.split(bags.coords)
            if areas is None and bags.areas is not None:
                areas = bags.split(bags.areas)
        bags = list(bags)
        if names is not None and len(names) != len(bags):
            raise InputError(f"got {len(names)} names for {len(bags)} bags")
        parts = [_as_matrix(bag, _label(names, i)) for i, bag in enumerate(bags)]
        for i, part in enumerate(parts):
            if part.shape[1] != parts[0].shape[1]:
                raise InputError(
                    f"{_label(names, i)} has {part.shape[1]} columns, "
                    f"but {_label(names, 0)} has {parts[0].shape[1]}"
                )
        sizes = [len(part) for part in parts]
        instances = torch.cat(parts) if parts else torch.empty(0, 0, device="cpu")
        self._set(
            instances,
            sizes,
            sources,
            names,
            _pack("coords", coords, sizes),
            shared_units,
            _pack("areas", areas, sizes),
        )

    def _set(
        self,
        instances: Tensor,
        sizes: ArrayLike,
        sources: Mapping[str, Columns] | None,
        names: Sequence[str] | None,
        coords: Tensor | None,
        shared_units: Iterable[str],
        areas: Tensor | None,
    ) -> None:
        self.host_sizes = np.array(sizes.tolist() if isinstance(sizes, Tensor) else sizes, dtype=np.int64)
        self.names = None if names is None else [str(name) for name in names]
        if self.names is not None and len(self.names) != len(self.host_sizes):
            raise InputError(f"got {len(self.names)} names for {len(self.host_sizes)} bags")
        if instances.ndim != 2 or self.host_sizes.ndim != 1 or self.host_sizes.sum() != len(instances):
            raise InputError(f"the sizes do not add up to instances of shape {tuple(instances.shape)}")
        if (self.host_sizes < 1).any():
            raise InputError(f"{self.label(int(self.host_sizes.argmin()))} is empty")
        if coords is not None and len(coords) != len(instances):
            raise InputError(f"got {len(coords)} coords for {len(instances)} instances")
        self.instances = instances if instances.is_floating_point() else instances.float()
        self.sizes = upload(self.host_sizes, instances.device)
        self.sources = _as_sources(sources, instances.shape[1])
        self.coords = None if coords is None else coords.to(instances.device)
        self.shared_units = frozenset(shared_units) & set(self.sources)
        if areas is not None:
            if len(areas) != len(instances) or areas.ndim > 2:
                raise InputError(f"got areas of shape {tuple(areas.shape)} for {len(instances)} instances")
            self.areas = (areas[:, None] if areas.ndim == 1 else areas).to(instances.device, torch.float32)

    @classmethod
    def from_packed(
        cls,
        instances: Tensor,
        sizes: ArrayLike,
        *,
        sources: Mapping[str, Columns] | None = None,
        names: Sequence[str] | None = None,
        coords: Tensor | None = None,
        shared_units: Iterable[str] = (),
        areas: Tensor | None = None,
    ) -> Bags:
        """Wrap a ``(total, D)`` matrix and the bags' sizes, without a copy."""
        if torch.compiler.is_compiling() and isinstance(sizes, Tensor):
            return cls.unchecked(instances, sizes, coords, areas)
        bags = cls.__new__(cls)
        cls._set(bags, _as_tensor(instances), sizes, sources, names, coords, shared_units, areas)
        return bags

    @classmethod
    def unchecked(
        cls, instances: Tensor, sizes: Tensor, coords: Tensor | None = None, areas: Tensor | None = None
    ) -> Bags:
        """From tensors that fit together already. It reads no value, so it can be traced."""
        bags = cls.__new__(cls)
        bags.instances = instances
        bags.sizes = sizes
        bags.coords = coords
        bags.areas = areas
        return bags

    @cached_property
    def host_sizes(self) -> np.ndarray:
        return self.sizes.cpu().numpy()

    @cached_property
    def sources(self) -> dict[str, range]:
        return _as_sources(None, self.width)

    @classmethod
    def from_padded(cls, x: Tensor, mask: Tensor, **details: Any) -> Bags:
        """Pack ``x (B, N, D)`` where ``mask (B, N)`` is true. ``details`` go to `from_packed`."""
        x = _as_tensor(x)
        mask = _as_tensor(mask).bool()
        if x.ndim != 3 or mask.shape != x.shape[:2]:
            raise InputError(
                f"x must be (B, N, D) and mask (B, N), got {tuple(x.shape)}, {tuple(mask.shape)}"
            )
        return cls.from_packed(x[mask], mask.sum(1), **details)

    @classmethod
    def cat(cls, parts: Sequence[Bags]) -> Bags:
        """Join sets of bags that have the same sources."""
        if not parts or any(part.sources != parts[0].sources for part in parts):
            raise InputError("can only join one or more sets of bags with the same feature sources")
        named = all(part.names is not None for part in parts)

        def joined(name: str) -> Any:
            found = [getattr(part, name) for part in parts]
            return None if any(each is None for each in found) else torch.cat(found)

        return cls.from_packed(
            joined("instances"),
            np.concatenate([part.host_sizes for part in parts]),
            names=[name for part in parts for name in part.names or ()] if named else None,
            **cls._details(parts[0], coords=joined("coords"), areas=joined("areas")),
        )

    def _details(self, **changes: Any) -> Record:
        """What `from_packed` needs to make bags like these."""
        return {
            name: getattr(self, name) for name in ("sources", "shared_units", "coords", "areas")
        } | changes

    def singles(self) -> Bags:
        """Each instance as a bag of one, which fills its picture."""
        sizes = torch.ones_like(self.instances[:, 0], dtype=torch.long)
        singles = Bags.unchecked(
            self.instances, sizes, areas=None if self.areas is None else torch.ones_like(self.areas)
        )
        if not torch.compiler.is_compiling():
            singles.host_sizes = np.ones(len(self.instances), dtype=np.int64)
        return singles

    def in_runs(self, count: int) -> list[Bags]:
        """The bags, that many at a time. A traced graph cannot loop over them, and takes them all at once."""
        return [self] if torch.compiler.is_compiling() else [self[span] for span in spans(len(self), count)]

    def regroup(self, sizes: ArrayLike, names: Sequence[str] | None = None) -> Bags:
        """The same instances, in order, as bags of other sizes: one for each patient, for example."""
        return Bags.from_packed(self.instances, sizes, names=names, **self._details())

    def merge(self, members: Sequence[Sequence[int]], names: Sequence[str] | None = None) -> Bags:
        """One bag for each list of these bags, with their instances in that order."""
        sizes = [self.host_sizes[list(bag)].sum() for bag in members]
        return self[[i for bag in members for i in bag]].regroup(sizes, names)

    def select(self, sources: Sequence[str]) -> Bags:
        """The same bags with only some of their feature sources."""
        if missing := [name for name in sources if name not in self.sources]:
            raise InputError(f"the bags have no source {missing[0]!r}; they have {', '.join(self.sources)}")
        runs = {name: self.sources[name] for name in sources}
        edges = np.cumsum([0, *map(len, runs.values())]).tolist()
        return Bags.from_packed(
            torch.cat([self.instances[:, run.start : run.stop] for run in runs.values()], 1),
            self.host_sizes,
            names=self.names,
            **self._details(sources={name: range(edges[i], edges[i + 1]) for i, name in enumerate(runs)}),
        )

    def with_instances(self, instances: Tensor) -> Bags:
        """The same bags with other ``(total, any width)`` rows, such as an encoder's output."""
        if torch.compiler.is_compiling():
            return Bags.unchecked(instances, self.sizes, self.coords, self.areas)
        if instances.ndim != 2 or len(instances) != len(self.instances):
            raise InputError(f"expected {len(self.instances)} rows, got shape {tuple(instances.shape)}")
        other = copy.copy(self)
        other.instances = instances
        other.sizes = self.sizes.to(instances.device)
        other.coords = None if self.coords is None else self.coords.to(instances.device)
        other.areas = None if self.areas is None else self.areas.to(instances.device)
        if instances.shape[1] != self.width:
            other.sources = _as_sources(None, instances.shape[1])
            other.shared_units = frozenset()
        return other

    def to(self, *args: Any, **kwargs: Any) -> Bags:
        """Move or cast the instances, with the arguments of ``Tensor.to``."""
        return self.with_instances(self.instances.to(*args, **kwargs))

    def pin_memory(self) -> Bags:
        """Called by a ``DataLoader`` with ``pin_memory=True``."""
        return self.with_instances(self.instances.pin_memory())

    def padded(self) -> tuple[Tensor, Tensor]:
        """``x (B, largest size, D)``, padded with zeros, and ``mask (B, largest size)``."""
        slots = torch.arange(int(self.host_sizes.max(initial=0)), device=self.device)
        mask = slots < self.sizes[:, None]
        rows = ((self.sizes.cumsum(0) - self.sizes)[:, None] + slots) * mask
        return self.instances[rows].masked_fill(~mask[..., None], 0), mask

    def split(self, values: Tensor) -> list[Tensor]:
        """Cut a tensor with one row per instance into one tensor per bag."""
        return list(values.split(self.host_sizes.tolist())) if len(self) else []

    def read_rows(self, index: np.ndarray | slice) -> Tensor:
        """Instances by their row numbers, without gradients. With `read_bags`, it makes this a `BagStore`."""
        rows = self.instances.detach()
        if isinstance(index, slice):
            return rows[index]
        out = empty_matrix(len(index), self.width, rows.dtype, self.device)
        return torch.index_select(rows, 0, upload(index, self.device), out=out)

    def read_bags(self, index: np.ndarray | slice) -> Bags:
        """Some of the bags, without gradients."""
        bags = self[index]
        return bags.with_instances(bags.instances.detach())

    def label(self, index: int) -> str:
        """How messages refer to a bag."""
        return _label(self.names, index)

    @property
    def bag_index(self) -> Tensor:
        """``(total,)``: the bag that each instance belongs to."""
        if isinstance(count := self.sizes.shape[0], int) and count == 1 and torch.compiler.is_compiling():
            return torch.zeros_like(self.instances[:, 0], dtype=torch.long)
        return torch.repeat_interleave(self.sizes, output_size=self.instances.shape[0])

    @property
    def host_starts(self) -> np.ndarray:
        """The first row of each bag."""
        return self.host_sizes.cumsum() - self.host_sizes

    @property
    def shape(self) -> tuple[int]:
        return (len(self),)

    @property
    def width(self) -> int:
        return self.instances.shape[1]

    @property
    def device(self) -> torch.device:
        return self.instances.device

    def __len__(self) -> int:
        return self.sizes.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.split(self.instances))

    @overload
    def __getitem__(self, key: int) -> Tensor: ...
    @overload
    def __getitem__(self, key: slice | Sequence[Any] | np.ndarray | Tensor) -> Bags: ...
    def __getitem__(self, key: Any) -> Tensor | Bags:
        """An integer gives one bag's matrix. A slice, indices or a mask give `Bags`."""
        if isinstance(key, tuple) and len(key) == 2 and key[1] is Ellipsis:
            key = key[0]
        index = np.arange(len(self))[key.tolist() if isinstance(key, Tensor) else key]
        starts = self.host_starts[index]
        sizes = self.host_sizes[index]
        if index.ndim == 0:
            return self.instances[starts : starts + sizes]
        rows: slice | Tensor
        if isinstance(key, slice) and key.step in (None, 1) and len(index):
            rows = slice(starts[0], starts[-1] + sizes[-1])
        else:
            rows = upload(packed_rows(starts, sizes), self.device)
        names = None if self.names is None else [self.names[i] for i in index]
        coords, areas = (None if each is None else each[rows] for each in (self.coords, self.areas))
        return Bags.from_packed(
            self.instances[rows], sizes, names=names, **self._details(coords=coords, areas=areas)
        )

    def __repr__(self) -> str:
        return (
            f"Bags({len(self)} bags, {len(self.instances)} instances x {self.width}, "
            f"sources={list(self.sources)}, device='{self.device}')"
        )


_TENSORS = ("instances", "sizes", "coords", "areas")


def _flatten(bags: Bags) -> tuple[list[Any], list[str]]:
    """Bags are a pytree of their tensors. Names and sources are left out, so no graph depends on them."""
    present = [name for name in _TENSORS if getattr(bags, name) is not None]
    return [getattr(bags, name) for name in present], present


def _flatten_with_keys(bags: Bags) -> tuple[list[Any], list[str]]:
    tensors, present = _flatten(bags)
    return list(zip(map(_pytree.GetAttrKey, present), tensors)), present


_pytree.register_pytree_node(
    Bags,
    _flatten,
    lambda tensors, present: Bags.unchecked(**dict(zip(present, tensors))),
    serialized_type_name="torchmil.Bags",
    flatten_with_keys_fn=_flatten_with_keys,
)


def packed_rows(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The rows of several bags, one bag after another.

    >>> packed_rows(np.array([7, 0]), np.array([2, 3])).tolist()
    [7, 8, 0, 1, 2]
    """
    return np.repeat(starts - (sizes.cumsum() - sizes), sizes) + np.arange(sizes.sum())


def bag_spans(sizes: np.ndarray, instances: int) -> list[slice]:
    """Runs of whole bags with at most ``instances`` instances each. A larger bag goes alone."""
    ends = sizes.cumsum()
    cuts = [0]
    while cuts[-1] < len(sizes):
        limit = ends[cuts[-1]] - sizes[cuts[-1]] + instances
        cuts.append(max(cuts[-1] + 1, int(np.searchsorted(ends, limit, side="right"))))
    return [slice(start, stop) for start, stop in pairwise(cuts)]


def as_bags(bags: Bags | Iterable[ArrayLike]) -> Bags:
    """`Bags` as they are; a list of matrices packed."""
    return bags if isinstance(bags, Bags) else Bags(bags)


def _label(names: Sequence[str] | None, index: int) -> str:
    return f"bag {index}" if names is None else f"bag {index} ({str(names[index])!r})"


def _as_tensor(values: ArrayLike) -> Tensor:
    if isinstance(values, Tensor):
        return values
    array = np.asarray(values)
    if array.dtype.kind == "O":
        array = array.astype(np.float64)
    if min(array.strides, default=0) < 0:  # one row, reversed, counts as contiguous to NumPy but not to torch
        array = array.copy()
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))


def _pack(name: str, values: Iterable[ArrayLike] | None, sizes: list[int]) -> Tensor | None:
    parts = None if values is None else [_as_tensor(value) for value in values]
    if parts is not None and [len(part) for part in parts] != sizes:
        raise InputError(f"{name} must have one row for each instance of each bag")
    return torch.cat(parts) if parts else None


def _as_matrix(bag: ArrayLike, label: str) -> Tensor:
    try:
        matrix = _as_tensor(bag)
    except (TypeError, ValueError) as error:
        raise InputError(f"{label} is not a matrix of numbers") from error
    if matrix.numel() == 0:
        raise InputError(f"{label} is empty")
    if matrix.ndim != 2 or matrix.is_complex():
        raise InputError(
            f"{label} must be a real (instances, features) matrix, got shape {tuple(matrix.shape)}"
        )
    return matrix if matrix.is_floating_point() else matrix.float()


def _as_sources(sources: Mapping[str, Columns] | None, width: int) -> dict[str, range]:
    if not sources:
        return {"features": range(width)}
    runs = {}
    for name, columns in sources.items():
        run = range(width)[columns] if isinstance(columns, slice) else columns
        if len(run) == 0 or list(run) != list(range(run[0], run[0] + len(run))):
            raise InputError(f"source {name!r} must be a run of adjacent columns, got {columns!r}")
        runs[name] = range(run[0], run[0] + len(run))
    runs = dict(sorted(runs.items(), key=lambda item: item[1].start))
    if [0, *(run.stop for run in runs.values())] != [*(run.start for run in runs.values()), width]:
        raise InputError(f"the sources must cover each of the {width} columns once, got {runs}")
    return runs


# What a learner may ask of its training bags.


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


# Bags from a ``DataLoader``.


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
