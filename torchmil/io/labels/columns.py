"""Read the chosen columns of a table: one column per term, or columns that list terms."""

import math
import re
from collections import Counter, defaultdict
from itertools import repeat

from torchmil.errors import InputError, listing
from torchmil.io.labels.headers import TERM_HEADERS, Table
from torchmil.io.labels.marks import NO, Marks, holds_json, mark, mark_value, split_terms, term_key
from torchmil.io.missing import is_missing_phrase, missing_cells
from torchmil.io.tables import LIST_MARK

_PLURAL_HEADERS = TERM_HEADERS[::2]
_FREE_TEXT_HEADERS = (*_PLURAL_HEADERS, "term", "tag", "keyword")  # under which "NA" may be a name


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
    table: Table,
    image: int,
    used: list[int],
    presence: list[float] | None,
    *,
    named: bool,
    prefix: bool = False,
) -> Marks:
    """One row per image or per (image, term).

    Args:
        table: the rows.
        image: the column of names.
        used: the columns of terms.
        presence: whether each row's term is present, as 1, 0 or NaN, if a column says so.
        named: whether the user named the columns, which makes a blank unknown.
        prefix: whether to put the column's header before each term.
    """
    marks, header = Marks(), table.header[used[0]]
    terms_in = _split_cells(table, image, used, named)
    if presence is not None and 0 in presence:
        marks.default = math.nan
    marks.unknown = set(table.columns[image])
    for (line, row), present in zip(table.body, presence or repeat(1.0)):
        cells = [row[i] for i in used if row[i] in terms_in]
        terms = [term for cell in cells for term in terms_in[cell]]
        if cells or not (named or any(row[i] for i in used)):
            marks.unknown.discard(row[image])
        if set(terms) <= {"0", "1"} and len(set(terms)) < len(terms):
            raise InputError(
                f"{table.path}, line {line}: a list of 0 and 1 names no terms; give each a column"
            )
        for term in terms:
            if not marks.add(row[image], f"{header}={term}" if prefix else term, present):
                raise InputError(
                    f"{table.path}, line {line}: contradicts an earlier row on {row[image]!r}, {term!r}"
                )
    if named and not marks.images:
        raise InputError(f"{table.path}: the column {header!r} has no terms; check `columns`")
    if not named and presence is None and len(used) == 1:
        _warn_of_blanks(table, image, used[0], marks)
    if table.task != "classes" and len(set(table.columns[image])) == len(table.body):
        _refuse_spaced_lists(table, used[0], terms_in)
    _warn_of_equal_numbers(table, marks)
    return marks


def _split_cells(table: Table, image: int, used: list[int], named: bool) -> dict[str, list[str]]:
    """The terms of each cell that says something. Commas separate terms only if nothing else does."""
    cells = dict.fromkeys(cell for i in used for cell in table.columns[i] if cell)
    missing = missing_cells(cells)
    if not named and (table.keys[used[0]] in _FREE_TEXT_HEADERS or _has_several_terms(table, image, used[0])):
        missing = set(filter(is_missing_phrase, missing))
    known = [cell for cell in cells if cell not in missing]
    plain = [cell for cell in known if not holds_json(cell)]
    separators = ";|" if any(re.search("[;|]", cell) for cell in plain) else ","
    try:
        terms_in = {cell: split_terms(cell, separators) for cell in known}
    except InputError as error:
        raise InputError(f"{table.path}: {error}") from error
    if separators != ",":
        return terms_in
    cut = [cell for cell in plain if "," in cell and not _is_list(cell, terms_in[cell])]
    return terms_in | _read_commas(table, used[0], cut, terms_in) if cut else terms_in


def _has_several_terms(table: Table, image: int, column: int) -> bool:
    """Whether some image has rows with different cells in the column."""
    return len(set(zip(table.columns[image], table.columns[column]))) > len(set(table.columns[image]))


def _is_list(cell: str, terms: list[str]) -> bool:
    """Whether a cell is a list as JSON or Python writes it."""
    return cell.endswith(LIST_MARK) or (cell[0] in "[(" and not terms[0].startswith(cell[0]))


def _read_commas(
    table: Table, column: int, cut: list[str], terms_in: dict[str, list[str]]
) -> dict[str, list[str]]:
    """The cells, among those that were ``cut`` at commas, which are one term after all."""
    numbers = all(re.fullmatch(r"-?\d+(,\d+)?", cell) for cell in terms_in)
    if numbers and all(re.search(",0+$", cell) for cell in cut):
        if len(cut) < len(terms_in):
            table.warn(f"{cut[0]!r} is read as one number; if it is two terms, put ; between")
        return {cell: [cell.partition(",")[0]] for cell in cut}
    whole = {cell: [cell] for cell in cut if numbers or not set(terms_in[cell]) <= terms_in.keys()}
    # A diagnosis ends in NOS, "not otherwise specified". A cell that lists other cells does name several.
    if table.task == "classes" or any(terms_in[cell][-1:] == ["NOS"] for cell in cut):
        return whole
    is_prose = all(", " in cell for cell in cut) and table.keys[column] not in _PLURAL_HEADERS
    if table.task == "auto" and len(whole) == len(cut) and (numbers or is_prose):
        raise InputError(
            f"{table.path}: {cut[0]!r} in {table.header[column]!r} may be one value, or the terms "
            f"{listing(terms_in[cut[0]])}; keep it whole with `task='classes'` or `task='regression'`, "
            "or split it with `task='terms'`"
        )
    return {}


def _refuse_spaced_lists(table: Table, column: int, terms_in: dict[str, list[str]]) -> None:
    """Tags with spaces between them would become a class for each combination."""
    if any(terms != [cell] for cell, terms in terms_in.items()):
        return  # the table has a separator
    words_in = {term_key(cell): term_key(cell).split() for cell in terms_in}
    words = {word for each in words_in.values() for word in each}
    spaced = {cell: each for cell, each in words_in.items() if len(each) > 1}
    combined = len(words_in) > len(words) and len(set(map(len, words_in.values()))) > 1
    coded = all(word.isdigit() for word in words) or any("_" in cell for cell in spaced)
    made_of_others = sum(set(each) <= words_in.keys() for each in spaced.values()) > len(spaced) / 2
    if spaced and (combined or coded or made_of_others):
        raise InputError(
            f"{table.path}: cells of {table.header[column]!r} such as {next(iter(spaced))!r} seem to list "
            "several terms with spaces between; put ; between them, or if each cell is one name, give "
            "`task='classes'` or end a cell with ;"
        )


def _warn_of_blanks(table: Table, image: int, column: int, marks: Marks) -> None:
    """Among classes, a blank may be a label that nobody knows, and not a negative."""
    one_each = all(len(found) <= 1 for found in marks.images.values())
    blank = set(table.columns[image]) - marks.images.keys() - marks.unknown
    if blank and one_each and table.keys[column] not in _PLURAL_HEADERS and len(marks.spellings()) > 1:
        table.warn(
            f"in {table.header[column]!r}, read a blank ({len(blank)} of them) as an image with no terms; "
            "if it means unknown, name the column with `columns`"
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
