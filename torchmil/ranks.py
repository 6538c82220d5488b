"""Sharing work between the processes that ``torchrun`` starts. With one process, all of it is trivial."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from torchmil.errors import InputError
from torchmil.runtime import Device, resolve_device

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

    def share(self, jobs: Sequence[Job], work: Callable[[Job], R]) -> Iterator[R]:
        """Deal the jobs out in turn; every rank gets all results, in the jobs' order."""
        for start in range(0, len(jobs), self.world):
            turn = jobs[start : start + self.world]
            results = self.everyone(lambda turn=turn: [work(job) for job in turn[self.rank : self.rank + 1]])  # type: ignore[misc]
            yield from (result for part in results for result in part)


@contextmanager
def join_ranks(device: Device) -> Iterator[Ranks]:
    """Join torchrun's group, if there is one, and take the local rank's GPU."""
    resolved = resolve_device(device)
    if int(os.environ.get("WORLD_SIZE", "1")) < 2 or "RANK" not in os.environ:
        yield Ranks(resolved)
        return
    if resolved.type == "cuda" and device in ("auto", "cuda"):
        resolved = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count())
        torch.cuda.set_device(resolved)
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
