"""Patients' ids as tables hold them: some are missing, and some are written in several ways."""

import warnings
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from torchmil.decisions.folds import encode_groups
from torchmil.errors import InputError, listing
from torchmil.io.labels.marks import MISSING, term_key
from torchmil.runtime.arrays import to_numpy


def id_key(name: str) -> str | None:
    """What the spellings of one id have in common, or None if it stands for a missing id.

    >>> [id_key(name) for name in ("P3 ", "007", "7.0", "[Not Available]")]
    ['p3', '7', '7', None]
    """
    key = term_key(name)
    if key in MISSING or key in ("", "unknown"):
        return None
    return (key.lstrip("0") or "0") if key.isdigit() else key


def _spellings(names: Iterable[str]) -> dict[str | None, list[str]]:
    found = defaultdict(list)
    for name in dict.fromkeys(names):
        found[id_key(name)].append(name)
    return found


def check_ids(names: list[str], table: object) -> None:
    """Refuse ids that would put several patients into one bag, and warn of those that may split one."""
    for key, spellings in _spellings(names).items():
        if key is None:
            raise InputError(
                f"{table}: {sum(map(names.count, spellings))} files have no id but {listing(spellings)}, so "
                "--bag-by would make them one patient; give each its id, or remove those rows"
            )
        if len(spellings) > 1:
            warnings.warn(
                f"{table}: --bag-by makes a bag for each of {listing(spellings)}; if they are one patient, "
                "write them alike",
                stacklevel=2,
            )


def group_names(groups: Any, count: int, table: object) -> np.ndarray | None:
    """One name for each of ``count`` rows. Ids that may be one patient's get the same name."""
    if encode_groups(groups, count) is None:
        return None
    names = to_numpy(groups).astype(str).tolist()
    spellings = _spellings(names)
    if None in spellings:
        warnings.warn(
            f"{table}: {sum(map(names.count, spellings[None]))} rows have no id but "
            f"{listing(spellings[None])}, so --groups takes them as one group; give each its id",
            stacklevel=2,
        )
    if varied := [each for key, each in spellings.items() if key is not None and len(each) > 1]:
        warnings.warn(
            f"{table}: {len(varied)} of the ids are written in several ways, such as {listing(varied[0])}, "
            "and --groups takes each as one group; if they are different patients, make their ids differ",
            stacklevel=2,
        )
    return np.array([spellings[id_key(name)][0] for name in names])
