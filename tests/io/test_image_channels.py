"""Channels as pages, depths below the file's, large metadata, and slides given as pictures."""

import os
import struct
import warnings

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, PngImagePlugin

from torchmil import InputError
from torchmil.io import find_images, read_image
from torchmil.io.images.reading import load_image

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
RGB = np.random.default_rng(0).integers(0, 256, (32, 48, 3), np.uint8)
PLANES = np.moveaxis(RGB, -1, 0)
TWELVE = np.rint(RGB * (4095 / 255)).astype(np.uint16)


def read(path, **options):
    return read_image(path, **options).permute(1, 2, 0).numpy()


def write(folder, values, kind="ome", axes="CYX", metadata=None, **options):
    path = folder / "a.tif"
    flavour = {kind: True} if kind else {}
    options = {"photometric": "minisblack"} | options
    tifffile.imwrite(path, values, metadata={"axes": axes, **(metadata or {})}, **flavour, **options)
    return path


@pytest.mark.parametrize(
    ("kind", "axes", "values", "options"),
    [
        ("ome", "CYX", PLANES, {}),
        ("ome", "CYX", PLANES, {"tile": (16, 16), "compression": "zlib"}),
        ("ome", "CYX", PLANES * np.uint16(257), {}),
        ("ome", "CZYX", np.stack([PLANES, 255 - PLANES], 1), {}),
        ("ome", "TCYX", np.stack([PLANES, 255 - PLANES]), {}),
        ("imagej", "CYX", PLANES, {}),
        ("imagej", "CYX", PLANES / np.float32(255), {}),
        ("imagej", "ZCYX", np.stack([PLANES, 255 - PLANES]), {}),
        ("imagej", "ZCYX", np.stack([PLANES, 255 - PLANES]), {"truncate": True}),
        (None, "CYX", PLANES, {}),
    ],
)
def test_three_channel_pages_are_the_colour_picture(tmp_path, kind, axes, values, options):
    assert np.array_equal(read(write(tmp_path, values, kind, axes, **options)), RGB)


@pytest.mark.parametrize(
    ("kind", "metadata"),
    [
        ("ome", {"Channel": {"Name": ["Blue", "Green", "Red"]}}),
        ("ome", {"Channel": {"Name": ["DAPI", "FITC", "Cy5"], "Color": [65535, 16711935, -16776961]}}),
        ("imagej", {"LUTs": [np.outer(row, range(256)).astype(np.uint8) for row in np.eye(3)[::-1]]}),
    ],
)
def test_channels_take_the_colours_that_the_file_gives(tmp_path, kind, metadata):
    assert np.array_equal(read(write(tmp_path, PLANES[::-1], kind, metadata=metadata)), RGB)


@pytest.mark.parametrize("kind", ["ome", "imagej"])
def test_other_counts_of_channels(tmp_path, kind):
    with pytest.warns(UserWarning, match="2 channels are shown as red, green"):
        assert np.array_equal(read(write(tmp_path, PLANES[:2], kind)), RGB * [1, 1, 0])
    with pytest.warns(UserWarning, match="4 channels"):
        found = read(write(tmp_path, np.stack([*PLANES, np.full_like(PLANES[0], 9)]), kind))
    assert np.array_equal(found, np.minimum(RGB.astype(int) + 9, 255))
    assert np.array_equal(read(write(tmp_path, np.stack([*PLANES, PLANES[0] | 255]), kind)), RGB)
    with pytest.raises(InputError, match=r"a\.tif: the image has 7 channels"):
        read(write(tmp_path, np.zeros((7, 8, 8), np.uint8), kind))
    assert np.array_equal(read(write(tmp_path, PLANES, kind, "ZYX")), RGB[..., [0, 0, 0]])


@pytest.mark.parametrize("kind", ["ome", "imagej"])
def test_a_file_cut_short_never_gives_one_channel_as_grey(tmp_path, kind):
    path = write(tmp_path, PLANES, kind)
    content = path.read_bytes()
    for kept in (0.4, 0.7):
        path.write_bytes(content[: int(kept * len(content))])
        with pytest.raises(InputError, match="truncated"):
            read(path)


def test_a_pyramid_of_channel_pages_is_in_colour_and_names_mpp(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as tiff:
        options = {"photometric": "minisblack", "tile": (16, 16)}
        tiff.write(PLANES, subifds=1, metadata={"axes": "CYX"}, **options)
        tiff.write(PLANES[:, ::2, ::2], subfiletype=1, **options)
    assert np.array_equal(read(tmp_path / "a.ome.tif", size=20), RGB[::2, ::2])
    with pytest.raises(InputError, match=r"a\.ome\.tif.*`Tiling.mpp`"):
        load_image(tmp_path / "a.ome.tif", 20)


@pytest.mark.parametrize("suffix", [".tif", ".png"])
@pytest.mark.parametrize("channels", [slice(None), 0])
def test_twelve_bits_in_sixteen_warn_and_can_be_kept(tmp_path, suffix, channels):
    path, values = tmp_path / f"a{suffix}", np.ascontiguousarray(TWELVE[..., channels])
    (tifffile if suffix == ".tif" else imagecodecs).imwrite(path, values)
    with pytest.warns(UserWarning, match=r"nearly black.*bits=12"):
        assert read(path).max() <= 16
    assert np.array_equal(read(path, bits=12)[..., channels], RGB[..., channels])
    with pytest.raises(InputError, match="reach 4095, which is more than 10 bits"):
        read(path, bits=10)
    with pytest.raises(InputError, match="`bits=12`"):
        load_image(values, 64)


def test_a_declared_depth_is_used_unless_the_pixels_exceed_it(tmp_path):
    declared = {"SignificantBits": 12}
    assert np.array_equal(read(write(tmp_path, np.moveaxis(TWELVE, -1, 0), metadata=declared)), RGB)
    assert np.array_equal(read(write(tmp_path, PLANES * np.uint16(257), metadata=declared)), RGB)
    tifffile.imwrite(tmp_path / "b.tif", TWELVE, extratags=[(281, "H", 3, (4095,) * 3, True)])
    assert np.array_equal(read(tmp_path / "b.tif"), RGB)


@pytest.mark.parametrize("large", ["profile", "zTXt", "iTXt"])
def test_large_png_metadata_is_no_damage(tmp_path, large):
    texts, exif = PngImagePlugin.PngInfo(), Image.Exif()
    exif[274] = 3
    if large != "profile":
        (texts.add_text if large == "zTXt" else texts.add_itxt)("note", "x" * 2**21, zip=True)
    profile = bytes(2**21) if large == "profile" else None
    Image.fromarray(RGB).save(tmp_path / "a.png", icc_profile=profile, pnginfo=texts, exif=exif)
    assert np.array_equal(read(tmp_path / "a.png"), RGB[::-1, ::-1])


def test_a_broken_ink_profile_is_no_damage(tmp_path):
    Image.new("CMYK", (8, 8), (0, 255, 255, 0)).save(tmp_path / "a.jpg", icc_profile=b"junk")
    with pytest.warns(UserWarning, match="colour profile"):
        assert read(tmp_path / "a.jpg")[0, 0].tolist() == [255, 0, 0]


def dicom(series, size, kind=b"1.2.840.10008.5.1.4.1.1.77.1.6"):
    def element(group, number, value):
        return struct.pack("<HH2sH", group, number, b"UI", len(value)) + value

    return bytes(128) + b"DICM" + element(2, 2, kind) + element(0x20, 0xE, series) + bytes(size)


def test_each_slide_is_listed_once(tmp_path):
    files = dict.fromkeys(["a.NDPI", "b.scn", "c.mrxs", "c/preview.jpg", "d.bif", "e.jpg", "e_map.jpg"], b"")
    files["e.vms"] = b"[Virtual Microscope Specimen]\r\nImageFile=e.jpg\r\nMapFile=e_map.jpg\r\n"
    files |= {"f/1.dcm": dicom(b"1.1", 1), "f/2.dcm": dicom(b"1.1", 9), "f/3.dcm": dicom(b"1.2", 1)}
    files |= {"g/1.dcm": dicom(b"1.3", 1, b"1.2.840.10008.5.1.4.1.1.2"), "g/2.dcm": b"damaged"}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    found = " ".join(path.relative_to(tmp_path).as_posix() for path in find_images(tmp_path))
    assert found == "a.NDPI b.scn c.mrxs d.bif e.vms f/2.dcm f/3.dcm g/1.dcm g/2.dcm"


def test_a_slide_given_as_a_picture_names_mpp(tmp_path):
    (tmp_path / "a.dcm").write_bytes(dicom(b"1.1", 1))
    with pytest.raises(InputError, match=r"a\.dcm.*`Tiling.mpp`"):
        read(tmp_path / "a.dcm")
    Image.fromarray(RGB).save(tmp_path / "b.mrxs", "JPEG")  # the scanner's preview
    with pytest.raises(InputError, match=r"b\.mrxs.*`Tiling.mpp`"):
        load_image(tmp_path / "b.mrxs", 64)
    os.rename(tmp_path / "b.mrxs", tmp_path / "b.jpg")
    with warnings.catch_warnings(action="error"):
        load_image(tmp_path / "b.jpg", 64)
