"""What the attributes of CLAM's, TRIDENT's and STAMP's files say about their tiles."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchmil.bags.geometry import MPP_AT_1X, SlideGeometry

_FIRST_STAMP = 256.0, 224  # STAMP 1's tiles, in microns and in the pixels that its coordinates count


@dataclass(frozen=True)
class TileGeometry:
    """Where a feature file's tiles lie. What the file does not say is None.

    Attributes:
        extent: the side of a tile on the slide, in the unit of the coordinates.
        size: the side of a tile in pixels, as it was cut for the encoder.
        mpp: microns per pixel of those tiles.
        slide: the slide, as far as the file describes it.
        microns: the unit of the coordinates, unless that is a full-resolution pixel.
    """

    extent: float | None = None
    size: int | None = None
    mpp: float | None = None
    slide: SlideGeometry = SlideGeometry()  # noqa: RUF009  # it is frozen
    microns: float | None = None


def _numbers(attributes: Mapping[str, Any], *keys: str) -> list[float]:
    found = []
    for key in keys:
        try:
            values = np.asarray(attributes.get(key, ()), np.float64).ravel()
        except (TypeError, ValueError):
            continue
        found += values.tolist() if (np.isfinite(values) & (values > 0)).all() else []
    return found


def _text(attributes: Mapping[str, Any], *keys: str) -> str | None:
    found = next(
        (each for key in keys if isinstance(each := attributes.get(key), str | bytes) and each), None
    )
    return found.decode(errors="replace") if isinstance(found, bytes) else found and str(found)


def read_geometry(attributes: Mapping[str, Any], coords: np.ndarray | None = None) -> TileGeometry:
    """From the attributes of a file's root, features and coordinates, taken together."""

    def number(*keys: str) -> float | None:
        return next(iter(_numbers(attributes, *keys)), None)

    size = number("tile_size_px", "patch_size")
    pixels = round(size) if size else None
    bounds: Any = tuple(map(int, attributes.get("level0_bounds", ()))) or None
    unit = _text(attributes, "unit")
    if unit in ("um", "µm", "μm") or (unit is None and number("tile_size_um")):
        side = number("tile_size_um", "tile_size")  # the second is its name before STAMP 2.1
        return TileGeometry(side, pixels, side and size and side / size, SlideGeometry(bounds=bounds), 1.0)
    if attributes.get("dataset") == "feats" and size is None and _is_first_stamp(number("tile_size"), coords):
        side, pixels = _FIRST_STAMP
        return TileGeometry(pixels, pixels, side / pixels, microns=side / pixels)

    # CLAM describes the level that it cut from.
    downsample = number("downsample") or (None if number("patch_level") else 1.0)
    full = number("level0_magnification")
    target = number("target_magnification")
    if full and target:
        downsample = full / target
    extent = number("patch_size_level0") or (size * downsample if size and downsample else None)
    sides = _numbers(attributes, "level0_width", "level0_height")
    if not sides and downsample:
        factors = (_numbers(attributes, "downsample") or [downsample]) * 2
        sides = [side * factor for side, factor in zip(_numbers(attributes, "level_dim"), factors)]
    true_mpp = number("level0_mpp")
    slide_mpp = true_mpp or (MPP_AT_1X / full if full else None)
    mpp = slide_mpp * extent / size if slide_mpp and extent and size else target and MPP_AT_1X / target
    slide_size = (round(sides[0]), round(sides[1])) if len(sides) == 2 else None
    return TileGeometry(
        extent, pixels, mpp, SlideGeometry(slide_size, slide_mpp, slide_mpp != true_mpp, bounds)
    )


def _is_first_stamp(tile_size: float | None, coords: np.ndarray | None) -> bool:
    """STAMP 1 names no unit. Later releases know its files by their stride, and so do we."""
    if tile_size is not None or coords is None:
        return tile_size == _FIRST_STAMP[1]
    steps = np.rint(coords - coords.min(0)).astype(np.int64)
    return int(np.gcd.reduce(steps, None)) in (_FIRST_STAMP[1], 0)


def read_origin(attributes: Mapping[str, Any], geometry: TileGeometry) -> dict[str, Any]:
    """How the features were made. Only torchmil's own files say all of it."""
    stated = {
        "instances": geometry.extent and "tiles",
        "encoder": _text(attributes, "encoder", "extractor"),
        "mpp": geometry.mpp,
        "size": geometry.size,
        "fingerprint": (_text(attributes, "torchmil_extractor") or "").rpartition(" ")[2],
    }
    return json.loads(_text(attributes, "torchmil_origin") or "{}") | {k: v for k, v in stated.items() if v}
