"""In a table with a row for each image and term, the column that says whether that term is present."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from torchmil.errors import InputError
from torchmil.io.labels.headers import Table
from torchmil.io.labels.marks import NO, YES, mark, only_marks, term_key
from torchmil.io.missing import missing_cells

_SAYS_PRESENT = ("present", "presence", "ispresent", "exists", "visible", "found", "detected", "confidence")
_SAYS_ABSENT = ("absent", "absence", "isabsent", "negated")
_MAY_SAY_PRESENT = ("value", "label", "target", "status", "answer", "result", "positive", "y")
_OF_BOXES = ("difficult", "truncated", "occluded", "iscrowd", "istruncated", "isoccluded", "isgroupof")
_IN_WORDS = {"present": "1", "positive": "1", "pos": "1", "absent": "0", "negative": "0", "neg": "0"}


class Presence(NamedTuple):
    """The column, and for each row 1, 0 or NaN."""

    column: int
    values: list[float]


def find_presence(table: Table, image: int, term: int) -> Presence | None:
    """The column that says it, if any does. One that may or may not is an error."""
    images = table.columns[image]
    terms = list(map(term_key, table.columns[term]))
    several = len(set(zip(images, terms))) > len(set(images))
    if not several and only_marks(table.columns[term]):
        return None
    doubtful = []
    for column, key in enumerate(table.keys):
        values = None if column in (image, term) else _values(table.columns[column])
        if values is None or key in _OF_BOXES or not table.header[column]:
            continue
        if key in _SAYS_PRESENT:
            return Presence(column, values)
        if key in _SAYS_ABSENT:
            return Presence(column, [1 - value for value in values])
        # A column that only numbers the term, as 1 for melanoma and 0 for nevus, follows from it.
        if not _varies_within(terms, values):
            continue
        if key == "value" or (several and key in _MAY_SAY_PRESENT):
            return Presence(column, values)
        if several and (_varies_within(images, values) or _lists_every_pair(images, terms)):
            doubtful.append(table.header[column])
    if doubtful:
        raise InputError(
            f"{table.path}: the column {doubtful[0]!r} may say whether each row's term is present or absent; "
            "if it does, name it 'present', and if it does not, remove it"
        )
    return None


def _values(cells: list[str]) -> list[float] | None:
    """None unless all are marks. A blank is absent in a column that has no other way to say so."""
    missing = missing_cells(cells)
    marks = [_IN_WORDS.get(mark(cell), mark(cell)) for cell in cells]
    found = {each for each, cell in zip(marks, cells) if cell not in missing}
    if not found or not found <= YES | NO:
        return None
    blank = math.nan if found & NO else 0.0
    return [float(each in YES) if each in found else math.nan if each else blank for each in marks]


def _varies_within(owners: Iterable[Hashable], values: list[float]) -> bool:
    seen = defaultdict(set)
    for owner, value in zip(owners, values):
        if not math.isnan(value):
            seen[owner].add(value)
    return any(len(each) > 1 for each in seen.values())


def _lists_every_pair(images: list[str], terms: list[str]) -> bool:
    return len(set(zip(images, terms))) == len(set(images)) * len(set(terms))
