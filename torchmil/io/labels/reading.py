"""Read `Labels` from a table or from class folders."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from torchmil.core.errors import InputError, listing
from torchmil.core.types import Grade
from torchmil.io.files import PathLike
from torchmil.io.folders import FEATURE_SUFFIXES, IMAGE_SUFFIXES, find_files, match_names
from torchmil.io.labels.cells import Marks, check_size, term_key
from torchmil.io.labels.columns import read_named, read_unnamed
from torchmil.io.labels.headers import (
    INDEX_HEADER,
    Table,
    check_one_owner,
    find_image_column,
    find_slide_column,
    split_header,
)
from torchmil.io.labels.labels import Labels
from torchmil.io.labels.outcomes import OutcomeColumns, read_outcome
from torchmil.io.tables import Row, header_key, read_rows

# Join a table of patients to the table of their slides.


def join_tables(
    patients: Table, slides: Table, on: str | None, image_column: str | None
) -> tuple[Table, int, list[int]]:
    """A row for each slide and each row of its patient; which column names the files; which were joined."""
    pairs = _shared_columns(patients, slides, on)
    mine, theirs = [i for i, _ in pairs], [j for _, j in pairs]
    image = find_slide_column(slides, image_column)
    for j in theirs:
        check_one_owner(slides, image, j)
    rows_of = defaultdict(list)
    for row in patients.body:
        rows_of[_identity(row, mine)].append(row)
    fits = [rows_of.get(key, []) if any(key := _identity(row, theirs)) else [] for row in slides.body]
    shared = listing(patients.header[i] for i in mine)
    lost = [name for name, rows in zip(slides.columns[image], fits) if not rows]
    if lost and len(pairs) > 1:
        raise InputError(
            f"{patients.path} and {slides.path} share the columns {shared}, which do not all agree for "
            f"{listing(lost, 3)}; {_advice(patients, slides)}"
        )
    if not any(fits):
        raise InputError(
            f"{slides.path}: no value of {shared}, such as {slides.columns[theirs[0]][0]!r}, is in "
            f"{patients.path}, which has {patients.columns[mine[0]][0]!r}; {_advice(patients, slides)}"
        )
    if lost:
        slides.warn(f"left out {len(lost)} whose {shared} is not in {patients.path}: {listing(lost)}")
    present = {_identity(row, theirs) for row in slides.body}
    if alone := [rows[0].cells[mine[0]] for key, rows in rows_of.items() if key not in present]:
        patients.warn(f"left out {len(alone)} whose {shared} is not in {slides.path}: {listing(alone)}")

    known = set(patients.keys)
    added = [j for j, key in enumerate(slides.keys) if key not in known or j == image]
    header = patients.header + [slides.header[j] for j in added]
    # Where both tables have that header, it stays with the patients' column.
    if slides.keys[image] in known:
        header[len(patients.header) + added.index(image)] = ""
    check_size(sum(map(len, fits)), len(header), patients.path)
    body = [
        Row(row.line, row.cells + [slide.cells[j] for j in added])
        for slide, rows in zip(slides.body, fits)
        for row in rows
    ]
    return Table(patients.path, header, body), len(patients.header) + added.index(image), mine


def _identity(row: Row, columns: list[int]) -> tuple[str, ...]:
    return tuple(term_key(row.cells[i]) for i in columns)


def _shared_columns(patients: Table, slides: Table, on: str | None) -> list[tuple[int, int]]:
    if on is not None:
        left, _, right = (on, "", on) if on in patients.header else map(str.strip, on.partition("="))
        return [(patients.find([left], "`join_on`")[0], slides.find([right or left], "`join_on`")[0])]
    places = {key: j for j, key in enumerate(slides.keys) if not re.fullmatch(INDEX_HEADER, key)}
    pairs = [(i, places[key]) for i, key in enumerate(patients.keys) if key in places]
    if not pairs:
        raise InputError(
            f"{patients.path} ({listing(patients.header)}) and {slides.path} ({listing(slides.header)}) "
            f"share no column; {_advice(patients, slides)}"
        )
    return pairs


def _advice(patients: Table, slides: Table) -> str:
    """Name the two columns that have the most values in common."""
    mine, theirs = (
        [set(map(term_key, cells)) - {""} for cells in each.columns] for each in (patients, slides)
    )
    count, i, j = max((len(a & b), i, j) for i, a in enumerate(mine) for j, b in enumerate(theirs))
    if count == 0:
        return "no column holds the same ids in both, so write them alike"
    example = f"{patients.header[i]}={slides.header[j]}"
    return f"name the columns to join on with `join_on='LEFT=RIGHT'`, such as `join_on={example!r}`"


# Reading the labels.

_TABLE_OPTIONS = ("image_column", "encoding", "sheet", "slides", "join_on")


def read_labels(
    path: PathLike,
    *,
    columns: Sequence[str] | str | None = None,
    image_column: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    slides: PathLike | None = None,
    join_on: str | None = None,
    task: str = "auto",
    time_column: str | None = None,
    event_column: str | None = None,
    censored_column: str | None = None,
    grades: Sequence[Grade] | None = None,
) -> Labels:
    """Read a CSV, TSV, xlsx, JSON or JSON Lines table, or a folder with one subfolder per class.

    Tables may list the terms in one column, give one row per (image, term), or have one column per
    term. Terms that differ only in letter case or spacing are one term, in its commonest spelling.

    Args:
        path: the table or the folder.
        columns: the label columns. In them a blank, NA, Not Reported or the like
            is unknown.
        image_column: the column that names the files.
        encoding: that of the text files, if it is neither Unicode nor Windows-1252.
        sheet: the name of a sheet of ``path``.
        slides: a table of each patient's files, which is joined to ``path`` on their shared column.
        join_on: the column to join on, or "LEFT=RIGHT" for its names in ``path`` and in ``slides``.
        task: with "classes", a cell such as "Carcinoma, NOS" is one class, and no list of terms. With
            "regression" or "ordinal", the one label column holds numbers or grades.
        time_column, event_column: for survival, the time of follow-up, and 1 or Dead for an event.
        censored_column: in place of ``event_column``, a column in which 1 means that there was no event.
        grades: the grades from the lowest to the highest, if their order is not evident.
    """
    path = Path(path)
    named = [columns] if isinstance(columns, str) else list(map(str, () if columns is None else columns))
    outcome = OutcomeColumns(task, named, time_column, event_column, censored_column, grades)
    if join_on is not None and slides is None:
        raise InputError("`join_on` needs `slides`")
    if path.is_dir():
        if outcome.kind:
            raise InputError(f"{path}: is a folder of classes, and {outcome.kind} needs a table")
        if named or sheet or join_on or (slides is None and (image_column or encoding)):
            raise InputError(f"{path}: is a folder of classes, so it has no columns, sheets or encoding")
        labels = _read_class_folders(path)
        if slides is None:
            return labels
        return add_slide_columns(labels, read_slides(slides, image_column=image_column, encoding=encoding))

    table, image, joined = _read_table(path, outcome.headers, image_column, encoding, sheet, slides, join_on)
    if outcome.kind:
        labels = read_outcome(table, image, outcome)
        used = table.find(labels.label_columns, "`columns`")
        return replace(labels, columns=_other_columns(table, image, {image, *used}))
    table.task = task
    if named:
        parts, used = read_named(table, image, table.find(named, "`columns`"))
    else:
        parts, used = read_unnamed(table, image, joined)
    return replace(
        _from_marks(list(dict.fromkeys(table.columns[image])), parts, path),
        columns=_other_columns(table, image, {image, *used}),
        label_columns=[table.header[i] for i in used],
        read_with={"columns": named} if named else {},
    )


def _read_table(
    path: Path,
    named: list[str],
    image_column: str | None,
    encoding: str | None,
    sheet: str | None,
    slides: PathLike | None,
    join_on: str | None,
) -> tuple[Table, int, list[int]]:
    """The table, joined to that of the slides if there is one; its column of files; and those of the join."""
    hints = [*named, *filter(None, [image_column, *(join_on or "").split("=")])]
    rows = read_rows(path, encoding, sheet)
    if slides is None:
        table = split_header(rows, path, hints)
        taken = [i for i, key in enumerate(table.keys) if key in map(header_key, named)]
        return table, find_image_column(table, image_column, taken), []
    files = split_header(read_rows(Path(slides), encoding), Path(slides), hints)
    return join_tables(split_header(rows, path, named or files.header), files, join_on, image_column)


def read_columns(path: Path, named: list[str], **options: Any) -> Labels:
    """A table that has the ``named`` columns, as `Labels` without terms. Options are `read_labels`'."""
    table, image, _ = _read_table(path, named, **dict.fromkeys(_TABLE_OPTIONS) | options)
    return _without_terms(table, image)


def _without_terms(table: Table, image: int) -> Labels:
    images = list(dict.fromkeys(table.columns[image]))
    return Labels(images, [], np.zeros((len(images), 0)), _other_columns(table, image, {image}), table.path)


def read_slides(
    path: PathLike, *, image_column: str | None = None, encoding: str | None = None, sheet: str | None = None
) -> Labels:
    """A table of files and their patients, as `Labels` that have columns but no terms."""
    path = Path(path)
    table = split_header(read_rows(path, encoding, sheet), path, [image_column] if image_column else [])
    return _without_terms(table, find_slide_column(table, image_column))


def add_slide_columns(labels: Labels, slides: Labels) -> Labels:
    """The labels of class folders or of a bag file, with the columns of a table that lists the same files."""
    advice = "give each of them a row there, or name the column of files with `image_column`"
    rows = match_names(labels.images, slides.images, slides.path, labels.path or "the labels", advice)
    return replace(labels, columns=labels.columns | slides.select(rows).columns)


def _other_columns(table: Table, image: int, used: Collection[int]) -> dict[str, list[str]]:
    """Each image's first value in the columns that hold no terms."""
    found = {}
    for i, header in enumerate(table.header):
        if header and i not in used and header not in found:
            values: dict[str, str] = {}
            for name, cell in zip(table.columns[image], table.columns[i]):
                values[name] = values.get(name) or cell
            found[header] = list(values.values())
    return found


def _from_marks(images: list[str], parts: list[Marks], path: Path) -> Labels:
    spellings = [part.spellings() for part in parts]
    terms = sorted({term for spelling in spellings for term in spelling.values()}, key=term_key)
    check_size(len(images), len(terms), path)
    row_of, column_of = ({name: i for i, name in enumerate(names)} for names in (images, terms))
    matrix = np.zeros((len(images), len(terms)), dtype=np.float32)
    for part, spelling in zip(parts, spellings):
        mine = [column_of[term] for term in spelling.values()]
        matrix[:, mine] = part.default
        for image, found in part.images.items():
            matrix[row_of[image], [column_of[spelling[key]] for key in found]] = list(found.values())
        for image in part.unknown:
            matrix[row_of[image], mine] = np.nan
    return Labels(images, terms, matrix, {}, path, sum(part.default for part in parts))


def _read_class_folders(folder: Path) -> Labels:
    names = find_files(folder, IMAGE_SUFFIXES) or find_files(folder, FEATURE_SUFFIXES)
    if loose := [name for name in names if "/" not in name]:
        raise InputError(
            f"{folder}: labels by folder need a subfolder per class, but {listing(loose, 3)} lie in none"
        )
    if not names:
        raise InputError(f"{folder}: no class folders with images in it")
    marks = Marks()
    for name in names:
        marks.add(name, name.split("/")[0], 1.0)
    return _from_marks(names, [marks], folder)
