"""Minibatch gradient descent over whole bags, for the learners that have parameters."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from torchmil.core.bags import Bags, bag_spans, packed_rows
from torchmil.core.devices import upload
from torchmil.core.memory import read_ahead
from torchmil.core.ranks import Ranks
from torchmil.core.types import Record
from torchmil.learners.common.scaling import ScaledBags
from torchmil.learners.common.training import Monitor, Saved

# Shuffled batches of labelled bags, planned apart from their reading so that they can be read ahead.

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

    Attributes:
        padding: how many rows at the end of the latest batch only fill it up.
    """

    padding = 0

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


class EvenMinibatches(Minibatches):
    """Batches that all have the same shapes, as a CUDA graph needs. Bags without labels fill them up."""

    def stream(self, start: int, stop: int, ranks: Ranks) -> Generator[Minibatch, None, None]:
        sizes = np.sort(self.kept[self.labelled])
        most_rows = min(sizes[-self.size :].sum(), max(_STEP_INSTANCES, sizes[-1]))
        most_bags = min(self.size, int((sizes.cumsum() <= most_rows).sum()))
        with closing(super().stream(start, stop, ranks)) as batches:
            for batch in batches:
                self.padding = int(most_rows) + most_bags - len(batch.bags.instances)
                yield _filled_up(batch, most_bags + 1, self.padding)


def _filled_up(batch: Minibatch, bags: int, further_rows: int) -> Minibatch:
    """The batch with that many bags in all. Its weights keep the mean over the bags as it was."""
    further = np.ones(bags - len(batch.bags), np.int64)
    further[-1] += further_rows - len(further)
    sizes = np.concatenate([batch.bags.host_sizes, further])
    return batch._replace(
        bags=Bags.from_packed(F.pad(batch.bags.instances, (0, 0, 0, further_rows)), sizes),
        y=F.pad(batch.y, (0, 0, 0, len(further)), value=torch.nan),
        weights=F.pad(batch.weights * (bags / len(batch.bags)), (0, 0, 0, len(further))),
    )


# The descent.

_SHORTEST_PERIOD = 10  # steps between two entries of the history

Loss = Callable[[Bags, Tensor, Tensor], Tensor]
"""From bags, their labels and those labels' weights to the mean loss."""


@dataclass
class _Progress:
    """Where a run stands. From the step ``cooling`` on the rate is lower, and it ends at ``last``."""

    cooling: int
    last: int
    step: int = 0
    bags_seen: int = 0
    lowest: float | None = None  # of the windows' mean losses


class _Run:
    """All that changes in training, and so goes into a checkpoint."""

    def __init__(
        self, optimizer: torch.optim.Optimizer, generators: Sequence[torch.Generator], progress: _Progress
    ) -> None:
        self.optimizer, self.generators, self.at = optimizer, generators, progress
        self.parameters: list[Tensor] = [p for group in optimizer.param_groups for p in group["params"]]
        self.best: list[Tensor] = []
        self.window_loss = self.parameters[0].new_zeros(())

    def state(self) -> Saved:
        tensors = {"window": self.window_loss}
        draws = [generator.get_state() for generator in self.generators]
        for kind, values in (("parameter", self.parameters), ("best", self.best), ("draws", draws)):
            tensors |= {f"{kind}.{i}": value for i, value in enumerate(values)}
        for i, moments in self.optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer.{i}.{name}": value for name, value in moments.items()}
        return Saved({"progress": asdict(self.at)}, tensors)

    def restore(self, saved: Saved) -> None:
        tensors, device = saved.tensors, self.window_loss.device
        self.at, self.window_loss = _Progress(**saved.record["progress"]), tensors["window"].to(device)
        self.load([tensors[f"parameter.{i}"] for i in range(len(self.parameters))])
        self.best = [tensors[key] for i in range(len(self.parameters)) if (key := f"best.{i}") in tensors]
        for i, generator in enumerate(self.generators):
            generator.set_state(tensors[f"draws.{i}"])
        moments: dict[int, Record] = {}
        for key in (key for key in tensors if key.startswith("optimizer.")):
            _, number, name = key.split(".")
            moments.setdefault(int(number), {})[name] = tensors[key].clone()
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})
        if self.at.step > self.at.cooling:
            self.cool()

    def load(self, values: list[Tensor]) -> None:
        for parameter, value in zip(self.parameters, values):
            parameter.detach().copy_(value)

    def cool(self) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] *= 0.25

    def end_window(self, window: int, tolerance: float) -> None:
        at, mean = self.at, self.window_loss.item() / window  # the only read from the device
        if at.lowest is not None and mean > at.lowest * (1 - tolerance):
            at.cooling, at.last = at.step, min(at.last, at.step + window)
        at.lowest = mean if at.lowest is None else min(at.lowest, mean)
        self.window_loss = torch.zeros_like(self.window_loss)


def descend(
    loss: Loss,
    batches: Minibatches,
    optimizer: torch.optim.Optimizer,
    steps: int,
    monitor: Monitor,
    *,
    tolerance: float | None = None,
    window: int = 25,
    generator: torch.Generator | None = None,
) -> int:
    """Take up to ``steps`` steps, and return how many were taken.

    Once the mean loss of a ``window`` of steps improves by less than the share ``tolerance``, or the
    steps are nearly spent, one last window at a lower rate settles the noise. With a validation set, the
    parameters end as they were at its least loss. ``generator`` is the one that ``loss`` draws from.
    """
    run = _Run(optimizer, [generator] if generator else [], _Progress(steps - min(window, steps // 4), steps))
    seed = generator.initial_seed() if generator else 0
    if (saved := monitor.resume()) is not None:
        run.restore(saved)
    at, ranks, epoch = run.at, monitor.ranks, batches.steps_per_epoch
    period = min(epoch * -(-_SHORTEST_PERIOD // epoch), max(_SHORTEST_PERIOD, steps // 10))
    losses: list[Tensor] = []
    with closing(batches.stream(at.step, at.last, ranks)) as stream:
        while at.step < at.last:
            if generator is not None and ranks.world > 1 and not losses:
                # Each rank has draws of its own, and a checkpoint keeps only the first rank's state.
                generator.manual_seed(int(np.random.default_rng([seed, at.step, ranks.rank]).integers(2**32)))
            if at.step == at.cooling:
                run.cool()
            bags, y, weights, count, share = next(stream)
            optimizer.zero_grad()
            with torch.enable_grad():
                value = loss(bags, y, weights) * share
                value.backward()
            optimizer.step()
            losses.append(value.detach())
            at.step, at.bags_seen, run.window_loss = (
                at.step + 1,
                at.bags_seen + count,
                run.window_loss + losses[-1],
            )
            if tolerance is not None and at.step < at.cooling and at.step % window == 0:
                run.end_window(window, tolerance)
            if at.step % period == 0 or at.step == at.last:
                mean, losses = ranks.mean(torch.stack(losses).mean()), []
                entry = {"step": at.step, "epoch": at.bags_seen / len(batches.labelled), "loss": mean}
                if monitor.report(entry):
                    at.last = at.step
                if monitor.best is entry:
                    run.best = [parameter.detach().clone() for parameter in run.parameters]
                monitor.save(run.state, final=at.step == at.last)
    run.load(run.best)
    optimizer.zero_grad()
    return at.last
