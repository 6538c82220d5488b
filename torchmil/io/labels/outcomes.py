"""Read a table's column of numbers or of grades, or its two columns of follow-up."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from torchmil.core.errors import InputError, listing
from torchmil.core.types import Grade
from torchmil.io.labels.cells import NO, YES, evident_order, mark, missing_cells, read_numbers, term_key
from torchmil.io.labels.headers import INDEX_HEADER, Table
from torchmil.io.labels.labels import Labels

OUTCOMES = ("regression", "ordinal", "survival")
_EVENT_STATES = r"dead|deceased|died|event|progress(ed|ion)|recurred(/progressed)?|relapsed?"
_EVENTLESS_STATES = r"alive|living|censored|(disease|progression|event)[ -]?free|no event"
# What a header says that a 1 stands for.
_SAYS_CENSORED = r"(?<!un)(?<!not)(?<!non)(cens|cnsr)|alive|living|surviv(ed|or)|free$|^no(event|death)"
_SAYS_EVENT = r"event|dead|death|died|deceased|(un|not|non)cens|relapse|recur|progress"


class OutcomeColumns(NamedTuple):
    """What the user said of a table's outcome. The fields are `read_labels`' arguments."""

    task: str
    named: list[str]
    time: str | None
    event: str | None
    censored: str | None
    grades: Sequence[Grade] | None

    @property
    def kind(self) -> str | None:
        """The outcome that the options ask for, or None for terms and classes."""
        follow_up = self.time or self.event or self.censored
        implied = "survival" if follow_up else None if self.grades is None else "ordinal"
        if implied and self.task not in ("auto", implied):
            options = "`time_column` and its event" if follow_up else "`grades`"
            raise InputError(f"{options} mean the task {implied}, and not {self.task}; leave them out")
        return implied or (self.task if self.task in OUTCOMES else None)

    @property
    def headers(self) -> list[str]:
        return [*self.named, *filter(None, (self.time, self.event, self.censored))]


def read_outcome(table: Table, image: int, asked: OutcomeColumns) -> Labels:
    """Labels without the table's other columns."""
    grades: list[Grade] = []
    if asked.kind == "survival":
        used, values = _follow_up(table, asked)
    else:
        used = [_only_column(table, image, asked)]
        if asked.kind == "ordinal":
            grades, positions = _grades(table, used[0], asked.grades)
            values = [positions]
        else:
            values = [_numbers(table, used[0])]
    headers = [table.header[i] for i in used]
    rows = _by_image(table, image, np.array(values).T)
    matrix = np.array(list(rows.values()))
    status = "censored_column" if asked.censored else "event_column"
    read_with = dict(zip(("time_column", status), headers)) if len(used) == 2 else {"columns": headers}
    return Labels(
        list(rows), headers, matrix, {}, table.path, math.nan, headers, asked.kind, grades, read_with
    )


def _where(table: Table, column: int) -> str:
    return f"{table.path}: the column {table.header[column]!r}"


def _numbers(table: Table, column: int) -> list[float]:
    return read_numbers(table.columns[column], _where(table, column), table.header[column])


def _only_column(table: Table, image: int, asked: OutcomeColumns) -> int:
    others = [i for i, key in enumerate(table.keys) if i != image and not re.fullmatch(INDEX_HEADER, key)]
    chosen = table.find(asked.named, "`columns`") or others
    if len(chosen) != 1:
        raise InputError(
            f"{table.path}: {asked.kind} learns one column; name it with `columns`, from "
            f"{listing((table.header[i] for i in chosen), 20)}"
        )
    return chosen[0]


def _by_image(table: Table, image: int, values: np.ndarray) -> dict[str, np.ndarray]:
    """Each image's row of values. A table may repeat an image, but not contradict itself."""
    rows: dict[str, np.ndarray] = {}
    for (line, cells), row in zip(table.body, values):
        earlier = rows.get(cells[image], row)
        if (np.abs(earlier - row) > 0).any():
            raise InputError(f"{table.path}, line {line}: contradicts an earlier row on {cells[image]!r}")
        rows[cells[image]] = np.fmax(earlier, row)
    return rows


def _grades(table: Table, column: int, order: Sequence[Grade] | None) -> tuple[list[Grade], list[float]]:
    """The grades in order, and each cell's position among them."""
    cells = table.columns[column]
    missing = missing_cells(cells)
    spellings = {mark(term_key(cell)): cell for cell in reversed(cells) if cell not in missing}
    try:
        grades = evident_order(list(spellings.values())) if order is None else list(order)
    except InputError as error:
        raise InputError(f"{_where(table, column)}: {error}") from error
    position = {mark(term_key(str(grade))): i for i, grade in enumerate(grades)}
    if len(position) < len(grades):
        raise InputError(f"`grades` names a grade twice: {listing(grades)}")
    if unlisted := [cell for key, cell in spellings.items() if key not in position]:
        table.warn(f"{listing(unlisted)} in {table.header[column]!r} is not among `grades`, so it is unknown")
    return grades, [position.get(mark(term_key(cell)), math.nan) for cell in cells]


def _follow_up(table: Table, asked: OutcomeColumns) -> tuple[list[int], list[list[float]]]:
    """The columns of the time and of the event, and their values."""
    if not asked.headers and {"time", "event"} <= set(table.keys):
        asked = asked._replace(time="time", event="event")
    if asked.named or not asked.time or bool(asked.event) == bool(asked.censored):
        raise InputError(
            "survival needs `time_column`, and either `event_column`, or `censored_column` if 1 means that "
            "there was no event; it takes no `columns`"
        )
    (time,) = table.find([asked.time], "`time_column`")
    option = "`event_column`" if asked.event else "`censored_column`"
    (status,) = table.find([asked.event or asked.censored or ""], option)
    times = _numbers(table, time)
    for (line, _), value in zip(table.body, times):
        if value < 0:
            raise InputError(
                f"{table.path}, line {line}: {table.header[time]!r} has the negative time {value:g}; "
                "correct it, or leave it blank"
            )
    events = _events(table, status, bool(asked.censored))
    untimed = [math.isnan(value) for value, event in zip(times, events) if event == 0]
    if 2 * sum(untimed) > len(untimed):
        raise InputError(
            f"{_where(table, time)} is blank for {sum(untimed)} of the {len(untimed)} rows without an event; "
            "give them the time of their last follow-up, or the model would learn from the events alone"
        )
    return [time, status], [times, events]


def _events(table: Table, column: int, censored: bool) -> list[float]:
    """1 for an event, 0 for none, and NaN for unknown."""
    where = _where(table, column)
    missing = missing_cells(table.columns[column])
    cells = ["" if cell in missing else cell for cell in table.columns[column]]
    states = {cell: _state(cell) for cell in set(cells) - {""}}
    if None not in states.values():
        return [float(states[cell] is True) if cell else math.nan for cell in cells]
    cells = [mark(re.sub(r"^([01]):.*", r"\1", cell)) for cell in cells]
    found = set(cells) - {""}
    if not found <= (YES | NO) - {"-1", "x"}:
        raise InputError(f"{where} has {listing(sorted(found))}; events must be 0 and 1, or Alive and Dead")
    key = table.keys[column]
    if not censored and re.search(_SAYS_CENSORED, key):
        raise InputError(
            f"{where} seems to have 1 for a censored patient, who had no event; give it as "
            "`censored_column`, or rename it if 1 does mean an event"
        )
    if censored and re.search(_SAYS_EVENT, key) and not re.search(_SAYS_CENSORED, key):
        raise InputError(f"{where} seems to have 1 for an event; give it as `event_column`, or rename it")
    return [float((cell in YES) != censored) if cell else math.nan for cell in cells]


def _state(cell: str) -> bool | None:
    """Whether a word says that the event came, or None if it does not say. cBioPortal writes "1:DECEASED"."""
    word = re.sub(r"^[01]:\s*", "", cell).casefold()
    if re.fullmatch(_EVENTLESS_STATES, word):
        return False
    return True if re.fullmatch(_EVENT_STATES, word) else None
