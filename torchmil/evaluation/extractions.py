"""The fewest extractions that serve all the features of a comparison."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from torchmil.errors import MissingExtraError
from torchmil.extraction import Stages
from torchmil.features.region_features import SOURCES, RegionFeatures, expand
from torchmil.sources import Inputs

_FEATURES = ("classic",)

Specs = dict[str, list[str] | None]  # the feature sources of each spec, or None for all


def plan_extractions(
    inputs: Inputs, features: Sequence[str] | None, stages: Stages, positions: Sequence[int]
) -> list[tuple[Any, Specs]]:
    """The extractors that the specs need, each with the specs that it serves. Bags need none."""
    if not inputs.has_pixels:
        for spec in features or ():
            with suppress(MissingExtraError):  # the bags can be compared without their backbone's library
                _warn_of_another_cut(inputs, spec)
        return [(None, {spec: expand(spec) for spec in features or ()} or {"all": None})]
    features = features or _FEATURES
    parts = {part: RegionFeatures(part) for part in {part for spec in features for part in expand(spec)}}
    # A cut on features reads the first network's map, so it differs between specs.
    reads_features = stages.segmenter is None or getattr(stages.segmenter, "reads_features", False)
    by_cut: dict[str | None, list[str]] = {}
    for spec in dict.fromkeys(features):
        network = _first_network(expand(spec)) if reads_features and stages.tiling is None else None
        by_cut.setdefault(network, []).append(spec)
    extractions = []
    for specs in by_cut.values():
        wanted = dict.fromkeys(part for spec in specs for part in expand(spec))
        own = stages._replace(features=[parts[part].sources[0] for part in wanted])
        extractor = inputs.new_extractor(own, positions)
        name_of = dict(zip(wanted, extractor.feature_names))
        extractions.append((extractor, {spec: [name_of[part] for part in expand(spec)] for spec in specs}))
    return extractions  # type: ignore[return-value]


def _first_network(sources: Sequence[str]) -> str | None:
    return next((name for name in sources if name not in SOURCES), None)


def _warn_of_another_cut(inputs: Inputs, spec: str) -> None:
    stored = inputs.extractor
    network = _first_network(stored.feature_names) if stored is not None and stored.shares_networks else None
    if network not in (None, _first_network(expand(spec))):
        warnings.warn(
            f"{inputs.where}: was cut on the map of {network}, so the rows of {spec!r} are not what "
            "fit gives on the images; to compare those, give the images themselves",
            stacklevel=4,
        )
