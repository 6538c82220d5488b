"""Find the files in a folder, and match a table's names to them."""

import os
import re
import struct
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from torchmil.core.errors import InputError, import_extra, listing
from torchmil.io.files import PathLike

# Slides that are made of several files: which of a folder's entries are only their parts.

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


# Finding and matching.

TIFF_SUFFIXES = frozenset({".tif", ".tiff", ".svs", ".btf", ".tf2", ".tf8", ".ptif", ".ptiff"})
# What only scanners write. Those that nothing here can open are listed too, so that they get an error.
SLIDE_SUFFIXES = frozenset(
    {".svs", ".ndpi", ".mrxs", ".scn", ".dcm", ".dicom", ".bif", ".vms", ".vmu", ".svslide", ".czi", ".avs"}
    | {".qptiff", ".vsi", ".isyntax", ".i2syntax", ".kfb", ".sdpc"}
)
IMAGE_SUFFIXES = (
    TIFF_SUFFIXES | SLIDE_SUFFIXES | {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".webp", ".gif"}
)
FEATURE_SUFFIXES = frozenset({".h5", ".hdf5", ".pt", ".npy"})
FEATURE_KEYS = ("features", "feats")
NAME_SUFFIXES = IMAGE_SUFFIXES | FEATURE_SUFFIXES  # what a table's names may end in


def find_files(folder: PathLike, suffixes: Collection[str]) -> list[str]:
    """Sorted paths below a folder, relative to it and with forward slashes. Hidden entries are ignored.

    A slide that is made of several files is listed once, by the file that opens it.
    """

    def fail(error: OSError) -> None:
        raise InputError(f"{error.filename}: cannot read the folder: {error.strerror}")

    names = []
    above = {os.fspath(folder): {os.path.realpath(folder)}}
    for home, folders, files in os.walk(folder, onerror=fail, followlinks=True):
        ancestors = above.pop(home)
        parts = companions(Path(home), files, folders) if SLIDE_SUFFIXES & set(suffixes) else set()
        folders[:] = [name for name in folders if name not in parts]
        real = {name: os.path.realpath(os.path.join(home, name)) for name in folders}
        # A link back to a folder above would never end.
        folders[:] = [n for n in folders if not n.startswith((".", "__MACOSX")) and real[n] not in ancestors]
        above.update({os.path.join(home, name): ancestors | {real[name]} for name in folders})
        inside = Path(home).relative_to(folder)
        names += [
            (inside / name).as_posix()
            for name in files
            if not name.startswith(".")
            and name not in parts
            and os.path.splitext(name)[1].lower() in suffixes
        ]
    return sorted(names)


def find_images(folder: PathLike) -> list[Path]:
    """Every image in a folder and its subfolders, sorted."""
    return [Path(folder, name) for name in find_files(folder, IMAGE_SUFFIXES)]


def find_feature_files(folder: PathLike) -> list[str]:
    """As `find_files`, with each slide once.

    CLAM writes features twice; the .h5, which has the coordinates, stands for both. A file of coordinates
    alone is left out if its slide has features, which find it by `coordinate_files`.
    """
    names = find_files(folder, FEATURE_SUFFIXES)
    slides = {name: Path(name).stem.removesuffix("_patches") for name in names}
    counts = Counter(slides.values())
    bare = {name for name in names if counts[slides[name]] > 1 and _has_only_coords(Path(folder, name))}
    with_features = {slides[name] for name in names if name not in bare}
    names = [name for name in names if name not in bare or slides[name] not in with_features]
    with_coords = {Path(name).stem for name in names if Path(name).suffix.lower() == ".h5"}
    return [
        name for name in names if Path(name).suffix.lower() != ".pt" or Path(name).stem not in with_coords
    ]


def _has_only_coords(path: Path) -> bool:
    if path.suffix.lower() not in (".h5", ".hdf5"):
        return False
    try:
        with import_extra("h5py", "formats", f"reading {path}").File(path, "r") as file:
            return "coords" in file and not any(key in file for key in FEATURE_KEYS)
    except (OSError, RuntimeError):  # reading it will give the cause
        return False


def coordinate_files(path: Path) -> list[Path]:
    """The files that CLAM or TRIDENT may have left near a feature file for the same slide, nearest first."""
    path = Path(os.path.abspath(path))
    name = f"{path.stem}.h5"
    places = [path.with_name(name)]
    if path.parent.name == "pt_files":
        places.append(path.parent.with_name("h5_files") / name)
    for parent in path.parents[:3]:
        places += [parent / "patches" / name, parent / "patches" / f"{path.stem}_patches.h5"]
    return [place for place in dict.fromkeys(places) if place != path and os.path.isfile(place)]


def _normal(name: str) -> str:
    name = unicodedata.normalize("NFC", name.strip()).replace("\\", "/")
    return "/".join(part for part in name.split("/") if part not in ("", "."))


def _bare(name: str) -> str:
    stem, suffix = os.path.splitext(name)
    return (stem if suffix.lower() in NAME_SUFFIXES else name).casefold()


def _unpadded(name: str) -> str:
    """A name without leading zeros, because spreadsheets turn 007 into 7, or 7.0."""
    return re.sub(r"(?<![^/])0*(\d+)(\.0)?$", r"\1", _bare(name))


class _Endings:
    """Paths by their last parts, so that a name finds its files without a look at the others."""

    def __init__(self, paths: Iterable[str]) -> None:
        self.whole: dict[str, list[int]] = defaultdict(list)
        self.ending: dict[str, list[int]] = defaultdict(list)
        for position, path in enumerate(paths):
            self.whole[path].append(position)
            for ending in _endings(path):
                self.ending[ending].append(position)

    def fitting(self, name: str) -> list[int]:
        """The same path; or else those that end in the name; or else the longest that the name ends in."""
        if "/" in name and name in self.whole:
            return self.whole[name]
        return self.ending.get(name) or next((self.whole[e] for e in _endings(name) if e in self.whole), [])


def _endings(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def fitting_files(wanted: Sequence[str], available: Sequence[str]) -> list[list[int]]:
    """For each name of a table, the positions of all that fit it among ``available``.

    The strictest reading that fits anything decides: as written, then in any letter case, then without
    the suffix, then without leading zeros. Either side may have leading folders that the other lacks.
    """
    names = list(map(_normal, wanted))
    files = list(map(_normal, available))
    found: list[list[int]] = [[] for _ in names]
    for read in (str, str.casefold, _bare, _unpadded):
        if not all(found):
            index = _Endings(map(read, files))
            found = [fits or index.fitting(read(name)) for name, fits in zip(names, found)]
    return found


def match_names(
    wanted: Sequence[str], available: Sequence[str], where: object, table: object, advice: str | None = None
) -> list[int]:
    """For each name of a table, the position of its one file. ``advice`` is for names that have none."""
    found = fitting_files(wanted, available)
    if missing := [name for name, fits in zip(wanted, found) if not fits]:
        if advice is None and len(missing) < len(wanted):
            advice = "add the files, correct the names, or leave those rows out with `skip_missing`"
        elif advice is None:
            advice = (
                f"it has {listing(available, 2) or 'no files'}; check the folder, name the column of files "
                "with `image_column`, or for a table of patients list their files with `slides`"
            )
        raise InputError(f"{table}: nothing in {where} fits {listing(missing)}; {advice}")
    claimed: dict[int, str] = {}
    for name, fits in zip(wanted, found):
        if len(fits) > 1:
            example = min((available[i] for i in fits), key=lambda path: "mask" in path.casefold())
            raise InputError(
                f"{table}: {name!r} fits several in {where}: {listing(available[i] for i in fits)}; "
                "if masks or copies lie beside the images, name only the images' own folders, as in "
                f"data/train data/test; or else write the name in full, as in {example!r}"
            )
        if claimed.setdefault(fits[0], name) != name:
            raise InputError(
                f"{table}: {claimed[fits[0]]!r} and {name!r} both mean {available[fits[0]]!r}; "
                "write the name the same way in every row, or add the file that is missing"
            )
    return [fits[0] for fits in found]
