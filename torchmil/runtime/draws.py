"""Random numbers that leave torch's global generator alone."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from torchmil.runtime.devices import upload


class Draws:
    """Random numbers from a private CPU generator, moved to a device: the same on every device."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self.generator = torch.Generator().manual_seed(int(seed))
        self.device = device

    def normal(self, *shape: int) -> Tensor:
        return upload(
            torch.randn(shape, generator=self.generator, device="cpu", dtype=torch.float32), self.device
        )

    def uniform(self, *shape: int) -> Tensor:
        return upload(
            torch.rand(shape, generator=self.generator, device="cpu", dtype=torch.float32), self.device
        )

    def subset(self, total: int, count: int) -> Tensor:
        """Up to ``count`` different indices below ``total``."""
        return upload(torch.randperm(total, generator=self.generator, device="cpu")[:count], self.device)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global CPU generator for libraries that draw from it, and restore it afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(seed))
        yield
