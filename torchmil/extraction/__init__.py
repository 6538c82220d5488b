"""Images and slides to bags: the extractors, their files, and streaming through them."""

from torchmil.extraction.batches import Batch, Part, View
from torchmil.extraction.pipeline import Extractor
from torchmil.extraction.stages import Stages
from torchmil.extraction.tiles import TileExtractor

__all__ = ["Batch", "Extractor", "Part", "Stages", "TileExtractor", "View"]
