"""Shuffled batches of labelled bags, planned apart from their reading so that they can be read ahead."""

from collections.abc import Generator, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchmil.bags import Bags, bag_spans, packed_rows
from torchmil.learners.core.scaling import ScaledBags
from torchmil.runtime import upload
from torchmil.runtime.ahead import read_ahead
from torchmil.runtime.ranks import Ranks

BAG_CAP = 1024
_STEP_INSTANCES = 8192


class Minibatch(NamedTuple):
    """Scaled bags, their labels, and how much each label counts.

    Attributes:
        total: the bags in the step, on all ranks together.
        share: what makes the mean of the ranks' losses the loss of all those bags.
    """

    bags: Bags
    y: Tensor
    weights: Tensor
    total: int
    share: float


def labelled_bags(y: Tensor) -> np.ndarray:
    """The bags that have a known label."""
    return np.flatnonzero((~y.isnan()).any(1).tolist())


class Minibatches:
    """Endless batches of at most ``size`` bags, and of fewer where they are large.

    Args:
        cap: a larger bag is a fresh random sample of this many instances at every step.
        coords: whether the batches need their coordinates.
        weights: in the shape of ``y``; by default all ones.
    """

    def __init__(
        self,
        data: ScaledBags,
        y: Tensor,
        size: int,
        rng: np.random.Generator,
        cap: int | None = BAG_CAP,
        coords: bool = False,
        weights: Tensor | None = None,
    ) -> None:
        self.data, self.y, self.size, self.rng, self.coords = data, y, size, rng, coords
        self.weights = torch.ones_like(y) if weights is None else weights
        self.labelled, self.kept = labelled_bags(y), data.sizes.clip(None, cap or data.total)

    def _steps(self, order: np.ndarray) -> Iterator[np.ndarray]:
        for batch in np.array_split(order, -(-len(order) // self.size)):
            for span in bag_spans(self.kept[batch], _STEP_INSTANCES):
                yield batch[span]

    @property
    def steps_per_epoch(self) -> int:
        """With bags of uneven sizes, this varies a little with their order."""
        return sum(1 for _ in self._steps(self.labelled))

    def _plans(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each step's bags and rows."""
        starts, sizes = self.data.starts, self.data.sizes
        while True:
            for bags in self._steps(self.rng.permutation(self.labelled)):
                kept = self.kept[bags]
                rows, ends = packed_rows(starts[bags], kept), kept.cumsum()
                for i in np.flatnonzero(sizes[bags] > kept):
                    sample = np.sort(self.rng.choice(sizes[bags[i]], kept[i], replace=False))
                    rows[ends[i] - kept[i] : ends[i]] = starts[bags[i]] + sample
                yield bags, rows

    def stream(self, start: int, stop: int, ranks: Ranks) -> Generator[Minibatch, None, None]:
        """This rank's part of those steps' batches. Call it once: it uses up the random generator."""
        store = self.data.store

        def read(plan: tuple[np.ndarray, np.ndarray]) -> tuple[np.ndarray, Tensor, Tensor | None, int, float]:
            (bags, rows), count, weight = plan, len(plan[0]), 1.0
            if ranks.world > 1:
                mine = np.arange(count) % ranks.world == ranks.rank
                weight = float(mine.mean() * ranks.world)
                mine[0] |= not weight  # a rank without a bag must still take part in the step
                bags, rows = bags[mine], rows[mine.repeat(self.kept[bags])]
            return (
                bags,
                store.read_rows(rows),
                store.read_coords(rows) if self.coords else None,
                count,
                weight,
            )

        for bags, x, coords, count, weight in read_ahead(
            read, islice(self._plans(), start, stop), 2 * store.on_disk
        ):
            scaled = Bags.from_packed(self.data.scale(x, owned=True), self.kept[bags], coords=coords)
            rows = upload(bags, self.y.device)
            yield Minibatch(scaled, self.y[rows], self.weights[rows], count, weight)
