"""Tables on stdout, and messages on stderr."""

import json
import sys
from collections.abc import Sequence
from typing import Any

NOTES: list[str] = []
"""The warnings and errors that the running command has said, for its report."""


def plain(text: str) -> str:
    """One line, in which no character of a user's can steer the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def say(message: str) -> None:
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
