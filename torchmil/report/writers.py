"""Annotations as CSV, JSON Lines and overlay files. Terms and names stay text in each."""

import csv
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any, TextIO

from torchmil.annotation import Annotation
from torchmil.io.atomic import atomic_path

Writer = Callable[[Annotation], object]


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


@contextmanager
def text_file(path: Path) -> Iterator[TextIO]:
    """An atomic UTF-8 file."""
    with (
        atomic_path(path) as partial,
        partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        yield file


def _table(file: TextIO, fixed: list[str], terms: Sequence[str]) -> Any:
    table = csv.writer(file, lineterminator="\n")
    table.writerow(
        [*fixed, *(f"score:{term}" if term.casefold() in fixed else as_text(term) for term in terms)]
    )
    return table


def csv_writer(file: TextIO, terms: Sequence[str]) -> Writer:
    """One row per image: its name, its terms, and a column of confidences per term."""
    table = _table(file, ["image", "terms"], terms)

    def write(result: Annotation) -> None:
        # Each term is guarded, since a spreadsheet may be set to split at semicolons.
        listed = ";".join(map(as_text, result.terms))
        table.writerow([as_text(result.name), listed, *(f"{score:.6g}" for score in result.scores.values())])

    return write


def jsonl_writer(file: TextIO, terms: Sequence[str]) -> Writer:
    """One object per image, with each predicted term's best region, and every region's scores."""

    def write(result: Annotation) -> None:
        record = {
            "image": result.name,
            "terms": result.terms,
            "scores": {term: float(f"{score:.6g}") for term, score in result.scores.items()},
            "top_regions": {term: result.top_region(term) for term in result.terms},
            "region_scores": result.region_scores.astype(float).round(5).tolist(),
        }
        file.write(
            json.dumps(record if result.coords is None else record | {"coords": result.coords.tolist()})
            + "\n"
        )

    return write


def instance_writer(file: TextIO, terms: Sequence[str]) -> Writer:
    """One CSV row per region or instance, with its coordinates if it has any."""
    table = _table(file, ["image", "instance", "x", "y"], terms)

    def write(result: Annotation) -> None:
        places = [["", ""]] * len(result.region_scores) if result.coords is None else result.coords.tolist()
        table.writerows(
            [as_text(result.name), i, *place, *(f"{score:.5g}" for score in scores)]
            for i, (place, scores) in enumerate(zip(places, result.region_scores.tolist()))
        )

    return write


def overlay_names(names: Sequence[str]) -> list[str]:
    """A PNG's relative path for each image: all different, and none outside the output folder.

    >>> overlay_names(["a/x.jpg", "../y.jpg", "z.jpg", "z.png"])
    ['a/x.png', 'y.png', 'z.jpg.png', 'z.png.png']
    """
    parts = [
        [p for p in re.split(r"[/\\]", name) if p.strip(". ") and not p.endswith(":")] or ["image"]
        for name in names
    ]
    paths = [
        PurePosixPath(*(part[-1:] if PurePosixPath(name).is_absolute() else part))
        for name, part in zip(names, parts)
    ]
    stems = Counter(str(path.with_suffix("")).casefold() for path in paths)
    taken: set[str] = set()
    result = []
    for path in paths:
        name = base = str(path.with_suffix("") if stems[str(path.with_suffix("")).casefold()] == 1 else path)
        number = 1
        while name.casefold() in taken:
            number += 1
            name = f"{base}-{number}"
        taken.add(name.casefold())
        result.append(f"{name}.png")
    return result
