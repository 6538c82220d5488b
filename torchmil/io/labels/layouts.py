"""Choose the columns of a table that hold its terms, and say so wherever another choice is plausible."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from torchmil.errors import InputError, listing
from torchmil.io.labels.columns import read_lists, read_wide
from torchmil.io.labels.headers import INDEX_HEADER, TERM_HEADERS, Table, is_patient_header
from torchmil.io.labels.marks import NO, YES, Marks, mark, only_marks, other_than_marks
from torchmil.io.labels.presence import find_presence

_NOTE_HEADERS = ("notes", "comment", "comments", "remarks")
_NUMBERED_HEADER = rf"({'|'.join(TERM_HEADERS)})\d+"
_DETAIL_HEADER = (
    r"(patient|case|subject|donor|group|fold|split|site|batch|row|index|slide|unnamed)(id|no|number|\d*)"
    r"|id|sex|gender|is(valid|train|test)|"
)
_SETTLE = "say which with `columns`"


class Reading(NamedTuple):
    """What a table says, and the columns that it was read from."""

    parts: list[Marks]
    used: list[int]


def read_named(table: Table, image: int, named: list[int]) -> Reading:
    """The columns that the user named. A column of marks is one term; any other holds terms."""
    if image in named:
        raise InputError(f"{table.path}: {table.header[image]!r} cannot hold both the images and their terms")
    wide = [i for i in named if _is_one_term(table.columns[i])]
    if len(named) == 1 and wide:
        # Alone, a column called "label" or the like holds two classes. With 0 and -1 it holds three.
        three = {"0", "-1"} <= set(map(mark, table.columns[named[0]]))
        wide = [] if three or table.keys[named[0]] in TERM_HEADERS else wide
    lists = sorted(set(named) - set(wide))
    parts = [read_wide(table, image, wide)] if wide else []
    if len(lists) == 1 and not wide:
        return _read_listed(table, image, lists, named=True)
    if lists and all(re.fullmatch(_NUMBERED_HEADER, table.keys[i]) for i in lists):
        return Reading([*parts, read_lists(table, image, lists, None, named=True)], named)
    classes = [read_lists(table, image, [i], None, named=True) for i in lists]
    keys = [key for part in parts + classes for key in part.spellings()]
    # "positive" under ER and "positive" under PR are two terms, and "2" alone says nothing.
    if len(set(keys)) < len(keys) or any(key.isdigit() for key in keys):
        classes = [read_lists(table, image, [i], None, named=True, prefix=True) for i in lists]
    return Reading(parts + classes, named)


def _read_listed(table: Table, image: int, used: list[int], *, named: bool) -> Reading:
    """Columns that list terms, and the one beside them that says whether a row's term is present."""
    presence = find_presence(table, image, used[0])
    marks = read_lists(table, image, used, presence and presence.values, named=named)
    return Reading([marks], used if presence is None else [*used, presence.column])


def _is_one_term(cells: list[str]) -> bool:
    """Single letters are marks only in their own pairs: T and N are tumour and normal."""
    found = set(map(mark, cells))
    letters = found & set("yntfx")
    paired = any(letters <= set(pair) for pair in ("yn", "tf", "xn"))
    return only_marks(cells) and bool(found & (YES | NO)) and paired


def read_unnamed(table: Table, image: int, joined: Sequence[int] = ()) -> Reading:
    """By whichever layout fits. ``joined`` are the columns on which two tables were joined."""
    keys = table.keys
    columns = table.columns
    others = [i for i in range(len(keys)) if i != image and i not in joined]
    marked = _mark_columns(table, others)
    filled = [i for i in marked if any(columns[i])]
    is_marked = set(marked)
    familiar = sorted(
        (i for i in others if keys[i] in TERM_HEADERS), key=lambda i: TERM_HEADERS.index(keys[i])
    )
    named = [i for i in familiar if i not in is_marked or not _is_among_terms(table, i, marked)]
    if named and keys.count(keys[named[0]]) > 1:
        raise InputError(f"{table.path}: the header has {table.header[named[0]]!r} twice")
    numbered = [i for i in others if re.fullmatch(_NUMBERED_HEADER, keys[i]) and i not in is_marked]
    free = [i for i in others if any(columns[i]) and not re.fullmatch(_DETAIL_HEADER, keys[i])]

    def names(chosen: Sequence[int]) -> str:
        return listing(table.header[i] for i in chosen)

    if named or numbered or (not filled and len(free) == 1):
        used = named[:1] or numbered or free
        reading = _read_listed(table, image, used, named=False)
        read = reading.used
        if keys[used[0]] != "terms":
            if skipped := sorted(set(filled) - set(read)):
                table.warn(
                    f"the terms are read from {names(used)}, not from the marks in {names(skipped)}; "
                    + _SETTLE
                )
            if rivals := sorted({*named, *numbered}.intersection(free) - {*read, *skipped}):
                table.warn(f"the terms are read from {names(used)}, not from {names(rivals)}; {_SETTLE}")
        return reading
    if not marked or (free and not filled):
        raise InputError(
            f"{table.path}: found no terms among the columns {listing(table.header, 40)}; name their column "
            "with `columns`, or give one column of 0 and 1 per term"
        )
    skipped = [i for i in free if i not in is_marked]
    classes = [i for i in skipped if _could_be_classes(keys[i], columns[i])]
    # In a clinical table, a flag is no likelier to be the label than a column of classes is.
    one_flag = len(filled) == 1 and keys[filled[0]] != "target"
    if classes and (joined or (one_flag and any(map(is_patient_header, table.header)))):
        raise InputError(
            f"{table.path}: the labels could be the classes in {names(classes)} or the marks in "
            f"{names(filled)}; {_SETTLE}"
        )
    if skipped:
        table.warn(
            f"the terms are the columns {names(marked)}; not read as terms, since they hold more than "
            f"marks: {names(skipped)}; {_SETTLE}"
        )
    if familiar:
        table.warn(
            f"{names(familiar)} is read as one term among {names(marked)}, not as the classes; {_SETTLE}"
        )
    if details := [
        i
        for i in others
        if i not in is_marked and _is_one_term(columns[i]) and not re.fullmatch(INDEX_HEADER, keys[i])
    ]:
        table.warn(
            f"the terms are the columns {names(marked)}; the marks in {names(details)} are taken for "
            f"details and left out; {_SETTLE}"
        )
    return Reading([read_wide(table, image, marked)], marked)


def _could_be_classes(key: str, cells: list[str]) -> bool:
    filled = [cell for cell in cells if cell]
    numbers = all(re.fullmatch(r"[-+\d.,]+", cell) for cell in filled)
    return 1 < len(set(filled)) <= max(4, len(filled) / 2) and not numbers and key not in _NOTE_HEADERS


def _is_among_terms(table: Table, i: int, marked: list[int]) -> bool:
    """A wide table may have a term called "tag". One called "label" needs two others marked alike."""
    if not any(table.columns[i]):
        return False
    if table.keys[i] not in ("label", "labels", "class", "diagnosis"):
        return len(marked) > 1
    in_digits = {
        j: bool({"0", "1"} & set(map(mark, table.columns[j]))) for j in marked if any(table.columns[j])
    }
    return list(in_digits.values()).count(in_digits[i]) > 2


def _mark_columns(table: Table, others: list[int]) -> list[int]:
    """The columns that hold only marks. One that nearly does has a slip in it, and is an error."""
    keys = table.keys
    columns = table.columns
    lists_terms = any(keys[i] in TERM_HEADERS and not only_marks(columns[i]) for i in others)
    marked = []
    for i in others:
        if not table.header[i] or (keys[i] and _is_detail(keys[i], columns[i])):
            continue
        filled = [(row.line, cell) for row, cell in zip(table.body, columns[i]) if cell]
        no_marks = other_than_marks(columns[i])
        odd = [(line, cell) for line, cell in filled if cell in no_marks]
        if not odd:
            marked.append(i)
        elif not lists_terms and len(odd) <= len(filled) / 2:
            raise InputError(
                f"{table.path}, line {odd[0][0]}: {odd[0][1]!r} in the column {table.header[i]!r} is not a "
                "mark; use 1/0, yes/no, true/false, x or a blank, or name the columns to learn with "
                "`columns`"
            )
    return marked


def _is_detail(key: str, cells: list[str]) -> bool:
    """A case or a group may be a term; a patient or a fold is not, even when it holds 0 and 1."""
    if key in ("case", "group", "slide", "row"):
        return not only_marks(cells)
    if key in _NOTE_HEADERS:
        return not any(cells)
    return bool(re.fullmatch(_DETAIL_HEADER, key))
