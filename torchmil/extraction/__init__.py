"""Images to bags: the pipeline, its files, and streaming images through it."""

from torchmil.extraction.pipeline import Extractor
from torchmil.extraction.streaming import Batch
from torchmil.extraction.tiles import TileExtractor

__all__ = ["Batch", "Extractor", "TileExtractor"]
