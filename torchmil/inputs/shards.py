"""Bags that were extracted earlier."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from torchmil.errors import InputError, OnError, reraise
from torchmil.extraction import Batch, Extractor
from torchmil.extraction.files import differences, fingerprint, read_extractor
from torchmil.inputs.base import Inputs
from torchmil.io.bags.shards import EXTRACTOR_FILE, ShardFolder


class Shards(Inputs):
    """A folder that ``torchmil extract`` wrote."""

    has_regions = True

    def __init__(self, folder: Path) -> None:
        self.folder, self.where = ShardFolder(folder), folder
        self.names = self.folder.names + self.folder.unreadable
        self._checked: Extractor | None = None

    def stored_extractor(self) -> Extractor:
        return read_extractor(self.folder.folder / EXTRACTOR_FILE).extractor

    def _made_by(self, extractor: Extractor) -> bool:
        # Another release may describe the same extractor in other words, and so with another fingerprint.
        return fingerprint(extractor) == self.folder.fingerprint or not differences(
            extractor, self.stored_extractor()
        )

    def batches(
        self, extractor: Extractor | None, positions: Sequence[int], on_error: OnError | None
    ) -> Iterator[Batch]:
        if extractor is not None and extractor is not self._checked and not self._made_by(extractor):
            raise InputError(
                f"{self.where}: extracted with another segmenter, features or size than the model's. "
                "An older model was cut on colour, and needs bags from extract --affinity colour"
            )
        self._checked, start, wanted = extractor, 0, np.array(positions, dtype=np.int64)
        for file, names in self.folder.shards.items():
            mine = wanted[(wanted >= start) & (wanted < start + len(names))]
            if len(mine):
                bags, layouts = self.folder.read(file)
                yield Batch(mine.tolist(), bags[mine - start], [layouts[i] for i in mine - start])
            start += len(names)
        for position in wanted[wanted >= start].tolist():
            error = InputError(f"{self.where}: {self.names[position]!r} could not be read for extraction")
            (on_error or reraise)(position, error)
