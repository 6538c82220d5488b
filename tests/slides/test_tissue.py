"""Which tissue is kept, the word about what is not, and a user's own outlines."""

import csv
import json
from itertools import product

import numpy as np
import pytest
import shapely
import skimage.data
import tifffile
from PIL import Image
from scipy import ndimage
from scipy.spatial import KDTree

from torchmil import Tiling
from torchmil.demo import GLASS, paint_tissue
from torchmil.extraction.tiles import find_stains, survey_tiles
from torchmil.io import open_slide

RNG = np.random.default_rng(0)
TISSUE = paint_tissue(False, RNG, 256)
TILING = Tiling(1, 64)
OPTIONS = "--mpp", 1, "--tile", 64
SQUARE = {(x, y) for x in range(256, 512, 64) for y in range(256, 512, 64)}


def scanned(path, pixels, mpp=1.0):
    tifffile.imwrite(
        path, np.asarray(pixels, np.uint8), tile=(128, 128), resolution=(1e4 / mpp,) * 2, resolutionunit=3
    )
    return open_slide(path)


def on_glass(piece=TISSUE, glass=GLASS, side=768):
    """The piece at (256, 256), seen through that glass, with a sensor's noise."""
    scene = np.full((side, side, 3), 245.0)
    scene[256 : 256 + len(piece), 256 : 256 + piece.shape[1]] = piece
    return (scene * glass / 245 + np.random.default_rng(1).normal(0, 1.5, scene.shape)).clip(0, 255)


def kept(slide, tiling=TILING):
    return set(map(tuple, slide.tiles(tiling).tolist()))


@pytest.mark.parametrize(
    "glass",
    [(240, 232, 205), (232, 218, 170), (222, 230, 242), (238, 218, 230), (205, 222, 205), (190, 190, 190)],
)
@pytest.mark.parametrize("unscanned", [None, 255, 0])
def test_glass_of_any_tint_on_any_canvas_is_no_tissue(tmp_path, glass, unscanned):
    scene = on_glass(glass=glass, side=768 if unscanned is None else 640)
    if unscanned is not None:  # the glass is then 4% of the canvas
        scene = np.pad(scene, ((0, 2432), (0, 2432), (0, 0)), constant_values=unscanned)
    assert kept(scanned(tmp_path / "s.tif", scene)) == SQUARE


def test_glass_that_yellows_towards_one_side_is_no_tissue(tmp_path):
    scene = on_glass(glass=(242, 236, 218)) * np.linspace((1, 1, 1), (0.99, 0.97, 0.91), 768)
    assert kept(scanned(tmp_path / "s.tif", scene)) == SQUARE


def test_smooth_colloid_on_clipped_glass_is_tissue(tmp_path):
    scene = np.full((768, 768, 3), 255)
    scene[256:512, 256:512] = TISSUE
    scene[288:480, 288:480] = 240, 205, 225
    assert kept(scanned(tmp_path / "s.tif", scene)) == SQUARE


@pytest.mark.parametrize("colour", [(55, 38, 32), (38, 26, 22), (150, 70, 35), (45, 28, 50)])
def test_dark_stains_are_no_pen(tmp_path, colour):
    assert kept(scanned(tmp_path / "s.tif", on_glass(np.full((256, 256, 3), colour)))) == SQUARE


def test_immunohistochemistry_is_kept_however_dark(tmp_path):
    picture = skimage.data.immunohistochemistry()
    for power in (1, 2.5):
        slide = scanned(tmp_path / "s.tif", on_glass(245 * (picture / 255) ** power, side=1024))
        assert len(kept(slide)) >= 62 and slide.tissue(TILING).ink.mean() < 0.01


def fat(side, cell):
    """Empty cells of about that width, between thin walls that are torn here and there."""
    centres = np.random.default_rng(2).uniform(0, side, (side**2 // cell**2, 2))
    nearest = KDTree(centres).query(np.indices((side, side)).reshape(2, -1).T)[1].reshape(side, side)
    walls = ndimage.maximum_filter(nearest, 2) != ndimage.minimum_filter(nearest, 2)
    torn = ndimage.gaussian_filter(np.random.default_rng(3).normal(size=walls.shape), 6)
    walls &= torn < np.quantile(torn, 0.93)
    return np.where(walls[..., None], (225, 165, 200), 245)


@pytest.mark.parametrize("tiling", [Tiling(1, 64), Tiling(1, 128)])
def test_fat_is_tissue(tmp_path, tiling):
    tiles = kept(scanned(tmp_path / "s.tif", on_glass(fat(768, 80), side=1280)), tiling)
    starts = range(256, 1024, tiling.size)
    inside_the_rim = set(product(starts[1:-1], repeat=2))
    assert inside_the_rim <= tiles <= set(product(starts, repeat=2))


def test_very_pale_tissue_without_any_glass_is_kept(tmp_path):
    pale = np.tile(245 - (245 - TISSUE.astype(int)) / 5, (2, 2, 1))
    assert len(kept(scanned(tmp_path / "s.tif", pale))) == 64


def needle_core(width):
    """It runs along a border between two rows of tiles."""
    scene = on_glass(TISSUE[:0])
    scene[384 - width // 2 : 384 + width // 2] = np.tile(TISSUE, (1, 3, 1))[:width]
    return scene


@pytest.mark.parametrize("width", [48, 20, 8])
def test_a_thin_core_is_kept(tmp_path, width):
    assert kept(scanned(tmp_path / "s.tif", needle_core(width))) == set(
        product(range(0, 768, 64), (320, 384))
    )


def test_tissue_beyond_the_last_whole_tile_lies_in_a_tile(tmp_path):
    scene = on_glass(TISSUE[:0], side=800)
    scene[256:512, 772:] = TISSUE[:, :28]
    assert kept(scanned(tmp_path / "s.tif", scene)) == {(736, y) for y in range(256, 512, 64)}


@pytest.mark.parametrize("order", [[1, 0, 2], [1, 2, 0], [1, 1, 1]], ids=["blue", "green", "grey"])
def test_tissue_is_kept_in_any_stain(tmp_path, order):
    scene = on_glass(np.hstack([TISSUE, TISSUE[..., order]]), side=1024)
    assert kept(scanned(tmp_path / "s.tif", scene)) == SQUARE | {(x + 256, y) for x, y in SQUARE}


def test_scattered_blue_green_cells_are_kept_and_pen_of_that_colour_is_not(tmp_path):
    scene, (ys, xs) = on_glass(TISSUE[:0]), np.indices((768, 768))
    for x, y in SQUARE:
        distance = np.hypot(xs - x - 30, ys - y - 34)
        scene[distance < 12] = 120, 190, 195
        scene[distance < 4] = 50, 70, 130
    scene[72:120, 64:704] = 60, 160, 165
    assert kept(scanned(tmp_path / "s.tif", scene)) == SQUARE


def test_what_a_least_share_of_tissue_leaves_out_is_named(cli, tmp_path):
    thin = needle_core(20)
    thin[:128, :128] = TISSUE[:128, :128]
    scanned(tmp_path / "s.tif", thin)
    said = cli("preview", tmp_path / "s.tif", *OPTIONS, "--min-tissue", 0.25, "--out", tmp_path / "p").err
    assert "% of what may be tissue is left out" in said and "--min-tissue" in said


def test_a_preview_can_be_corrected_and_then_steers_the_extraction(cli, tmp_path):
    (tmp_path / "slides").mkdir()
    scanned(tmp_path / "slides/a.tif", on_glass())
    preview = "preview", tmp_path / "slides", *OPTIONS, "--out", tmp_path / "p"
    (row,) = csv.DictReader(cli(*preview).out.splitlines())
    assert (row["tiles"], float(row["tissue_mm2"])) == ("16", pytest.approx(0.256**2, rel=0.05))
    assert Image.open(tmp_path / "p/a.jpg").size == (768, 768)
    extract = "extract", tmp_path / "slides", *OPTIONS, "--features", "color_moments", "--out", tmp_path / "f"
    cli(*extract)
    assert "1 already there" in cli(*extract, "--tissue", tmp_path / "p").out

    def tiles_with(*shapes):
        features = [
            {"geometry": shapely.geometry.mapping(shapely.box(*box)), "properties": {"classification": name}}
            for name, box in shapes
        ]
        (tmp_path / "p/a.geojson").write_text(json.dumps(features))
        (row,) = csv.DictReader(cli(*preview, "--tissue", tmp_path / "p").out.splitlines())
        assert json.loads((tmp_path / "p/a.geojson").read_text()) == json.loads(json.dumps(features))
        return int(row["tiles"])

    assert tiles_with(("Ignore*", (256, 256, 512, 320))) == 12
    assert tiles_with((None, (0, 0, 192, 128)), ("Ignore*", (0, 0, 64, 64))) == 5
    assert "1 extracted now" in cli(*extract, "--tissue", tmp_path / "p").out
    (tmp_path / "p/a.geojson").unlink()
    assert "no outlines for 'a.tif'" in cli(*preview, "--tissue", tmp_path / "p").err
    (tmp_path / "p/a.geojson").unlink()
    Image.fromarray(np.eye(12, dtype=np.uint8) * 255).save(tmp_path / "p/a.png")
    assert "a.tif,12," in cli(*preview, "--tissue", tmp_path / "p").out


@pytest.mark.parametrize("pen", [(0.15, 0.55, 0.4), (0.2, 0.3, 0.8), (0.12, 0.14, 0.14)])
def test_a_pen_does_not_steer_the_stains(tmp_path, pen):
    scene = on_glass(paint_tissue(True, np.random.default_rng(0), 256))
    found = []
    for factor in (1, pen):
        scene[256:512, 480:504] *= factor
        slide = scanned(tmp_path / "s.tif", scene)
        found.append(find_stains(slide, survey_tiles(slide, TILING)[0], TILING).densities)
    assert found[1] == pytest.approx(found[0], abs=0.05)


@pytest.mark.parametrize(
    "name, mpp",
    [
        ("slides/no_resolution.svs", 0.5),
        ("slides/ink.jpeg", 4),
        ("slides/screen_resolution.tiff", 0.5),
        ("formats/svs/cmu_small_region.svs", None),
    ],
)
def test_real_slides_keep_their_tissue_when_their_glass_yellows(data, tmp_path, name, mpp):
    with open_slide(data / name, mpp, srgb=False) as slide:
        overview = slide.overview(1500)
        scale = slide.mpp * max(slide.size) / max(overview.shape)
    unscanned = overview.min(2, keepdims=True) >= 253
    tinted = np.where(unscanned, 255, overview * (1, 0.97, 0.87))
    clean = scanned(tmp_path / "a.tif", overview, scale).tissue(Tiling(scale, 64)).mask
    yellowed = scanned(tmp_path / "b.tif", tinted, scale).tissue(Tiling(scale, 64)).mask
    assert (clean & yellowed).sum() > 0.9 * (clean | yellowed).sum() and clean.mean() > 0.1
