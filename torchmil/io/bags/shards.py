"""A folder of extracted bags: the extractor that made them, shards, and a list of the shards."""

import json
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from torchmil.core.bags import Bags
from torchmil.core.errors import MAX_HEADER_BYTES, InputError, one_line
from torchmil.core.layouts import Layout, RegionMap, SlideGeometry, Tiles, tiles_of
from torchmil.core.types import Record
from torchmil.io.files import write_bytes
from torchmil.io.migrations import FORMAT_VERSION, migrate
from torchmil.io.model_files import check_version, read_file, to_json, write_file
from torchmil.io.tables import read_bytes

EXTRACTOR_FILE = "extractor.safetensors"
MANIFEST_FILE = "manifest.json"
SHARD_NAME = re.compile(r"shard-[0-9a-f]{24}\.safetensors")


def write_shard(path: Path, bags: Bags, layouts: Sequence[Layout | None], fingerprint: str) -> None:
    """Store named bags, where their instances lie, and the fingerprint of the extractor that made them."""
    tensors = {"instances": bags.instances, "sizes": bags.sizes}
    tensors |= {name: values for name in ("coords", "areas") if (values := getattr(bags, name)) is not None}
    maps = [layout for layout in layouts if isinstance(layout, RegionMap)]
    kind = torch.uint8 if bags.host_sizes.max() <= 256 else torch.int32
    tensors |= {f"regions.{i}": regions.ids.to(kind) for i, regions in enumerate(maps)}
    record: Record = {
        "extractor": fingerprint,
        "names": bags.names,
        "image_sizes": [regions.size for regions in maps],
        "sources": [[name, run.start, run.stop] for name, run in bags.sources.items()],
        "shared_units": sorted(bags.shared_units),
    }
    if slides := [layout for layout in layouts if isinstance(layout, Tiles) and layout.slide]:
        record["slides"] = [[each.extent, each.slide_size, each.mpp, each.slide] for each in slides]
        record["openings"] = [[each.geometry.bounds, each.opening] for each in slides]
        for i, each in enumerate(slides):
            assert each.tissue is not None and each.ink is not None
            tensors[f"tissue.{i}"] = torch.from_numpy(np.packbits([each.tissue, each.ink], axis=0)[0])
    write_file(path, "shard", record, tensors)


def read_shard(path: Path, fingerprint: str) -> tuple[Bags, Sequence[Layout | None]]:
    """The bags and the layouts of one shard, which the extractor of that fingerprint must have made."""
    record, tensors = read_file(path, "shard")
    if record["extractor"] != fingerprint:
        raise InputError(f"{path}: made with another configuration than the rest of its folder")
    maps = [RegionMap(tensors[f"regions.{i}"], tuple(size)) for i, size in enumerate(record["image_sizes"])]
    bags = Bags.from_packed(
        tensors["instances"],
        tensors["sizes"],
        sources={name: range(start, stop) for name, start, stop in record["sources"]},
        names=record["names"],
        coords=tensors.get("coords"),
        areas=tensors.get("areas"),
        shared_units=record["shared_units"],
    )
    layouts = tiles_of(bags)
    for i, (extent, size, mpp, slide) in enumerate(record.get("slides", ())):
        tissue, ink = np.unpackbits(tensors[f"tissue.{i}"].numpy()[None], axis=0, count=2).astype(bool)
        coords = bags.split(tensors["coords"])[i].numpy()
        bounds, opening = record["openings"][i]
        geometry = SlideGeometry((size[0], size[1]), mpp, bounds=bounds and tuple(bounds))
        layouts[i] = Tiles(coords, extent, geometry, slide, tissue, ink, opening)
    return bags, maps or layouts


def write_manifest(
    folder: Path,
    fingerprint: str,
    shards: dict[str, list[str]],
    unreadable: dict[str, str],
    paths: dict[str, str],
) -> None:
    """List each shard's images, why the others failed, and where images lie. It marks the folder complete."""
    listed = [{"file": file, "images": images} for file, images in shards.items()]
    manifest = {
        "format_version": FORMAT_VERSION,
        "extractor": fingerprint,
        "shards": listed,
        "unreadable": list(unreadable),
        "causes": unreadable,
        "paths": paths,
    }
    write_bytes(folder / MANIFEST_FILE, to_json(manifest).encode())


def is_shard_folder(path: Path) -> bool:
    """Whether ``torchmil extract`` wrote, or began to write, this folder."""
    return (path / EXTRACTOR_FILE).is_file()


class ShardFolder:
    """Reads a finished extraction, a shard at a time."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        path = folder / MANIFEST_FILE
        if not path.exists():
            raise InputError(f"{folder}: the extraction is unfinished; run the same torchmil extract again")
        content = read_bytes(path, 16 * MAX_HEADER_BYTES)
        try:
            manifest = json.loads(content) | {"kind": "manifest"}
            check_version(path, manifest["format_version"])
            migrate(manifest, {})
            self.fingerprint: str = manifest["extractor"]
            self.shards: dict[str, list[str]] = {s["file"]: list(s["images"]) for s in manifest["shards"]}
            self.unreadable = list(map(str, manifest["unreadable"]))
            self.causes = dict(manifest["causes"])
            self.paths = {name: Path(path) for name, path in manifest["paths"].items()}
            if not all(map(SHARD_NAME.fullmatch, self.shards)):
                raise ValueError("it lists a file that is not a shard")
        except InputError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise InputError(f"{path}: damaged: {one_line(error)}") from error

    @cached_property
    def names(self) -> list[str]:
        """Every image, in the order of the bags."""
        return [name for images in self.shards.values() for name in images]

    def rows(self, positions: Sequence[int]) -> dict[str, np.ndarray]:
        """For each shard that holds some of these rising positions, their rows in it."""
        wanted = np.array(positions, dtype=np.int64)
        starts = np.cumsum([0, *map(len, self.shards.values())])
        by_shard = np.split(wanted, np.searchsorted(wanted, starts[1:]))
        return {file: held - start for file, start, held in zip(self.shards, starts, by_shard) if len(held)}

    def read(self, file: str) -> tuple[Bags, Sequence[Layout | None]]:
        bags, layouts = read_shard(self.folder / file, self.fingerprint)
        if bags.names != self.shards[file]:
            raise InputError(f"{self.folder / file}: holds other images than {MANIFEST_FILE} says")
        return bags, layouts

    def __iter__(self) -> Iterator[tuple[Bags, Sequence[Layout | None]]]:
        return map(self.read, self.shards)
