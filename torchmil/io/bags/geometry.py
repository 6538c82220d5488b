"""What the attributes of CLAM's, TRIDENT's and STAMP's files say about their tiles."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchmil.bags.geometry import MPP_AT_1X, Bounds, SlideGeometry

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


def _number(attributes: Mapping[str, Any], *keys: str) -> float | None:
    return next(iter(_numbers(attributes, *keys)), None)


def _text(attributes: Mapping[str, Any], *keys: str) -> str | None:
    for value in map(attributes.get, keys):
        if isinstance(value, str | bytes) and value:
            return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    return None


def read_geometry(attributes: Mapping[str, Any], coords: np.ndarray | None = None) -> TileGeometry:
    """From the attributes of a file's root, features and coordinates, taken together."""
    stated_size = _number(attributes, "tile_size_px", "patch_size")
    size = round(stated_size) if stated_size else None
    bounds: Any = tuple(map(int, attributes.get("level0_bounds", ()))) or None
    unit = _text(attributes, "unit")
    if unit in ("um", "µm", "μm") or (unit is None and _number(attributes, "tile_size_um")):
        side = _number(attributes, "tile_size_um", "tile_size")  # the second is its name before STAMP 2.1
        mpp = side / size if side and size else None
        return TileGeometry(side, size, mpp, SlideGeometry(bounds=bounds), microns=1.0)
    may_be_stamp = attributes.get("dataset") == "feats" and size is None
    if may_be_stamp and _is_first_stamp(_number(attributes, "tile_size"), coords):
        side, size = _FIRST_STAMP
        return TileGeometry(size, size, side / size, microns=side / size)
    return _in_pixels(attributes, size, bounds)


def _in_pixels(attributes: Mapping[str, Any], size: int | None, bounds: Bounds | None) -> TileGeometry:
    """CLAM describes the level that it cut from, and TRIDENT the magnifications."""
    downsample = _number(attributes, "downsample") or (None if _number(attributes, "patch_level") else 1.0)
    full = _number(attributes, "level0_magnification")
    target = _number(attributes, "target_magnification")
    if full and target:
        downsample = full / target
    extent = _number(attributes, "patch_size_level0") or (size * downsample if size and downsample else None)
    true_mpp = _number(attributes, "level0_mpp")
    slide_mpp = true_mpp or (MPP_AT_1X / full if full else None)
    mpp = MPP_AT_1X / target if target else None
    if slide_mpp and extent and size:
        mpp = slide_mpp * extent / size
    slide = SlideGeometry(_slide_size(attributes, downsample), slide_mpp, slide_mpp != true_mpp, bounds)
    return TileGeometry(extent, size, mpp, slide)


def _slide_size(attributes: Mapping[str, Any], downsample: float | None) -> tuple[int, int] | None:
    sides = _numbers(attributes, "level0_width", "level0_height")
    if not sides and downsample:
        factors = (_numbers(attributes, "downsample") or [downsample]) * 2
        sides = [side * factor for side, factor in zip(_numbers(attributes, "level_dim"), factors)]
    return (round(sides[0]), round(sides[1])) if len(sides) == 2 else None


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
