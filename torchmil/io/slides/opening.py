"""Choose the reader for a slide."""

import hashlib
from contextlib import ExitStack
from pathlib import Path

from torchmil.errors import InputError, check_positive, import_extra, one_line
from torchmil.io.atomic import PathLike
from torchmil.io.images.pixels import check_pixel_count
from torchmil.io.limits import MAX_PIXELS
from torchmil.io.slides.pyramids import FlatPyramid, OpenSlidePyramid, Pyramid
from torchmil.io.slides.slide import Slide
from torchmil.io.slides.tiff import TiffPyramid, is_plain, stated_resolution

_TIFF_MARKS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_FLAT_MARKS = (b"\xff\xd8\xff", b"\x89PNG", b"BM", b"RIFF", b"GIF8")
_JPEG = 7


def open_slide(path: PathLike, mpp: float | None = None) -> Slide:
    """Open a whole slide, to read parts of it at any scale.

    Args:
        path: an SVS, NDPI, MRXS, SCN, pyramidal TIFF or OME-TIFF file; a DICOM file or its folder; or
            an ordinary image.
        mpp: its microns per pixel, in place of what the file states.

    Returns:
        A slide with ``size`` (width, height), ``mpp`` (None if unknown), ``read(x, y, width, height,
        mpp=None)``, which gives ``(3, height, width)`` uint8, and ``tiles(tiling)``, which gives the
        ``(N, 2)`` corners of the tiles that hold tissue. x and y are full-resolution pixels.

    Raises:
        InputError: if the file is missing, damaged or of another format.

    >>> import tempfile
    >>> from PIL import Image
    >>> from torchmil import Tiling
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     Image.new("RGB", (900, 500), "orchid").save(Path(folder, "field.png"))
    ...     with open_slide(Path(folder, "field.png"), mpp=0.25) as slide:
    ...         slide.size, slide.tiles(Tiling(0.5, 224)).tolist(), slide.read(0, 0, 8, 4, mpp=1).shape
    ((900, 500), [[0, 0], [448, 0]], torch.Size([3, 4, 8]))
    """
    check_positive("mpp", mpp, optional=True)
    path = Path(path)
    try:
        return Slide(path, _pyramid(_dicom_file(path) if path.is_dir() else path), mpp)
    except InputError as error:
        raise type(error)(str(error) if str(error).startswith(str(path)) else f"{path}: {error}") from error
    except Exception as error:  # decoders raise every kind of error on damaged files
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"{path}: cannot read: {error.strerror}") from error
        raise InputError(f"{path}: damaged, or not a slide: {one_line(error)}") from error


def _pyramid(path: Path) -> Pyramid:
    with path.open("rb") as file:
        start = file.read(4)
    if not start:
        raise InputError("the file is empty")
    # An MRXS file is itself a small JPEG, and its slide lies in the folder of the same name.
    if path.suffix.lower() in (".mrxs", ".dcm", ".dicom", ".ndpi"):
        return OpenSlidePyramid(path)
    if start.startswith(_FLAT_MARKS):
        return FlatPyramid(path)
    return _tiff_pyramid(path) if start in _TIFF_MARKS else OpenSlidePyramid(path)


def _tiff_pyramid(path: Path) -> Pyramid:
    import tifffile

    with ExitStack() as stack:
        tiff = stack.enter_context(tifffile.TiffFile(path))
        page = tiff.pages.first
        if not (tiff.is_ome or tiff.is_imagej):
            if not page.is_tiled and not tiff.is_ndpi and page.imagelength * page.imagewidth <= MAX_PIXELS:
                return FlatPyramid(path, stated_resolution(tiff))
            vendor = import_extra("openslide", "slides", "reading slides").OpenSlide.detect_format(path)
            if vendor not in (None, "generic-tiff") and (vendor != "aperio" or page.compression != _JPEG):
                return OpenSlidePyramid(path)
        if not is_plain(page):
            check_pixel_count(page.imagelength, page.imagewidth)  # or a smaller level would stand in for it
            return FlatPyramid(path, stated_resolution(tiff))
        pyramid = TiffPyramid(tiff)
        stack.pop_all()
        return pyramid


def _series(path: Path) -> str | None:
    """The identifier that the files of one DICOM slide share."""
    openslide = import_extra("openslide", "slides", "reading DICOM slides")
    try:
        with openslide.OpenSlide(path) as slide:
            return str(slide.properties.get("dicom.SeriesInstanceUID"))
    except openslide.OpenSlideError:
        return None


def _dicom_files(folder: Path) -> list[Path]:
    return sorted(p for p in folder.iterdir() if p.suffix.lower() == ".dcm" and not p.name.startswith("."))


def _dicom_file(folder: Path) -> Path:
    found = {_series(path): path for path in _dicom_files(folder)}
    if len(found) != 1:
        raise InputError("a folder must hold the DICOM files of exactly one slide; name a file instead")
    return next(iter(found.values()))


def slide_files(path: Path) -> list[Path]:
    """The files that hold a slide's pixels."""
    if path.suffix.lower() == ".mrxs":
        return [path, *sorted(path.with_suffix("").glob("*.dat"))]
    return _dicom_files(path.parent) if path.suffix.lower() == ".dcm" else [path]


def slide_digest(path: Path) -> str:
    """A hash of a slide's length and of 8 MB spread over each file, so that resuming reads little."""
    digest, block, blocks = hashlib.sha256(), 2**16, 128
    try:
        for part in slide_files(path):
            length = part.stat().st_size
            digest.update(str(length).encode())
            with part.open("rb") as file:
                for start in [*range(0, length, max(block, length // blocks)), max(0, length - block)]:
                    file.seek(start)
                    digest.update(file.read(block))
    except OSError:
        return "unreadable"  # opening it will name the cause
    return digest.hexdigest()
