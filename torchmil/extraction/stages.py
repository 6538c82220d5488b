"""Build the extractor that a user's settings ask for."""

from dataclasses import replace
from typing import Any, NamedTuple

from torchmil.errors import InputError, check_count
from torchmil.extraction.pipeline import Extractor
from torchmil.extraction.tiles import TileExtractor
from torchmil.runtime import Device, resolve_device
from torchmil.segmentation.ncut import default_cut
from torchmil.slides.tiling import Tiling


class Stages(NamedTuple):
    """The settings of `Annotator` that decide how an image or a slide becomes a bag."""

    segmenter: Any = None
    features: Any = "classic"
    size: int = 384
    tiling: Tiling | None = None
    seed: int = 0
    device: Device = "cpu"
    batch_size: int | None = None
    stain: bool = False
    bits: int | None = None

    def build(self) -> Extractor:
        """An extractor of regions, or with a tiling one of tiles, on its device."""
        check_count("bits", self.bits, optional=True)
        if self.tiling is None:
            segmenter = default_cut(self.seed) if self.segmenter is None else self.segmenter
            extractor = Extractor(segmenter, self.features, self.size, self.stain)
        elif self.segmenter is None:
            tiling = replace(self.tiling, stain=True) if self.stain else self.tiling
            extractor = TileExtractor(tiling, self.features)
        else:
            raise InputError("with a tiling, the tiles are the instances, so a segmenter does not apply")
        return extractor.place(resolve_device(self.device), self.batch_size)
