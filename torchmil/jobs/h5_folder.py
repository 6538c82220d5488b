"""Extracted slides as one .h5 each, laid out as CLAM and TRIDENT, or STAMP, read them."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from torchmil.bags.layouts import Tiles
from torchmil.errors import InputError, import_extra, listing
from torchmil.extraction import Batch, TileExtractor, files
from torchmil.io.atomic import PARTIAL, atomic_path
from torchmil.io.bags.geometry import MPP_AT_1X
from torchmil.io.bags.shards import is_shard_folder
from torchmil.runtime.ranks import Ranks


class H5Writer:
    """The writer for `extract_to_folder`. A run's key is its slide's digest, which the file records."""

    def __init__(self, source: Any, folder: Path, ranks: Ranks, layout: str) -> None:
        self.h5py = import_extra("h5py", "slides", "writing .h5")
        self.source = source
        self.folder = folder
        self.paths = [folder / f"{Path(name).stem.removesuffix('.ome')}.h5" for name in source.names]
        self.made_by = f"{layout} {files.fingerprint(source.extractor)}"
        self.lay_out = _write_stamp if layout == "stamp" else _write_trident
        counts = Counter(path.name.casefold() for path in self.paths)
        if clashing := [
            name for name, path in zip(source.names, self.paths) if counts[path.name.casefold()] > 1
        ]:
            raise InputError(f"{listing(clashing)} would be written to the same .h5; rename them")
        ranks.first(self._claim)

    def _claim(self) -> None:
        makers = {path.name: self._recorded(path, "torchmil_extractor") for path in self.folder.glob("*.h5")}
        others = [name for name, maker in makers.items() if maker not in (None, self.made_by)]
        if others or is_shard_folder(self.folder):
            raise InputError(
                f"{self.folder}: holds bags of another configuration, such as "
                f"{listing(others or ['shards'], 1)}; use the same options, or another folder"
            )

    def _recorded(self, path: Path, attribute: str) -> str | None:
        """A file's attribute: "" if it lacks that, and None if it is absent or damaged."""
        try:
            with self.h5py.File(path, "r") as file:
                return str(file.attrs.get(attribute, ""))
        except OSError:
            return None

    def runs(self) -> list[range]:
        return [range(i, i + 1) for i in range(len(self.source))]

    def plan(self, run: range) -> tuple[str, bool]:
        digest = self.source.digest(run[0])
        return digest, self._recorded(self.paths[run[0]], "torchmil_slide") == digest

    def write(self, key: str, batches: list[Batch]) -> None:
        (batch,) = batches
        path = self.paths[batch.positions[0]]
        with atomic_path(path) as partial, self.h5py.File(partial, "w") as file:
            file.attrs.update(torchmil_extractor=self.made_by, torchmil_slide=key)
            self.lay_out(file, batch, self.source.extractor, path.stem)

    def finish(self, written: dict[str, list[str]], unreadable: list[str]) -> None:
        """Remove what kills left behind."""
        for path in self.folder.glob(f".*.h5.*{PARTIAL}"):
            path.unlink()


def _write_trident(file: Any, batch: Batch, extractor: TileExtractor, name: str) -> None:
    """CLAM's attributes describe the tiles as cut from level 0, and TRIDENT's as the encoder saw them."""
    tiles = batch.layouts[0]
    tiling = extractor.tiling
    assert isinstance(tiles, Tiles) and tiles.slide_size and tiles.mpp
    features = file.create_dataset("features", data=batch.bags.instances.cpu().numpy())
    features.attrs.update(encoder=extractor.origin["encoder"], name=name)
    file.create_dataset("coords", data=tiles.coords).attrs.update(
        name=name,
        patch_size=tiling.size,
        patch_size_level0=tiles.extent,
        level0_magnification=MPP_AT_1X / tiles.mpp,
        target_magnification=MPP_AT_1X / tiling.mpp,
        overlap=round(tiling.size * (tiling.overlap or 0)),
        level0_width=tiles.slide_size[0],
        level0_height=tiles.slide_size[1],
        level0_mpp=tiles.mpp,
    )


def _write_stamp(file: Any, batch: Batch, extractor: TileExtractor, name: str) -> None:
    tiles = batch.layouts[0]
    assert isinstance(tiles, Tiles) and tiles.extent and tiles.mpp
    file["feats"] = batch.bags.instances.cpu().numpy()
    file["coords"] = tiles.coords * np.float64(tiles.mpp)
    file.attrs.update(
        unit="um",
        tile_size_um=tiles.extent * tiles.mpp,
        tile_size_px=extractor.size,
        extractor=extractor.origin["encoder"],
        feat_type="tile",
    )
