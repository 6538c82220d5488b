"""What one cell of a table means: a missing value, a mark, a list of terms, a number or a grade."""

import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from numbers import Real
from pathlib import Path
from statistics import median
from typing import Any

from torchmil.core.errors import MAX_TABLE_CELLS, InputError, listing
from torchmil.core.types import Grade
from torchmil.io.tables import LIST_MARK, chosen_terms, clean

# The one list of words by which tables say that a value is not known.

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


# What one cell means, and the record of what a table's cells say.

# Spreadsheets save their two truth values in the user's language.
_TRUTHS = (
    "true/false wahr/falsch vrai/faux verdadero/falso verdadeiro/falso vero/falso waar/onwaar sant/falskt "
    "sand/falsk sann/usann tosi/epätosi prawda/fałsz pravda/nepravda igaz/hamis doğru/yanliş истина/ложь "
    "істина/хибність yes/no y/n t/f ja/nein oui/non да/нет 是/否"
)
YES = {"1", "x", "✓", "✔"} | {pair.split("/")[0] for pair in _TRUTHS.split()}
NO = {"0", "-1"} | {pair.split("/")[1] for pair in _TRUTHS.split()}
_MARKS = YES | NO | {"none"}

# Python escapes with a backslash within single quotes; our own lists double a quote within double quotes.
_LIST_ITEM = r"'((?:[^'\\]|\\.)*+)'|\"((?:[^\"]|\"\")*+)\"|(\d+)\b"
_OTHER_SEPARATORS = "\n\uff1b\uff0c\uff5c\u3001\u061b\u060c"  # full-width and Arabic commas and semicolons
# Full-width letters and digits, and the two capitals that casefold() does not bring to their lower case.
_PLAIN_LETTERS = {code + 0xFEE0: chr(code) for code in range(0x21, 0x7F)} | {ord("İ"): "i", ord("ẞ"): "ß"}


@lru_cache(maxsize=65536)
def term_key(term: str) -> str:
    """What the spellings of one term have in common.

    >>> [term_key(term) for term in ("Blue  Sky", "2.0", "İnek", "Maße")]
    ['blue sky', '2', 'inek', 'maße']
    """
    term = " ".join(term.split()).translate(_PLAIN_LETTERS)
    return re.sub(r"^(-?\d+)\.0+$", r"\1", "ß".join(part.casefold() for part in term.split("ß")))


@lru_cache(maxsize=1024)
def mark(cell: str) -> str:
    """A cell without letter case, and a number in one spelling.

    >>> [mark(cell) for cell in ("+1", "1,00", "0.00E+00", "-1.0", "Yes")]
    ['1', '1', '0', '-1', 'yes']
    """
    try:
        return repr(float(cell.replace(",", ".")) + 0.0).removesuffix(".0")
    except ValueError:
        return cell.casefold()


def mark_value(cell: str, blank: float) -> float:
    """1, 0 or NaN."""
    found = mark(cell)
    return 1.0 if found in YES else 0.0 if found in NO else math.nan if found else blank


def other_than_marks(cells: list[str]) -> set[str]:
    """The cells that are neither a mark nor a missing value."""
    return {cell for cell in set(cells) - missing_cells(cells) if mark(cell) not in _MARKS}


def only_marks(cells: list[str]) -> bool:
    return not other_than_marks(cells)


def holds_json(cell: str) -> bool:
    return bool(re.fullmatch(r'(\[\s*)?\{\s*(".*)?\}(\s*\])?', cell, re.DOTALL))


def split_terms(cell: str, separators: str) -> list[str]:
    """The terms in one cell."""
    if holds_json(cell):
        return _json_terms(cell)
    if cell.endswith(LIST_MARK):
        terms = cell.split(LIST_MARK)
    elif re.fullmatch(rf"[\[(](?:(?:{_LIST_ITEM})[, ]*)*[\])]", cell):  # a list, as pandas prints it
        terms = [
            re.sub(r"\\(['\\])", r"\1", single) + double.replace('""', '"') + number
            for single, double, number in re.findall(_LIST_ITEM, cell)
        ]
    else:
        terms = re.split(f"[{separators}{_OTHER_SEPARATORS}]", cell)
    return [term for term in map(clean, terms) if term]


def _json_terms(cell: str) -> list[str]:
    try:
        terms = chosen_terms(json.loads(cell))
    except (ValueError, TypeError, LookupError, RecursionError):
        terms = None
    if terms is None:
        raise InputError(f"the cell {cell[:60]!r} holds JSON of an unknown layout; write its terms as a;b")
    return [term for term in map(clean, terms) if term]


def check_size(images: int, terms: int, path: Path) -> None:
    """Refuse a label matrix before it is built."""
    if images * terms > MAX_TABLE_CELLS:
        raise InputError(
            f"{path}: {images:,} images x {terms:,} terms is over the limit of {MAX_TABLE_CELLS:,} cells"
        )


class Marks:
    """What some columns say: image -> term -> 1, 0 or NaN, with ``default`` wherever they say nothing.

    Attributes:
        unknown: the images of which they say nothing at all.
    """

    def __init__(self) -> None:
        self.default = 0.0
        self.images: dict[str, dict[str, float]] = defaultdict(dict)
        self.unknown: set[str] = set()
        self._spellings: dict[str, Counter[str]] = defaultdict(Counter)

    def add(self, image: str, term: str, value: float) -> bool:
        """False if it contradicts an earlier row."""
        found, key = self.images[image], term_key(term)
        self._spellings[key][" ".join(term.split())] += 1
        earlier = found.get(key, math.nan)
        found[key] = earlier if math.isnan(value) else value
        return math.isnan(earlier) or found[key] == earlier

    def spellings(self) -> dict[str, str]:
        """The commonest spelling of each key; in a tie, the shortest and then lower case.

        Capitals hide a sharp s and a dotless i, so a term that is only ever another in capitals joins it.
        """
        best = {
            key: max(
                seen, key=lambda spelling: (seen[spelling], -len(spelling), spelling.islower(), spelling)
            )
            for key, seen in self._spellings.items()
        }
        for key in [key for key in best if not key.isascii()]:
            capitals = {key.upper(), key.title(), key.capitalize()}
            for other in set(map(term_key, capitals)) & best.keys():
                if self._spellings[other].keys() <= capitals:
                    best[other] = best[key]
        return best


# A column of numbers, as spreadsheets of any language save it.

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


# The order of some grades, where their names leave no doubt.

_ROMAN = ("0", "i", "ii", "iii", "iv", "v", "vi")
_NUMBERED = rf"(\D*?)(?:(-?\d+(?:[.,]\d+)?)|\b({'|'.join(_ROMAN)}))([a-c]\d?|\+)?"
_GRADE_WORDS = (
    ("low", "intermediate|medium|moderate|mid", "high"),
    ("none|absent|normal|negative", "minimal", "mild|weak", "moderate", "severe|strong|marked"),
    ("well", "moderate|moderately", "poor|poorly", "undifferentiated"),
)
_MOST_GRADES = 30


def evident_order(grades: Sequence[Grade]) -> list[Any]:
    """Different grades, lowest first. Where their order is not evident, the error says how to give it.

    >>> evident_order(["Stage IV", "Stage IIA", "Stage I"]), evident_order(["high", "low"])
    (['Stage I', 'Stage IIA', 'Stage IV'], ['low', 'high'])
    """
    if len(grades) > _MOST_GRADES:
        raise InputError(
            f"there are {len(grades)} different grades; for measurements, use `task='regression'`"
        )
    if (ordered := in_order(grades)) is None:
        raise InputError(
            f"the order of the grades {listing(sorted(map(str, grades)), 12)} is not evident; list them from "
            "the lowest to the highest with `grades`"
        )
    return ordered


def in_order(grades: Sequence[Grade]) -> list[Any] | None:
    """As `evident_order`, but None in place of an error."""
    if all(isinstance(grade, Real) for grade in grades):
        return sorted(grades)
    names = [str(grade).strip().casefold() for grade in grades]
    for ranks in (_by_numbers(names), *(_by_words(names, words) for words in _GRADE_WORDS)):
        if ranks is not None and len(set(ranks)) == len(grades):
            return [grade for _, grade in sorted(zip(ranks, grades))]
    return None


def _by_numbers(names: list[str]) -> list[Any] | None:
    """For names that differ only in a number and the letter after it, such as G2 or Stage IIIA."""
    matches = [match for name in names if (match := re.fullmatch(_NUMBERED, name))]
    if len(matches) < len(names) or len({match[1].strip() for match in matches}) > 1:
        return None
    ranks = []
    for prefix, digits, roman, suffix in (match.groups("") for match in matches):
        number = float(digits.replace(",", ".")) if digits else _ROMAN.index(roman)
        ranks.append((abs(number) if prefix else number, suffix))  # in "G-2", the dash is no sign
    return ranks


def _by_words(names: list[str], words: Sequence[str]) -> list[int] | None:
    bare = [re.sub(r"[ _-]+(grade|risk|differentiated)$", "", name) for name in names]
    ranks = [i for name in bare for i, pattern in enumerate(words) if re.fullmatch(pattern, name)]
    return ranks if len(ranks) == len(names) else None
