"""Choose the extractor for a new fit."""

from typing import Any

from torchmil.errors import InputError
from torchmil.extraction import Extractor, TileExtractor
from torchmil.extraction.files import differences
from torchmil.inputs import Inputs
from torchmil.runtime import resolve_device
from torchmil.segmentation.ncut import default_cut


def new_extractor(annotator: Any, inputs: Inputs) -> Extractor | None:
    """From the Annotator's settings, or from the folder that the bags are in. None for plain bags."""
    extractor: Extractor
    if inputs.has_pixels and annotator.tiling is not None:
        if annotator.segmenter is not None:
            raise InputError("with a tiling, the tiles are the instances, so a segmenter does not apply")
        extractor = TileExtractor(annotator.tiling, annotator.features)
        extractor.expect(annotator.tiling, annotator.progress)
    elif inputs.has_pixels:
        segmenter = default_cut(annotator.seed) if annotator.segmenter is None else annotator.segmenter
        extractor = Extractor(segmenter, annotator.features, annotator.size)
    elif (stored := inputs.stored_extractor()) is not None:
        extractor, features = (
            stored,
            stored.features if annotator.features == "classic" else annotator.features,
        )
        asked = (
            TileExtractor(annotator.tiling or stored.tiling, features)
            if isinstance(stored, TileExtractor)
            else Extractor(annotator.segmenter or stored.segmenter, features, stored.size)
        )
        if differences(asked, stored):
            raise InputError(f"{inputs.where}: extracted with another segmenter or other features")
    else:
        return None
    return extractor.place(resolve_device(annotator.device), annotator.batch_size)
