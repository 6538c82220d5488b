"""From the options about tables to the inputs and their labels, groups and covariates."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from torchmil.annotator import Annotator
from torchmil.annotator.covariates import Covariate
from torchmil.cli.options import InputOptions, given
from torchmil.errors import InputError, listing
from torchmil.io.labels import Labels, add_slide_columns, read_columns, read_labels, read_slides
from torchmil.io.tables import header_key
from torchmil.sources import Inputs, bag_by, open_paths, skip_missing

_TABLE = ("image_column", "encoding", "sheet")
_FOLLOW_UP = ("time_column", "event_column", "censored_column")
_ANSWERS = ("label_column", *_FOLLOW_UP, "grades")


def open_labelled(
    options: InputOptions, task: str, remembered: dict[str, Any] | None = None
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


def _table_arguments(options: InputOptions) -> dict[str, Any]:
    return {name: getattr(options, name) for name in (*_TABLE, "slides", "join_on")}


def _answer_arguments(options: InputOptions, remembered: dict[str, Any]) -> dict[str, Any]:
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
        table: dict[str, Any] = {"slides": options.labels} if options.slides is None else {"sheet": None}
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
