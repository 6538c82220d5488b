"""Choose the reader for a slide."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path

from torchmil.core.errors import (
    MAX_PIXELS,
    InputError,
    check_count,
    check_pixel_count,
    import_extra,
    one_line,
)
from torchmil.io.files import PathLike
from torchmil.io.folders import DICOM_SUFFIXES, parts_of
from torchmil.io.images.reading import colour_profile
from torchmil.io.images.tiff import choose_scene, plane_count
from torchmil.io.slides.pyramids import (
    FlatPyramid,
    OpenSlidePyramid,
    Pyramid,
    TiffPyramid,
    is_plain,
    scenes_of,
)
from torchmil.io.slides.slide import Slide
from torchmil.io.slides.tiling import check_mpp

_TIFF_MARKS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_FLAT_MARKS = (b"\xff\xd8\xff", b"\x89PNG", b"BM", b"RIFF", b"GIF8")
_JPEG = 7


def open_slide(
    path: PathLike,
    mpp: float | None = None,
    *,
    scene: int | None = None,
    plane: int | None = None,
    srgb: bool | None = None,
    bits: int | None = None,
) -> Slide:
    """Open a whole slide, to read parts of it at any scale.

    Args:
        path: an SVS, NDPI, MRXS, SCN, pyramidal TIFF or OME-TIFF file; a DICOM file or its folder; or
            an ordinary image.
        mpp: its microns per pixel, in place of what the file states.
        scene, plane, srgb: as in `Tiling`.
        bits: how many bits are in use, in a deep file that does not declare it. By default, as many as its
            brightest pixel needs.

    Returns:
        A slide with ``size`` (width, height), ``mpp`` (None if unknown), ``read(x, y, width, height,
        mpp=None)``, which gives ``(3, height, width)`` uint8, and ``tiles(tiling)``, which gives the
        ``(N, 2)`` corners of the tiles that hold tissue. x and y are full-resolution pixels. It can be
        pickled, and read in a ``DataLoader``'s workers.

    Raises:
        InputError: if the file is missing, damaged or of another format.

    >>> import tempfile
    >>> from PIL import Image
    >>> from torchmil import Tiling
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     Image.new("RGB", (896, 448), "orchid").save(Path(folder, "field.png"))
    ...     with open_slide(Path(folder, "field.png"), mpp=0.25) as slide:
    ...         slide.size, slide.tiles(Tiling(0.5, 224)).tolist(), slide.read(0, 0, 8, 4, mpp=1).shape
    ((896, 448), [[0, 0], [448, 0]], torch.Size([3, 4, 8]))
    """
    if mpp is not None:
        check_mpp("mpp", mpp)
    check_count("scene", scene, 0, optional=True)
    check_count("plane", plane, 0, optional=True)
    check_count("bits", bits, optional=True)
    path = Path(path)
    try:
        file = _dicom_file(path) if path.is_dir() else path
        return Slide(path, partial(_pyramid, file.absolute(), scene, plane, bits), mpp, srgb)
    except InputError as error:
        cause = str(error).removeprefix(f"{path.absolute()}: ")
        raise type(error)(f"{path}: {cause}") from error
    except Exception as error:  # decoders raise every kind of error on damaged files
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"{path}: cannot read: {error.strerror}") from error
        raise InputError(f"{path}: damaged, or not a slide: {one_line(error)}") from error


def _pyramid(path: Path, scene: int | None, plane: int | None, bits: int | None) -> Pyramid:
    with path.open("rb") as file:
        start = file.read(4)
    if not start:
        raise InputError("the file is empty")
    # An MRXS file is itself a small JPEG, and its slide lies in the folder of the same name.
    needs_openslide = path.suffix.lower() in (".mrxs", ".dcm", ".dicom", ".ndpi")
    if start in _TIFF_MARKS and not needs_openslide and (pyramid := _tiff_pyramid(path, scene, plane, bits)):
        return pyramid
    if scene or plane:
        raise InputError("only one image of this format can be read; for `scene` or `plane`, export OME-TIFF")
    is_flat = start.startswith(_FLAT_MARKS) and not needs_openslide
    return FlatPyramid(path, None, colour_profile(path), bits) if is_flat else OpenSlidePyramid(path)


def _tiff_pyramid(path: Path, number: int | None, plane: int | None, bits: int | None) -> Pyramid | None:
    """None for a scanner's own kind of TIFF, which is left to OpenSlide."""
    import tifffile

    with ExitStack() as stack:
        tiff = stack.enter_context(tifffile.TiffFile(path))
        page = tiff.pages.first
        described = tiff.is_ome or tiff.is_imagej
        small = not (page.is_tiled or tiff.is_ndpi) and page.imagelength * page.imagewidth <= MAX_PIXELS
        if not described and not small:
            vendor = import_extra("openslide", "slides", "reading slides").OpenSlide.detect_format(path)
            if vendor not in (None, "generic-tiff") and (vendor != "aperio" or page.compression != _JPEG):
                return None
        scene = choose_scene(scenes_of(tiff), number)
        is_first = scene.series is tiff.series[0] and plane_count(scene.series) == 1 and not plane
        if is_first and ((small and not described) or not is_plain(page)):
            check_pixel_count(page.imagelength, page.imagewidth)  # or a smaller level would stand in for it
            return FlatPyramid(path, scene.resolution, page.iccprofile, bits)
        if not is_plain(scene.series.keyframe):
            raise InputError("holds several pictures that are not plain RGB or grey; export one of them")
        pyramid = TiffPyramid(tiff, scene, plane, bits)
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
    return sorted(
        p for p in folder.iterdir() if p.suffix.lower() in DICOM_SUFFIXES and not p.name.startswith(".")
    )


def _dicom_file(folder: Path) -> Path:
    found = {_series(path): path for path in _dicom_files(folder)}
    if len(found) != 1:
        raise InputError("a folder must hold the DICOM files of exactly one slide; name a file instead")
    return next(iter(found.values()))


def slide_files(path: Path) -> list[Path]:
    """The files that hold a slide's pixels."""
    if path.is_dir():
        return _dicom_files(path)
    return [path, *(part for part in parts_of(path) if part != path)]
