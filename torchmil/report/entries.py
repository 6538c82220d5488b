"""What a report says and shows of one input."""

import warnings
from typing import Any

import numpy as np
from PIL import Image

from torchmil.annotator.annotation import Annotation
from torchmil.annotator.drawing import answer_text
from torchmil.annotator.maps.score_map import SlideMap
from torchmil.annotator.maps.slide_grid import reopened, tile_extent
from torchmil.annotator.model import Model
from torchmil.core.errors import InputError
from torchmil.core.layouts import RegionMap
from torchmil.core.style import HEAT, SIGNED
from torchmil.core.types import Record
from torchmil.io.outlines.shapes import outlines
from torchmil.io.slides.slide import Slide
from torchmil.report.pictures import LARGEST_SIDE, Spool, ZoomLevels
from torchmil.tasks.measures import true_classes

# What a report says in words and numbers of one input: the model's answer, and the truth.

Entry = Record

_MAPPED = 3  # terms that get a heat map even if they are neither given nor true
_FEW_TERMS = 6  # which all get one


def truth_row(truth: Any, model: Model) -> np.ndarray:
    """A row of 1, 0 and NaN for the terms; or an outcome's number, position, or time and event."""
    if model.kind.is_outcome:
        return np.atleast_1d(np.asarray(truth, dtype=float))
    named = all(isinstance(term, str) for term in truth)
    row = np.isin(model.terms_, list(truth)).astype(float) if named else np.asarray(truth, dtype=float)
    if row.shape != (len(model.terms_),):
        raise InputError(f"truth must be a list of terms, or a row of {len(model.terms_)} marks")
    return row


def entry_of(annotation: Annotation, truth: np.ndarray | None, model: Model) -> Entry:
    """Its "cell" is the row and the column that it has in the confusion matrix."""
    confidence = np.array(list(annotation.scores.values()))
    entry: Entry = {
        "name": annotation.name,
        "noCall": annotation.unfamiliar,
        "scores": [] if annotation.unfamiliar else [float(f"{value:.9g}") for value in confidence],
        "terms": [model.terms_.index(term) for term in annotation.terms],
        "warnings": _warnings(annotation),
        "trainedOn": annotation.seen_in_training,
    }
    if annotation.answer:
        entry["answer"] = answer_text(annotation.answer)
        is_known = truth is not None and not np.isnan(truth).any()
        return entry | (_outcome_truth(annotation.answer, truth, model) if is_known else {})
    if truth is not None:
        entry["truth"] = "".join("?" if np.isnan(value) else str(int(value)) for value in truth)
    if truth is not None and not annotation.unfamiliar:
        entry["cell"] = [int(true_classes(truth[None])[0]), int(confidence.argmax())]
    return entry


def _warnings(annotation: Annotation) -> list[str]:
    if annotation.unfamiliar:
        return ["It is blank or unlike the training data, so the model makes no call."]
    return [f"{term} is called, but not outlined." for term in annotation.not_outlined]


def _outcome_truth(answer: Record, truth: Any, model: Model) -> Entry:
    if len(truth) == 2:
        time = f"{truth[0]:g} {model.time_unit or ''}".strip()
        return {"trueAnswer": f"{'an event' if truth[1] else 'censored'} at {time}"}
    given = next(iter(answer.values()))
    if model.kind.classes is None:
        return {"trueAnswer": f"{truth[0]:g}", "error": given if given is None else abs(given - truth[0])}
    grades = model.kind.classes.tolist()
    if given is None:
        return {"trueAnswer": str(grades[int(truth[0])])}
    true, predicted = int(truth[0]), grades.index(given)
    return {"trueAnswer": str(grades[true]), "error": abs(predicted - true), "cell": [true, predicted]}


def mapped_terms(entry: Entry, thresholds: np.ndarray) -> list[int]:
    """The columns that get a heat map: the given terms, the true ones, the likeliest and the closest call."""
    if len(entry["scores"]) <= _FEW_TERMS:
        return list(range(len(entry["scores"])))
    true = [column for column, mark in enumerate(entry.get("truth", "")) if mark == "1"]
    likeliest = np.argsort(entry["scores"])[-_MAPPED:].tolist()
    gaps = np.array(entry["scores"]) - thresholds
    margins = np.abs(gaps) / np.where(gaps > 0, 1 - thresholds, thresholds).clip(1e-9)  # as the page has them
    return sorted({*entry["terms"], *true, *likeliest, int(margins.argmin())})


# What the viewer shows of one photograph, slide or bag. Places are in full-resolution pixels.

View = Record

_HEAT_SIDE = 128
_BEST = 6  # tiles or instances of each term
_TILE_SIDE = 224
_LEFT_OUT = ((40, 50, 65), (255, 60, 0))  # as glass, and as pen


def view_of(annotation: Annotation, mapped: list[int], true_mask: np.ndarray | None, spool: Spool) -> View:
    """The pictures and outlines of an input. Only the ``mapped`` columns of the terms get heat maps."""
    if isinstance(annotation.layout, RegionMap):
        return _photograph(annotation, mapped, true_mask, spool)
    if annotation.slide_map is not None:
        return _slide(annotation, annotation.slide_map, mapped, true_mask, spool)
    return {"best": {column: _best_instances(annotation, column) for column in mapped}}


def _rings(mask: np.ndarray | None, terms: list[str], size: tuple[float, float]) -> dict[int, Any] | None:
    """By column, the outlines of a mask that covers a width and height. Each ring is x, y, x, y and so on."""
    if mask is None:
        return None
    rings: dict[int, list[list[float]]] = {}
    for feature in outlines(mask, terms, (size[0] / mask.shape[1], size[1] / mask.shape[0]))["features"]:
        column = terms.index(feature["properties"]["classification"]["name"])
        for ring in feature["geometry"]["coordinates"]:
            rings.setdefault(column, []).append(np.round(ring[:-1], 1).ravel().tolist())
    return rings


def _photograph(
    annotation: Annotation, mapped: list[int], true_mask: np.ndarray | None, spool: Spool
) -> View:
    found = annotation.localizer
    terms = list(annotation.scores)
    height, width = found.picture_shape
    small = [max(1, round(side * min(1, _HEAT_SIDE / max(height, width)))) for side in (height, width)]
    stops = SIGNED if annotation.answer else HEAT
    return {
        "box": [0, 0, width, height],
        "picture": spool.photograph(found.canvas(min(LARGEST_SIDE, max(height, width)))[0]),
        "mask": _rings(found.full_mask, terms, (width, height)),
        "trueMask": _rings(true_mask, terms, (width, height)),
        "shares": found.shares().round(4).tolist(),
        "heat": {column: spool.heat(found.term_map(column, *small), stops) for column in mapped},
    }


def _slide(
    annotation: Annotation, found: SlideMap, mapped: list[int], true_mask: np.ndarray | None, spool: Spool
) -> View:
    terms = list(annotation.scores)
    tiles = found.tiles
    extent = tile_extent(tiles)
    cells = _around_tissue(found, extent)
    rows, columns = (span.indices(count)[:2] for span, count in zip(cells, found.grid.shape))
    box = found.grid.cell * np.array([columns[0], rows[0], columns[1] - columns[0], rows[1] - rows[0]])
    tissue = found.tissue[cells]
    left_out = np.where(found.tissue, 0, 1)
    if tiles.ink is not None:
        left_out[found.grid.from_picture(tiles.ink)] = 2
    stops = SIGNED if annotation.answer else HEAT
    with reopened(tiles) as slide:
        picture = _seen(slide, box, min(LARGEST_SIDE, box[2:].max()))
        best = {c: _best_tiles(annotation, c, extent, slide if picture else None, spool) for c in mapped}
    return {
        "box": box.tolist(),
        "picture": spool.photograph(picture or _silhouette(tissue)),
        "pyramid": picture and ZoomLevels(tiles, extent),
        "mask": _rings(found.labels, terms, np.multiply(found.grid.shape[::-1], found.grid.cell).tolist()),
        "trueMask": _rings(true_mask, terms, found.grid.size),
        "shares": found.shares().round(4).tolist(),
        "heat": {column: spool.heat(found.scores[column][cells], stops, tissue) for column in mapped},
        "leftOut": spool.layer(left_out[cells], _LEFT_OUT),
        "slide": {
            "mpp": found.mpp,
            "mm2": found.tissue_mm2,
            "tiles": len(tiles.coords),
            "pictured": bool(picture),
        },
        "best": best,
    }


def _around_tissue(found: SlideMap, extent: float) -> tuple[slice, slice]:
    """The rows and columns of the cells that hold all the tiles, and a margin of half a tile."""
    coords = found.tiles.coords
    left, top = ((coords.min(0) - extent / 2) // found.grid.cell).astype(int).clip(0).tolist()
    right, bottom = np.ceil((coords.max(0) + 1.5 * extent) / found.grid.cell).astype(int).tolist()
    return slice(top, bottom), slice(left, right)


def _seen(slide: Slide | None, box: np.ndarray, side: float) -> Image.Image | None:
    """A box of the slide with its longer side at ``side``, if the slide can be read."""
    if slide is None:
        return None
    width, height = np.maximum(1, np.rint(box[2:] * side / box[2:].max())).astype(int).tolist()
    try:
        return Image.fromarray(slide.view(tuple(box.tolist()), (width, height)))
    except InputError as error:
        warnings.warn(f"{error}; the report lacks some of its pictures", stacklevel=2)
        return None


def _silhouette(tissue: np.ndarray) -> Image.Image:
    picture = Image.fromarray(np.where(tissue, np.uint8(205), np.uint8(245))).convert("RGB")
    picture.thumbnail((LARGEST_SIDE, LARGEST_SIDE))
    return picture


def _best_tiles(
    annotation: Annotation, column: int, extent: float, slide: Slide | None, spool: Spool
) -> list[Record]:
    """A term's best tiles that do not overlap one another."""
    assert annotation.slide_map is not None
    coords = annotation.slide_map.tiles.coords
    scores = annotation.region_scores[:, column]
    chosen: list[int] = []
    for i in np.argsort(-scores, kind="stable")[: 100 * _BEST].tolist():
        if len(chosen) < _BEST and (np.abs(coords[chosen] - coords[i]).max(1) >= 0.99 * extent).all():
            chosen.append(i)
    best = []
    for i in chosen:
        box = np.array([*coords[i], extent, extent], dtype=float)
        picture = _seen(slide, box, _TILE_SIDE)
        entry = {"box": box.tolist(), "picture": picture and spool.photograph(picture)}
        best.append(entry | {"score": round(float(scores[i]), 3)})
    return best


def _best_instances(annotation: Annotation, column: int) -> list[Record]:
    scores = annotation.region_scores[:, column]
    best = np.argsort(-scores, kind="stable")[:_BEST].tolist()
    return [{"number": i, "score": round(float(scores[i]), 3)} for i in best]
