"""From a command's options to its inputs, its labels, and its stages or its model."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from torchmil.annotator import Annotator, load
from torchmil.annotator.model import Model
from torchmil.cli.options import CutOptions, InputOptions, given
from torchmil.errors import InputError, check_choice
from torchmil.runtime import Device
from torchmil.segmentation import SEGMENTERS
from torchmil.segmentation.ncut import default_cut
from torchmil.slides.tiling import Tiling, check_mpp
from torchmil.sources import Inputs

_TILING = (
    "mpp",
    "tile",
    "overlap",
    "stain",
    "keep_ink",
    "min_tissue",
    "tissue",
    "srgb",
    "scene",
    "plane",
    "slide_mpp",
)


def warn_of_no_effect(flags: list[str], reason: str) -> None:
    """Warn of options that do nothing here."""
    for flag in flags:
        warnings.warn(f"{flag} has no effect {reason}", stacklevel=2)


def asked_tiling(inputs: Inputs, options: InputOptions, fitted: Tiling | None = None) -> Tiling | None:
    """The tiling that the options ask for, over that of a model. ``--stain`` alone asks for none."""
    flags = given(options, *_TILING) + ["--no-srgb"] * (options.srgb is False)
    if not inputs.has_pixels:
        _refuse_for_bags(inputs, flags)
        warn_of_no_effect(given(options, "batch_size", "bits"), "on bags, which are already extracted")
    if fitted is None and options.mpp is None:
        if tiled := [each for each in flags if each != "--stain"]:
            raise InputError(f"{tiled[0]} needs --mpp, the scale to cut tiles at, such as --mpp 0.5")
        return None
    changes = {name: getattr(options, name) for name in _TILING if given(options, name)}
    if "tile" in changes:
        changes["size"] = changes.pop("tile")
    if options.srgb is not None:
        changes["srgb"] = options.srgb
    return replace(fitted or Tiling(), **changes)


def _refuse_for_bags(inputs: Inputs, flags: list[str]) -> None:
    if flags:
        raise InputError(f"{inputs.where}: already holds bags, so {flags[0]} does not apply; leave it out")


def stage_settings(
    inputs: Inputs, options: InputOptions, cut: CutOptions, seed: int, features: str | None = None
) -> dict[str, Any]:
    """The arguments that `Annotator`, `Stages` and ``compare`` share, for a new model of these inputs."""
    tiling = asked_tiling(inputs, options)
    flags = given(cut, "regions", "segmenter", "affinity", "size")
    settings = {
        "tiling": tiling,
        "features": features or "classic",
        "batch_size": options.batch_size,
        "bits": options.bits,
        "seed": seed,
    }
    if not inputs.has_pixels:
        _refuse_for_bags(inputs, flags + ["--features"] * bool(features))
        return settings
    if tiling is None:
        return settings | {
            "segmenter": _segmenter(cut, seed),
            "size": cut.size or 384,
            "stain": options.stain,
        }
    if flags:
        raise InputError(f"with --mpp, tiles are the instances, so {flags[0]} does not apply; leave it out")
    return settings


def _segmenter(cut: CutOptions, seed: int) -> Any:
    name = cut.segmenter or "ncut"
    check_choice("--segmenter", name, SEGMENTERS)
    check_choice("--affinity", cut.affinity or "features", ("colour", "features"))
    if name == "jseg" and cut.affinity:
        raise InputError("--affinity applies to ncut, and not to jseg")
    if name == "ncut" and cut.affinity != "colour":
        return default_cut(seed, cut.regions)
    return SEGMENTERS[name](seed=seed, **({"regions": cut.regions} if cut.regions else {}))


def locate_slides(inputs: Inputs, options: InputOptions) -> InputOptions:
    """Tell feature files what the options say of their slides. Returns the options that are left."""
    if options.slide_folder is None and (options.slide_mpp is None or inputs.has_pixels):
        return options
    if options.slide_mpp is not None:
        check_mpp("--slide-mpp", options.slide_mpp)
    inputs.locate(options.slide_folder, options.slide_mpp, scene=options.scene, plane=options.plane)
    return replace(options, slide_mpp=None, scene=None, plane=None)


def load_model(path: Path) -> Annotator:
    """A model file as an Annotator on the CPU, even if a learner was saved on its own."""
    model = load(path, "cpu")
    return model if isinstance(model, Annotator) else Annotator.from_model(Model.of_learner(model))


def set_up(
    model: Annotator,
    inputs: Inputs,
    options: InputOptions,
    device: Device,
    top_k: int | None = None,
    lesion: str | None = None,
    sensitivity: float | None = None,
) -> None:
    """Give a fitted model its options and its device, and tell it and the inputs of the slides."""
    tiling = asked_tiling(inputs, locate_slides(inputs, options), model.tiling)
    if options.stain and tiling is None and not model.stain:
        raise InputError("the model was fitted without --stain, so it cannot use it; leave that option out")
    model.set_params(tiling=tiling, top_k=top_k or model.top_k, batch_size=options.batch_size, progress=True)
    model.set_params(bits=options.bits if inputs.has_pixels else None)
    if sensitivity is not None:
        model.set_params(sensitivity=sensitivity)
    if lesion is not None:
        model.set_params(lesion=lesion)
        if tiling is None or not inputs.has_pixels or getattr(model.extractor_, "tiling", None):
            warn_of_no_effect(["--lesion"], "unless a model that was fitted on images goes across slides")
    model.to(device)


def placing(inputs: Inputs, options: InputOptions) -> list[str]:
    """The flags that only say where the tiles of feature files lie."""
    return [] if inputs.has_pixels else given(options, "slide_folder", "slide_mpp")
