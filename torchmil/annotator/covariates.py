"""Clinical columns as the numbers that a learner takes."""

import math
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeGuard

import numpy as np
from numpy.typing import ArrayLike

from torchmil.core.errors import InputError, listing
from torchmil.inputs.base import Inputs, Labelled
from torchmil.io.files import PathLike
from torchmil.io.folders import match_names
from torchmil.io.labels import Labels, read_columns, term_key
from torchmil.io.labels.cells import in_order, is_missing, is_number, missing_cells, read_numbers
from torchmil.io.tables import header_key
from torchmil.learners.common.calibration import as_covariates

CovariatesLike = Labels | PathLike | Sequence[str] | Mapping[str, ArrayLike] | ArrayLike
"""A table, the headers of some of its columns, a dict of columns, or a matrix."""

_MOST_CATEGORIES = 100


class Covariate(NamedTuple):
    """One column of a table.

    Attributes:
        categories: its values, or None if it holds numbers. Each becomes a column of 0 and 1.
        ordered: whether the categories are in an evident order, as stages are. Their rank is a column too.
    """

    name: str
    categories: list[str] | None = None
    ordered: bool = False

    @classmethod
    def of(cls, name: str, cells: list[str], where: object) -> "Covariate":
        """What the training cells show it to be."""
        missing = missing_cells(cells)
        filled = [cell for cell in cells if cell not in missing]
        if not filled:
            raise InputError(f"{where}: the covariate {name!r} is unknown in every row; leave it out")
        values = list({term_key(cell): cell for cell in sorted(filled)}.values())
        ordered = in_order(values)
        mostly_numbers = 2 * sum(map(is_number, filled)) > len(filled)
        if all(map(is_number, values)) or (mostly_numbers and ordered is None):
            return cls(name)
        if len(values) > min(_MOST_CATEGORIES, max(10, len(filled) // 2)):
            raise InputError(
                f"{where}: the covariate {name!r} has {len(values)} different values, such as "
                f"{listing(values, 3)}, which are too many categories; merge some, or leave it out"
            )
        return cls(name, ordered or values, ordered is not None and len(values) > 2)

    def encode(self, cells: list[str], where: object) -> np.ndarray:
        """``(len(cells), columns)``, with NaN for unknown."""
        if self.categories is None:
            return np.array(read_numbers(cells, f"{where}: the covariate {self.name!r}", self.name))[:, None]
        position = {term_key(category): i for i, category in enumerate(self.categories)}
        ranks = np.array([position.get(term_key(cell), math.nan) for cell in cells])[:, None]
        if new := sorted({cell for cell in cells if term_key(cell) not in position and not is_missing(cell)}):
            warnings.warn(
                f"{where}: the covariate {self.name!r} has {listing(new)}, which training never saw, so it "
                f"counts as unknown; the model knows {listing(self.categories, 12)}",
                stacklevel=2,
            )
        marks = np.where(np.isnan(ranks), np.nan, ranks == np.arange(len(self.categories)))
        return np.hstack([ranks, marks]) if self.ordered else marks


def with_covariates(labels: Labels, given: CovariatesLike | None) -> tuple[Labels, list[Covariate]]:
    """The labels with what ``fit`` was given as their ``covariates``, and its columns if they have names."""
    if given is None:
        return labels, []
    if _are_names(given):
        names = [given] if isinstance(given, str) else list(dict.fromkeys(given))
        table = labels
    elif _has_columns(given):
        table = _as_table(given, len(labels))
        names = list(table.columns)
    else:
        return replace(labels, covariates=as_covariates(given, len(labels))), []
    where = table.path or "the covariates"
    if leaking := [name for name in names if header_key(name) in map(header_key, labels.label_columns)]:
        raise InputError(f"{where}: {leaking[0]!r} is what is to be learned, so it is no covariate")
    covariates = [Covariate.of(name, table.column(name, blanks=True), where) for name in names]
    return replace(labels, covariates=_encoded(covariates, table) if names else None), covariates


def prediction_covariates(
    given: CovariatesLike | None, covariates: Sequence[Covariate], width: int, inputs: Inputs
) -> np.ndarray | None:
    """``(len(inputs), width)`` for a model that was fitted with these covariates, or None if it has none.

    Where ``given`` is a table, its rows go to the inputs by name.
    """
    names = [each.name for each in covariates]
    if given is None and names:
        raise InputError(
            f"this model needs the covariates {listing(names)}; give a table that has those columns, with "
            "`covariates`. A blank cell is unknown"
        )
    if isinstance(given, str | os.PathLike) and names:
        given = read_columns(Path(given), names)
    if not names or not (isinstance(given, Labels) or _has_columns(given)):
        matrix = as_covariates(given, len(inputs), width)
        return matrix if width else None
    table = given if isinstance(given, Labels) else _as_table(given, len(inputs))
    if inputs.named and table.named:
        advice = "give each input a row there, with blanks for what is unknown"
        table = table.select(match_names(inputs.names, table.images, table.path, inputs.where, advice))
    elif len(table) != len(inputs):
        raise InputError(f"got {len(inputs)} inputs but covariates for {len(table)}")
    return _encoded(covariates, table)


def labels_with_covariates(
    labels: Labels, given: CovariatesLike | None, covariates: Sequence[Covariate], width: int
) -> Labels:
    """As `with_covariates`, for a fitted model. Named covariates are by default the labels' own columns."""
    if covariates and (given is None or _has_columns(given)):
        table = labels if given is None else _as_table(given, len(labels))
        return replace(labels, covariates=_encoded(covariates, table))
    matrix = as_covariates(given, len(labels), width)
    return replace(labels, covariates=matrix if width else None)


def by_position(labelled: Labelled, count: int) -> np.ndarray | None:
    """The labels' covariates as a row for each of ``count`` inputs, of which some may have no label."""
    if (known := labelled.labels.covariates) is None:
        return None
    matrix = np.full((count, known.shape[1]), np.nan)
    matrix[labelled.positions] = known
    return matrix


def _encoded(covariates: Sequence[Covariate], table: Labels) -> np.ndarray:
    """A row for each of the table's."""
    where = table.path or "the covariates"
    present = set(map(header_key, table.columns))
    if missing := [each.name for each in covariates if header_key(each.name) not in present]:
        raise InputError(
            f"{where}: lacks the covariate {listing(missing)}, which the model needs; add that column, with "
            "a blank where the value is unknown, and with one value for all of a patient's files"
        )
    return np.hstack([each.encode(table.column(each.name, blanks=True), where) for each in covariates])


def _are_names(given: object) -> TypeGuard[str | Sequence[str]]:
    return isinstance(given, str | list | tuple) and all(isinstance(name, str) for name in given)


def _has_columns(given: object) -> bool:
    """Whether it is a dict of columns, or a pandas frame."""
    return isinstance(given, Mapping) or hasattr(given, "iterrows")


def _cells(columns: Any) -> dict[str, list[str]]:
    return {
        str(name): ["" if value is None else str(value).strip() for value in columns[name]]
        for name in columns
    }


def _as_table(columns: Any, count: int) -> Labels:
    cells = _cells(columns)
    if wrong := [name for name, values in cells.items() if len(values) != count]:
        raise InputError(f"the covariate {listing(wrong)} needs one value for each of the {count} inputs")
    return Labels(list(map(str, range(count))), [], np.zeros((count, 0)), cells)
