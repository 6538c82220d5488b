"""An extractor as settings and weights: building it, saving it, restoring it, and saying what it is."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from torchmil.core.devices import Device, resolve_device
from torchmil.core.errors import InputError, check_count
from torchmil.core.origin import Origin
from torchmil.core.registry import Description, missing_stage
from torchmil.extraction.extractor import Cut, Extractor
from torchmil.extraction.features.backbones import Backbone
from torchmil.extraction.features.region_features import SOURCES, Features, RegionFeatures
from torchmil.extraction.segmentation import SEGMENTERS
from torchmil.extraction.segmentation.base import Segmenter
from torchmil.extraction.segmentation.ncut import default_cut
from torchmil.extraction.tiles import TileExtractor
from torchmil.io.images.pixels import PixelScale
from torchmil.io.model_files import checksum, read_file, to_json, write_file
from torchmil.io.slides.tiling import Tiling
from torchmil.nn.plain import PlainSequential

# Build the extractor that a user's settings ask for.


class Stages(NamedTuple):
    """The settings of `Annotator` that decide how an image or a slide becomes a bag."""

    segmenter: Cut | None = None
    features: Features = "classic"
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


# Saving, restoring and comparing an extractor.

_LIBRARYS_OWN = {"name", "architecture", "arguments"}  # settings whose wording varies between versions
_NOT_IN_FINGERPRINT = ("scale", "cut_revision", "adapts_shapes")


class StoredExtractor(NamedTuple):
    """An extractor from a folder of shards, and the fingerprint that those shards carry.

    The fingerprint is that of the file as it was written, so no later setting can change it.
    """

    extractor: Extractor
    fingerprint: str


def describe(extractor: Extractor) -> Description:
    """Every setting, resolved: no preset's name and no implied default."""
    features: Any = {"own": type(extractor.features).__name__}
    if type(extractor.features) is RegionFeatures:
        features = [_describe_source(source) for source in extractor.features.sources]
    scale = {} if extractor.scale == PixelScale() else {"scale": extractor.scale._asdict()}
    if extractor.tiling is not None:
        return {"tiling": extractor.tiling.settings(), "features": features, **scale}
    return {
        "segmenter": SEGMENTERS.describe(extractor.segmenter),
        "features": features,
        "size": extractor.size,
        "cut_revision": extractor.cut_revision,
        "adapts_shapes": extractor.adapts_shapes,
        **scale,
    } | ({"stain": True} if extractor.stain else {})


def _describe_source(source: str | nn.Module) -> Any:
    if isinstance(source, str):
        return source
    if type(source) is PlainSequential:
        return {"layers": source.describe()}
    return {"backbone": source.settings} if type(source) is Backbone else {"own": type(source).__name__}


def fingerprint(extractor: Extractor) -> str:
    """Equal for two extractors exactly when their settings and their weights are."""
    return _fingerprint(describe(extractor), extractor.state_dict())


def _fingerprint(description: Description, state: dict[str, Tensor]) -> str:
    """Bags may be mixed across revisions and shapes. Of the scale, only a depth below 16 changes a bag."""
    settings = {name: value for name, value in description.items() if name not in _NOT_IN_FINGERPRINT}
    bits = description.get("scale", {}).get("bits")
    return checksum(settings if bits in (None, 16) else settings | {"bits": bits}, state)


def origin_of(extractor: Extractor) -> Origin:
    """All that decides what bags it makes."""
    description = describe(extractor)
    weights = {name: value for name, value in extractor.state_dict().items() if name != "stain_reference"}
    backbones = [module.settings for module in extractor.modules() if isinstance(module, Backbone)]
    feeding = [{key: each[key] for key in each.keys() - _LIBRARYS_OWN} for each in backbones]
    origin = {
        "encoder": "+".join(extractor.feature_names),
        "weights": checksum({"feeding": feeding}, weights)[:16],
        "fingerprint": fingerprint(extractor),
    } | ({"bits": extractor.scale.bits} if extractor.scale.bits else {})
    if extractor.tiling is not None:
        return origin | {"instances": "tiles", "srgb": False} | description["tiling"]
    return origin | {
        "instances": "regions",
        "segmenter": to_json(description["segmenter"]),
        "working_size": extractor.size,
        "stain": extractor.stain,
    }


def write_extractor(path: Path, extractor: Extractor) -> None:
    write_file(path, "extractor", {"extractor": describe(extractor)}, extractor.state_dict())


def write_scale(path: Path, scale: PixelScale) -> None:
    """Change a stored extractor's scale, and leave the rest in the words that it was written in."""
    record, state = read_file(path, "extractor")
    write_file(path, "extractor", {"extractor": record["extractor"] | {"scale": scale._asdict()}}, state)


def read_extractor(path: Path) -> StoredExtractor:
    record, state = read_file(path, "extractor")
    return StoredExtractor(restore(record["extractor"], state), _fingerprint(record["extractor"], state))


def restore(
    description: Description,
    state: dict[str, Tensor],
    segmenter: Cut | None = None,
    features: Features | None = None,
) -> Extractor:
    """The extractor that `describe` described. ``segmenter`` and ``features`` stand in for a user's own."""
    features = _restore_features(description["features"], features)
    if "tiling" in description:
        stages = Stages(features=features, tiling=Tiling(**description["tiling"]))
    else:
        if "own" not in description["segmenter"] or segmenter is None:
            segmenter = SEGMENTERS.build(description["segmenter"])
        stages = Stages(segmenter, features, description["size"], stain=description.get("stain", False))
    extractor = stages.build()
    extractor.load_state_dict(state)
    go_on_as(extractor, description)
    scale = PixelScale(**description.get("scale", {}))
    extractor.scale = scale._replace(mpp=scale.mpp and (scale.mpp[0], scale.mpp[1]))
    return extractor


def go_on_as(extractor: Extractor, description: Description) -> None:
    """Give an extractor those settings of a stored one that no user chooses, and its fingerprint lacks."""
    if extractor.tiling is None:
        extractor.adapts_shapes = description["adapts_shapes"]
    if isinstance(extractor.segmenter, Segmenter):
        extractor.segmenter.revision = description["cut_revision"]


def _restore_features(saved: Any, given: Any) -> Any:
    if isinstance(saved, dict):
        return missing_stage(saved) if given is None else given
    if isinstance(given, RegionFeatures):
        given = given.sources
    candidates = given if isinstance(given, list | tuple) else [given]
    own = [
        module
        for module in candidates
        if isinstance(module, nn.Module) and type(module) not in (Backbone, PlainSequential)
    ]
    sources: list[str | nn.Module] = []
    for source in saved:
        if isinstance(source, str):
            if source not in SOURCES:
                raise InputError(
                    f"names a feature source, {source!r}, that this version of torchmil does not have"
                )
            sources.append(source)
        elif "backbone" in source:
            sources.append(Backbone.rebuild(source["backbone"]))
        elif "layers" in source:
            sources.append(PlainSequential.build(source["layers"]))
        else:
            sources.append(own.pop(0) if own else missing_stage(source))
    return sources
