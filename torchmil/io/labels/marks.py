"""What one cell means, and the record of what a table's cells say."""

import json
import math
import re
from collections import Counter, defaultdict
from functools import lru_cache
from pathlib import Path

from torchmil.errors import InputError
from torchmil.io.labelling_tools import chosen_terms
from torchmil.io.missing import missing_cells
from torchmil.io.tables import LIST_MARK, clean
from torchmil.limits import MAX_TABLE_CELLS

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
