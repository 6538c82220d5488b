"""Annotations as CSV and JSON Lines. Terms and names stay text in each."""

import csv
import json
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from torchmil.annotation import Annotation
from torchmil.io.atomic import atomic_path
from torchmil.io.missing import NO_CALL
from torchmil.io.tables import header_key

Writer = Callable[[Annotation], object]
SetOf = Callable[[Annotation], list[str] | None]


def as_text(cell: str) -> str:
    """An apostrophe keeps a spreadsheet from running a cell as a formula. `read_labels` takes it off again.

    >>> as_text("=1+1"), as_text("cow")
    ("'=1+1", 'cow')
    """
    return (
        f"'{cell}"
        if cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r"))
        else cell
    )


def as_list(terms: Sequence[str]) -> str:
    """Terms in one cell, in a form that `read_labels` gives back whole.

    >>> as_list(["cow", "=1"]), as_list(["a;b", "cow"])
    ("cow;'=1", '["a;b", "cow"]')
    """
    # Other scripts have commas and semicolons of their own.
    foreign = any(
        not sign.isascii() and unicodedata.category(sign) in ("Po", "Sm") for sign in "".join(terms)
    )
    if foreign or any(re.search(r"[;|,\r\n]|^[\[(]", term) for term in terms):
        return "[" + ", ".join('"' + term.replace('"', '""') + '"' for term in terms) + "]"
    # Each term is guarded, since a spreadsheet may be set to split at semicolons.
    return ";".join(map(as_text, terms))


@contextmanager
def text_file(path: Path) -> Iterator[TextIO]:
    """An atomic UTF-8 file."""
    with (
        atomic_path(path) as partial,
        partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        yield file


class ScoreTable:
    """A CSV with some fixed columns, and then a column per term."""

    def __init__(self, file: TextIO, fixed: list[str], terms: Sequence[str]) -> None:
        # Before Python 3.13, csv quotes a carriage return only if its own lines end with one.
        self._file = file
        self._rows = csv.writer(self, lineterminator="\r\n")
        taken = set(map(header_key, fixed))
        self.add(
            [*fixed, *(f"score:{term}" if header_key(term) in taken else as_text(term) for term in terms)]
        )

    def add(self, row: Iterable[Any]) -> None:
        self._rows.writerow(row)

    def write(self, line: str) -> None:
        """Take one finished row from the csv module, and end it with a plain newline."""
        self._file.write(line.removesuffix("\r\n") + "\n")


def csv_writer(
    file: TextIO, terms: Sequence[str], set_of: SetOf | None = None, areas: bool = False, mm2: bool = False
) -> Writer:
    """One row per image: its name, its terms, its set if wanted, and each term's confidence and area."""
    shares = [f"area:{term}" for term in terms] if areas else []
    shares += [f"mm2:{term}" for term in terms] if mm2 else []
    table = ScoreTable(file, ["image", "terms", "set"] if set_of else ["image", "terms"], [*terms, *shares])

    def write(result: Annotation) -> None:
        lists = [result.terms, set_of(result)] if set_of else [result.terms]
        calls = [NO_CALL if result.unfamiliar else as_list(each or ()) for each in lists]
        figures = [result.scores, *([result.areas] if areas else []), *([result.areas_mm2] if mm2 else [])]
        scores = (as_cell(each and each[term], 6) for each in figures for term in result.scores)
        table.add([as_text(result.name), *calls, *scores])

    return write


def answer_writer(file: TextIO, columns: Sequence[str], name: str, areas: bool, mm2: bool) -> Writer:
    """One row per image of an outcome: its answer, and how much of it raises that if wanted."""
    shares = [f"area:{name}"] * areas + [f"mm2:{name}"] * mm2
    table = ScoreTable(file, ["image"], [*columns, *shares, "unfamiliar"])

    def write(result: Annotation) -> None:
        figures = [*([result.areas] if areas else []), *([result.areas_mm2] if mm2 else [])]
        values = [*(result.answer or {}).values(), *(each[name] if each else "" for each in figures)]
        table.add([as_text(result.name), *map(as_cell, values), int(result.unfamiliar)])

    return write


def as_cell(value: Any, digits: int = 7) -> str:
    """A number, or text that stays text. None and NaN are blank."""
    if isinstance(value, str):
        return as_text(value)
    return "" if value is None or math.isnan(value) else f"{value:.{digits}g}"


def jsonl_writer(
    file: TextIO, terms: Sequence[str], set_of: SetOf | None = None, areas: bool = False, mm2: bool = False
) -> Writer:
    """One object per image, with each predicted term's best region, and every region's scores.

    An image with no call has null for all of those.
    """

    def write(result: Annotation) -> None:
        call = {
            **({"answer": result.answer} if result.answer else {}),
            "terms": result.terms,
            **({"set": set_of(result)} if set_of else {}),
            "scores": {term: float(f"{score:.6g}") for term, score in result.scores.items()},
            **({"areas": result.areas} if areas else {}),
            **({"areas_mm2": result.areas_mm2} if mm2 else {}),
            **({"not_outlined": result.not_outlined} if areas and result.not_outlined else {}),
            "top_regions": {term: result.top_region(term) for term in result.terms},
            "region_scores": result.region_scores.astype(float).round(5).tolist(),
        }
        if result.unfamiliar:
            call = dict.fromkeys(call) | {"unfamiliar": True}
        coords = {} if result.coords is None else {"coords": result.coords.tolist()}
        file.write(json.dumps({"image": result.name} | call | coords) + "\n")

    return write


def instance_writer(file: TextIO, terms: Sequence[str]) -> Writer:
    """One CSV row per region or instance, with its coordinates if it has any."""
    table = ScoreTable(file, ["image", "instance", "x", "y"], terms)

    def write(result: Annotation) -> None:
        places = [["", ""]] * len(result.region_scores) if result.centres is None else result.centres.tolist()
        for i, (place, scores) in enumerate(zip(places, result.region_scores.tolist())):
            table.add([as_text(result.name), i, *place, *(as_cell(score, 5) for score in scores)])

    return write
