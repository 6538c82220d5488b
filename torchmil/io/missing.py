"""The one list of words by which tables say that a value is not known."""

from collections.abc import Iterable

NO_CALL = "[no call]"
"""What a table of predictions has in place of the terms of an input that the model cannot judge."""

_SIGNS = {"", "?", "-", "--", "---", ".", "\u2013", "\u2014"}
_WORDS = {"na", "n/a", "n.a.", "#n/a", "<na>", "nan", "nat", "null", "unknown"}
_PHRASES = {
    *("not available", "not applicable", "not evaluated", "not reported", "not recorded", "not known"),
    *("not assessed", "not specified", "not allowed to collect", "not performed", "no data"),
}
_ONLY_IN_BRACKETS = {"discrepancy", "pending", "missing", NO_CALL.strip("[]")}
_TICKS = {"x", "✓", "✔"}


def is_missing(cell: str) -> bool:
    """Whether a cell says that its value is not known.

    >>> [is_missing(cell) for cell in ("", "NA", "Not Reported", "[Unknown]", "none")]
    [True, True, True, True, False]
    """
    text = cell.strip(" \t").casefold()
    return text in _SIGNS or text in _WORDS or is_missing_phrase(text)


def is_missing_phrase(cell: str) -> bool:
    """Whether it says so in a way that cannot be a name, as "NA" and "unknown" can."""
    text = cell.strip().casefold().replace("_", " ")
    if text.startswith("[") and text.endswith("]"):
        return text[1:-1] in _PHRASES | _WORDS | _ONLY_IN_BRACKETS
    return text in _PHRASES


def missing_cells(column: Iterable[str]) -> set[str]:
    """The cells of a column that are missing values. Beside a plus or a tick, a dash means "no" instead.

    >>> missing_cells(["2", "-"]), missing_cells(["+", "-", "NA"])
    ({'-'}, {'NA'})
    """
    cells = set(column)
    missing = set(filter(is_missing, cells))
    if any(cell.endswith("+") or cell.casefold() in _TICKS for cell in cells):
        missing.discard("-")
    return missing
