"""Join a table of patients to the table of their slides."""

import re
import shlex
from collections import defaultdict

from torchmil.errors import InputError, listing
from torchmil.io.labels.headers import INDEX_HEADER, Table, check_one_owner, find_slide_column
from torchmil.io.labels.marks import check_size, term_key
from torchmil.io.tables import Row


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
    example = shlex.quote(f"{patients.header[i]}={slides.header[j]}")
    return f"name the columns to join on with `join_on='LEFT=RIGHT'`, such as `join_on={example!r}`"
