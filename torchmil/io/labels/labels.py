"""Which terms each image has, and which patient it belongs to."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from torchmil.core.devices import to_numpy
from torchmil.core.errors import InputError, listing
from torchmil.core.folds import encode_groups, held_out_share
from torchmil.core.types import Grade, Record
from torchmil.io.files import PathLike
from torchmil.io.folders import IMAGE_SUFFIXES, find_files, match_names
from torchmil.io.labels.cells import is_missing, only_marks, term_key
from torchmil.io.labels.headers import is_patient_header
from torchmil.io.tables import header_key

# The patient is the unit of every fold and interval, wherever a table names one.

_ALSO_CATEGORIES = r"(case|subject|person|individual|animal|mouse|specimen)s?"
_MOST_CATEGORIES = 4


_HOSPITALS = ("site", "hospital", "centre", "center", "institution", "tissue source site")


def id_key(name: str) -> str | None:
    """What the spellings of one id have in common, or None if it stands for a missing id.

    >>> [id_key(name) for name in ("P3 ", "007", "7.0", "[Not Available]")]
    ['p3', '7', '7', None]
    """
    if is_missing(name):
        return None
    key = term_key(name)
    return (key.lstrip("0") or "0") if key.isdigit() else key


def id_columns(columns: Mapping[str, list[str]]) -> list[str]:
    """The headers of the columns that hold patients' ids. Cases and specimens are parts of a patient.

    >>> id_columns({"specimen": ["s1", "s2"], "animal": ["cat", "dog"], "Patient": ["a", "b"]})
    ['Patient', 'specimen']
    """
    headers = [header for header in columns if _holds_ids(header, columns[header])]
    return sorted(headers, key=lambda each: ("specimen" in header_key(each), "case" in header_key(each)))


def _holds_ids(header: str, cells: list[str]) -> bool:
    """A column called "case" may instead say yes or no, and one called "animal" cat or dog."""
    values = [cell for cell in set(cells) if not is_missing(cell)]
    if not is_patient_header(header) or not values:
        return False
    if not re.fullmatch(_ALSO_CATEGORIES, header_key(header)):
        return True
    is_numbered = any(re.search(r"\d", value) for value in values)
    return not only_marks(values) and (is_numbered or len(values) > _MOST_CATEGORIES)


def shared_patients(first: Mapping[str, list[str]], second: Mapping[str, list[str]]) -> list[str]:
    """The patients that the columns of two tables both name."""
    ours, theirs = (next((each[header] for header in id_columns(each)), []) for each in (first, second))
    known = set(map(id_key, ours)) - {None}
    return sorted({name for name in theirs if id_key(name) in known})


def check_ids(names: list[str], table: object) -> None:
    """Refuse ids that would put several patients into one bag, or one patient into several."""
    spellings = defaultdict(list)
    for name in dict.fromkeys(names):
        spellings[id_key(name)].append(name)
    if gaps := spellings.pop(None, None):
        raise InputError(
            f"{table}: {sum(map(names.count, gaps))} files have no id but {listing(gaps)}, so `bag_by` would "
            "make them one patient; give each its id, or remove those rows"
        )
    if varied := next((each for each in spellings.values() if len(each) > 1), None):
        raise InputError(
            f"{table}: the ids {listing(varied)} differ only in letter case or leading zeros; write them "
            "alike if they are one patient, and otherwise make them differ"
        )


def patient_groups(columns: Mapping[str, list[str]], given: Any, count: int, table: object) -> Any:
    """A group's name for each of ``count`` rows, so that no group of ``given`` and no patient is split.

    Without ``given`` it is None, unless the table has several patients and one of them has several rows.

    >>> patient_groups({"patient": ["a", "A", "b", "c"]}, ["x", "y", "y", "z"], 4, "a.csv").tolist()
    ['x', 'x', 'x', 'z']
    """
    header = next(iter(id_columns(columns)), None)
    patients = [] if header is None else list(map(id_key, columns[header]))
    known = [key for key in patients if key is not None]
    repeats = 1 < len(set(known)) < len(known)
    if given is not None:
        groups = _in_one_spelling(_as_names(given, count), table)
        return _joined(groups, patients, f"{table}: the column {header!r}") if repeats else groups
    if header is None or not repeats:
        return None
    if len(known) < count / 2:
        raise InputError(
            f"{table}: {header!r} is unknown in {count - len(known)} of {count} rows, so patients cannot be "
            "kept together; fill it in, or name another column with `groups`"
        )
    return _in_one_spelling(columns[header], table)


def _as_names(groups: ArrayLike | None, count: int) -> list[str]:
    values = to_numpy(groups)
    if values.shape != (count,):
        raise InputError(f"groups must have one entry for each of the {count} bags, got shape {values.shape}")
    return values.astype(str).tolist()


def _in_one_spelling(names: list[str], table: object) -> np.ndarray:
    """Rows without an id may all be one patient's, so they are one group."""
    keys = list(map(id_key, names))
    if gaps := dict.fromkeys(filter(is_missing, names)):
        warnings.warn(
            f"{table}: {keys.count(None)} rows have no id but {listing(gaps)}, so they are kept together as "
            "one group; give each its id",
            stacklevel=2,
        )
    first = dict(zip(reversed(keys), reversed(names)))
    return np.array([first[key] for key in keys])


def _joined(groups: np.ndarray, patients: list[str | None], column: str) -> np.ndarray:
    """Groups that share a patient become one, which has the name of the first."""
    from scipy.cluster.hierarchy import DisjointSet

    names = groups.tolist()
    sets = DisjointSet(names)
    home: dict[str, str] = {}
    for name, patient in zip(names, patients):
        if patient is not None:
            sets.merge(home.setdefault(patient, name), name)
    if sets.n_subsets == 1 < len(set(names)):
        raise InputError(
            f"{column} has the same ids in all the groups, so none can be held out; if each group numbers "
            "its own patients, make their ids differ, and otherwise leave out `groups`"
        )
    first = {sets[name]: name for name in reversed(names)}
    return np.array([first[sets[name]] for name in names])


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
    grades: list[Grade] = field(default_factory=list)
    read_with: Record = field(default_factory=dict)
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
                    "give a matrix of 0 and 1 as an array, and for an outcome name the task"
                )
        names = sorted({str(term) for row in rows for term in row})
        column = {term: i for i, term in enumerate(names)}
        matrix = np.zeros((len(rows), len(names)), dtype=np.float32)
        for i, row in enumerate(rows):
            matrix[i, [column[term] for term in row]] = 1
        return cls([str(i) for i in range(len(rows))] if images is None else list(images), names, matrix)

    @classmethod
    def from_matrix(cls, matrix: object) -> "Labels":
        """From ``(images, terms)`` of 1, 0 and NaN. The terms are a data frame's headers, or else numbers."""
        values = to_numpy(matrix).astype(np.float32)
        names = getattr(matrix, "columns", range(values.shape[1]))
        return cls(list(map(str, range(len(values)))), list(map(str, names)), values)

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

    def hospital_column(self) -> str | None:
        """The first other column that is named like a hospital's, and that names several."""
        named = (name for name in self.columns if header_key(name) in map(header_key, _HOSPITALS))
        return next((name for name in named if len(set(self.columns[name])) > 1), None)

    def groups(self, given: Any = None) -> np.ndarray | None:
        """A name per image for what no fold may split: its patient, and its group among the ``given``."""
        return patient_groups(self.columns, given, len(self), self.path or "the labels")

    def hold_out(
        self, share: float, groups: ArrayLike | None = None, seed: int = 0
    ) -> tuple["Labels", "Labels"]:
        """The labels to train on, and about that share of them to hold out. No patient or group is split."""
        is_held = held_out_share(self.matrix, encode_groups(self.groups(groups), len(self)), share, seed)
        return self.select(np.flatnonzero(~is_held)), self.select(np.flatnonzero(is_held))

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
