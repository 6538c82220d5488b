"""From a command's options to its inputs, their labels, and its stages or its model."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from torchmil.annotator.covariates import Covariate
from torchmil.annotator.estimator import Annotator, load
from torchmil.annotator.model import Model
from torchmil.cli.options import CutOptions, InputOptions, given
from torchmil.core.devices import Device
from torchmil.core.errors import InputError, check_choice, listing
from torchmil.core.types import Record
from torchmil.extraction.segmentation import SEGMENTERS
from torchmil.extraction.segmentation.ncut import default_cut
from torchmil.inputs.base import Inputs
from torchmil.inputs.opening import open_paths, skip_missing
from torchmil.inputs.patients import bag_by
from torchmil.io.labels import Labels, add_slide_columns, read_columns, read_labels, read_slides
from torchmil.io.slides.tiling import Tiling, check_mpp
from torchmil.io.tables import header_key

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
) -> Record:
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


# From the options about tables to the inputs and their labels, groups and covariates.

_TABLE = ("image_column", "encoding", "sheet")
_FOLLOW_UP = ("time_column", "event_column", "censored_column")
_ANSWERS = ("label_column", *_FOLLOW_UP, "grades")


def open_labelled(
    options: InputOptions, task: str, remembered: Record | None = None
) -> tuple[Inputs, Labels]:
    """The inputs and their labels, ready to fit or to score.

    ``remembered`` is how a model's training table was read. It holds where the options say nothing.
    """
    inputs = open_paths(options.images)
    if options.labels is not None:
        arguments = _table_arguments(options) | _answer_arguments(options, remembered or {}) | {"task": task}
        return _arrange(inputs, read_labels(options.labels, **arguments), options)
    if inputs.labels is None:
        raise InputError(f"{inputs.where}: has no labels of its own; give --labels")
    _refuse(given(options, *_ANSWERS, "join_on"), "a table as --labels")
    if options.slides is None:
        _refuse(given(options, *_TABLE), "a table as --labels")
        return _arrange(inputs, inputs.labels, options)
    return _arrange(inputs, add_slide_columns(inputs.labels, _read_slides(options.slides, options)), options)


def _table_arguments(options: InputOptions) -> Record:
    return {name: getattr(options, name) for name in (*_TABLE, "slides", "join_on")}


def _answer_arguments(options: InputOptions, remembered: Record) -> Record:
    """The arguments of `read_labels` that say which columns hold the answers."""
    asked = {"columns": options.label_column} | {name: getattr(options, name) for name in _FOLLOW_UP}
    if options.grades is not None:
        asked["grades"] = [grade.strip() for grade in options.grades.split(",")]
    if options.event_column or options.censored_column:
        remembered = remembered | {"event_column": None, "censored_column": None}
    return remembered | {name: value for name, value in asked.items() if value}


def open_unlabelled(options: InputOptions) -> Inputs:
    """The inputs to annotate: each file, or with ``--slides`` and ``--bag-by`` each patient."""
    inputs = open_paths(options.images)
    _refuse(given(options, *_ANSWERS, "join_on"), "a table as --labels")
    if options.slides is None:
        _refuse(given(options, "bag_by", *_TABLE, "skip_missing"), "--slides TABLE")
        return inputs
    if options.bag_by is None:
        raise InputError("--slides needs --bag-by COLUMN, to say which files make one bag")
    return _listed(inputs, _read_slides(options.slides, options), options)[0]


def _listed(inputs: Inputs, table: Labels, options: InputOptions) -> tuple[Inputs, Labels]:
    """As `_arrange`, with a warning of the files that belong to no patient."""
    arranged, table = _arrange(inputs, table, options)
    listed = {name for position in range(len(arranged)) for name in arranged.part_names(position)}
    if unlisted := [name for name in inputs.names if name not in listed]:
        warnings.warn(
            f"{options.slides or table.path}: has no row for {len(unlisted)} of the inputs, which are "
            f"left out: {listing(unlisted)}",
            stacklevel=2,
        )
    return arranged, table


def covariate_names(annotator: Annotator, options: InputOptions) -> list[str]:
    """Those that a fitted model needs. ``--covariate`` may repeat them, or name those of a plain matrix."""
    asked = options.covariate or []
    if not annotator.covariates_ and len(asked) == annotator.learner_.n_covariates:
        annotator.covariates_ = list(map(Covariate, asked))
    names = [each.name for each in annotator.covariates_]
    if asked and set(map(header_key, asked)) != set(map(header_key, names)):
        raise InputError(
            f"the model was fitted with the covariates {listing(names) or 'none'}, and --covariate names "
            f"{listing(asked)}; leave that option out"
        )
    return names


def open_with_covariates(options: InputOptions, names: list[str]) -> tuple[Inputs, Labels | None]:
    """As `open_unlabelled`, and the table that has the covariates of these names, if there are any."""
    path = options.labels or options.slides
    if not names and options.labels is not None:
        raise InputError("here --labels gives covariates, and the model was fitted without any; leave it out")
    if not names or path is None:
        return open_unlabelled(options), None
    arguments = _table_arguments(options) | ({} if options.labels else {"slides": None})
    return _listed(open_paths(options.images), read_columns(path, names, **arguments), options)


def open_partly_labelled(
    options: InputOptions, annotator: Annotator
) -> tuple[Inputs, list[int], Labels | None]:
    """All the inputs, the positions of those that ``--labels`` gives a label, and their covariates."""
    names = covariate_names(annotator, options)
    if options.labels is None:
        if options.slides is None:
            _refuse(given(options, *_TABLE), "a table as --labels")
        inputs, covariates = open_with_covariates(options, names)
        return inputs, [], covariates
    options = replace(options, skip_missing=True)
    inputs, labels = open_labelled(options, annotator.task_, annotator.reading_of_tables)
    positions, labels, _ = inputs.pair(labels)
    known = {
        inputs.names[i] for i, row in zip(positions, labels.matrix) if not (len(row) and np.isnan(row).all())
    }
    covariates = None
    if names:
        inputs, covariates = open_with_covariates(options, names)
    elif options.bag_by:  # the patients that the labels lack are wanted too
        table: Record = {"slides": options.labels} if options.slides is None else {"sheet": None}
        table |= dict.fromkeys((*_ANSWERS, "join_on"))
        inputs = open_unlabelled(replace(options, **table))
    return inputs, [i for i, name in enumerate(inputs.names) if name in known], covariates


def _refuse(flags: list[str], needed: str) -> None:
    if flags:
        raise InputError(f"{flags[0]} needs {needed}")


def _read_slides(path: Path, options: InputOptions) -> Labels:
    return read_slides(path, **{name: getattr(options, name) for name in _TABLE})


def _arrange(inputs: Inputs, labels: Labels, options: InputOptions) -> tuple[Inputs, Labels]:
    if options.skip_missing:
        labels = skip_missing(inputs, labels)
    return (inputs, labels) if options.bag_by is None else bag_by(inputs, labels, options.bag_by)
