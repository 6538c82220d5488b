"""A column of numbers, as spreadsheets of any language save it."""

import math
import re
from collections.abc import Sequence
from statistics import median

from torchmil.errors import InputError
from torchmil.io.missing import is_missing

_SIGN = "[-+]?"
_EXPONENT = r"([eE][-+]?\d+)?"
# Each way of writing a number, by its decimal mark. The other mark may set the thousands apart.
_PATTERNS = {
    ".": rf"{_SIGN}([1-9]\d{{0,2}}(,\d{{3}})+(\.\d*)?|(\d+\.?\d*|\.\d+){_EXPONENT})",
    ",": rf"{_SIGN}([1-9]\d{{0,2}}(\.\d{{3}})+(,\d*)?|(\d+,?\d*|,\d+){_EXPONENT})",
}


def is_number(cell: str) -> bool:
    return any(re.fullmatch(pattern, _plain(cell)) for pattern in _PATTERNS.values())


def _plain(cell: str) -> str:
    return re.sub(r"(?<=\d)[ \u202f'](?=\d{3})", "", cell).replace("\u2212", "-")


def read_numbers(cells: Sequence[str], where: str, header: str) -> list[float]:
    """The cells' values, with NaN for a gap. ``where`` names the column in messages.

    >>> read_numbers(["0,5", "1.200,25", "[Not Available]"], "the column 'purity'", "purity")
    [0.5, 1200.25, nan]
    """
    filled = [_plain(cell) for cell in cells if not is_missing(cell)]
    if text := [cell for cell in filled if not is_number(cell)]:
        raise InputError(f"{where} has {text[0]!r}, which is no number; correct it, or leave it blank")
    marks = [mark for mark, form in _PATTERNS.items() if all(re.fullmatch(form, cell) for cell in filled)]
    if not marks:
        raise InputError(f"{where} has both decimal points and decimal commas; write all its numbers one way")
    if len(marks) == 2 and (doubtful := [cell for cell in filled if "," in cell]):
        raise InputError(
            f"{where} has {doubtful[0]!r}, whose comma may mark decimals or thousands; save the column with "
            "a decimal point, and with nothing between the thousands"
        )
    if len(marks) == 2 and (dotted := _dotted_thousands(filled, header)):
        raise InputError(
            f"{where} has {dotted!r}, whose point may mark decimals or thousands; save the column with "
            "nothing between the thousands, or with four decimals"
        )
    rewrite = str.maketrans({",": ""} if marks[0] == "." else {".": "", ",": "."})
    return [math.nan if is_missing(cell) else float(_plain(cell).translate(rewrite)) for cell in cells]


def _dotted_thousands(cells: list[str], header: str) -> str | None:
    """A cell such as 1.204 in a column of days, or one that would be small beside the whole numbers."""
    dotted = [cell for cell in cells if "." in cell]
    whole = [abs(float(cell)) for cell in cells if "." not in cell]
    if not dotted:
        return None
    counts_days = re.search(r"day|tage|jours|d[ií]as", header, re.IGNORECASE)
    beside_larger = bool(whole) and median(whole) > median(abs(float(cell)) for cell in dotted)
    return dotted[0] if counts_days or beside_larger else None
