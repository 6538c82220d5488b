"""What feature files say about their slides: where the tiles lie, and what encoded them."""

import os
import re
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from torchmil.bags.layouts import Tiles
from torchmil.errors import InputError, listing
from torchmil.extraction import Extractor, TileExtractor
from torchmil.inputs.base import Inputs
from torchmil.io.bags.geometry import TileGeometry
from torchmil.io.folders import IMAGE_SUFFIXES, find_files, fitting_files
from torchmil.io.slides.opening import open_slide

Origin = dict[str, Any]
"""The ``encoder``, the ``mpp`` and the ``size`` of tiles, as far as they are known."""


def geometry_origin(geometry: TileGeometry) -> Origin:
    return {key: value for key in ("encoder", "mpp", "size") if (value := getattr(geometry, key))}


def extractor_origin(extractor: Extractor | None) -> Origin:
    if not isinstance(extractor, TileExtractor):
        return {}
    names = getattr(extractor.features, "names", [type(extractor.features).__name__])
    return {"encoder": "+".join(names), "mpp": float(extractor.tiling.mpp), "size": extractor.size}


def origin_differences(found: Origin, expected: Origin) -> str:
    """How two origins differ, in words, or "". A scale from a magnification is only good to about 15%.

    >>> origin_differences({"encoder": "uni_v1", "mpp": 0.46}, {"encoder": "virchow2", "mpp": 0.5})
    "the encoder 'uni_v1', not 'virchow2'"
    """

    def plain(name: str) -> str:
        return re.sub(r"[\W_]", "", re.split("[:/]", name)[-1]).casefold()

    tests = {
        "encoder": (lambda a, b: plain(a) != plain(b), "the encoder {!r}, not {!r}"),
        "mpp": (lambda a, b: abs(np.log(a / b)) > 0.15, "{:.3g} microns per pixel, not {:.3g}"),
        "size": (lambda a, b: a != b, "tiles of {} pixels, not {}"),
    }
    return " and ".join(
        words.format(found[key], expected[key])
        for key, (differ, words) in tests.items()
        if key in found and key in expected and differ(found[key], expected[key])
    )


def common_origin(origins: Sequence[Origin], names: Sequence[str]) -> Origin:
    """The usual origin of the training files. A warning names those that have another."""
    keys = [tuple(origin.items()) for origin in origins if origin]
    usual = dict(Counter(keys).most_common(1)[0][0]) if keys else {}
    if odd := {name: how for name, each in zip(names, origins) if (how := origin_differences(each, usual))}:
        warnings.warn(
            f"{listing(odd, 3)}: extracted unlike the other files, with {next(iter(odd.values()))}",
            stacklevel=2,
        )
    return usual


def check_origin(inputs: Inputs, positions: Sequence[int], expected: Origin | None) -> None:
    """Features of another encoder can have the right width, and then give confident nonsense."""
    for position in positions if expected else ():
        if how := origin_differences(inputs.origin(position), expected or {}):
            warnings.warn(
                f"{inputs.names[position]}: extracted with {how} as the model's training files were, "
                "so its scores mean little",
                stacklevel=2,
            )


def find_slides(names: Sequence[str], folder: Path) -> list[Path | None]:
    """For each feature file, the slide of the same name in a folder."""
    if not folder.is_dir():
        raise InputError(f"{folder}: not a folder of slides")
    files = find_files(folder, IMAGE_SUFFIXES)
    fits = fitting_files([Path(name).stem for name in names], files)
    if unmatched := [name for name, found in zip(names, fits) if len(found) != 1]:
        warnings.warn(
            f"{folder}: has no slide, or several, for {listing(unmatched, 3)}, whose maps get no picture",
            stacklevel=2,
        )
    return [folder / files[found[0]] if len(found) == 1 else None for found in fits]


def place_tiles(
    name: object, coords: np.ndarray, geometry: TileGeometry, slide: Path | None, slide_mpp: float | None
) -> Tiles:
    """A feature file's tiles in full-resolution pixels; in microns if nothing gives the slide's scale."""
    size = geometry.slide_size
    if slide is not None:
        with open_slide(slide, slide_mpp) as opened:
            size, slide_mpp = opened.size, opened.known_mpp() if geometry.unit == "microns" else opened.mpp
    factor = geometry.pixels_per_unit(slide_mpp)
    if factor is None:
        return Tiles(coords, geometry.extent, mpp=1.0, in_microns=True)
    coords = coords if factor == 1 else coords * factor
    if slide is not None and size is not None:
        stated = geometry.slide_size or size
        if (coords.max(0) >= size).any() or not np.allclose(stated, size, rtol=0.01):
            raise InputError(f"{name}: its tiles do not fit {slide}, of {size[0]}x{size[1]} pixels")
    extent = geometry.extent and geometry.extent * factor
    path = None if slide is None else os.path.abspath(slide)
    return Tiles(coords, extent, size, slide_mpp or geometry.slide_mpp, path)
