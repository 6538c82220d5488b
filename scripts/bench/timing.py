"""Warm medians, and the rates of the machine that floors are worked out from."""

import os
import platform
import re
import statistics
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch


class Clock:
    """Times work on a device, waiting for the device before each reading."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def rates(self) -> tuple[float, float]:
        """Operations per second in a matrix product, and bytes per second in a copy, just now."""
        side, floats = (2048, 2**24) if self.device.type == "cpu" else (8192, 2**28)
        a, b, product = torch.randn(3, side, side, device=self.device)
        source, target = torch.zeros(2, floats, device=self.device)
        return (
            2 * side**3 / self.median(lambda: torch.mm(a, b, out=product), 1),
            8 * floats / self.median(lambda: target.copy_(source), 0.3),
        )

    def once(self, work: Callable[[], object]) -> float:
        self._wait()
        start = time.perf_counter()
        work()
        self._wait()
        return time.perf_counter() - start

    def _wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def median(self, work: Callable[[], object], seconds: float = 2.0) -> float:
        """After one call to warm up: at least three calls, and enough to fill ``seconds``."""
        self.once(work)
        times: list[float] = []
        while len(times) < 3 or sum(times) < seconds:
            times.append(self.once(work))
        return statistics.median(times)

    def median_over(self, work: Callable[[Any], object], items: Iterable[Any]) -> float:
        """For slow work: one call per item, after one to warm up."""
        items = list(items)
        work(items[0])
        return statistics.median(self.once(lambda item=item: work(item)) for item in items)


def hardware(device: torch.device) -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    cpu = (
        f"{named[1] if named else platform.processor()}, {torch.get_num_threads()} of {os.cpu_count()} cores"
    )
    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else "no GPU"
    return f"{cpu}; {gpu}; torch {torch.__version__}"
