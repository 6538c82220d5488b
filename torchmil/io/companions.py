"""Slides that are made of several files: which of a folder's entries are only their parts."""

import os
import struct
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

DICOM_SUFFIXES = (".dcm", ".dicom")
_HEAD_BYTES = 2**20
_WHOLE_SLIDE = b"1.2.840.10008.5.1.4.1.1.77.1.6"  # DICOM's class of whole-slide images
_SERIES = b"\x20\x00\x0e\x00"  # the tag (0020,000E)


def companions(home: Path, files: Sequence[str], folders: Sequence[str]) -> set[str]:
    """The names, among the files and the folders in ``home``, that belong to a slide that another opens."""
    parts: set[str] = set()
    series = defaultdict(list)
    for name in files:
        stem, suffix = os.path.splitext(name)
        if name.startswith("."):
            continue
        if suffix.lower() == ".mrxs":
            parts.add(stem)
        elif suffix.lower() == ".vsi":
            parts.add(f"_{stem}_")
        elif suffix.lower() in (".vms", ".vmu"):
            parts.update(_indexed(home / name) - {name})
        elif suffix.lower() in DICOM_SUFFIXES and (key := _series(_head(home / name))):
            series[key].append(name)
    for names in series.values():  # one file per level; the largest is the full resolution
        parts.update(sorted(names, key=lambda name: (-os.path.getsize(home / name), name))[1:])
    return parts.intersection([*files, *folders])


def parts_of(slide: Path) -> list[Path]:
    """The other files that hold some of a slide."""
    suffix = slide.suffix.lower()
    if suffix == ".mrxs":
        parts = list(slide.with_suffix("").glob("*"))
    elif suffix in (".vms", ".vmu"):
        parts = [slide.parent / name for name in _indexed(slide)]
    elif suffix in DICOM_SUFFIXES:
        series = _series(_head(slide))
        others = (path for path in slide.parent.iterdir() if path.suffix.lower() in DICOM_SUFFIXES)
        parts = [path for path in others if _series(_head(path)) == series]
    else:
        parts = []
    return sorted(filter(os.path.isfile, parts))


def _indexed(index: Path) -> set[str]:
    """Hamamatsu's index has a line "key=file" for each part."""
    return {line.partition("=")[2].strip() for line in _head(index).decode(errors="replace").splitlines()}


def _head(path: Path) -> bytes:
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(_HEAD_BYTES)
    return b""


def _series(head: bytes) -> bytes | None:
    """A whole-slide DICOM file's own series, which comes after any that it refers to."""
    if head[128:132] != b"DICM" or _WHOLE_SLIDE not in head[:1024]:
        return None
    found, at = None, 0
    # Elements are in the order of their tags, so nothing after the rows (0028,0010) is about the series.
    head = head.partition(b"\x28\x00\x10\x00US")[0]
    while (at := head.find(_SERIES + b"UI", at) + 1) and at + 7 <= len(head):
        (length,) = struct.unpack_from("<H", head, at + 5)
        found = head[at + 7 : at + 7 + length]
    return found
