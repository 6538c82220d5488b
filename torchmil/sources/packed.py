"""Bags that are already open."""

from collections.abc import Iterator, Sequence

from torchmil.bags import Bags, bag_spans
from torchmil.bags.disk import DiskBags
from torchmil.bags.layouts import tiles_of
from torchmil.errors import OnError
from torchmil.extraction import Batch, View
from torchmil.io.bags.on_disk import Gathered
from torchmil.sources.base import Inputs

_INSTANCES_PER_BATCH = 16384


class PackedBags(Inputs):
    """`Bags` or the result of ``open_bags`` from the caller, or the bags of a file that holds them all."""

    def __init__(self, bags: Bags | DiskBags, where: object = "the bags") -> None:
        self.bags = bags
        self.where = where
        self.named = bags.names is not None
        self.names = bags.names or [str(i) for i in range(len(bags))]

    def has_places(self) -> bool:
        return len(self) > 0 and self.bags.read_bags(slice(0, 1)).coords is not None

    def read(self, positions: Sequence[int], on_error: OnError) -> Iterator[Batch]:
        for span in bag_spans(self.bags.host_sizes[list(positions)], _INSTANCES_PER_BATCH):
            bags = self._take(positions[span]).read_bags(slice(None))
            yield Batch(list(positions[span]), bags, list(map(View, tiles_of(bags))))

    def gather(self, positions: Sequence[int], on_error: OnError) -> Gathered:
        return Gathered(list(positions), self._take(positions))

    def _take(self, positions: Sequence[int]) -> Bags | DiskBags:
        if len(positions) and list(positions) == list(range(positions[0], positions[-1] + 1)):
            return self.bags[positions[0] : positions[-1] + 1]  # a slice copies nothing
        return self.bags[list(positions)]
