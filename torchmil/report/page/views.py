"""What the viewer shows of one photograph, slide or bag. Places are in full-resolution pixels."""

import warnings
from typing import Any

import numpy as np
from PIL import Image

from torchmil.annotation import Annotation
from torchmil.bags.layouts import RegionMap
from torchmil.colors import HEAT, SIGNED
from torchmil.errors import InputError
from torchmil.localization.outlines import outlines
from torchmil.localization.score_map import SlideMap
from torchmil.localization.slide_grid import reopened, tile_extent
from torchmil.report.page.pictures import LARGEST_SIDE, Spool
from torchmil.report.page.pyramid import ZoomLevels
from torchmil.slides.slide import Slide

View = dict[str, Any]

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
) -> list[dict[str, Any]]:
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


def _best_instances(annotation: Annotation, column: int) -> list[dict[str, Any]]:
    scores = annotation.region_scores[:, column]
    best = np.argsort(-scores, kind="stable")[:_BEST].tolist()
    return [{"number": i, "score": round(float(scores[i]), 3)} for i in best]
