"""Choose the columns of a table that hold its terms, and read them."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from itertools import repeat
from typing import NamedTuple

from torchmil.core.errors import InputError, listing
from torchmil.io.labels.cells import (
    NO,
    YES,
    Marks,
    holds_json,
    is_missing_phrase,
    mark,
    mark_value,
    missing_cells,
    only_marks,
    other_than_marks,
    split_terms,
    term_key,
)
from torchmil.io.labels.headers import INDEX_HEADER, TERM_HEADERS, Table, is_patient_header
from torchmil.io.tables import LIST_MARK

# Read the chosen columns of a table: one column per term, or columns that list terms.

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


# In a table with a row for each image and term, the column that says whether that term is present.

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


# Choosing the columns.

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
