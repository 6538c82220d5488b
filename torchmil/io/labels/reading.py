"""Read `Labels` from a table or from class folders."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from torchmil.errors import InputError, listing
from torchmil.io.atomic import PathLike
from torchmil.io.folders import FEATURE_SUFFIXES, IMAGE_SUFFIXES, find_files, match_names
from torchmil.io.labels.headers import Table, find_image_column, find_slide_column, split_header
from torchmil.io.labels.joining import join_tables
from torchmil.io.labels.labels import Labels
from torchmil.io.labels.layouts import read_named, read_unnamed
from torchmil.io.labels.marks import Marks, check_size, term_key
from torchmil.io.labels.outcomes import OutcomeColumns, read_outcome
from torchmil.io.tables import header_key, read_rows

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
    grades: Sequence[str] | None = None,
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
