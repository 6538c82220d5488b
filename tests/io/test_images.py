import io
import struct
import zlib

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageOps
from samples import photos

from torchmil import InputError
from torchmil.io import find_images, read_image
from torchmil.io.images.reading import load_image

RGB = photos(32, 48)[0].permute(1, 2, 0).numpy().copy()
GREY = RGB[..., 1].copy()


def read(path, **options):
    return read_image(path, **options).permute(1, 2, 0).numpy().astype(int)


def error(found, expected):
    return np.abs(found - np.atleast_3d(expected).astype(int))


@pytest.mark.parametrize("name", ["a.png", "b.BMP", "c.Tif", "d.webp", "é [1] x.JPG"])
def test_common_formats(tmp_path, name):
    Image.fromarray(RGB).save(
        tmp_path / name,
        **{"webp": {"lossless": True}, "JPG": {"quality": 100, "subsampling": 0}}.get(name.split(".")[1], {}),
    )
    assert error(read(tmp_path / name), RGB).max() <= (4 if "JPG" in name else 0)


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [*((m, s) for m in ("L", "P", "1") for s in ("png", "tif")), ("CMYK", "tif"), ("YCbCr", "tif")],
)
def test_modes_show_as_pillow_shows_them(tmp_path, mode, suffix):
    picture = Image.fromarray(RGB).convert(mode)
    picture.save(tmp_path / f"a.{suffix}")
    assert error(read(tmp_path / f"a.{suffix}"), np.asarray(picture.convert("RGB"))).max() == 0


@pytest.mark.parametrize(
    ("values", "options"),
    [
        (RGB.astype(np.uint16) * 257, {}),
        (RGB.astype(np.float32) / 255, {"photometric": "rgb"}),
        (RGB, {"tile": (16, 16), "compression": "lzw"}),
        (RGB.transpose(2, 0, 1), {"planarconfig": "separate", "photometric": "rgb"}),
        (np.stack([RGB, 0 * RGB]), {}),
    ],
    ids=["16-bit", "float", "tiled", "planar", "two pages"],
)
def test_tiff_variants(tmp_path, values, options):
    tifffile.imwrite(tmp_path / "a.tif", values, **options)
    assert error(read(tmp_path / "a.tif"), RGB).max() == 0


def test_16_bit_png_is_scaled_and_transparency_is_white(tmp_path):
    Image.fromarray(GREY.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    assert error(read(tmp_path / "deep.png"), GREY).max() == 0
    for name in ("clear.png", "clear.tif"):
        Image.fromarray(np.uint8([[[0, 0, 0, 0], [100, 0, 200, 128]]])).save(tmp_path / name)
        assert read(tmp_path / name).tolist() == [[[255, 255, 255], [177, 127, 227]]]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied(tmp_path, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(RGB).save(tmp_path / "a.jpg", exif=exif)
    tifffile.imwrite(
        tmp_path / "a.tif", np.asarray(Image.open(tmp_path / "a.jpg")), extratags=[(274, "H", 1, orientation)]
    )
    upright = np.asarray(ImageOps.exif_transpose(Image.open(tmp_path / "a.jpg")))
    assert (
        error(read(tmp_path / "a.jpg"), upright).max() == error(read(tmp_path / "a.tif"), upright).max() == 0
    )
    assert (
        load_image(tmp_path / "a.jpg", 6)[1]
        == load_image(Image.open(tmp_path / "a.jpg"), 6)[1]
        == upright.shape[:2]
    )


def test_a_pyramid_gives_the_smallest_level_that_covers_the_size(tmp_path, monkeypatch):
    with tifffile.TiffWriter(tmp_path / "slide.tif") as writer:
        for level, side in enumerate((512, 256, 128)):
            writer.write(
                np.zeros((side, side, 3), np.uint8),
                tile=(64, 64),
                subifds=None if level else 2,
                subfiletype=min(level, 1),
            )
    assert [len(read(tmp_path / "slide.tif", size=size)) for size in (None, 100, 129, 9999)] == [
        512,
        128,
        256,
        512,
    ]
    monkeypatch.setattr("torchmil.io.images.tiff.MAX_PIXELS", 70_000)
    assert len(read(tmp_path / "slide.tif")) == 256


def test_every_in_memory_form_gives_the_same_pixels():
    tensor = torch.tensor(RGB).permute(2, 0, 1)
    for image in (RGB, RGB / 255, RGB.astype(np.int64), Image.fromarray(RGB), tensor, tensor / 255):
        assert torch.equal(load_image(image, None)[0], tensor)
    assert load_image(GREY, 24)[0].shape == (3, 16, 24)


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (torch.full((3, 2, 2), 99.0), "divide by 255"),
        (np.full((2, 2), np.nan), "NaN"),
        (np.zeros((2, 2, 7)), "7 channels"),
        (5, "int"),
    ],
)
def test_bad_arrays_are_refused(image, cause):
    with pytest.raises(InputError, match=cause):
        load_image(image, None)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "BMP", "WEBP"])
def test_truncated_and_empty_files_are_named(tmp_path, kind):
    buffer = io.BytesIO()
    Image.fromarray(RGB).save(buffer, kind)
    for content, cause in ((buffer.getvalue()[: buffer.tell() * 3 // 4], "truncated"), (b"", "empty")):
        (tmp_path / "bad.png").write_bytes(content)
        with pytest.raises(InputError, match=rf"bad\.png: .*{cause}"):
            read_image(tmp_path / "bad.png")


def test_a_huge_image_is_refused_from_its_header(tmp_path):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = chunk(b"IHDR" + struct.pack(">IIBBBBB", 60_000, 60_000, 8, 2, 0, 0, 0))
    (tmp_path / "bomb.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT"))
    with pytest.raises(InputError, match="60000x60000 pixels is over the limit"):
        read_image(tmp_path / "bomb.png")


def test_clutter_is_ignored_and_nested_images_are_found(tmp_path):
    for name in ("Thumbs.db", ".DS_Store", "._x.jpg", "notes.txt", "__MACOSX/x.jpg", "a/b [2].JPEG", "x.jpg"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    assert find_images(tmp_path) == [tmp_path / "a/b [2].JPEG", tmp_path / "x.jpg"]


def test_the_public_samples_show_as_in_a_viewer(data):
    examples = data / "formats/tiff_examples"
    shapes = np.asarray(Image.open(examples / "shapes_uncompressed.tif"))
    for path in find_images(data / "formats"):
        if path.stem == "shapes_hyper":
            with pytest.raises(InputError, match="7 channels"):
                read_image(path)
            continue
        found = read(path)
        if path.stem.startswith("shapes") and "palette" not in path.stem and found.shape == shapes.shape:
            assert error(found, shapes).mean() < 4, path
        elif path.parent.name == "exif":
            assert error(found, read(path.with_stem(path.stem[:-1] + "1"))).mean() < 4, path
        elif path.stem == "poppies":  # Pillow mishandles this file's orientation
            with tifffile.TiffFile(path) as tiff:
                stored = tiff.pages[0].colormap.T[tiff.asarray()] >> 8
            assert error(found, np.rot90(stored, -1)).max() <= 1
        elif path.parent.name == "pngsuite":
            import imagecodecs

            assert (
                error(found, load_image(imagecodecs.imread(path), None)[0].permute(1, 2, 0).numpy()).max()
                <= 2
            ), path
        elif path.stem not in ("minisblack-1c-16b", "gradient-1c-32b-float", "minisblack-2c-8b-alpha"):
            assert (
                error(found, np.asarray(ImageOps.exif_transpose(Image.open(path)).convert("RGB"))).mean() < 2
            ), path
