"""Extracted slides as one .h5 each."""

from __future__ import annotations

import io
import json
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from torchmil.core.errors import InputError, import_extra, listing
from torchmil.core.layouts import MPP_AT_1X, Tiles
from torchmil.core.origin import Origin, differences, encoder_key
from torchmil.core.ranks import Ranks
from torchmil.extraction.views import Batch
from torchmil.io.bags.shards import is_shard_folder
from torchmil.io.files import PARTIAL, back_up, write_bytes
from torchmil.io.model_files import to_json
from torchmil.io.slides.opening import open_slide

if TYPE_CHECKING:
    import h5py

# One slide's features and tiles, laid out as TRIDENT, CLAM or STAMP reads them.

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


def _write_trident(file: h5py.File, slide: Extracted) -> None:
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


def _write_clam(file: h5py.File, slide: Extracted) -> None:
    _write_datasets(file, slide).attrs["tile_size_px"] = slide.origin["size"]


def _write_datasets(file: h5py.File, slide: Extracted) -> h5py.Dataset:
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


def _write_stamp(file: h5py.File, slide: Extracted) -> None:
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


LAYOUTS: dict[str, Callable[[h5py.File, Extracted], None]] = {
    "h5": _write_trident,
    "clam": _write_clam,
    "stamp": _write_stamp,
}


class H5Writer:
    """The writer for `extract_to_folder`. A run's key is its slide's digest, which the file records."""

    def __init__(self, inputs: Any, folder: Path, ranks: Ranks, layout: str) -> None:
        self.h5py = import_extra("h5py", "slides", "writing .h5")
        self.inputs = inputs
        self.folder = folder
        self.layout = layout
        self.paths = [folder / f"{Path(name).stem.removesuffix('.ome')}.h5" for name in inputs.names]
        self.origin = inputs.origin(0)
        self.made_by = f"{layout} {self.origin['fingerprint']}"
        counts = Counter(path.name.casefold() for path in self.paths)
        if clashing := [
            name for name, path in zip(inputs.names, self.paths) if counts[path.name.casefold()] > 1
        ]:
            raise InputError(f"{listing(clashing)} would be written to the same .h5; rename them")
        ranks.first(self._claim)

    def _claim(self) -> None:
        advice = "use the same options, or another folder"
        if is_shard_folder(self.folder):
            raise InputError(f"{self.folder}: holds bags of another configuration, as shards; {advice}")
        for path in sorted(self.folder.glob("*.h5")):
            if self._recorded(path, "torchmil_extractor") not in (None, self.made_by):
                recorded = json.loads(self._recorded(path, "torchmil_origin") or "{}")
                how = differences(recorded, self.origin, exact=True)
                raise InputError(
                    f"{self.folder}: holds bags of another configuration, such as {path.name!r}, with "
                    f"{how or 'another --format or from another program'}; {advice}"
                )

    def _recorded(self, path: Path, attribute: str) -> str | None:
        """A file's attribute: "" if it lacks that, and None if it is absent or damaged."""
        try:
            with self.h5py.File(path, "r") as file:
                return str(file.attrs.get(attribute, ""))
        except OSError:
            return None

    def runs(self) -> list[range]:
        return [range(i, i + 1) for i in range(len(self.inputs))]

    def plan(self, run: range) -> tuple[str, bool]:
        digest = self.inputs.digest(run[0])
        return digest, self._recorded(self.paths[run[0]], "torchmil_slide") == digest

    def write(self, key: str, batches: list[Batch]) -> None:
        """The file is built in memory, since HDF5 cannot recover from a full disk."""
        (batch,) = batches
        (tiles,) = batch.layouts
        assert isinstance(tiles, Tiles)
        path = self.paths[batch.positions[0]]
        content = io.BytesIO()
        with self.h5py.File(content, "w") as file:
            file.attrs["torchmil_extractor"] = self.made_by
            file.attrs["torchmil_origin"] = to_json(self.origin)
            file.attrs["torchmil_slide"] = key
            if tiles.geometry.bounds is not None:
                file.attrs["level0_bounds"] = tiles.geometry.bounds
            features = batch.bags.instances.cpu().numpy()
            LAYOUTS[self.layout](file, Extracted(path.stem, features, tiles, self.origin))
        if (
            path.is_file() and self._recorded(path, "torchmil_extractor") is None
        ):  # so whose it is, is unknown
            warnings.warn(f"{path}: could not be read, so it is kept as {back_up(path).name}", stacklevel=2)
        write_bytes(path, content.getvalue())

    def finish(self, written: dict[str, list[str]], unreadable: dict[str, str]) -> None:
        """Remove what kills left behind, and let no outdated file pass for a result of this run."""
        for path in self.folder.glob(f".*.h5.*{PARTIAL}"):
            path.unlink()
        for name, path in zip(self.inputs.names, self.paths):
            if name in unreadable and path.exists():
                stale = path.replace(path.with_name(f"{path.name}.stale"))
                warnings.warn(
                    f"{path}: is of {name!r} as it once was, so it is now {stale.name}", stacklevel=2
                )
        if others := sorted(path.name for path in set(self.folder.glob("*.h5")).difference(self.paths)):
            warnings.warn(
                f"{self.folder}: also holds {listing(others)}, whose slides are not among these inputs; "
                "other commands will use those files too, so delete them if the slides were withdrawn",
                stacklevel=2,
            )
