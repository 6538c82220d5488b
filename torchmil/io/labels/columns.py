"""Read the chosen columns of a table: one column per term, or columns that list terms."""

import math
import re
from collections import Counter, defaultdict

from torchmil.errors import InputError, listing
from torchmil.io.labels.headers import TERM_HEADERS, Table
from torchmil.io.labels.marks import MISSING, NO, Marks, mark, mark_value, split_terms, term_key
from torchmil.io.tables import LIST_MARK

_PLURAL_HEADERS = TERM_HEADERS[::2]


def read_wide(table: Table, image: int, used: list[int]) -> Marks:
    """One column of marks per term."""
    header, path, marks = table.header, table.path, Marks()
    if twice := [key for key, n in Counter(term_key(header[i]) for i in used).items() if n > 1]:
        raise InputError(f"{path}: the header has {listing(twice)} twice")
    found = {mark(cell) for i in used for cell in table.columns[i]}
    if {"0", "-1"} <= found:
        raise InputError(f"{path}: has both 0 and -1, so either could mean absent; leave unknown cells blank")
    marks.default = math.nan if found & NO else 0.0
    for line, cells in table.body:
        for i in used:
            if not marks.add(cells[image], header[i], mark_value(cells[i], marks.default)):
                raise InputError(
                    f"{path}, line {line}: contradicts an earlier row on {cells[image]!r}, {header[i]!r}"
                )
    return marks


def read_lists(
    table: Table, image: int, used: list[int], value: int | None, *, named: bool, prefix: bool = False
) -> Marks:
    """One row per image or per (image, term).

    Args:
        table: the rows.
        image: the column of names.
        used: the columns of terms.
        value: the column that says whether a row's term is present, if there is one.
        named: whether the user named the columns, which makes a blank or NA unknown.
        prefix: whether to put the column's header before each term.
    """
    marks, header = Marks(), table.header[used[0]]
    terms_in = _split_cells(table, used, named)
    if value is not None and any(mark(cell) in NO for cell in table.columns[value]):
        marks.default = math.nan
    marks.unknown = set(table.columns[image]) if named else set()
    for line, row in table.body:
        cells = [row[i] for i in used if row[i] in terms_in]
        terms = [term for cell in cells for term in terms_in[cell]]
        if cells:
            marks.unknown.discard(row[image])
        if set(terms) <= {"0", "1"} and len(set(terms)) < len(terms):
            raise InputError(
                f"{table.path}, line {line}: a list of 0 and 1 names no terms; give each a column"
            )
        present = 1.0 if value is None else mark_value(row[value], marks.default)
        for term in terms:
            if not marks.add(row[image], f"{header}={term}" if prefix else term, present):
                raise InputError(
                    f"{table.path}, line {line}: contradicts an earlier row on {row[image]!r}, {term!r}"
                )
    if named and not marks.images:
        raise InputError(f"{table.path}: the column {header!r} has no terms; check --label-column")
    if not named and value is None and len(used) == 1:
        _warn_of_gaps(table, image, used[0], marks)
    _warn_of_equal_numbers(table, marks)
    return marks


def _split_cells(table: Table, used: list[int], named: bool) -> dict[str, list[str]]:
    """The terms of each cell that says something. Commas separate terms only if nothing else does."""
    cells = dict.fromkeys(cell for i in used for cell in table.columns[i] if cell)
    known = [cell for cell in cells if mark(cell) not in MISSING]
    separators = ";|" if any(re.search("[;|]", cell) for cell in cells) else ","
    terms_in = {cell: split_terms(cell, separators) for cell in (known if named else cells)}
    cut = [c for c in known if separators == "," and "," in c and not c.endswith((LIST_MARK, "]", ")"))]
    if not cut:
        return terms_in
    header, key = table.header[used[0]], table.keys[used[0]]
    numbers = all(re.fullmatch(r"-?\d+(,\d+)?", cell) for cell in known)
    if numbers and all(re.search(",0+$", cell) for cell in cut):
        if len(cut) < len(known):
            table.warn(f"{cut[0]!r} in {header!r} is read as one number; if it is two terms, put ; between")
        return terms_in | {cell: [cell.partition(",")[0]] for cell in cut}
    if table.of_classes:  # but a cell that lists other cells' classes does name several
        whole = [cell for cell in cut if numbers or not set(terms_in[cell]) <= cells.keys()]
        return terms_in | {cell: [cell] for cell in whole}
    if numbers or key not in _PLURAL_HEADERS:
        advice = (
            "write a decimal point" if numbers else "keep its commas with --task classes, or a ; at its end"
        )
        table.warn(
            f"{cut[0]!r} in {header!r} is read as the terms {listing(terms_in[cut[0]])}; "
            f"if it is one, {advice}"
        )
    return terms_in


def _warn_of_gaps(table: Table, image: int, column: int, marks: Marks) -> None:
    """Among classes, a blank or NA is more often a label that nobody knows than a negative or a term."""
    header, cells = table.header[column], table.columns[column]
    one_each = all(len(found) <= 1 for found in marks.images.values())
    singular = table.keys[column] not in _PLURAL_HEADERS
    doubts = []
    gaps = [cell for cell in dict.fromkeys(cells) if mark(cell) in MISSING]
    if gaps and (one_each or singular):
        doubts.append(f"{listing(gaps)} as terms")
    blank = set(table.columns[image]) - marks.images.keys()
    if blank and one_each and singular and len(marks.spellings()) > 1:
        doubts.append(f"a blank ({len(blank)} of them) as an image with no terms")
    if doubts:
        table.warn(
            f"in {header!r}, read {' and '.join(doubts)}; if they mean unknown, name the column with "
            "--label-column"
        )


def _warn_of_equal_numbers(table: Table, marks: Marks) -> None:
    spellings = defaultdict(list)
    for term in marks.spellings().values():
        if re.fullmatch(r"[-+]?\d+(\.\d+)?", term):
            spellings[mark(term)].append(term)
    if same := [terms for terms in spellings.values() if len(terms) > 1]:
        table.warn(
            f"{listing(same[0])} are read as different terms; if they are one number, write it one way"
        )
