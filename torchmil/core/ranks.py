"""Sharing work between the processes that ``torchrun`` starts. With one process, all of it is trivial."""

import os
import socket
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from itertools import chain, islice, repeat
from typing import Any, TypeVar

import torch
import torch.distributed as dist

# An optimizer would import this later. Its default arguments would then keep the process group alive,
# whose threads can abort the process as it exits.
import torch.distributed.nn
from torch.nn.parallel import DistributedDataParallel

from torchmil.core.devices import Device, is_accelerator, resolve_device
from torchmil.core.errors import InputError

Job = TypeVar("Job")
R = TypeVar("R")


@dataclass(frozen=True)
class Ranks:
    """This process's place among the others, and its device."""

    device: torch.device
    rank: int = 0
    world: int = 1

    def everyone(self, work: Callable[[], R]) -> list[R]:
        """Every rank's result, in rank order. A user's mistake on any rank is raised on all."""
        if self.world == 1:
            return [work()]
        try:
            mine: Any = work()
        except InputError as error:
            mine = error
        results: list[Any] = [None] * self.world
        dist.all_gather_object(results, mine)
        for result in results:
            if isinstance(result, InputError):
                raise result
        return results

    def first(self, work: Callable[[], R]) -> R:
        """Run on rank 0 alone, and give all ranks its result."""
        return self.everyone(lambda: work() if self.rank == 0 else None)[0]  # type: ignore[return-value]

    def mean(self, value: torch.Tensor) -> torch.Tensor:
        """The mean over the ranks."""
        if self.world == 1:
            return value
        total = value.to("cpu" if "gloo" in dist.get_backend() else self.device, copy=True)
        dist.all_reduce(total)
        return total / self.world

    def replicate(self, module: torch.nn.Module) -> torch.nn.Module:
        """The module, with its gradients averaged over the ranks."""
        if self.world == 1:
            return module
        gpus = self.everyone(
            lambda: (socket.gethostname(), self.device.index) if is_accelerator(self.device) else None
        )
        # NCCL is quicker than gloo, but needs a GPU for each rank.
        own = None not in gpus and len(set(gpus)) == self.world and dist.is_nccl_available()
        group = dist.new_group(backend="nccl") if own and "nccl" not in dist.get_backend() else None
        with torch.enable_grad():
            return DistributedDataParallel(module, process_group=group)

    def share(
        self,
        jobs: Sequence[Job],
        work: Callable[[list[Job]], Iterable[R]],
        costs: Sequence[float] | None = None,
        ahead: int = 16,
    ) -> Iterator[R]:
        """Deal out the jobs. Rank 0 gets every result, in the jobs' order, and the others get none.

        Args:
            work: takes all of this rank's jobs, so that it can read ahead, and yields a result for each.
            costs: how long each job takes, in any unit. By default they are alike.
            ahead: how many results a rank may have waiting before it pauses for the slowest.
        """
        if self.world == 1:
            yield from work(list(jobs))
            return
        hands = deal([1] * len(jobs) if costs is None else costs, self.world)
        mine = _results_or_error(hands[self.rank], lambda: work([jobs[i] for i in hands[self.rank]]))
        arrived: dict[int, R] = {}
        given = 0
        for results in self._gather_meanwhile(islice(chain(mine, repeat({})), max(map(len, hands))), ahead):
            arrived |= results
            while given in arrived:
                yield arrived.pop(given)
                given += 1

    def _gather_meanwhile(self, parts: Iterable[Any], ahead: int) -> Iterator[dict[int, Any]]:
        """Gather each part on a thread of its own, while this thread makes the next."""
        failures: list[Any] = [None]

        def gather(part: Any) -> dict[int, Any]:
            gathered: list[Any] = [{}] * self.world
            if failures[0] is None:
                dist.gather_object(part, gathered if self.rank == 0 else None)
                failures[0] = next((each for each in gathered if isinstance(each, InputError)), None)
                dist.broadcast_object_list(failures)
            if failures[0] is not None:
                raise failures[0]
            return {job: result for each in gathered for job, result in each.items()}

        courier, sent = ThreadPoolExecutor(1), deque[Future[dict[int, Any]]]()
        try:
            for part in parts:
                sent.append(courier.submit(gather, part))
                while sent and (sent[0].done() or len(sent) > ahead):
                    yield sent.popleft().result()
            while sent:
                yield sent.popleft().result()
        finally:
            courier.shutdown(wait=False, cancel_futures=True)


def deal(costs: Sequence[float], ranks: int) -> list[list[int]]:
    """Each rank's jobs: a job goes to the rank that has the least to do so far.

    >>> deal([5, 1, 1, 1, 4, 1], 2)
    [[0, 5], [1, 2, 3, 4]]
    """
    hands: list[list[int]] = [[] for _ in range(ranks)]
    loads = [0.0] * ranks
    for job, cost in enumerate(costs):
        rank = loads.index(min(loads))
        hands[rank].append(job)
        loads[rank] += cost
    return hands


def _results_or_error(
    numbers: list[int], work: Callable[[], Iterable[R]]
) -> Iterator[dict[int, R] | InputError]:
    try:
        yield from ({number: result} for number, result in zip(numbers, work()))
    except InputError as error:
        yield error


def present_ranks(device: torch.device) -> Ranks:
    """This process's place in the group that it has joined. Outside ``torchrun``, it is alone."""
    if dist.is_available() and dist.is_initialized():
        return Ranks(device, dist.get_rank(), dist.get_world_size())
    if int(os.environ.get("WORLD_SIZE", "1")) > 1 and "RANK" in os.environ:
        raise InputError("distributed needs a process group: call torch.distributed.init_process_group first")
    return Ranks(device)


@contextmanager
def join_ranks(device: Device) -> Iterator[Ranks]:
    """Join torchrun's group, if there is one, and take the local rank's GPU."""
    resolved = resolve_device(device)
    if int(os.environ.get("WORLD_SIZE", "1")) < 2 or "RANK" not in os.environ:
        yield Ranks(resolved)
        return
    # Only small Python objects travel, so gloo serves for GPUs too.
    stdout = os.dup(1)
    os.dup2(2, 1)  # torch 2.9's gloo greets on stdout, where the predictions go
    try:
        dist.init_process_group("gloo", timeout=timedelta(hours=6))
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)
    try:
        yield Ranks(resolved, dist.get_rank(), dist.get_world_size())
    finally:
        dist.destroy_process_group()
