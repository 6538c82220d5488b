"""Extracted bags as shards, with their extractor and a list of the shards.

A shard is named by a hash of its extractor and of its inputs' names and bytes. So a shard that exists
is up to date, a changed image renames its shard, and no order of kills or ranks can alter the result.
"""

import hashlib
import os
import warnings
import zlib
from pathlib import Path
from typing import Any

from torchmil.bags import Bags
from torchmil.errors import InputError, listing
from torchmil.extraction import Batch, Extractor, files
from torchmil.identity import differences
from torchmil.io.atomic import PARTIAL
from torchmil.io.bags import shards
from torchmil.io.bags.shards import EXTRACTOR_FILE, MANIFEST_FILE, SHARD_NAME, ShardFolder
from torchmil.io.model_files import read_file, to_json
from torchmil.runtime.ranks import Ranks

_SMALLEST, _TYPICAL, _LARGEST = 16, 48, 256  # images in a shard


class ShardWriter:
    """The writer for `extract_to_folder`. A run's key is the name of its shard."""

    def __init__(self, inputs: Any, folder: Path, ranks: Ranks) -> None:
        self.inputs = inputs
        self.folder = folder
        self.fingerprint = ranks.first(lambda: _claim(folder, inputs.extractor))
        # A folder goes on as it was begun.
        stored = read_file(folder / EXTRACTOR_FILE, "extractor")[0]["extractor"]
        inputs.extractor.keeps_oblongs = stored.get("keeps_oblongs", False)
        ranks.first(lambda: _check_dropped(folder, inputs.names))

    def runs(self) -> list[range]:
        """Cut where a name's hash says so. An added or removed image then disturbs few shards, mostly one."""
        largest = _LARGEST if self.inputs.has_regions else 1  # a slide has a shard of its own
        runs = []
        start = 0
        for stop, name in enumerate(self.inputs.names, 1):
            marked = zlib.crc32(name.encode(errors="replace")) % _TYPICAL == 0 and stop - start >= _SMALLEST
            if marked or stop - start == largest or stop == len(self.inputs):
                runs.append(range(start, stop))
                start = stop
        return runs

    def plan(self, run: range) -> tuple[str, bool]:
        members = [(self.inputs.names[i], self.inputs.digest(i)) for i in run]
        digest = hashlib.sha256(to_json([self.fingerprint, members]).encode()).hexdigest()
        file = f"shard-{digest[:24]}.safetensors"
        try:
            # A shard with failures is not whole, so they are tried, and reported, again.
            return file, len(shards.read_shard(self.folder / file, self.fingerprint)[0]) == len(run)
        except InputError:
            return file, False  # absent or damaged

    def write(self, key: str, batches: list[Batch]) -> None:
        bags = Bags.cat([batch.bags for batch in batches])
        bags.names = [self.inputs.names[i] for batch in batches for i in batch.positions]
        layouts = [layout for batch in batches for layout in batch.layouts]
        shards.write_shard(self.folder / key, bags, layouts, self.fingerprint)

    def finish(self, written: dict[str, list[str]], unreadable: dict[str, str]) -> None:
        """Switch to the new list in one step; only then remove outdated shards and partial files."""
        if not written:
            raise InputError(f"none of the {self.inputs.unit}s could be read")
        paths = map(os.path.abspath, self.inputs.files if self.inputs.has_regions else ())
        shards.write_manifest(
            self.folder, self.fingerprint, written, unreadable, dict(zip(self.inputs.names, paths))
        )
        for path in self.folder.iterdir():
            ours = path.name.startswith((".shard-", f".{EXTRACTOR_FILE}", f".{MANIFEST_FILE}"))
            outdated = SHARD_NAME.fullmatch(path.name) and path.name not in written
            if outdated or (ours and path.suffix == PARTIAL):
                path.unlink(missing_ok=True)


def _claim(folder: Path, extractor: Extractor) -> str:
    """Record the configuration in a new folder, or check the one that is there. Returns its fingerprint."""
    if (folder / EXTRACTOR_FILE).exists():
        stored = files.read_extractor(folder / EXTRACTOR_FILE)
        theirs, ours = ({"bits": 16} | files.origin_of(each) for each in (stored.extractor, extractor))
        if how := differences(theirs, ours, exact=True):
            raise InputError(
                f"{folder}: holds bags of another configuration, with {how}; "
                f"use the same options ({how.options}), or another folder"
            )
        if stored.extractor.scale != extractor.scale:  # the images have changed
            files.write_scale(folder / EXTRACTOR_FILE, extractor.scale)
        return stored.fingerprint
    if (folder / MANIFEST_FILE).exists():
        raise InputError(
            f"{folder}: already has a {MANIFEST_FILE}, and no {EXTRACTOR_FILE}; use another folder"
        )
    files.write_extractor(folder / EXTRACTOR_FILE, extractor)
    return files.fingerprint(extractor)


def _check_dropped(folder: Path, names: list[str]) -> None:
    """The folder follows its inputs, so bags whose input is gone are removed, but never unannounced."""
    try:
        held = ShardFolder(folder).names
    except InputError:
        return  # new, unfinished or damaged
    gone = sorted(set(held).difference(names))
    if 2 * len(gone) > len(held):
        raise InputError(
            f"{folder}: holds the bags of other inputs, such as {listing(gone, 3)}, and would lose "
            f"{len(gone)} of its {len(held)}; use another folder, or delete this one first"
        )
    if gone:
        warnings.warn(f"{folder}: removing the bags of {listing(gone)}, whose files are gone", stacklevel=2)
