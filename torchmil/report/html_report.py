"""One self-contained HTML file of results."""

import base64
from typing import Any

import numpy as np
from PIL import Image

from torchmil.annotation import Annotation
from torchmil.annotator import Annotator
from torchmil.bags.layouts import RegionMap
from torchmil.drawing.overlays import HEAT
from torchmil.evaluation.metrics import score_terms
from torchmil.io.atomic import PathLike, atomic_path
from torchmil.io.images.pixels import encode
from torchmil.report.plots import TermPlots

_SIDE = 192
_TOP_INSTANCES = 5


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


class Report:
    """Collects annotations, and writes a page to browse them in.

    Each image costs a thumbnail and a map of its regions. The browser paints the heat maps from
    those, a page at a time, so thousands of images stay usable.
    """

    def __init__(self, annotator: Annotator, title: str = "torchmil report") -> None:
        self.annotator, self.title = annotator, title
        self._items: list[dict[str, Any]] = []
        self._labelled: list[tuple[np.ndarray, np.ndarray]] = []

    def add(self, annotation: Annotation, truth: Any = None) -> None:
        """``truth`` is the image's true terms, or its row of 1, 0 and NaN in the order of ``terms_``."""
        terms, confidence = self.annotator.terms_, np.array(list(annotation.scores.values()))
        item: dict[str, Any] = {
            "name": annotation.name,
            "scores": [float(f"{value:.5g}") for value in confidence],
            "terms": [terms.index(term) for term in annotation.terms],
            **(_pictures(annotation) if isinstance(annotation.layout, RegionMap) else _instances(annotation)),
        }
        if truth is not None:
            named = all(isinstance(term, str) for term in truth)
            row = np.isin(terms, list(truth)).astype(float) if named else np.asarray(truth, dtype=float)
            item["truth"] = "".join("?" if np.isnan(value) else str(int(value)) for value in row)
            self._labelled.append((row, confidence))
        self._items.append(item)

    def _results(self) -> dict[str, Any]:
        truth, confidence = map(np.stack, zip(*self._labelled))
        thresholds, plots = self.annotator.thresholds_, TermPlots()
        scores = score_terms(truth, confidence, self.annotator.terms_, thresholds)
        for t, row in enumerate(scores["per_term"].values()):
            known = ~np.isnan(truth[:, t])
            if row["roc_auc"] is not None:
                row["plot"] = _base64(plots.draw(truth[known, t], confidence[known, t], thresholds[t]))
        return scores

    def write(self, path: PathLike) -> None:
        """Write the page, atomically."""
        from jinja2 import Environment, PackageLoader

        terms = self.annotator.terms_
        exemplars = [
            exemplar._asdict() | {"picture": exemplar.picture and _base64(exemplar.picture)}
            for exemplar in self.annotator.exemplars_
        ]
        page = Environment(loader=PackageLoader("torchmil.report"), autoescape=True).get_template(
            "report.html"
        )
        stream = page.generate(
            title=self.title,
            terms=terms,
            results=self._results() if self._labelled else None,
            exemplars=[[exemplar for exemplar in exemplars if exemplar["term"] == term] for term in terms]
            if exemplars
            else [],
            data={
                "terms": terms,
                "thresholds": self.annotator.thresholds_.tolist(),
                "heat": HEAT,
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
    """A bag has no picture, so its best instances for each term stand in."""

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
