"""Which terms each image has."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from torchmil.errors import InputError, listing
from torchmil.io.atomic import PathLike
from torchmil.io.folders import IMAGE_SUFFIXES, find_files, match_names
from torchmil.io.labels.marks import term_key
from torchmil.io.labels.patients import id_columns, patient_groups
from torchmil.io.tables import header_key


@dataclass(eq=False, repr=False)
class Labels:
    """Images and their terms.

    Attributes:
        images: the names, as the table gives them and in its order.
        terms: the terms, sorted.
        matrix: ``(images, terms)`` float32: 1 present, 0 absent, NaN unknown.
        columns: the table's other columns, such as a patient's id, with one text per image.
        path: the file that they were read from, for messages.
        unmentioned: what holds for any other term: 0, or NaN for a table with explicit negatives.
        label_columns: the headers of the columns that the terms were read from.
        task: "regression", "ordinal" or "survival" for an outcome, and otherwise None. The ``matrix`` then
            holds the numbers, the positions among the ``grades``, or the times and the events.
        grades: those of an ordinal outcome, lowest first.
        read_with: the arguments of `read_labels` that named the labels' columns. A model remembers them.
        covariates: ``(images, C)`` numbers, once a fit has been given some.
    """

    images: list[str]
    terms: list[str]
    matrix: np.ndarray
    columns: dict[str, list[str]] = field(default_factory=dict)
    path: Path | None = None
    unmentioned: float = 0.0
    label_columns: list[str] = field(default_factory=list)
    task: str | None = None
    grades: list[Any] = field(default_factory=list)
    read_with: dict[str, Any] = field(default_factory=dict)
    covariates: np.ndarray | None = None

    def __post_init__(self) -> None:
        self.matrix = np.asarray(self.matrix, dtype=np.float32)
        if self.matrix.shape != (len(self.images), len(self.terms)):
            raise InputError(
                f"a matrix of shape {self.matrix.shape} does not fit "
                f"{len(self.images)} images and {len(self.terms)} terms"
            )

    @classmethod
    def from_terms(
        cls, terms: Iterable[Iterable[str] | str], images: Sequence[str] | None = None
    ) -> "Labels":
        """From one list of terms per image. A lone string is split at semicolons, as in a table.

        >>> Labels.from_terms([["sky", "cow"], "sky", []]).matrix.tolist()
        [[1.0, 1.0], [0.0, 1.0], [0.0, 0.0]]
        """
        rows = [_as_list(row) for row in terms]
        for i, row in enumerate(rows):
            if not all(isinstance(term, str) for term in row):
                raise InputError(
                    f"the terms of image {i} must be text, got {row!r:.60}; "
                    "for a 0/1 matrix, pass Labels(images, terms, matrix), and for an outcome name the task"
                )
        names = sorted({str(term) for row in rows for term in row})
        column = {term: i for i, term in enumerate(names)}
        matrix = np.zeros((len(rows), len(names)), dtype=np.float32)
        for i, row in enumerate(rows):
            matrix[i, [column[term] for term in row]] = 1
        return cls([str(i) for i in range(len(rows))] if images is None else list(images), names, matrix)

    def __repr__(self) -> str:
        kind = self.task or f"{len(self.terms)} terms"
        return f"Labels({len(self)} images, {kind}: {listing(self.terms, 4)})"

    def __len__(self) -> int:
        return len(self.images)

    @property
    def named(self) -> bool:
        """False where the images' names are only their positions."""
        return self.path is not None or self.images != [str(i) for i in range(len(self))]

    def select(self, rows: Sequence[int] | np.ndarray) -> "Labels":
        """The labels of some of the images."""
        columns = {name: [values[i] for i in rows] for name, values in self.columns.items()}
        images = [self.images[i] for i in rows]
        covariates = None if self.covariates is None else self.covariates[list(rows)]
        matrix = self.matrix[list(rows)]
        return replace(self, images=images, matrix=matrix, columns=columns, covariates=covariates)

    def column(self, name: str, *, blanks: bool = False) -> list[str]:
        """One of the other columns, by its header in any letter case. It may have ``blanks`` only if told."""
        for header, values in self.columns.items():
            if header_key(header) == header_key(name):
                blank = [image for image, value in zip(self.images, values) if not value]
                if blank and not blanks:
                    raise InputError(
                        f"{self.path or 'the labels'}: the column {header!r} is blank for {listing(blank)}"
                    )
                return values
        others = listing(self.columns) or "none"
        raise InputError(f"{self.path or 'the labels'}: no column {name!r}; those beside the terms: {others}")

    def patient_columns(self) -> list[str]:
        """The other columns that are named like a patient's id, and in which a value repeats."""
        filled = {name: list(filter(None, values)) for name, values in self.columns.items()}
        return [name for name in id_columns(filled) if len(set(filled[name])) < len(filled[name])]

    def groups(self, given: Any = None) -> np.ndarray | None:
        """A name per image for what no fold may split: its patient, and its group among the ``given``."""
        return patient_groups(self.columns, given, len(self), self.path or "the labels")

    def paths_in(self, folder: PathLike) -> list[Path]:
        """Each image's file in a folder, in this table's order. Names match as they do in ``fit``."""
        names = find_files(folder, IMAGE_SUFFIXES)
        return [
            Path(folder, names[i]) for i in match_names(self.images, names, folder, self.path or "the labels")
        ]

    def matrix_for(self, terms: Sequence[str]) -> np.ndarray:
        """The columns of ``terms``, matched in any letter case. Others are filled with ``unmentioned``."""
        place = {term_key(term): i for i, term in enumerate(self.terms)} | {
            t: i for i, t in enumerate(self.terms)
        }
        padded = np.pad(self.matrix, ((0, 0), (0, 1)), constant_values=self.unmentioned)
        if self.terms:  # an image whose label is unknown is no negative for any term
            padded[np.isnan(self.matrix).all(1), -1] = np.nan
        return padded[:, [place.get(term, place.get(term_key(term), -1)) for term in terms]]


def _as_list(row: object) -> list[Any]:
    if isinstance(row, str):
        return [term for term in map(str.strip, row.split(";")) if term]
    return list(row) if isinstance(row, Iterable) else [row]
