"""Give each image of a batch its `Localizer`."""

from typing import Any

import numpy as np

from torchmil.bags.layouts import RegionMap
from torchmil.extraction import Batch, Extractor
from torchmil.inputs import Inputs
from torchmil.localization.masks import Localizer
from torchmil.localization.region_model import RegionModel
from torchmil.localization.voting import Vote


def localizer(
    inputs: Inputs,
    batch: Batch,
    index: int,
    region_scores: np.ndarray,
    earned: list[int],
    extractor: Extractor | None,
    model: RegionModel | None,
) -> Localizer | None:
    """For the bag at ``index`` of a batch, if it has regions. Nothing is computed yet."""
    if not isinstance(layout := batch.layouts[index], RegionMap):
        return None
    vote, picture = None, batch.pictures[index] if batch.pictures else None
    if batch.cells and extractor is not None and model is not None and model.has_head:
        vote = Vote(extractor.segmenter, extractor.features, model, batch.cells[index])  # type: ignore[arg-type]
    larger = picture is not None and layout.size != tuple(layout.ids.shape)
    original = _original(inputs, batch.positions[index]) if larger else None
    return Localizer(
        layout, region_scores, earned, picture, original, vote, model is not None and bool(model.glass_counts)
    )


def _original(inputs: Inputs, position: int) -> Any:
    """A file, or an image that the caller holds anyway. A Dataset might give another picture next time."""
    if inputs.files:
        return inputs.files[position]
    items = getattr(inputs, "items", None)
    return (
        items[position]
        if isinstance(items, list | tuple) and not isinstance(items[position], tuple)
        else None
    )
