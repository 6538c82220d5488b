"""Tables on stdout, and messages on stderr."""

import json
import re
import sys
from collections.abc import Sequence
from typing import Any

NOTES: list[str] = []
"""The warnings and errors that the running command has said, for its report."""

# An argument in backticks, with or without a value. Or else a user's text, which is in quotes and stays.
_ARGUMENT = re.compile(r"`(?P<name>(Tiling\.)?[a-z_]+)(=(?P<value>[^`]+))?`|(?<!\w)'[^']*'(?!\w)")
_PLAIN_WORD = re.compile(r"^'([\w.+:=-]+)'$")
_FLAGS = {
    "columns": "--label-column",
    "covariates": "--labels",
    "Tiling.size": "--tile",
    "fit_masks": "torchmil fit-masks",
}


def plain(text: str) -> str:
    """One line, in which no character of a user's can steer the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def with_flags(message: str) -> str:
    """A message of the library, with its arguments spelt as the command line takes them.

    >>> with_flags("give `Tiling.size`, `top_k=2` or `task='ordinal'`; 'a `size`' is the user's own text")
    "give --tile, --top-k 2 or --task ordinal; 'a `size`' is the user's own text"
    """
    return _ARGUMENT.sub(_flag, message)


def _flag(found: re.Match[str]) -> str:
    name, value = found["name"], found["value"]
    if name is None:
        return found[0]
    flag = _FLAGS.get(name) or "--" + name.removeprefix("Tiling.").replace("_", "-")
    if value == "False":
        return flag.replace("--", "--no-")
    return flag if value in (None, "True") else flag + " " + _PLAIN_WORD.sub(r"\1", value)


def say(message: str) -> None:
    message = with_flags(message)
    if message.startswith(("warning: ", "error: ")):
        NOTES.append(plain(message.removeprefix("warning: ")))
    print(plain(message), file=sys.stderr)


def cell_text(value: Any) -> str:
    return "-" if value is None else f"{value:.3f}" if isinstance(value, float) else plain(str(value))


def print_table(rows: Sequence[Sequence[Any]], text_columns: int = 1) -> None:
    """Aligned columns: text to the left, then numbers to the right."""
    cells = [[cell_text(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    for row in cells:
        padded = (
            cell.ljust(w) if i < text_columns else cell.rjust(w)
            for i, (cell, w) in enumerate(zip(row, widths))
        )
        print("  ".join(padded).rstrip())


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))
