"""One slide's features and tiles, laid out as TRIDENT, CLAM or STAMP reads them."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from torchmil.bags.geometry import MPP_AT_1X
from torchmil.bags.layouts import Tiles
from torchmil.identity import Origin, encoder_key
from torchmil.io.slides.opening import open_slide

# STAMP's slide encoders check these names. Its plain "virchow" and "virchow2" are the class token alone.
_STAMP_NAMES = {
    "uni": "uni",
    "uni2h": "uni2",
    "provgigapath": "gigapath",
    "hoptimus0": "h-optimus-0",
    "hoptimus1": "h-optimus-1",
    "virchow": "virchow-full",
    "virchow2": "virchow2-full",
    "plip": "plip",
}


class Extracted(NamedTuple):
    """A slide's name, its ``(N, D)`` features, where they lie, and how they were made."""

    name: str
    features: np.ndarray
    tiles: Tiles
    origin: Origin


def _write_trident(file: Any, slide: Extracted) -> None:
    """CLAM's attributes are there too, but it takes ``patch_size`` for pixels of one of the levels."""
    coords = _write_datasets(file, slide)
    size = slide.origin["size"]
    coords.attrs.update(
        patch_size=size,
        custom_downsample=coords.attrs["patch_size"] / size,
        level0_magnification=MPP_AT_1X / coords.attrs["level0_mpp"],
        target_magnification=MPP_AT_1X / slide.origin["mpp"],
        overlap=round(size * slide.origin["overlap"]),
    )
    if abs(coords.attrs["custom_downsample"] - 1) > 0.05:
        warnings.warn(
            "some slides have no level at the tiles' scale, so CLAM would cut other pixels by these "
            "coordinates; for that use, extract with --format clam",
            stacklevel=1,
        )


def _write_clam(file: Any, slide: Extracted) -> None:
    _write_datasets(file, slide).attrs["tile_size_px"] = slide.origin["size"]


def _write_datasets(file: Any, slide: Extracted) -> Any:
    """Returns the coordinates, which describe each tile at the coarsest level that has its detail."""
    tiles = slide.tiles
    assert tiles.slide and tiles.extent and tiles.slide_size
    with open_slide(tiles.slide, **tiles.opening | {"srgb": False}) as opened:
        level = opened.level_for(tiles.extent / slide.origin["size"])
        downsample = opened.downsamples[level]
    features = file.create_dataset("features", data=slide.features)
    features.attrs.update(encoder=slide.origin["encoder"], name=slide.name)
    coords = file.create_dataset("coords", data=tiles.coords)
    coords.attrs.update(
        name=slide.name,
        patch_level=level,
        patch_size=round(tiles.extent / downsample),
        downsample=[downsample, downsample],
        level_dim=[round(side / downsample) for side in tiles.slide_size],
        patch_size_level0=tiles.extent,
        level0_width=tiles.slide_size[0],
        level0_height=tiles.slide_size[1],
        level0_mpp=tiles.mpp,
    )
    return coords


def _write_stamp(file: Any, slide: Extracted) -> None:
    tiles = slide.tiles
    assert tiles.extent and tiles.mpp
    encoder = slide.origin["encoder"]
    file["feats"] = slide.features
    file["coords"] = tiles.coords * np.float64(tiles.mpp)
    file.attrs.update(
        unit="um",
        tile_size_um=tiles.extent * tiles.mpp,
        tile_size_px=slide.origin["size"],
        extractor=encoder if "+" in encoder else _STAMP_NAMES.get(encoder_key(encoder), encoder),
        feat_type="tile",
    )


LAYOUTS: dict[str, Callable[[Any, Extracted], None]] = {
    "h5": _write_trident,
    "clam": _write_clam,
    "stamp": _write_stamp,
}
