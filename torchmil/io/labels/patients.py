"""The patient is the unit of every fold and interval, wherever a table names one."""

import re
import warnings
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from torchmil.errors import InputError, listing
from torchmil.io.labels.headers import is_patient_header
from torchmil.io.labels.marks import only_marks, term_key
from torchmil.io.missing import is_missing
from torchmil.io.tables import header_key
from torchmil.runtime.arrays import to_numpy

_ALSO_CATEGORIES = r"(case|subject|person|individual|animal|mouse|specimen)s?"
_MOST_CATEGORIES = 4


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


def _as_names(groups: Any, count: int) -> list[str]:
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
