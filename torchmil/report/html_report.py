"""One self-contained HTML file of results."""

import base64
import io
from typing import Any

import numpy as np
from PIL import Image

from torchmil.annotation import Annotation
from torchmil.annotator import Annotator
from torchmil.annotator.deciding import verdicts
from torchmil.annotator.estimator import model_of
from torchmil.bags.layouts import RegionMap
from torchmil.colors import HEAT, SIGNED
from torchmil.drawing.captions import answer_text
from torchmil.errors import InputError
from torchmil.evaluation.summary import summarize
from torchmil.io.atomic import PathLike, atomic_path
from torchmil.io.images.pixels import encode
from torchmil.io.labels import Labels
from torchmil.report.curves import training_curves
from torchmil.report.outcome_plots import kaplan_meier, predicted_against_true
from torchmil.report.plots import TermPlots
from torchmil.report.slides import describe_slide, leaflet_files

_SIDE = 192
_TOP_INSTANCES = 5


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


class Report:
    """Collects annotations, and writes a page to browse them in.

    Each image costs a thumbnail and a map of its regions. The browser paints the heat maps from
    those, a page at a time, so thousands of images stay usable.

    Args:
        annotator: the fitted model that made the annotations.
        title: the page's heading.

    Example::

        report = Report(annotator)
        for annotation, true_terms in zip(annotator.iter_annotate(images), terms):
            report.add(annotation, true_terms)
        report.write("report.html")
    """

    def __init__(self, annotator: Annotator, title: str = "torchmil report") -> None:
        self.annotator = annotator
        self.title = title
        self._items: list[dict[str, Any]] = []
        self._slides = 0
        self._labelled: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []

    def add(self, annotation: Annotation, truth: Any = None) -> None:
        """Add one image.

        Args:
            annotation: what the annotator said about it.
            truth: its true terms, or its ``(terms,)`` row of 1, 0 and NaN in the order of ``terms_``.
                For an outcome, its number, its grade's position, or its time and event.
                With it, the page has scores, plots and the worst mistakes.
        """
        terms = self.annotator.terms_
        confidence = np.array(list(annotation.scores.values()))
        item: dict[str, Any] = {
            "name": annotation.name,
            "scores": [float(f"{value:.5g}") for value in confidence],
            "terms": [terms.index(term) for term in annotation.terms],
        }
        if annotation.answer:
            item["answer"] = answer_text(annotation.answer)
        if truth is not None and annotation.answer:
            row = np.atleast_1d(np.asarray(truth, dtype=float))
            item["answer"] += self._truth_text(row)
            self._labelled.append((row, confidence, np.ones(1, bool)))
        elif truth is not None:
            named = all(isinstance(term, str) for term in truth)
            row = np.isin(terms, list(truth)).astype(float) if named else np.asarray(truth, dtype=float)
            if row.shape != (len(terms),):
                raise InputError(f"truth must be a list of terms, or a row of {len(terms)} marks")
            item["truth"] = "".join("?" if np.isnan(value) else str(int(value)) for value in row)
            self._labelled.append((row, confidence, np.isin(terms, annotation.terms)))
        drawn = [part for part in annotation.parts if part.layout is not None]
        for part in drawn:  # a patient gets a card for each file
            self._items.append(item | {"name": f"{annotation.name}: {part.name}"} | self._shown(part))
        if not drawn:
            self._items.append(item | self._shown(annotation))

    def _truth_text(self, row: np.ndarray) -> str:
        grades = model_of(self.annotator).kind.classes
        if np.isnan(row).any():
            return ""
        if len(row) == 2:
            return f"; {'event' if row[1] else 'censored'} at {row[0]:g}"
        return f"; truly {f'{row[0]:g}' if grades is None else grades[int(row[0])]}"

    def _outcome_results(self, scores: dict[str, Any] | None) -> dict[str, Any]:
        truth, values, _ = map(np.stack, zip(*self._labelled))
        model = model_of(self.annotator)
        task = model.kind
        grades = [] if task.classes is None else task.classes.tolist()
        labels = Labels([""] * len(truth), [""] * truth.shape[1], truth, task=task.name, grades=grades)
        scores = scores or summarize(labels, values, model.terms, verdicts(model, values), task=task)
        if "confusion_matrix" in scores:
            return scores
        figure = kaplan_meier(scores) if "risk_groups" in scores else predicted_against_true(truth, values)
        picture = io.BytesIO()
        figure.savefig(picture, format="png", dpi=110)
        return scores | {"outcome_plot": _base64(picture.getvalue())}

    def _shown(self, annotation: Annotation) -> dict[str, Any]:
        if isinstance(annotation.layout, RegionMap):
            return _pictures(annotation)
        if annotation.slide_map is None:
            return _instances(annotation)
        self._slides += 1
        return {**_instances(annotation), "slide": describe_slide(annotation, self._slides - 1)}

    def _results(self, scores: dict[str, Any] | None) -> dict[str, Any]:
        model = self.annotator
        if model_of(model).kind.is_outcome:
            return self._outcome_results(scores)
        truth, confidence, predicted = map(np.stack, zip(*self._labelled))
        plots = TermPlots()
        pictures = {}
        scores = scores or summarize(
            truth, confidence, model.terms_, predicted, task=model.task_, top_k=model.top_k
        )
        for t, (term, row) in enumerate(scores["per_term"].items()):
            known = ~np.isnan(truth[:, t])
            if row["roc_auc"] is not None:
                pictures[term] = _base64(
                    plots.draw(truth[known, t], confidence[known, t], predicted[known, t])
                )
        return scores | {"plots": pictures}

    def write(self, path: PathLike, scores: dict[str, Any] | None = None) -> None:
        """Write the page, atomically.

        Args:
            path: the HTML file.
            scores: what ``evaluation.summarize`` gave for these images, such as with their groups.
                By default they are worked out here, with intervals that resample single images.
        """
        from jinja2 import Environment, PackageLoader

        terms = self.annotator.terms_
        task = self.annotator.task_
        top_k = self.annotator.top_k
        # A model of classes goes by thresholds too, once its user has set some.
        by_threshold = self.annotator.decide(np.ones((1, len(terms)))).all()
        rule = "top-k" if top_k else "thresholds" if by_threshold else "likeliest"
        is_outcome = model_of(self.annotator).kind.is_outcome
        rule = "outcome" if is_outcome else rule
        exemplars = [
            exemplar._asdict() | {"picture": exemplar.picture and _base64(exemplar.picture)}
            for exemplar in self.annotator.exemplars_
        ]
        page = Environment(loader=PackageLoader("torchmil.report"), autoescape=True).get_template(
            "report.html"
        )
        history = getattr(self.annotator.learner_, "history_", None)
        stream = page.generate(
            curves=history and _base64(encode(training_curves(history), "PNG")),
            leaflet=self._slides and leaflet_files(),
            title=self.title,
            terms=terms,
            task=task,
            rule=rule,
            top_k=top_k,
            results=self._results(scores) if self._labelled else None,
            exemplars=[[exemplar for exemplar in exemplars if exemplar["term"] == term] for term in terms]
            if exemplars
            else [],
            data={
                "terms": terms,
                "rule": rule,
                "thresholds": self.annotator.thresholds_.tolist(),
                "heat": SIGNED if is_outcome else HEAT,
                "items": self._items,
            },
        )
        with (
            atomic_path(path) as partial,
            partial.open("w", encoding="utf-8", errors="backslashreplace") as file,
        ):
            file.writelines(stream)


def _pictures(annotation: Annotation) -> dict[str, str]:
    picture, regions = annotation.canvas(_SIDE)
    if len(annotation.region_scores) <= 256:
        numbers = regions.astype(np.uint8)
    else:  # red is the low byte and blue minus red the high one, which is zero in a grey picture
        numbers = np.stack([regions % 256, regions % 256, (regions % 256 + regions // 256) % 256], -1).astype(
            np.uint8
        )
    return {
        "picture": _base64(encode(picture, "JPEG", quality=70, optimize=True)),
        "regions": _base64(encode(Image.fromarray(numbers), "PNG")),
        "heat": _base64(np.rint(annotation.region_scores.clip(0, 1) * 255).astype(np.uint8).tobytes()),
    }


def _instances(annotation: Annotation) -> dict[str, list[list[str]]]:
    """Each term's best instances as text, for a bag that has no picture."""

    def describe(instance: int, score: float) -> str:
        place = (
            "" if annotation.coords is None else " at ({}, {})".format(*annotation.coords[instance].tolist())
        )
        return f"#{instance}{place}: {score:.2f}"

    return {
        "best": [
            [describe(i, scores[i]) for i in np.argsort(-scores, kind="stable")[:_TOP_INSTANCES]]
            for scores in annotation.region_scores.T
        ]
    }
