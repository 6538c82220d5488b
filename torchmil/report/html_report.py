"""A page of results that needs no server and no network."""

import io
import os
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np

from torchmil.annotator.annotation import Annotation
from torchmil.annotator.estimator import Annotator
from torchmil.annotator.model import Model
from torchmil.core.progress import progress_bar
from torchmil.core.style import HEADINGS, HEAT, SIGNED, term_color
from torchmil.core.types import Record
from torchmil.evaluation.summary import summarize, summarize_answers
from torchmil.extraction.features.region_features import PRESETS
from torchmil.io.files import PathLike, atomic_path
from torchmil.io.images.pixels import encode
from torchmil.report.entries import Entry, entry_of, mapped_terms, truth_row, view_of
from torchmil.report.pictures import (
    SIDE,
    Folder,
    Kept,
    OneFile,
    Spool,
    ZoomLevels,
    check_destination,
    data_address,
    is_folder,
    new_folder,
    page_of,
    size_text,
)
from torchmil.report.plots import TermPlots, kaplan_meier, predicted_against_true, training_curves
from torchmil.tasks.measures import Answers, is_called
from torchmil.version import __version__

# A report is sent to others, so it names files without the folders of its author's machine.

_ROOT = re.compile(r"""(?<![^\s'"(\[=])(?:[A-Za-z]:[\\/]|~?/|\\\\|\.\.[\\/])""")
_SEPARATOR = re.compile(r"[\\/]+")
_FOLDERS = re.compile(r"""[^\s'"]*[\\/](?=[^\s'"])""")


def without_folders(text: str) -> str:
    """The text with each full path cut down to its last name.

    >>> without_folders("/home/jane/labels.csv: has no row for 'train/a.png'")
    "labels.csv: has no row for 'train/a.png'"
    """
    start = 0
    while root := _ROOT.search(text, start):
        start = root.start()
        end = _end_of_folders(text, root)
        text = text[:start] + text[end:]
        start += 1
    return text


def _end_of_folders(text: str, root: re.Match[str]) -> int:
    """A folder's name may hold spaces, so those that exist are known by that, and others by their looks."""
    start = root.start()
    ends = [each.end() for each in _SEPARATOR.finditer(text, root.end())]
    real = [end for end in ends if text[end : end + 1].strip() and os.path.isdir(text[start:end])]
    apparent = _FOLDERS.match(text, max(real, default=start))
    return apparent.end() if apparent else max(real, default=start)


def short_names(names: list[str]) -> list[str]:
    """Inputs' names, in which a full path keeps only the folders that tell it from another."""
    short = list(map(without_folders, names))
    shared = {name for name, count in Counter(short).items() if count > 1}
    clashing = [i for i, name in enumerate(names) if short[i] in shared and os.path.isabs(name)]
    if len(clashing) > 1:
        common = os.path.commonpath([os.path.dirname(names[i]) for i in clashing])
        for i in clashing:
            short[i] = Path(names[i]).relative_to(common).as_posix()
    return short


# The scores and plots of the inputs whose truth is known.


def results(
    model: Model, truth: np.ndarray, confidence: np.ndarray, predicted: np.ndarray, scores: Record | None
) -> Record:
    """The ``scores``, which are worked out if there are none yet, and the addresses of their plots."""
    if model.kind.is_outcome:
        return _of_outcome(model, truth, confidence, scores)
    scores = scores or summarize(
        truth, confidence, model.terms_, predicted, task=model.task_, top_k=model.top_k
    )
    plots = TermPlots()
    pictures = {}
    for t, (term, row) in enumerate(scores["per_term"].items()):
        known = ~np.isnan(truth[:, t] + confidence[:, t])
        if row["roc_auc"] is not None:
            drawn = plots.draw(truth[known, t], confidence[known, t], predicted[known, t])
            pictures[term] = data_address(drawn, "png")
    return scores | {"plots": pictures}


def _of_outcome(model: Model, truth: np.ndarray, values: np.ndarray, scores: Record | None) -> Record:
    task = model.kind
    scores = scores or summarize_answers(task, Answers(truth, values, model.verdicts(values)), model.terms_)
    if "confusion_matrix" in scores:
        return scores
    called = is_called(values)
    figure = (
        kaplan_meier({"time_unit": model.time_unit} | scores)
        if "risk_groups" in scores
        else predicted_against_true(truth[called], values[called])
    )
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=110)
    return scores | {"outcome_plot": data_address(picture.getvalue(), "png")}


# The page.

_LEAFLET = {"js": "leaflet.js", "css": "leaflet.css", "licence": "LICENSE"}


class Report:
    """Collects annotations, and writes a page to review them in.

    Args:
        annotator: the fitted model that made the annotations.
        title: the page's heading.
        about: facts for the page's head, such as ``{"Data": "biopsies"}``. It adds the date and the version.
        notes: the warnings of the run. The list is read when the page is written, so it may still grow.
        coverage: adds each input's set of terms with this guarantee.

    Example::

        report = Report(annotator)
        for annotation, true_terms in zip(annotator.iter_annotate(images), terms):
            report.add(annotation, true_terms)
        report.write("report.html")
    """

    def __init__(
        self,
        annotator: Annotator,
        title: str = "torchmil report",
        *,
        about: Record | None = None,
        notes: list[str] | None = None,
        coverage: float | None = None,
    ) -> None:
        self.annotator = annotator
        self.title = title
        self.about = dict(about or {})
        self.notes = [] if notes is None else notes
        self.coverage = coverage
        self._spool = Spool()
        self._items: list[Entry] = []  # one for each file, so several for a patient
        self._confidences: list[list[float]] = []  # one for each input
        self._called = Counter[str]()
        self._labelled: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []

    def add(
        self,
        annotation: Annotation,
        truth: Any = None,
        true_mask: Any = None,
        details: Mapping[str, str] | None = None,
    ) -> None:
        """Add one image, slide or patient.

        Args:
            annotation: what the annotator said about it.
            truth: its true terms, or its ``(terms,)`` row of 1, 0 and NaN in the order of ``terms_``.
                For an outcome, its number, its grade's position, or its time and event.
                With it, the page has scores, plots and the worst mistakes.
            true_mask: like its ``mask``, at any size. For a patient, a list with one for each of its parts.
            details: further facts for its card, such as the patient's age and hospital.
        """
        model = self.annotator
        confidences = list(annotation.scores.values())
        row = None if truth is None else truth_row(truth, model)
        entry = entry_of(annotation, row, model) | {"input": len(self._confidences)}
        entry["details"] = list((details or {}).items())
        self._confidences.append(confidences)
        self._called.update(annotation.terms)
        if row is not None:
            self._labelled.append((row, np.array(confidences), np.isin(model.terms_, annotation.terms)))
        if not any(part.layout is not None for part in annotation.parts):
            self._add_item(entry, annotation, true_mask)
            return
        for part, mask in zip(annotation.parts, true_mask or [None] * len(annotation.parts)):
            self._add_item(entry | {"name": f"{annotation.name}: {part.name}"}, part, mask)

    def _add_item(self, entry: Entry, annotation: Annotation, true_mask: np.ndarray | None) -> None:
        self._items.append(
            entry
            | view_of(annotation, mapped_terms(entry, self.annotator.thresholds_), true_mask, self._spool)
        )

    def write(
        self, path: PathLike, scores: Record | None = None, *, announce: Callable[[str], object] = print
    ) -> None:
        """Write the report. An earlier one at that path stays until the new one is complete.

        Args:
            path: an HTML file, which holds everything. Or a folder, such as ``"report/"``, which gets an
                ``index.html`` and pictures of the slides' tissue down to the cells.
            scores: what ``evaluation.summarize`` gave for these images, such as with their groups.
                By default they are worked out here, with intervals that resample single images.
            announce: is told how large a folder will be, before it is written.
        """
        check_destination(path)
        page = page_of(path)
        pyramids = [item["pyramid"] for item in self._items if item.get("pyramid")]
        if not is_folder(path):
            self._write_page(page, scores, OneFile(len(self._items), len(pyramids)))
            return
        size = self._spool.size + sum(pyramid.estimated_bytes() for pyramid in pyramids)
        announce(f"Writing a report of about {size_text(size)}; open {page}")
        with new_folder(Path(path), size) as folder:
            self._write_page(page, scores, folder)

    def _write_page(self, path: Path, scores: Record | None, destination: OneFile | Folder) -> None:
        from jinja2 import Environment, PackageLoader

        def address(kept: Kept) -> str:
            return destination.address(self._spool.read(kept), kept.kind)

        environment = Environment(loader=PackageLoader("torchmil.report"), autoescape=True)
        environment.policies["json.dumps_kwargs"] = {"default": address, "separators": (",", ":")}
        data = self._data(destination)  # first, since reading the slides may add to the notes
        stream = environment.get_template("report.html").generate(data=data, **self._sections(scores))
        with (
            atomic_path(path) as partial,
            partial.open("w", encoding="utf-8", errors="backslashreplace") as file,
        ):
            file.writelines(stream)

    def _data(self, destination: OneFile | Folder) -> Record:
        """What the page's scripts read."""
        model = self.annotator
        items = []
        with progress_bar(len(self._items), "writing the report", self.annotator.progress, "file") as bar:
            for item, name in zip(self._items, short_names([item["name"] for item in self._items])):
                items.append(item | {"name": name, "pyramid": _zoomable(item.get("pyramid"), destination)})
                bar.update()
        return {
            "terms": model.terms_,
            "colours": list(map(term_color, range(len(model.terms_)))),
            "rule": model.rule,
            "thresholds": self.annotator.thresholds_.tolist(),
            "heat": SIGNED if model.kind.signed else HEAT,
            "sets": self._sets(),
            "side": destination.side,
            "isFolder": isinstance(destination, Folder),
            "items": items,
        }

    def _sets(self) -> Record | None:
        if self.coverage is None or self.annotator.kind.is_outcome or not self._confidences:
            return None
        return {"coverage": self.coverage, "of": self.annotator.sets_from(self._confidences, self.coverage)}

    def _sections(self, scores: Record | None) -> Record:
        """What the template fills in."""
        model = self.annotator
        history = model.learner_.history_
        leaflet = files("torchmil.report") / "templates" / "leaflet"
        columns: Sequence[np.ndarray] = [np.stack(column) for column in zip(*self._labelled)]
        return {
            "title": self.title,
            "about": {name: without_folders(str(fact)) for name, fact in self.about.items()} | self._facts(),
            "version": __version__,
            "notes": list(dict.fromkeys(map(without_folders, self.notes))),
            "headings": HEADINGS,
            "unit": model.kind.unit,
            "called": [self._called[term] for term in model.terms_],
            "results": results(model, columns[0], columns[1], columns[2], scores) if columns else None,
            "curves": history and data_address(encode(training_curves(history), "PNG"), "png"),
            "exemplars": [
                each._asdict() | {"picture": each.picture and data_address(each.picture, "jpeg")}
                for each in model.exemplars_
            ],
            "leaflet": {
                kind: (leaflet / name).read_text(encoding="utf-8") for kind, name in _LEAFLET.items()
            },
        }

    def _facts(self) -> dict[str, str]:
        model = self.annotator
        names = ["given"] if model.extractor_ is None else model.extractor_.feature_names
        features = next((preset for preset in PRESETS if PRESETS[preset] == names), " + ".join(names))
        inputs, items = len(self._confidences), len(self._items)
        clinic = {
            "Covariates": ", ".join(each.name for each in model.covariates_),
            "Time": model.time_unit and f"in {model.time_unit}",
        }
        return {name: text for name, text in clinic.items() if text} | {
            "Inputs": f"{inputs:,}" + f", in {items:,} files" * (items != inputs),
            "Learner": f"{type(model.learner_).__name__} for {model.task_}, with {features} features",
            "Date": f"{datetime.now().astimezone():%Y-%m-%d %H:%M %Z}",
            "Version": f"torchmil {__version__}",
        }


def _zoomable(pyramid: ZoomLevels | None, destination: OneFile | Folder) -> Record | None:
    """The addresses of as many of a slide's squares as the destination takes."""
    levels = [] if pyramid is None else pyramid.levels(destination.most_squares)
    if pyramid is None or not levels:
        return None
    squares = {place: destination.square(content) for place, content in pyramid.squares(levels)}
    return {"side": SIDE, "levels": levels, "complete": levels[-1] == pyramid.finest, "squares": squares}
