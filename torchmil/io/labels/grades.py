"""The order of some grades, where their names leave no doubt."""

import re
from collections.abc import Sequence
from numbers import Real
from typing import Any

from torchmil.errors import InputError, listing

_ROMAN = ("0", "i", "ii", "iii", "iv", "v", "vi")
_NUMBERED = rf"(\D*?)(?:(-?\d+(?:[.,]\d+)?)|\b({'|'.join(_ROMAN)}))([a-c]\d?|\+)?"
_WORDS = (
    ("low", "intermediate|medium|moderate|mid", "high"),
    ("none|absent|normal|negative", "minimal", "mild|weak", "moderate", "severe|strong|marked"),
    ("well", "moderate|moderately", "poor|poorly", "undifferentiated"),
)
_MOST_GRADES = 30


def evident_order(grades: Sequence[Any]) -> list[Any]:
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


def in_order(grades: Sequence[Any]) -> list[Any] | None:
    """As `evident_order`, but None in place of an error."""
    if all(isinstance(grade, Real) for grade in grades):
        return sorted(grades)
    names = [str(grade).strip().casefold() for grade in grades]
    for ranks in (_by_numbers(names), *(_by_words(names, words) for words in _WORDS)):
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
