"""Results as files: tables of predictions and of folds, and each input's overlay, mask and outlines."""

import csv
import io
import json
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, compress, count
from pathlib import Path, PurePosixPath
from typing import TextIO

import numpy as np

from torchmil.annotator.annotation import Annotation, overlay
from torchmil.core.errors import InputError
from torchmil.core.style import term_color
from torchmil.evaluation.trials import Comparison
from torchmil.inputs.base import Inputs
from torchmil.io.files import PathLike, atomic_path, back_up, check_own, is_foreign, write_bytes, write_own
from torchmil.io.images.pixels import encode
from torchmil.io.labels.cells import NO_CALL
from torchmil.io.outlines.folders import VALUES_FILE, encode_mask
from torchmil.io.tables import header_key

# Annotations as CSV and JSON Lines. Terms and names stay text in each.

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

    def add(self, row: Iterable[object]) -> None:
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


def as_cell(value: object, digits: int = 7) -> str:
    """A number, or text that stays text. None and NaN are blank."""
    if isinstance(value, str):
        return as_text(value)
    return "" if value is None or value != value else f"{value:.{digits}g}"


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


# The folds and the out-of-fold predictions of a comparison, as one table.


def write_folds(comparison: Comparison, path: PathLike) -> None:
    """Write a CSV, atomically, with a row for each image under each pair of features and learner.

    The columns are ``image``, ``group``, ``fold``, ``features``, ``learner``, the lists ``true_terms``,
    ``unknown_terms`` and ``terms`` (the predicted ones), and a column of confidences per term. An outcome has
    its truth and its answers there instead. With covariates, ``inputs`` follows ``learner``.

    Args:
        comparison: what ``evaluation.compare`` gave. Pairs that have an "error" are left out.
        path: the file to write.

    Example::

        write_folds(compare("images", "labels.csv"), "folds.csv")
    """
    groups = comparison.groups or [""] * len(comparison.images)
    done = [(row, folds) for row, folds in zip(comparison, comparison.answers) if folds is not None]
    keys = ["features", "learner", *["inputs"] * any(row["inputs"] != "slides" for row in comparison)]
    task = done[0][0]["task"]
    headings, cells = _OUTCOME_COLUMNS.get(task) or (["true_terms", "unknown_terms", "terms"], _term_cells)
    held_out = sorted(
        (i, fold, at) for fold, test in enumerate(comparison.tests) for at, i in enumerate(test)
    )
    with text_file(Path(path)) as file:
        table = ScoreTable(
            file,
            ["image", "group", "fold", *keys, *headings],
            [] if task in _OUTCOME_COLUMNS else comparison.terms,
        )
        for row, folds in done:
            for i, fold, at in held_out:
                names = (comparison.images[i], groups[i], str(fold), *(row[key] for key in keys))
                table.add([*map(as_text, names), *cells(comparison, *(matrix[at] for matrix in folds[fold]))])


def _numbers(*values: float) -> list[str]:
    return [as_cell(value, 9) for value in values]


def _term_cells(
    comparison: Comparison, truth: np.ndarray, confidence: np.ndarray, predicted: np.ndarray
) -> list[str]:
    marks = (truth == 1, np.isnan(truth), predicted)
    true, unknown, given = (as_list(list(compress(comparison.terms, each))) for each in marks)
    return [true, unknown, NO_CALL if np.isnan(confidence).all() else given, *_numbers(*confidence)]


def _number_cells(
    comparison: Comparison, truth: np.ndarray, confidence: np.ndarray, predicted: np.ndarray
) -> list[str]:
    return _numbers(*truth, *confidence, *predicted)


def _grade_cells(
    comparison: Comparison, truth: np.ndarray, confidence: np.ndarray, predicted: np.ndarray
) -> list[str]:
    predicted = np.where(np.isnan(confidence), np.nan, predicted)
    grades = ["" if np.isnan(i) else as_cell(comparison.grades[int(i)]) for i in (*truth, *predicted)]
    return [*grades, *_numbers(*confidence)]


def _survival_cells(
    comparison: Comparison, truth: np.ndarray, confidence: np.ndarray, predicted: np.ndarray
) -> list[str]:
    group = "" if np.isnan(confidence[0]) else "high" if predicted[0] else "low"
    return [*_numbers(*truth, *confidence), group]


_OUTCOME_COLUMNS = {
    "regression": (["true", "predicted", "low", "high"], _number_cells),
    "ordinal": (["true", "predicted", "low", "high", "score"], _grade_cells),
    "survival": (["time", "event", "risk", "risk_group"], _survival_cells),
}


# The names of the files that are written for each input.

_MOST_BYTES = 255  # in one part of a path, on the common file systems


def overlay_names(names: Sequence[str], suffix: str = ".png") -> list[str]:
    """A relative path for each input. None is too long, outside the output folder, or in another's way.

    >>> overlay_names(["a/x.jpg", "../y.jpg", "z.jpg", "z.png", "b.jpg", "b.png/c.jpg"])
    ['a/x.png', 'y.png', 'z.jpg.png', 'z.png.png', 'b.jpg.png', 'b.png/c.png']
    """
    paths = [_relative(name) for name in names]
    stems = Counter(_key(path.with_suffix("")) for path in paths)
    taken = {_key(folder) for path in paths for folder in path.parents}
    result = []
    for path in paths:
        alone = stems[_key(path.with_suffix(""))] == 1
        choices = chain(
            [(path.stem, suffix)] * alone,
            [(path.name, suffix)],
            ((path.name, f"-{number}{suffix}") for number in count(2)),
        )
        files = (path.parent / _fitted(*choice) for choice in choices)
        chosen = next(file for file in files if _key(file) not in taken)
        taken.add(_key(chosen))
        result.append(str(chosen))
    return result


def _relative(name: str) -> PurePosixPath:
    parts = re.split(r"[/\\]", name.replace("\0", "_"))
    *folders, file = [part for part in parts if part.strip(". ") and not part.endswith(":")] or ["image"]
    return PurePosixPath(*(() if name.startswith("/") else map(_fitted, folders)), file)


def _fitted(start: str, end: str = "") -> str:
    """The two joined, with as much of the start as there is room for."""
    start = start[:_MOST_BYTES]
    while len((start + end).encode(errors="replace")) > _MOST_BYTES:
        start = start[:-1]
    return start + end


def _key(path: PurePosixPath) -> str:
    """What two paths have in common if some file system takes them for the same."""
    return unicodedata.normalize("NFD", str(path)).casefold()


# The files that are written for each input: its overlay, its mask and its outlines.

_SUFFIXES = {"overlays": ".png", "masks": ".png", "outlines": ".geojson"}


class ImageFiles:
    """Where each kind of file goes for each input.

    Args:
        folders: for "overlays", "masks" and "outlines", a folder or None.
        side: the longer side of overlays, or None for each image's own size.

    Attributes:
        paths: all the files that it will write.
    """

    def __init__(
        self, inputs: Inputs, folders: Mapping[str, Path | None], side: int | None, terms: Sequence[str]
    ) -> None:
        self._folders = {kind: folder for kind, folder in folders.items() if folder}
        self._side = side
        self._paths: dict[str, dict[str, Path]] = {}
        taken = {Path(file).resolve() for file in inputs.files} if self._folders else set()
        for kind, folder in self._folders.items():
            if not inputs.has_places():
                raise InputError(
                    f"{inputs.where}: without coordinates, there are no {kind} to draw; use `instances`"
                )
            paths = [folder / name for name in overlay_names(inputs.names, _SUFFIXES[kind])]
            self._paths[kind] = dict(zip(inputs.names, paths))
            if (mine := {path.resolve() for path in paths}) & taken:
                raise InputError(
                    f"{folder}: {kind} there would replace the images themselves or other outputs; "
                    "choose another folder"
                )
            taken |= mine
        self.paths = [path for each in self._paths.values() for path in each.values()]
        check_own(self.paths)
        self._values = _values_table(terms)
        self._values_file = self._folders["masks"] / VALUES_FILE if "masks" in self._folders else None
        if self._values_file is not None:
            self.paths.append(self._values_file)
            if self._replaces_other_values() and any(map(is_foreign, self._folders["masks"].rglob("*.png"))):
                check_own([self._values_file])  # it explains those masks

    def _replaces_other_values(self) -> bool:
        path = self._values_file
        return path is not None and path.is_file() and path.read_bytes() != self._values

    def write(self, result: Annotation) -> list[InputError]:
        """Write one input's files, and return the errors of those that could not be."""
        contents: dict[str, Callable[[], bytes]] = {
            "overlays": lambda: encode(overlay(result, side=self._side), "PNG", compress_level=1),
            "masks": lambda: _mask(result),
            "outlines": lambda: json.dumps(result.outlines()).encode(),
        }
        errors = []
        for kind, paths in self._paths.items():
            try:
                write_own(paths[result.name], contents[kind]())
            except InputError as error:
                errors.append(error)
        return errors

    def write_values(self) -> None:
        """Beside the masks goes the table of their values, so that ``evaluate`` can read them back."""
        if (path := self._values_file) is None:
            return
        if self._replaces_other_values():
            warnings.warn(f"{path}: named other terms, and is kept as {back_up(path).name}", stacklevel=2)
        write_bytes(path, self._values)


def _values_table(terms: Sequence[str]) -> bytes:
    text = io.StringIO()
    table = ScoreTable(text, ["value", "term"], ())
    for value, term in enumerate(terms, 1):
        table.add([value, as_text(term)])
    return text.getvalue().encode(errors="backslashreplace")


def _mask(result: Annotation) -> bytes:
    if result.slide_map is not None:
        result.slide_map.geometry.require_pixels(result.name, "masks")
    if result.mask is None:
        raise InputError(f"{result.name} is a bag of features, so it has no mask")
    return encode_mask(result.mask, [term_color(column) for column in range(len(result.scores))])
