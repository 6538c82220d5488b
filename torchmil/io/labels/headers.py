"""Find a table's header and its column of images."""

import os
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from torchmil.core.errors import InputError, listing
from torchmil.io.folders import NAME_SUFFIXES
from torchmil.io.labels.cells import check_size, only_marks
from torchmil.io.tables import Row, header_key, is_image_header

# In order of preference, for a table that has several.
TERM_HEADERS = (
    *("terms", "term", "labels", "label", "tags", "tag", "keywords", "keyword", "classes", "class"),
    *("categories", "category", "annotations", "annotation", "diagnoses", "diagnosis", "findings", "finding"),
    *("choices", "choice"),
)
INDEX_HEADER = r"index|row|unnamed\d*|"
_ID_HEADERS = ("name", "id", "sample", "sampleid")
_SUMMARY = r"(grand|column)?(totals?|sums?|means?|average|median|count)|summe|gesamt\w*|somme|suma|итого"


def is_patient_header(cell: str) -> bool:
    """Whether a column of that name says whom an image was taken from.

    >>> [is_patient_header(cell) for cell in ("Case ID", "bcr_patient_barcode", "patient_age")]
    [True, True, False]
    """
    kinds = "patient|case|subject|donor|participant|person|individual|animal|mouse|specimen"
    names = "s|id|uid|uuid|no|nr|num|number|name|code|barcode|identifier|submitterid"
    short = "(pat|pt|p|u?subj|submitter|patienten)id|mrn"
    return bool(re.fullmatch(rf"(bcr)?({kinds})({names})?|{short}", header_key(cell)))


@dataclass
class Table:
    """Rows of the same length under a header. ``task`` is what the user said that its labels are."""

    path: Path
    header: list[str]
    body: list[Row]
    task: str = "auto"

    @cached_property
    def keys(self) -> list[str]:
        return [header_key(cell) for cell in self.header]

    @cached_property
    def columns(self) -> list[list[str]]:
        return [list(cells) for cells in zip(*(row.cells for row in self.body))]

    def find(self, names: Sequence[str], option: str) -> list[int]:
        """The columns of these names: as written, or else in any letter case and punctuation."""
        places: dict[tuple[bool, str], list[int]] = {}
        for i, (cell, key) in enumerate(zip(self.header, self.keys)):
            places.setdefault((True, cell), []).append(i)
            places.setdefault((False, key or cell), []).append(i)
        found = []
        for name in names:
            fits = places.get((True, name)) or places.get((False, header_key(name) or name), [])
            if not fits:
                raise InputError(
                    f"{self.path}: no column {name!r} for {option}; there are {listing(self.header, 40)}"
                )
            if len(fits) > 1:
                raise InputError(f"{self.path}: the header has {name!r} twice; rename one")
            found.append(fits[0])
        return list(dict.fromkeys(found))

    def warn(self, message: str) -> None:
        warnings.warn(f"{self.path}: {message}", stacklevel=2)


def _is_file_name(cell: str) -> bool:
    return os.path.splitext(cell)[1].lower() in NAME_SUFFIXES


def _is_familiar(cell: str) -> bool:
    return is_image_header(cell) or is_patient_header(cell) or header_key(cell) in TERM_HEADERS + _ID_HEADERS


def _find_header(rows: list[Row], named: Sequence[str]) -> int | None:
    """The last likely row above the data; None if the data starts at once."""
    widths = [sum(map(bool, row.cells)) for row in rows[:30]]
    data = next(
        (i for i, row in enumerate(rows[:30]) if widths[i] > 1 and any(map(_is_file_name, row.cells))), 30
    )
    above = [i for i, width in enumerate(widths[:data]) if width > 1]
    wanted = set(map(header_key, named)) - {""}
    with_named = [i for i in above if wanted & set(map(header_key, rows[i].cells))]
    with_image = [i for i in above if any(map(is_image_header, rows[i].cells))]
    with_terms = [i for i in above if any(header_key(cell) in TERM_HEADERS for cell in rows[i].cells)]
    both = [i for i in with_image if i in with_terms]
    if likely := with_named or both or with_image or with_terms:
        return max(likely, key=lambda i: (widths[i], -i))
    if data < 30:  # rows that name no file may lie in between, while a title is narrower
        wide = [i for i in above if len(rows[i].cells) >= widths[data] and widths[i] >= widths[data] - 1]
        familiar = [i for i in above if any(map(_is_familiar, rows[i].cells))]
        return next(iter(familiar or wide or above[::-1]), None)
    at = max(above, key=lambda i: (len(rows[i].cells), -i), default=0)
    # With no familiar name in it, a first row is data if its last cell comes again below, or if it is
    # numbered like the next.
    first, below = rows[at].cells, [row.cells for row in rows[at + 1 :]]
    recurs = any(cells[-1] == first[-1] != "" and cells != first for cells in below)
    return None if recurs or (_is_numbered_like(first, below[:1]) and len(first) == 2) else at


def _is_numbered_like(cells: list[str], below: list[list[str]]) -> bool:
    """Whether rows start alike but for their digits. pandas heads unnamed columns with 0, 1, 2 and so on."""
    shapes = {re.sub(r"\d+", "0", row[0]) for row in (cells, *below)}
    return len(shapes) == 1 and "0" in shapes.pop() and cells != [str(i) for i in range(len(cells))]


def _check_is_header(table: Table, line: int, named: Sequence[str]) -> None:
    """A row of data that is taken for the header would be lost."""
    header = table.header
    if any(map(is_image_header, header)) or all(map(_is_familiar, header)):
        return
    advice = "add a header, a first line that names the columns, such as image,terms"
    if _is_numbered_like(header, [table.body[0].cells]):
        raise InputError(f"{table.path}: has no header, since line {line} reads like the next; {advice}")
    recurs = any(
        name in cells and len(set(cells) - {""}) > 1 for name, cells in zip(header, table.columns) if name
    )
    evident = named or any(map(_is_familiar, header)) or any(map(_is_file_name, table.body[0].cells))
    if recurs or not (evident or any(map(only_marks, table.columns))):
        confirm = "" if named else ", or else confirm it with `columns`"
        table.warn(f"line {line} is read as the header: {listing(header)}; if it is data, {advice}{confirm}")


def _without_descriptions(rows: list[Row], named: Sequence[str]) -> list[Row]:
    """The rows without those that describe the columns: cBioPortal's above the header, and TCGA's below."""
    above = next((i for i, row in enumerate(rows) if not row.cells[0].startswith("#")), 0)
    cells = rows[above].cells
    is_header = any(map(_is_familiar, cells)) or set(map(header_key, named)) & set(map(header_key, cells))
    if is_header and not any(_is_file_name(cell) for row in rows[: above + 1] for cell in row.cells):
        rows = rows[above:]
    if len(rows) > 2 and rows[2].cells[0].startswith("CDE_ID:"):
        return [rows[0], *rows[3:]]
    return rows


def _is_summary(row: Row) -> bool:
    """Whether a row has a word such as "Total", and otherwise only figures."""
    word, *figures = filter(None, row.cells)
    are_figures = all(re.fullmatch(r"[-+\d.,%\s]+", cell) for cell in figures)
    return bool(re.fullmatch(_SUMMARY, header_key(word))) and are_figures


def split_header(rows: list[Row], path: Path, named: Sequence[str] = ()) -> Table:
    """The table without its title and comments. ``named`` are headers that the user has given."""
    rows = _without_descriptions(rows, named)
    comments = {
        line: cells
        for line, cells in rows
        if cells[0].startswith(("# ", "```")) and not any(map(is_image_header, cells))
    }
    rows = [row for row in rows if row.line not in comments] or rows
    at = _find_header(rows, named)
    headless = at is None
    if at is None:
        at = next((i for i, row in enumerate(rows) if any(map(_is_file_name, row.cells))), 0) - 1
        header = ["image", "terms"]
    else:
        header = list(rows[at].cells)
    # Joined exports repeat the header.
    table = Table(path, header, [row for row in rows[at + 1 :] if row.cells != header])
    while len(table.body) > 1 and _is_summary(table.body[-1]):
        table.warn(f"line {table.body.pop().line} sums up the rows above it, and is left out")
    if not table.body:
        raise InputError(f"{path}: the table has a header but no rows")
    check_size(len(table.body), len(header), path)
    while len(header) > 1 and not header[-1]:
        header.pop()
    for line, cells in table.body:
        if headless and any(cells[len(header) :]):
            raise InputError(
                f"{path}, line {line}: has {len(cells)} cells, and the table has no header; add a first line "
                "that names the columns, or put quotes around a list of terms"
            )
        if any(cells[len(header) :]):
            raise InputError(
                f"{path}, line {line}: {len(cells)} cells under a header of {len(header)}; "
                "put quotes around a list of terms, or another separator between them"
            )
        cells[len(header) :] = []
        cells += [""] * (len(header) - len(cells))
    top = rows[at].line if at >= 0 else 0
    if doubtful := [
        cells[0]
        for line, cells in comments.items()
        if line > top and (any(cells[1:]) or _is_file_name(cells[0]))
    ]:
        table.warn(
            f"left out as comments: {listing(doubtful)}; if that is an image's name, write ./ before it"
        )
    if not headless:
        _check_is_header(table, top, named)
    return table


def find_image_column(table: Table, name: str | None, taken: Sequence[int] = ()) -> int:
    """The named column, or else the likeliest that is not ``taken``. Every row must have a value in it."""
    image = _likeliest(table, set(taken)) if name is None else table.find([name], "`image_column`")[0]
    for line, cells in table.body:
        if not cells[image]:
            raise InputError(
                f"{table.path}, line {line}: the image's name is missing from {table.header[image]!r}; "
                "fill it in, or name another column with `image_column`"
            )
    return image


def find_slide_column(table: Table, name: str | None) -> int:
    """The same for a table of patients and their files. No file may belong to two patients."""
    patients = [i for i, cell in enumerate(table.header) if is_patient_header(cell)]
    only_patients = len(patients) == len(table.header)
    image = find_image_column(table, name, () if only_patients else patients)
    if only_patients and name is None:
        table.warn(
            f"has no column of files, so {table.header[image]!r} is taken for their names; add a column such "
            "as FILENAME, or confirm this with `image_column`"
        )
    for i in patients:
        check_one_owner(table, image, i)
    return image


def check_one_owner(table: Table, image: int, column: int) -> None:
    """Refuse a file that is listed under two values of the column."""
    owners: dict[str, str] = {}
    for line, cells in table.body:
        if cells[column] and owners.setdefault(cells[image], cells[column]) != cells[column]:
            raise InputError(
                f"{table.path}, line {line}: {cells[image]!r} is listed under both {owners[cells[image]]!r} "
                f"and {cells[column]!r}; correct that, or name the column of files with `image_column`"
            )


def _likeliest(table: Table, taken: set[int]) -> int:
    """By the header and the cells together: a slide's id may stand beside the names of its tiles."""

    def rank(i: int) -> tuple[bool, ...]:
        key, cells = table.keys[i], table.columns[i][:200]
        named = is_image_header(key) and not only_marks(cells)
        files = sum(map(_is_file_name, cells)) > len(cells) / 2
        return (
            files,
            named and key.startswith(("image", "img", "file")),
            named or key == "image",
            key in _ID_HEADERS,
            key not in TERM_HEADERS and not re.fullmatch(INDEX_HEADER, key),
            key not in TERM_HEADERS and not (all(cells) and only_marks(cells)),
        )

    ranks = {i: rank(i) for i in range(len(table.header)) if i not in taken}
    if not ranks:
        raise InputError(f"{table.path}: no column is left for the images' names; give `image_column`")
    best = max(ranks, key=ranks.__getitem__)
    rivals = [i for i in ranks if ranks[i] == ranks[best] and table.columns[i] != table.columns[best]]
    if rivals and any(ranks[best][:3]):
        table.warn(
            f"the images' names are read from {table.header[best]!r}, not from "
            f"{listing(table.header[i] for i in rivals)}; say which with `image_column`"
        )
    return best
