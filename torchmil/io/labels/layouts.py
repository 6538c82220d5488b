"""Recognise how a table of labels is laid out, and read its marks."""

import math
import os
import re
import warnings
from collections import Counter, defaultdict
from functools import lru_cache
from pathlib import Path

from torchmil.errors import InputError, listing
from torchmil.io.folders import FEATURE_SUFFIXES, IMAGE_SUFFIXES
from torchmil.io.limits import MAX_TABLE_CELLS
from torchmil.io.tables import LIST_MARK, Row, clean, header_key, is_image_header

# In order of preference, for a table that has several.
_TERM_HEADERS = (
    *("terms", "term", "labels", "label", "tags", "tag", "keywords", "keyword", "classes", "class"),
    *("categories", "category", "annotations", "annotation", "diagnoses", "diagnosis", "findings", "finding"),
)
_VALUE_HEADERS = ("present", "value", "presence")
_DETAIL_HEADER = (
    r"(patient|case|subject|donor|group|fold|split|site|batch|row|index|slide|unnamed)(id|no|number|\d*)"
    r"|id|sex|gender|is(valid|train|test)|"
)
_LIST_ITEM = r"'([^']*)'|\"([^\"]*)\"|(\d+)\b"
_YES = {"1", "yes", "y", "true", "t", "x", "✓", "✔", "wahr", "vrai", "ja"}
_NO = {"0", "-1", "no", "n", "false", "f", "falsch", "faux", "nein"}
_UNKNOWN = {"?", "na", "n/a", "#n/a", "nan", "null", "none", "unknown"}
_MARKS = _YES | _NO | _UNKNOWN


@lru_cache(maxsize=65536)
def term_key(term: str) -> str:
    """What the spellings of one term have in common."""
    return " ".join(term.split()).casefold()


@lru_cache(maxsize=1024)
def _mark(cell: str) -> str:
    """A cell without letter case, and a number in one spelling.

    >>> [_mark(cell) for cell in ("+1", "1,00", "0.00E+00", "-1.0", "Yes")]
    ['1', '1', '0', '-1', 'yes']
    """
    try:
        return repr(float(cell.replace(",", ".")) + 0.0).removesuffix(".0")
    except ValueError:
        return cell.casefold()


def check_size(images: int, terms: int, path: Path) -> None:
    """Refuse a label matrix before it is built."""
    if images * terms > MAX_TABLE_CELLS:
        raise InputError(
            f"{path}: {images:,} images x {terms:,} terms is over the limit of {MAX_TABLE_CELLS:,} cells"
        )


class Marks:
    """What a table says: image -> term -> 1, 0 or NaN, with ``default`` wherever it says nothing."""

    def __init__(self) -> None:
        self.default = 0.0
        self.images: dict[str, dict[str, float]] = defaultdict(dict)
        self.details: dict[str, dict[str, str]] = defaultdict(dict)
        self._spellings: dict[str, Counter[str]] = defaultdict(Counter)

    def declare(self, term: str) -> str:
        key = term_key(term)
        self._spellings[key][" ".join(term.split())] += 1
        return key

    def add(self, image: str, term: str, value: float) -> bool:
        """False if it contradicts an earlier row."""
        found, key = self.images[image], self.declare(term)
        earlier = found.get(key, math.nan)
        found[key] = earlier if math.isnan(value) else value
        return math.isnan(earlier) or found[key] == earlier

    def spellings(self) -> dict[str, str]:
        """The commonest spelling of each term; in a tie, lower case."""
        return {key: max(seen, key=lambda s: (seen[s], s)) for key, seen in self._spellings.items()}

    def other_columns(self) -> dict[str, list[str]]:
        return {
            name: [values.get(image, "") for image in self.images] for name, values in self.details.items()
        }


def parse_table(rows: list[Row], path: Path) -> Marks:
    """Find the header and the image column, then read the rows by whichever layout fits."""
    header, body, image = _split_header(rows, path)
    keys = [header_key(cell) for cell in header]
    columns = [[row.cells[i] for row in body] for i in range(len(header))]
    others = [i for i in range(len(header)) if i != image]
    marked = _mark_columns(header, body, columns, others, path)
    named = [keys.index(key) for key in _TERM_HEADERS if key in keys and keys.index(key) != image]
    # Among the terms of a wide table there may be one that is called "label" or "tag".
    named = [i for i in named if i not in marked or marked == [i] or not any(columns[i])]
    if named and keys.count(keys[named[0]]) > 1:
        raise InputError(f"{path}: the header has {header[named[0]]!r} twice")
    numbered = [
        i for i in others if re.fullmatch(rf"({'|'.join(_TERM_HEADERS)})\d+", keys[i]) and i not in marked
    ]
    free = [i for i in others if any(columns[i]) and not re.fullmatch(_DETAIL_HEADER, keys[i])]

    marks = Marks()
    for name in columns[image]:
        marks.images.setdefault(name, {})
    filled = [i for i in marked if any(columns[i])]
    if named or numbered or (not filled and len(free) == 1):
        used = named[:1] or numbered or free
        # Only with a row per (image, term) can a label be that of the pair.
        headers = _VALUE_HEADERS + ("label", "target") * (len(marks.images) < len(body))
        value = next((i for i in filled if keys[i] in headers and i not in used), None)
        _read_lists(marks, body, image, used, value, path)
        skipped = [header[i] for i in filled if i not in (*used, value)]
        if skipped and keys[used[0]] != "terms":
            warnings.warn(
                f"{path}: the terms are read from {header[used[0]]!r}, not from the marks in "
                f"{listing(skipped)}; name that column 'terms' if this is right, or else remove it",
                stacklevel=3,
            )
    elif marked:
        used = marked
        _read_wide(marks, header, body, image, marked, path)
        if skipped := [header[i] for i in free if i not in marked]:
            warnings.warn(
                f"{path}: not read as terms, since they hold more than marks: {listing(skipped)}",
                stacklevel=3,
            )
    else:
        raise InputError(
            f"{path}: found no terms among the columns {listing(header)}; name their column 'terms', "
            "or give one column of 0 and 1 per term"
        )
    for i in others:
        if i not in used and header[i]:
            for name, cell in zip(columns[image], columns[i]):
                marks.details[header[i]][name] = marks.details[header[i]].get(name) or cell
    return marks


def _is_file_name(cell: str) -> bool:
    return os.path.splitext(cell)[1].lower() in IMAGE_SUFFIXES | FEATURE_SUFFIXES


def _find_header(rows: list[Row]) -> int | None:
    """The last likely row above the data; None if the data starts at once."""
    widths = [sum(map(bool, row.cells)) for row in rows[:30]]
    data = next(
        (i for i, row in enumerate(rows[:30]) if widths[i] > 1 and any(map(_is_file_name, row.cells))), 30
    )
    above = [i for i, width in enumerate(widths[:data]) if width > 1]
    with_image = [i for i in above if any(map(is_image_header, rows[i].cells))]
    with_terms = [i for i in above if any(header_key(cell) in _TERM_HEADERS for cell in rows[i].cells)]
    both = [i for i in with_image if i in with_terms]
    if likely := both or with_image or with_terms:
        return max(likely, key=lambda i: (widths[i], -i))
    if data < 30:
        return above[-1] if above else None
    at = max(above, key=lambda i: (len(rows[i].cells), -i), default=0)
    # With no familiar name in it, a first row whose last cell comes again below is data.
    recurs = any(
        row.cells[-1] == rows[at].cells[-1] != "" and row.cells != rows[at].cells for row in rows[at + 1 :]
    )
    return None if recurs else at


def _split_header(rows: list[Row], path: Path) -> tuple[list[str], list[Row], int]:
    rows = [
        row
        for row in rows
        if not row.cells[0].startswith(("# ", "```")) or any(map(is_image_header, row.cells))
    ] or rows
    at = _find_header(rows)
    if at is None:
        at = next((i for i, row in enumerate(rows) if any(map(_is_file_name, row.cells))), 0) - 1
        header = ["image", "terms"]
    else:
        header = list(rows[at].cells)
    # Joined exports repeat the header.
    body = [row for row in rows[at + 1 :] if row.cells != header]
    if not body:
        raise InputError(f"{path}: the table has a header but no rows")
    check_size(len(body), len(header), path)
    while len(header) > 1 and not header[-1]:
        header.pop()
    for line, cells in body:
        if any(cells[len(header) :]):
            raise InputError(
                f"{path}, line {line}: {len(cells)} cells under a header of {len(header)}; "
                "put quotes around a list of terms, or another separator between them"
            )
        cells += [""] * (len(header) - len(cells))
    image = _image_column(header, body)
    for line, cells in body:
        if not cells[image]:
            raise InputError(f"{path}, line {line}: the image's name is missing")
    return header, body, image


def _image_column(header: list[str], body: list[Row]) -> int:
    """By the header and the cells together: a slide's id may stand beside the names of its tiles."""

    def rank(i: int) -> tuple[bool, ...]:
        key, cells = header_key(header[i]), [row.cells[i] for row in body[:200]]
        named = is_image_header(key) and not all(_mark(cell) in _MARKS or not cell for cell in cells)
        files = sum(map(_is_file_name, cells)) > len(cells) / 2
        return (
            files,
            named and key.startswith(("image", "img", "file")),
            named or key == "image",
            key in ("name", "id", "sample", "sampleid"),
            key not in _TERM_HEADERS and not re.fullmatch(r"index|row|unnamed\d*|", key),
            key not in _TERM_HEADERS and not all(_mark(cell) in _MARKS for cell in cells),
        )

    return max(range(len(header)), key=rank)


def _mark_columns(
    header: list[str], body: list[Row], columns: list[list[str]], others: list[int], path: Path
) -> list[int]:
    """The columns that hold only marks. One that nearly does has a slip in it, and is an error."""
    keys = [header_key(cell) for cell in header]
    lists_terms = any(
        keys[i] in _TERM_HEADERS and any(cell and _mark(cell) not in _MARKS for cell in columns[i])
        for i in others
    )
    marked = []
    for i in others:
        if not header[i] or (
            keys[i] and re.fullmatch(_DETAIL_HEADER, keys[i]) and _is_detail(keys[i], columns[i])
        ):
            continue
        filled = [(row.line, cell) for row, cell in zip(body, columns[i]) if cell]
        odd = [(line, cell) for line, cell in filled if _mark(cell) not in _MARKS]
        if not odd:
            marked.append(i)
        elif not lists_terms and len(odd) <= len(filled) / 2:
            raise InputError(
                f"{path}, line {odd[0][0]}: {odd[0][1]!r} in the column {header[i]!r} is not a mark; "
                "use 1/0, yes/no, true/false, x or a blank, or remove the column if it is no term"
            )
    return marked


def _is_detail(key: str, cells: list[str]) -> bool:
    """A case or a group may be a term; a patient or a fold is not, even when it holds 0 and 1."""
    return key not in ("case", "group", "slide", "row") or any(c and _mark(c) not in _MARKS for c in cells)


def _value(cell: str, blank: float) -> float:
    mark = _mark(cell)
    return 1.0 if mark in _YES else 0.0 if mark in _NO else math.nan if mark else blank


def _read_wide(
    marks: Marks, header: list[str], body: list[Row], image: int, marked: list[int], path: Path
) -> None:
    if twice := [key for key, n in Counter(term_key(header[i]) for i in marked).items() if n > 1]:
        raise InputError(f"{path}: the header has {listing(twice)} twice")
    used = {_mark(row.cells[i]) for row in body for i in marked}
    if {"0", "-1"} <= used:
        raise InputError(f"{path}: has both 0 and -1, so either could mean absent; leave unknown cells blank")
    blank = marks.default = math.nan if used & _NO else 0.0
    for line, cells in body:
        for i in marked:
            if not marks.add(cells[image], header[i], _value(cells[i], blank)):
                raise InputError(
                    f"{path}, line {line}: contradicts an earlier row on {cells[image]!r}, {header[i]!r}"
                )


def _read_lists(
    marks: Marks, body: list[Row], image: int, used: list[int], value: int | None, path: Path
) -> None:
    """One row per image or per (image, term). Commas separate terms only if nothing else does."""
    cells = [row.cells[i] for row in body for i in used]
    separator = "[;|\n]" if any(re.search(r"[;|]", cell) for cell in cells) else "[,\n]"
    if value is not None and any(_mark(row.cells[value]) in _NO for row in body):
        marks.default = math.nan
    for line, row in body:
        terms = [term for i in used for term in _split_terms(row[i], separator)]
        if set(terms) <= {"0", "1"} and len(set(terms)) < len(terms):
            raise InputError(f"{path}, line {line}: a list of 0 and 1 names no terms; give each a column")
        for term in terms:
            if not marks.add(row[image], term, 1.0 if value is None else _value(row[value], marks.default)):
                raise InputError(
                    f"{path}, line {line}: contradicts an earlier row on {row[image]!r}, {term!r}"
                )


def _split_terms(cell: str, separator: str) -> list[str]:
    if cell.endswith(LIST_MARK):
        terms = cell.split(LIST_MARK)
    elif re.fullmatch(rf"[\[(](?:(?:{_LIST_ITEM})[, ]*)*[\])]", cell):  # a list, as pandas prints it
        terms = ["".join(groups) for groups in re.findall(_LIST_ITEM, cell)]
    else:
        terms = re.split(separator, cell)
    return [term for term in map(clean, terms) if term]
