"""Extract slides into one .h5 each, laid out as CLAM and TRIDENT, or STAMP, read them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from torchmil.bags.layouts import Tiles
from torchmil.errors import InputError, OnError, import_extra, listing
from torchmil.extraction import Batch, TileExtractor, files
from torchmil.inputs.base import Inputs
from torchmil.inputs.sharding import sole_writer, source_hash, work_costs
from torchmil.inputs.slides import extractor_origin
from torchmil.io.atomic import PARTIAL, atomic_path
from torchmil.io.bags.shards import is_shard_folder
from torchmil.runtime.progress import Progress, progress_bar
from torchmil.runtime.ranks import Ranks

_MPP_AT_1X = 10.0  # by convention, 20x is 0.5 microns per pixel


def export_slides(
    slides: Inputs,
    extractor: TileExtractor,
    folder: Path,
    ranks: Ranks,
    on_error: OnError,
    progress: Progress,
    stamp: bool = False,
) -> tuple[int, int]:
    """As `extract_to_folder`. Each file records what made it, so one that is up to date is kept."""
    h5py = import_extra("h5py", "slides", "writing .h5")
    paths = [folder / f"{Path(name).stem.removesuffix('.ome')}.h5" for name in slides.names]
    keys = [path.name.casefold() for path in paths]
    if clashing := [name for name, key in zip(slides.names, keys) if keys.count(key) > 1]:
        raise InputError(f"{listing(clashing)} would be written to the same .h5; rename them")
    made_by = f"{'stamp' if stamp else 'h5'} {files.fingerprint(extractor)}"

    def marks(path: Path) -> dict[str, Any]:
        try:
            with h5py.File(path, "r") as file:
                return {"torchmil_extractor": None} | dict(file.attrs)
        except OSError:
            return {}  # absent or damaged

    def check_folder() -> None:
        others = [
            p.name for p in folder.glob("*.h5") if marks(p).get("torchmil_extractor", made_by) != made_by
        ]
        if others or is_shard_folder(folder):
            raise InputError(
                f"{folder}: holds bags of another configuration, such as {listing(others or ['shards'], 1)}; "
                "use the same options, or another folder"
            )
        for path in folder.glob(f".*.h5.*{PARTIAL}"):
            path.unlink()

    def work(positions: list[int]) -> Iterator[tuple[int, bool | InputError]]:
        for i in positions:
            ours = {"torchmil_extractor": made_by, "torchmil_slide": source_hash(slides.files[i], extractor)}
            if marks(paths[i]).get("torchmil_slide") == ours["torchmil_slide"]:
                yield i, True
                continue
            failures: dict[int, InputError] = {}
            for batch in slides.batches(extractor, [i], failures.__setitem__):
                with atomic_path(paths[i]) as partial, h5py.File(partial, "w") as file:
                    file.attrs.update(ours)
                    (_write_stamp if stamp else _write_trident)(file, batch, extractor, paths[i].stem)
            yield i, failures.get(i, False)

    total = reused = 0
    with (
        sole_writer(folder, ranks),
        progress_bar(len(slides), "extracting", progress if ranks.rank == 0 else False, "slide") as bar,
    ):
        ranks.first(check_folder)
        jobs = range(len(slides))
        costs = work_costs(slides, extractor, [range(i, i + 1) for i in jobs])
        for position, outcome in ranks.share(jobs, work, costs, ahead=len(jobs)):
            if isinstance(outcome, InputError):
                on_error(position, outcome)
            else:
                total, reused = total + 1, reused + outcome
            bar.update()
    return total, reused


def _write_trident(file: Any, batch: Batch, extractor: TileExtractor, name: str) -> None:
    """CLAM's attributes describe the tiles as cut from level 0, and TRIDENT's as the encoder saw them."""
    tiles, tiling = batch.layouts[0], extractor.tiling
    assert isinstance(tiles, Tiles) and tiles.slide_size and tiles.mpp
    features = file.create_dataset("features", data=batch.bags.instances.cpu().numpy())
    features.attrs.update(encoder=extractor_origin(extractor)["encoder"], name=name)
    file.create_dataset("coords", data=tiles.coords).attrs.update(
        name=name,
        patch_size=tiling.size,
        patch_size_level0=tiles.extent,
        level0_magnification=_MPP_AT_1X / tiles.mpp,
        target_magnification=_MPP_AT_1X / tiling.mpp,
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
        extractor=extractor_origin(extractor)["encoder"],
        feat_type="tile",
    )
