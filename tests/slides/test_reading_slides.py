"""Opening slides, their resolution, their tissue and their stains."""

import io
import os
import pickle
from pathlib import Path

import imagecodecs
import numpy as np
import openslide
import pytest
import tifffile
import torch
from PIL import Image, ImageCms
from torch.utils.data import DataLoader

from torchmil import InputError, Tiling
from torchmil.demo import GLASS, write_pyramid
from torchmil.io import open_slide
from torchmil.io.slides.stain import REFERENCE, estimate_stains, normalize_stains

NOISE = np.random.default_rng(0).integers(0, 256, (300, 420, 3), dtype=np.uint8)
PER_CM = {"resolution": (2e4, 2e4), "resolutionunit": "CENTIMETER"}
OME = {"ome": True, "metadata": {"axes": "CYX", "PhysicalSizeX": 500, "PhysicalSizeXUnit": "nm"}}


def pixels(tensor):
    return tensor.permute(1, 2, 0).numpy()


@pytest.mark.parametrize(
    "values, options",
    [
        (NOISE, {"tile": (64, 64), **PER_CM}),
        (NOISE, {"rowsperstrip": 7, **PER_CM}),
        (
            NOISE.transpose(2, 0, 1),
            {"tile": (64, 96), "planarconfig": "separate", "photometric": "rgb", **PER_CM},
        ),
        (NOISE.transpose(2, 0, 1), {"tile": (64, 64), "photometric": "minisblack", **OME}),
        (NOISE.transpose(2, 0, 1), {"rowsperstrip": 32, "photometric": "minisblack", **OME}),
        (np.rint(NOISE * (4095 / 255)).astype(np.uint16), {"tile": (64, 64), **PER_CM}),
    ],
    ids=["tiled", "striped", "planar", "ome planes", "ome strips", "12 bits"],
)
def test_every_tiff_layout_gives_its_pixels_and_its_resolution(tmp_path, values, options):
    tifffile.imwrite(tmp_path / "s.tif", values, **options)
    with open_slide(tmp_path / "s.tif") as slide:
        assert (slide.size, slide.mpp) == ((420, 300), pytest.approx(0.5))
        assert (pixels(slide.read(50, 60, 370, 240)) == NOISE[60:, 50:]).all()
        halved = NOISE[20:100, 10:130].reshape(40, 2, 60, 2, 3).mean((1, 3))
        assert np.abs(pixels(slide.read(10, 20, 60, 40, mpp=1.0)) - halved).max() <= 1
        corner = pixels(slide.read(-5, 290, 20, 20))
        assert (corner[:10, 5:] == NOISE[290:, :15]).all() and corner[10:].min() == corner[:, :5].min() == 255


def test_a_pyramid_agrees_with_openslide_at_the_level_that_fits(cohort):
    theirs = openslide.OpenSlide(cohort / "new/1.tif")
    with open_slide(cohort / "new/1.tif") as slide:
        for level, mpp in ((0, None), (1, 1.0)):
            expected = np.asarray(theirs.read_region((400, 320), level, (150, 100)))[..., :3]
            assert (pixels(slide.read(400, 320, 150, 100, mpp)) == expected).all()


def test_two_scanners_give_the_same_tiles(tmp_path, cohort):
    scene = pixels(open_slide(cohort / "new/0.tif").read(0, 0, 768, 576))
    write_pyramid(tmp_path / "fine.tif", scene, 0.5, enlarge=2)
    coarse, fine = open_slide(cohort / "new/0.tif"), open_slide(tmp_path / "fine.tif")
    assert (2 * coarse.tiles(Tiling(1, 64))).tolist() == fine.tiles(Tiling(1, 64)).tolist()
    assert (coarse.read(300, 200, 64, 64, 0.7).float() - fine.read(600, 400, 64, 64, 0.7)).abs().mean() < 4


def test_a_large_box_is_read_in_parts_that_join(tmp_path):
    ramp = np.broadcast_to((np.arange(5000) // 20).astype(np.uint8)[None, :, None], (100, 5000, 3))
    tifffile.imwrite(tmp_path / "s.tif", ramp, tile=(64, 64))
    assert open_slide(tmp_path / "s.tif").overview(250)[2, :, 0].tolist() == list(range(250))


@pytest.mark.parametrize("resolution", [None, (96, 96), (50800, 25400)], ids=["none", "96 dpi", "not square"])
def test_a_doubtful_resolution_is_an_error_that_names_the_option(tmp_path, resolution):
    tifffile.imwrite(tmp_path / "s.tif", NOISE, tile=(64, 64), resolution=resolution)
    assert open_slide(tmp_path / "s.tif").mpp is None
    with pytest.raises(InputError, match=r"s\.tif.*`slide_mpp`"):
        open_slide(tmp_path / "s.tif").tiles(Tiling())
    assert open_slide(tmp_path / "s.tif", mpp=0.25).mpp == 0.25


@pytest.mark.parametrize("name", ["cut.tif", "empty.svs", "junk.ndpi", "junk.czi", "lone.mrxs", "absent.svs"])
def test_a_damaged_slide_is_named(tmp_path, cohort, name):
    whole = (cohort / "new/0.tif").read_bytes()
    Image.new("RGB", (9, 9)).save(tmp_path / "lone.mrxs", "JPEG")
    for file, content in {
        "cut.tif": whole[:20000],
        "empty.svs": b"",
        "junk.ndpi": b"x" * 99,
        "junk.czi": b"ZISRAW",
    }.items():
        (tmp_path / file).write_bytes(content)
    with pytest.raises(InputError, match=name):
        open_slide(tmp_path / name)


def test_tissue_is_kept_however_pale_and_glass_pen_and_borders_are_not(tmp_path, pieces):
    scene = np.full((640, 1280, 3), GLASS, np.uint8)
    scene[:, :64], scene[-64:] = 0, 150
    scene[128:256, 128:256] = pieces[1][0]
    scene[128:256, 384:512] = GLASS - (GLASS - pieces[0][0].astype(int)) // 6
    scene[128:192, 640:704] = pieces[0][0][:64, :64]  # a small spot
    for i, pen in enumerate([(30, 60, 160), (20, 20, 140), (20, 120, 90), (35, 35, 40), (200, 30, 40)]):
        scene[384:512, 128 + 192 * i : 256 + 192 * i] = pen
    write_pyramid(tmp_path / "s.tif", scene, 0.5)
    expected = {(x, y) for x in (128, 192, 384, 448) for y in (128, 192)} | {(640, 128)}
    assert set(map(tuple, open_slide(tmp_path / "s.tif").tiles(Tiling(0.5, 64)).tolist())) == expected
    assert [128, 384] in open_slide(tmp_path / "s.tif").tiles(Tiling(0.5, 64, keep_ink=True)).tolist()


def test_fluorescence_is_found_on_black(tmp_path):
    scene = np.zeros((256, 512, 3), np.uint8)
    scene[64:192, 256:384, 2] = NOISE[:128, :128, 0]
    write_pyramid(tmp_path / "s.tif", scene, 0.5)
    found = open_slide(tmp_path / "s.tif").tiles(Tiling(0.5, 64))
    assert found.tolist() == [[256, 64], [320, 64], [256, 128], [320, 128]]


def test_two_stainings_of_one_tissue_normalise_to_the_same_picture(device):
    amounts = np.random.default_rng(0).uniform(size=(4096, 2)) ** 3
    seen, normalised = [], []
    for stains in ([[1.3, 1.4, 0.6], [0.1, 1.0, 0.15]], [[0.6, 0.9, 0.5], [0.3, 1.3, 0.8]]):
        seen.append(np.rint(240 * np.exp(-amounts @ np.array(stains))).astype(np.uint8))
        tiles = torch.from_numpy(seen[-1].T.reshape(1, 3, 64, 64).copy()).to(device)
        estimate = estimate_stains(seen[-1], (240, 240, 240))
        normalised.append(normalize_stains(tiles, estimate, torch.tensor(REFERENCE, device=device)).float())
    assert np.abs(seen[0] - seen[1].astype(float)).mean() > 15
    assert (normalised[0] - normalised[1]).abs().mean() < 2


@pytest.mark.skipif(not os.environ.get("TORCHMIL_DATA"), reason="needs the public data")
def test_real_slides_in_three_formats_agree():
    data = Path(os.environ["TORCHMIL_DATA"])
    svs = open_slide(data / "formats/svs/cmu_small_region.svs")
    for other in map(open_slide, [data / "slides/dicom", data / "slides/channel_planes.ome.tiff"]):
        assert (other.size, other.mpp) == (svs.size, pytest.approx(0.499))
        assert (other.read(900, 900, 200, 200).float() - svs.read(900, 900, 200, 200)).abs().mean() < 8
        assert other.tiles(Tiling()).tolist() == svs.tiles(Tiling()).tolist()
    assert open_slide(data / "slides/screen_resolution.tiff").mpp is None
    assert len(open_slide(data / "slides/fluorescence.ndpi").tiles(Tiling())) > 40


def write_ome(path, *images):
    """Each image is its pixels, its microns per pixel, and any further metadata."""
    with tifffile.TiffWriter(path, ome=True) as file:
        for values, mpp, more in images:
            metadata = {"PhysicalSizeX": mpp, "PhysicalSizeY": mpp, **more}
            file.write(values, tile=(64, 64), photometric="rgb", metadata=metadata)
    return path


@pytest.mark.parametrize("second", [255 - NOISE, NOISE[:150, :210]], ids=["as large", "smaller"])
def test_two_scenes_need_a_choice(tmp_path, second):
    path = write_ome(tmp_path / "s.ome.tif", (NOISE, 0.5, {}), (second, 0.5, {}))
    with pytest.raises(InputError, match=r"several images \(0 is 420x300.*`scene`"):
        open_slide(path)
    for scene, expected in enumerate((NOISE, second)):
        slide = open_slide(path, scene=scene)
        assert slide.downsamples == [1] and (slide.overview(420) == expected).all()
    with pytest.raises(InputError, match="no image 2"):
        open_slide(path, scene=2)


@pytest.mark.parametrize("mpp, more", [(16, {}), (0.5, {"Name": "macro image"})])
def test_an_overview_before_the_scan_is_passed_over(tmp_path, mpp, more):
    slide = open_slide(
        write_ome(tmp_path / "s.ome.tif", (np.tile(NOISE, (1, 2, 1)), mpp, more), (NOISE, 0.5, {}))
    )
    assert (slide.size, slide.mpp) == ((420, 300), 0.5)


@pytest.mark.parametrize("axes", ["ZYXS", "ZCYX", "CZYX"])
def test_a_focal_plane_is_chosen(tmp_path, axes):
    stack = np.stack([NOISE // 2, NOISE])
    order = ["ZYXC".index(axis.replace("S", "C")) for axis in axes]
    photometric = "rgb" if "S" in axes else "minisblack"
    tifffile.imwrite(
        tmp_path / "s.ome.tif", stack.transpose(order), photometric=photometric, metadata={"axes": axes}
    )
    with pytest.raises(InputError, match=r"2 focal planes.*`plane`"):
        open_slide(tmp_path / "s.ome.tif")
    assert (open_slide(tmp_path / "s.ome.tif", plane=1).overview(420) == NOISE).all()


@pytest.mark.parametrize("name", ["tiled.tif", "striped.tif", "flat.png"])
def test_a_colour_profile_is_applied_or_named(tmp_path, pieces, name):
    profile = imagecodecs.cms_profile("adobergb")
    true = pieces[1][0]
    stored = ImageCms.profileToProfile(
        Image.fromarray(true), ImageCms.createProfile("sRGB"), io.BytesIO(profile)
    )
    if name == "flat.png":
        stored.save(tmp_path / name, icc_profile=profile)
    else:
        tile = (64, 64) if name == "tiled.tif" else None
        tifffile.imwrite(tmp_path / name, np.asarray(stored), tile=tile, iccprofile=profile)
    with pytest.warns(UserWarning, match="colour profile.*`srgb=True`"):
        assert (open_slide(tmp_path / name).overview(128) == stored).all()
    assert np.abs(open_slide(tmp_path / name, srgb=True).overview(128) - true.astype(int)).max() <= 2
    assert np.abs(np.asarray(stored) - true.astype(int)).max() > 10


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_slide_gives_its_true_pixels_in_workers_and_after_pickling(tmp_path):
    tifffile.imwrite(tmp_path / "slide.tif", NOISE, tile=(16, 16), description="|MPP = 0.5")
    corners = [(x, y) for x in range(0, 400, 16) for y in range(0, 280, 16)]
    expected = np.stack([NOISE[y : y + 16, x : x + 16] for x, y in corners]).transpose(0, 3, 1, 2)
    with open_slide(tmp_path / "slide.tif", 0.5) as slide:
        loader = DataLoader(corners, None, num_workers=2, collate_fn=lambda at: slide.read(*at, 16, 16))
        np.testing.assert_array_equal(np.stack(list(loader)), expected)
        with pickle.loads(pickle.dumps(slide)) as copy:
            np.testing.assert_array_equal(copy.read(0, 0, 16, 16), expected[0])
