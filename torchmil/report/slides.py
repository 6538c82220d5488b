"""What the report's viewer needs to show one slide."""

import base64
from importlib.resources import files
from typing import Any

import numpy as np
from PIL import Image

from torchmil.annotation import Annotation
from torchmil.colors import HEAT, SIGNED, term_color
from torchmil.drawing.slides import backdrop
from torchmil.io.images.pixels import encode
from torchmil.localization.slide_maps import reopened, tile_extent

_SIDES = ((8, 4096), (64, 2048), (512, 1024))  # so many slides get a picture of this side; the rest, 512
_TOP_TILES = 6
_TERMS_WITH_TILES = 8
_TILE_SIDE = 224


def leaflet_files() -> dict[str, str]:
    """Leaflet, which pans and zooms, for the page to carry with its licence."""
    folder = files("torchmil.report") / "templates" / "leaflet"
    names = {"js": "leaflet.js", "css": "leaflet.css", "licence": "LICENSE"}
    return {kind: (folder / name).read_text(encoding="utf-8") for kind, name in names.items()}


def _address(picture: Image.Image, kind: str, **options: object) -> str:
    return f"data:image/{kind.lower()};base64,{base64.b64encode(encode(picture, kind, **options)).decode()}"


def _layer(indices: np.ndarray, colours: Any) -> str:
    """A picture in which 0 is clear, and i is ``colours[i - 1]``."""
    picture = Image.fromarray(indices.astype(np.uint8))
    picture.putpalette(np.vstack([(0, 0, 0), colours]).astype(np.uint8).tobytes())
    return _address(picture, "PNG", transparency=0)


def _best_apart(coords: np.ndarray, scores: np.ndarray, extent: float) -> list[int]:
    """The best tiles that do not overlap one another."""
    chosen: list[int] = []
    for i in np.argsort(-scores, kind="stable")[: 100 * _TOP_TILES].tolist():
        if len(chosen) < _TOP_TILES and (np.abs(coords[chosen] - coords[i]).max(1) >= 0.99 * extent).all():
            chosen.append(i)
    return chosen


def describe_slide(annotation: Annotation, number: int) -> dict[str, Any]:
    """Pictures and figures, for the report's ``number``-th slide. Later slides get smaller pictures."""
    found = annotation.slide_map
    assert found is not None
    tiles = found.tiles
    extent = tile_extent(tiles)
    names = list(annotation.scores)
    stops = SIGNED if annotation.answer else HEAT
    ramp = np.stack([np.interp(np.linspace(0, 4, 255), range(len(stops)), c) for c in zip(*stops)], 1)
    pictured = np.argsort([-score for score in annotation.scores.values()])[:_TERMS_WITH_TILES]
    with reopened(tiles) as slide:
        side = next((side for most, side in _SIDES if number < most), 512) if slide else 1024
        picture = backdrop(slide, found, side)

        def tile(i: int, column: int) -> dict[str, Any]:
            x, y = tiles.coords[i].tolist()
            entry = {"x": x, "y": y, "score": round(float(annotation.region_scores[i, column]), 3)}
            if slide is not None and column in pictured:
                pixels = slide.view((x, y, extent, extent), (_TILE_SIDE, _TILE_SIDE))
                entry["picture"] = _address(Image.fromarray(pixels), "JPEG", quality=70)
            return entry

        terms: list[dict[str, Any]] = [
            {
                "colour": term_color(column),
                "share": float(share),
                "heat": _layer((1 + np.rint(254 * found.scores[column])) * found.tissue, ramp),
                "rings": [],
                "tiles": [tile(i, column) for i in _best_apart(tiles.coords, scores, extent)],
            }
            for column, (share, scores) in enumerate(zip(found.shares(), annotation.region_scores.T))
        ]
    for feature in found.outlines(names)["features"]:
        rings = [
            np.rint(ring).astype(int) + found.geometry.origin for ring in feature["geometry"]["coordinates"]
        ]
        terms[names.index(feature["properties"]["classification"]["name"])]["rings"] += [
            ring.tolist() for ring in rings
        ]
    kept = np.where(found.tissue, 0, 1)
    if tiles.ink is not None:
        kept[found.grid.from_picture(tiles.ink)] = 2
    return {
        "size": found.grid.size,
        "gridSize": [cells * found.grid.cell for cells in found.grid.shape[::-1]],
        "mpp": found.mpp,
        "extent": extent,
        "count": len(tiles.coords),
        "tissueArea": found.tissue_mm2,
        "picture": _address(picture, "JPEG", quality=70),
        "kept": _layer(kept, [(40, 50, 65), (255, 60, 0)]),
        "terms": terms,
    }
