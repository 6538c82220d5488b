import csv
import json
import pickle
import shutil
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import shapely
import torch
from PIL import Image
from samples import iou, photos, quick, section
from scipy import ndimage
from skimage import data
from sklearn.base import clone

import torchmil
from torchmil import Annotation, Annotator, InputError, NCut
from torchmil.annotator.maps.blank import blank_places
from torchmil.annotator.maps.cells import CellEncoder
from torchmil.annotator.maps.instance_classifier import Evidence, train_classifier
from torchmil.annotator.maps.mask_model import Calls, MaskModel, shrunk
from torchmil.core.layouts import RegionMap
from torchmil.evaluation import MaskScorer
from torchmil.extraction.features.glass import glass
from torchmil.io.outlines.drawn import rasterize
from torchmil.io.outlines.shapes import outlines, read_shapes
from torchmil.report import heat_map, overlay

pytestmark = pytest.mark.usefixtures("good_maps")


@pytest.fixture(scope="module")
def lesions(device, good_maps):
    images = [section(i, 0.25 * (i % 2))[0] for i in range(24)]
    return Annotator(learner=quick("GPMIL"), size=64, device=device).fit(images, [[], ["tumour"]] * 12)


@pytest.fixture(scope="module")
def textures(folder, mosaics, device):
    return Annotator(learner=quick("LinearProbe"), device=device).fit(folder / "images", mosaics.terms)


def test_a_lesion_is_masked_at_the_images_own_resolution_and_the_rest_is_none(lesions):
    image, disc = section(99, 0.25, side=256)
    (result,) = lesions.annotate([image])
    assert result.mask.shape == result.term_map("tumour").shape == (256, 256)
    assert set(np.unique(result.mask)) == {-1, 0}
    # The model decides on 64 x 64 pixels, where the radius is 16, so the border may stray by half of one.
    growth = (16.5 / 16) ** 2
    assert iou(result.mask == 0, disc) > 1 / growth
    assert result.areas["tumour"] == pytest.approx(np.pi / 16, rel=growth - 1)
    assert result.term_map("tumour")[disc].mean() > 0.7 > 0.3 > result.term_map("tumour")[~disc].mean()


def test_blank_and_strange_images_get_no_call(lesions):
    images = [np.full((64, 64, 3), 243, np.uint8), np.zeros((64, 64, 3), np.uint8), *photos(64, 64)]
    results = lesions.annotate(images)
    assert [(each.terms, each.unfamiliar, each.mask.max()) for each in results] == [([], True, -1)] * 6
    assert np.isnan(lesions.predict_proba(images)).all()


def gland(seed, radius):
    """A section whose disc has a white lumen, with bare glass along the left. Also the lumen's mask."""
    image, _ = section(seed, radius, 96)
    _, lumen = section(seed, radius / 3, 96)
    image[lumen] = 243
    return np.pad(image, ((0, 0), (48, 0), (0, 0)), constant_values=243), np.pad(lumen, ((0, 0), (48, 0)))


@pytest.mark.filterwarnings("ignore:no negative example")
def test_a_gland_keeps_its_lumen_while_bare_glass_gets_no_term(device):
    images = [gland(i, 0.3 * (i % 2))[0] for i in range(16)]
    annotator = Annotator(learner=quick("LinearProbe"), mask_steps=150, device=device)
    annotator.fit(images, [["stroma"], ["stroma", "gland"]] * 8)
    image, lumen = gland(99, 0.3)
    (result,) = annotator.annotate([image])
    assert (result.mask[lumen] == annotator.terms_.index("gland")).mean() > 0.9
    assert (result.mask[:, :46] == -1).all() and (result.mask[:, 56:] >= 0).mean() > 0.95


def test_a_term_in_few_images_is_still_outlined(device):
    images = [section(i, 0.2 * (i < 4))[0] for i in range(40)]
    annotator = Annotator(learner=quick("Ensemble"), device=device)
    annotator.fit(images, [["tumour"]] * 4 + [[]] * 36)
    image, disc = section(99, 0.2)
    assert iou(annotator.annotate([image])[0].mask == 0, disc) > 0.7


@pytest.mark.parametrize(("steps", "has_head"), [(0, False), (5, True)])
def test_mask_steps_buys_a_head_or_none_and_leaves_the_terms_alone(lesions, steps, has_head):
    images = [section(i, 0.25 * (i % 2))[0] for i in range(24)]
    annotator = clone(lesions).set_params(mask_steps=steps).fit(images, [[], ["tumour"]] * 12)
    assert (annotator.mask_model_.head is not None) == has_head
    assert annotator.predict_proba(images[:4]) == pytest.approx(lesions.predict_proba(images[:4]), abs=1e-5)
    image, disc = section(99, 0.25)
    assert iou(annotator.annotate([image])[0].mask == 0, disc) > 0.7


def test_the_mask_is_the_highest_of_the_heat_maps(textures, folder):
    (result,) = textures.annotate([folder / "images" / "m01.png"])
    highest = np.argmax([result.term_map(term) for term in textures.terms_], 0)
    named = result.mask >= 0
    assert named.mean() > 0.5 and (highest == result.mask)[named].mean() > 0.999


def test_the_head_looks_only_at_pictures_whose_terms_are_rivals(textures, folder):
    (result,) = textures.annotate([folder / "images" / "m01.png"])
    alone = replace(result, terms=result.terms[:1])
    with mock.patch.object(CellEncoder, "forward", autospec=True, side_effect=CellEncoder.forward) as spy:
        assert (alone.mask == textures.terms_.index(result.terms[0])).all() and spy.call_count == 0
        assert len(np.unique(result.mask)) == 2 and spy.call_count == 1


def test_a_term_that_is_called_but_not_outlined_is_named(lesions, cli, tmp_path):
    lesions.save(tmp_path / "model")
    for name, radius in (("clear", 0), ("lesion", 0.25)):
        Image.fromarray(section(99, radius)[0]).save(tmp_path / f"{name}.png")
    done = cli("annotate", tmp_path / "model", tmp_path, "--top-k", 1, "--areas")
    assert "no place was outlined" in done.err
    assert "clear.png (tumour)" in done.err and "lesion.png" not in done.err


def test_white_is_not_glass_in_a_photograph_or_when_it_has_a_term(device):
    images = photos(48, 48)
    images[..., :10, :] = 250
    assert not glass(images).any()
    tiles = [section(i, 0)[0] if i % 2 else np.full((64, 64, 3), 240 + i, np.uint8) for i in range(8)]
    annotator = Annotator(learner=quick("LinearProbe"), device=device).fit(tiles, ["fat", "stroma"] * 4)
    assert annotator.annotate(tiles[:1])[0].areas == {"fat": 1, "stroma": 0}


def test_the_feature_cut_separates_textures_of_one_mean_colour(device):
    y, x = np.mgrid[:96, :128]
    image = torch.tensor(np.where(x < 48, y % 2, x % 2) * 0.3 + 0.3).float().expand(1, 3, -1, -1).to(device)
    left = {kind: NCut(2, affinity=kind)(image)[0].cpu().numpy() == 1 for kind in ("colour", "features")}
    assert iou(left["features"], x < 48) > 0.85 > iou(left["colour"], x < 48)


def test_a_network_runs_once_and_masks_cost_nothing_until_asked(mosaics, monkeypatch, device):
    network, seen, heads = torch.nn.AvgPool2d(8), [], []
    annotator = Annotator(features=network, learner=quick("LinearProbe"), device=device)
    annotator.fit(mosaics.images[:8], mosaics.terms[:8])
    annotator.extractor_.features.networks["0"].register_forward_hook(
        lambda _, given, out: seen.append(len(out))
    )
    logits = MaskModel.logits
    monkeypatch.setattr(MaskModel, "logits", lambda *given: heads.append(len(given[1])) or logits(*given))
    results = annotator.annotate(mosaics.images[:3])
    assert heads == []
    assert results[0].mask.max() >= 0 and (sum(seen), heads) == (3, [3])


def test_masks_survive_saving_and_pickling(textures, folder, tmp_path):
    textures.save(tmp_path / "model")
    ours, loaded = (
        m.annotate([folder / "images" / "m01.png"])[0]
        for m in (textures, torchmil.load(tmp_path / "model", textures.device))
    )
    assert (pickle.loads(pickle.dumps(loaded)).mask == ours.mask).all() and len(np.unique(ours.mask)) > 1


def test_outlines_are_valid_keep_holes_and_give_the_mask_back(tmp_path):
    y, x = np.mgrid[:60, :80]
    mask = np.where((np.hypot(y - 30, x - 30) - 18) ** 2 < 36, 1, -1)
    mask[:, 70:] = 0
    (tmp_path / "a.geojson").write_text(json.dumps(outlines(mask, ["a", "b"])))
    (_, band, _), (_, ring, _) = shapes = read_shapes(tmp_path / "a.geojson")
    assert [shape.classes for shape in shapes] == [("a",), ("b",)] and len(ring.interiors) == 1
    assert band.bounds == (70, 0, 80, 60) and shapely.get_num_coordinates(ring) < 120
    assert (rasterize([(2, ring), (1, band)], 60, 80) - 1 == mask).mean() > 0.99
    noise = outlines(np.random.default_rng(0).integers(-1, 2, (30, 30)), ["a", "b"])["features"]
    assert noise and all(shapely.geometry.shape(feature["geometry"]).is_valid for feature in noise)


def test_iou_and_dice_by_hand():
    layout, scores = (
        RegionMap(torch.tensor([[0, 0, 0, 1, 1, 2]]), (1, 6)),
        np.array([[0.9, 0], [0, 0.8], [0.1, 0.1]]),
    )
    annotation, scorer = (
        Annotation("x", ["a", "b"], {"a": 1, "b": 1}, scores, None, layout),
        MaskScorer(["a", "b"], {0: "unlabelled", 1: "a", 2: "b"}),
    )
    scorer.add(annotation, np.array([[0, 1, 2, 2, 2, 2]]), np.array([1, 1]))
    assert annotation.mask.tolist() == [[0, 0, 0, 1, 1, -1]]
    assert (scorer.overlaps()["miou"], scorer.overlaps()["dice"]) == pytest.approx((1 / 2, 2 / 3))
    assert annotation.centres.tolist() == [[1.5, 0.5], [4, 0.5], [5.5, 0.5]]


def test_what_is_exported_is_what_is_drawn_and_scored(textures, folder, tmp_path, cli):
    textures.save(model := tmp_path / "model")
    images, out = (
        [folder / "images" / f"m0{i}.png" for i in range(2)],
        {name: tmp_path / name for name in ("masks", "outlines", "overlays", "instances")},
    )
    for image in images:
        (tmp_path / "images").mkdir(exist_ok=True)
        (tmp_path / "images" / image.name).write_bytes(image.read_bytes())
    done = cli(
        "annotate",
        model,
        tmp_path / "images",
        "--areas",
        "--full-size",
        *(part for name, path in out.items() for part in (f"--{name}", path)),
    )
    result, row = textures.annotate(images)[0], next(csv.DictReader(done.out.splitlines()))
    picture = Image.open(out["masks"] / "m00.png")
    assert picture.mode == "P" and (np.asarray(picture) == result.mask + 1).all()
    assert [float(row[f"area:{term}"]) for term in textures.terms_] == pytest.approx(
        list(result.areas.values()), abs=1e-5
    )
    assert (
        Image.open(out["overlays"] / "m00.png").size
        == overlay(result, side=None).size
        == heat_map(result, "cat", side=None).size
        == (96, 72)
    )
    assert all(
        0 < float(line["x"]) < 96 for line in csv.DictReader(out["instances"].read_text().splitlines())
    )
    for kind, least in (("masks", 1), ("outlines", 0.95)):
        given = ["--labels", folder / "labels.csv", "--skip-missing", "--masks", out[kind], "--json"]
        assert json.loads(cli("evaluate", model, tmp_path / "images", *given).out)["miou"] >= least


def test_plain_bags_have_no_mask():
    annotation = Annotation("x", ["a"], {"a": 1}, np.ones((1, 1)))
    assert (annotation.mask, annotation.areas) == (None, None)
    with pytest.raises(InputError, match="bag of features"):
        annotation.term_map("a")


def test_a_true_mask_of_the_lesion_alone_counts_what_is_drawn_beside_it():
    layout = RegionMap(torch.tensor([[0, 0, 0, 0, 1]]), (1, 5))
    annotation = Annotation("x", ["lesion"], {"lesion": 1}, np.array([[0.9], [0.0]]), None, layout)
    scorer = MaskScorer(["lesion"], {1: "lesion"})
    scorer.add(annotation, np.array([[1, 0, 0, 0, 0]]), np.array([1]))
    assert (scorer.overlaps()["miou"], scorer.result()["pixel_accuracy"]) == (1 / 4, 2 / 5)


def speckled(seed, marked):
    """Grey noise of 96 x 96 pixels, with a dark speck of 5 x 5 if it is ``marked``. Also the speck's mask."""
    rng = np.random.default_rng(seed)
    grey = ndimage.gaussian_filter(rng.normal(size=(96, 96)), 2) * 90 + rng.uniform(110, 170)
    speck = np.zeros(grey.shape, bool)
    y, x = rng.integers(8, 84, 2)
    speck[y : y + 5, x : x + 5] = marked
    return np.where(speck, grey - 80, grey).clip(0, 255).astype(np.uint8), speck


@pytest.fixture(scope="module")
def specks(tmp_path_factory, device, good_maps):
    """A folder with images/ and labels.csv, and the default model of those."""
    root = tmp_path_factory.mktemp("specks")
    (root / "images").mkdir()
    for i in range(48):
        Image.fromarray(speckled(i, i % 2)[0]).save(root / f"images/{i:02}.png")
    (root / "labels.csv").write_text(
        "image,terms\n" + "".join(f"{i:02},{'speck' * (i % 2)}\n" for i in range(48))
    )
    return root, Annotator(NCut(4), "color_moments", device=device).fit(root / "images", root / "labels.csv")


NEW = [speckled(100 + i, i % 2) for i in range(16)]


def test_the_map_finds_a_speck_and_votes_for_it(specks, tmp_path):
    specks[1].save(tmp_path / "model")
    model = torchmil.load(tmp_path / "model", specks[1].device)
    results = model.annotate([image for image, _ in NEW])
    assert model.vote_ is not None and [each.terms for each in results] == [[], ["speck"]] * 8
    assert np.mean([iou(each.mask == 0, speck) for each, (_, speck) in zip(results[1::2], NEW[1::2])]) > 0.25
    assert all(each.mask.max() == -1 for each in results[::2])


def test_the_masks_take_the_cells_of_the_vote(specks):
    model = specks[1]
    images = [image for image, _ in NEW[1::2]]
    with mock.patch.object(CellEncoder, "forward", autospec=True, side_effect=CellEncoder.forward) as spy:
        results = model.annotate(images)
        masks = [each.mask for each in results]
    assert sum(len(call.args[1]) for call in spy.call_args_list) == len(images)
    anew = [replace(each, located=replace(each.located, logits=None, batch=None)).mask for each in results]
    assert np.max(masks) == 0 and np.array_equal(masks, anew)


def test_the_real_defaults_outline_a_speck_closely(real_defaults, device):
    model = Annotator(device=device).fit([speckled(i, i % 2)[0] for i in range(48)], [[], ["speck"]] * 24)
    results = model.annotate([image for image, _ in NEW])
    assert np.mean([iou(each.mask == 0, speck) for each, (_, speck) in zip(results[1::2], NEW[1::2])]) > 0.6
    assert all(each.mask.max() == -1 for each in results[::2])


def test_the_regions_have_a_say_in_broad_findings_and_none_in_small_ones(specks, device):
    images = [section(i, 0.33 * (i % 2))[0] for i in range(12)]
    broad = Annotator(learner=quick("LinearProbe"), device=device).fit(images, [[], ["tumour"]] * 6)
    image, disc = section(99, 0.33)
    assert iou(broad.annotate([image])[0].mask == 0, disc) > 0.9
    assert [each.mask_model_.settings.prior_power for each in (broad, specks[1])] == [1, 0]


def outlined(model, seeds, darkness=None, padding=None, **settings):
    """The mask that grows from a head's ``(h, w)`` beliefs in a grey picture that is darker at them."""
    masks = MaskModel(replace(model.mask_model_.settings, **settings), model.mask_model_.classifier)
    logits = torch.stack([12 * seeds - 6, torch.zeros_like(seeds)])[None]
    picture = (128 - 40 * (seeds if darkness is None else darkness)).expand(1, 3, -1, -1).contiguous()
    calls = Calls(torch.ones(1, 1), torch.ones(1, 1, dtype=torch.bool))
    nowhere = picture[:, :1] < 0
    return (
        masks.findings(logits, picture, nowhere, nowhere if padding is None else padding, calls)[0].argmax(0)
        == 0
    )


def test_nothing_in_the_padding_outshines_a_finding(specks):
    seeds = torch.zeros(48, 48)
    seeds[20:26, 20:26] = 0.6
    seeds[41:, 10:38] = 1
    padding = (torch.arange(48) >= 40)[:, None].expand(1, 1, -1, 48)
    assert iou(outlined(specks[1], seeds, padding=padding).numpy(), seeds.numpy() == np.float32(0.6)) > 0.8


def test_a_faint_line_in_grain_is_not_blurred(specks):
    line = torch.zeros(48, 48)
    line[20, 8:40] = 1
    halo = torch.from_numpy(ndimage.gaussian_filter(line.numpy(), 1))
    mask = outlined(specks[1], halo / halo.max(), 0.3 * (line + torch.randn(48, 48)))
    assert iou(mask.numpy(), line.numpy() > 0) > 0.6


def test_wide_glass_is_blank_and_the_gaps_between_fibres_are_not():
    pixels = torch.tensor([220.0, 140, 190])[:, None, None].repeat(1, 1, 64, 64)
    pixels[..., :12] = pixels[..., 24::4] = pixels[..., 25::4] = 243
    blank = blank_places(pixels, ["white"])[0, 0]
    assert blank[:, :12].all() and not blank[:, 12:].any()


def test_a_small_air_space_is_blank_under_noise_and_uneven_light():
    pixels = torch.tensor([200.0, 120, 170])[:, None, None].repeat(1, 1, 28, 28)
    pixels[..., 3:7, 3:7] = 215
    pixels[..., 18:22, 18:22] = 250
    noise = torch.randint(-4, 5, (1, 1, 28, 28))
    assert torch.equal(blank_places(pixels + noise, ["white"]), pixels[:, :1] > 200)


def test_a_thin_black_frame_is_blank():
    pixels = torch.tensor([200.0, 120, 170])[:, None, None].repeat(1, 1, 64, 64)
    pixels[..., :2, :] = 0
    blank = blank_places(pixels, ["black"])[0, 0]
    assert blank[:2].all() and not blank[3:].any()


def test_a_round_field_stop_is_blank_up_to_its_tips_and_pale_spots_in_the_core_are_not():
    radius = torch.hypot(*torch.meshgrid(*[torch.arange(192.0) - 95.5] * 2, indexing="ij"))
    pixels = torch.tensor([200.0, 120, 170])[:, None, None].where(radius < 70, 240.0).where(radius < 112, 0)
    pixels[:, 88:104, 36:48] = 240
    blank = blank_places(shrunk(pixels[None], 1), ["white", "black"])[0, 0]
    assert blank[radius[2::4, 2::4] > 76].all() and not blank[radius[2::4, 2::4] < 66].any()


def core(seed, radius, lamp, corners=0.0, stop=None):
    """A round section as a camera shows it, with a darker disc of that radius. Also each pixel's radius."""
    from_centre = np.hypot(*np.mgrid[:96, :96] - 47.5)
    image = np.where(from_centre[..., None] < 32, section(seed, radius, 96)[0], 240)
    image = image * np.divide(lamp, 240) * (1 - corners * (from_centre[..., None] / 68) ** 2)
    if stop is not None:
        image[from_centre > 52] = stop
    return (image + np.random.default_rng(seed).normal(0, 2, image.shape)).clip(0, 255).astype(
        np.uint8
    ), from_centre


def surveyed(images, labels, device):
    """The settings that those images and their terms give to the masks."""
    annotator = Annotator(NCut(4), "color_moments", quick("LinearProbe"), mask_steps=0, device=device)
    return annotator.fit(images, labels).mask_model_.settings


def small(image):
    return shrunk(torch.from_numpy(image).permute(2, 0, 1)[None], 1)


@pytest.mark.parametrize(
    ("lamp", "corners", "stop"),
    [
        ((195, 195, 195), 0, None),
        ((238, 230, 208), 0, None),
        ((185, 200, 225), 0.1, 25),
        ((240, 240, 240), 0.4, None),
    ],
)
def test_glass_is_blank_in_a_cameras_light(lamp, corners, stop, device):
    images = [core(i, 0.2 * (i % 2), lamp, corners, stop)[0] for i in range(8)]
    kinds = surveyed(images, ["stroma", "tumour"] * 4, device).blank
    blank = blank_places(torch.cat([small(image) for image in images]), kinds)[:, 0]
    from_centre = core(0, 0, lamp)[1][2::4, 2::4]
    assert blank[:, from_centre > 38].all() and not blank[:, from_centre < 28].any()


def test_masks_leave_out_dim_glass_and_blank_tiles_show_no_background(device):
    lamp = (205, 198, 180)
    images = [core(i, 0.2 * (i % 2), lamp, 0.2)[0] for i in range(12)] + [
        np.full((96, 96, 3), lamp, np.uint8)
    ] * 2
    annotator = Annotator(learner=quick("LinearProbe"), mask_steps=0, device=device)
    annotator.fit(images, [["stroma"], ["stroma", "tumour"]] * 6 + [[]] * 2)
    image, from_centre = core(99, 0.2, lamp, 0.2)
    mask = annotator.annotate([image])[0].mask
    assert not annotator.mask_model_.settings.background
    assert (mask[from_centre > 38] == -1).all() and (mask[from_centre < 26] >= 0).all()


def test_dim_glass_alone_gets_no_call_and_never_earns_a_term(device, tmp_path):
    lamp = (205, 198, 180)
    images = [core(i, 0.2 * (i % 2), lamp, stop=0)[0] for i in range(16)]
    Annotator(learner=quick("LinearProbe"), mask_steps=0, device=device).fit(images, ["a", "b"] * 8).save(
        tmp_path / "m"
    )
    image, from_centre = core(99, 0.2, lamp, stop=0)
    empty = np.where(
        from_centre[..., None] < 33, lamp + np.random.default_rng(0).normal(0, 2, image.shape), image
    )
    full, blank = torchmil.load(tmp_path / "m", device).annotate([image, empty.astype(np.uint8)])
    assert (full.terms, blank.unfamiliar) == (["b"], True)
    assert not full.region_scores[np.unique(full.layout.at(96, 96)[from_centre > 56])].any()


def test_a_flawless_plain_surface_gets_a_call(device):
    parts = [
        np.random.default_rng(i).normal((225, 215, 195), 2, (64, 64, 3)).astype(np.uint8) for i in range(18)
    ]
    for i, part in enumerate(parts[:12]):
        part[8 + 2 * i : 28 + 2 * i, 20:40] = [(180, 40, 40), (40, 60, 180)][i % 2]
    annotator = Annotator(learner=quick("LinearProbe"), mask_steps=0, device=device)
    (result,) = annotator.fit(parts[:17], [["rust"], ["ink"]] * 6 + [[]] * 5).annotate(parts[17:])
    assert (result.terms, result.unfamiliar) == ([], False)


@pytest.mark.filterwarnings("ignore:no negative example")
def test_glass_that_goes_with_the_edge_of_a_section_is_blank_behind_dark_corners(device):
    images = [section(i, 0.2 * (i % 2), 96)[0] for i in range(8)]
    for image in images[1::2]:
        image[:, :30] = 243
    for image in images:
        image[core(0, 0, (240,) * 3)[1] > 48] = 20
    assert surveyed(images, [["dermis"], ["dermis", "keratin"]] * 4, device).blank == ["glass", "dark"]


def test_glass_at_the_edge_of_tissue_in_any_stain_gets_no_term_while_a_drawing_keeps_its_sky(device):
    tiles = [data.immunohistochemistry()[20 * i :, 20 * i :][:96, :96].copy() for i in range(9)]
    drawings = [np.full((96, 96, 3), (60 + 5 * i, 160, 70), np.uint8) for i in range(9)]
    for image in tiles[::3] + drawings[::3]:
        image[:30] = 243
    labels = ["edge", "a", "b"] * 3
    assert "glass" in surveyed(tiles, labels, device).blank
    assert surveyed(drawings, labels, device).glass_terms == [2]


def test_flat_pink_tissue_and_the_grey_of_a_photograph_are_no_glass(device):
    pale = torch.tensor([225.0, 195, 215])[:, None, None].repeat(1, 1, 32, 32)
    assert not blank_places(pale, ["glass"]).any()
    images = [each[::4, ::4].copy() for each in (data.astronaut(), data.coffee(), data.rocket()) * 2]
    for image in images:
        image[:30] = 190
    assert surveyed(images, ["a", "b"] * 3, device).blank == ["white", "black"]


@pytest.mark.parametrize("paper", [(235, 235, 235), (238, 230, 208)])
def test_paper_is_a_background_under_faint_findings(paper, device):
    sheets = [np.full((96, 96, 3), paper, np.uint8) for _ in range(12)]
    for i, sheet in enumerate(sheets[:8]):
        sheet[20 + 6 * i : 22 + 6 * i, 16 : 40 + 40 * (i % 2)] -= 15
    settings = surveyed(sheets, [["nick"], ["scratch"]] * 4 + [[]] * 4, device)
    assert settings.background and not blank_places(small(sheets[0]), settings.blank).any()


def test_blank_tiles_give_glass_a_term_unless_they_only_carry_their_slides_class(device):
    tiles = [section(i, 0.2 * (i % 2))[0] for i in range(8)] + [np.full((64, 64, 3), 240, np.uint8)] * 4
    by_slide = surveyed(tiles, ["benign", "tumour"] * 6, device)
    assert (by_slide.blank, by_slide.glass_terms) == (["glass", "dark"], [])
    by_tile = surveyed(tiles, ["stroma", "tumour"] * 4 + ["empty"] * 4, device)
    assert (by_tile.blank, by_tile.glass_terms) == (["dark"], [0])


def test_black_corners_are_blank_around_a_sliver_of_tissue_too(device):
    images = [core(i, 0, (240,) * 3, stop=0)[0] for i in range(8)]
    for image in images[::2]:
        image[16:46, 16:80] = image[50:80, 16:80] = 240
    assert "dark" in surveyed(images, ["keratin", "dermis"] * 4, device).blank


@pytest.mark.parametrize("light", [1, 0.8])
def test_fat_keeps_its_white_while_the_glass_beside_a_tumour_gets_no_term(light, device):
    def tile(seed):
        image = section(seed, 0.3, 96)[0]
        image[:, : 24 + seed % 4] = 243
        if seed % 2:
            image[(np.mgrid[:96, :96] % 24 > 1).all(0)] = 243
        return (light * image).astype(np.uint8)

    annotator = Annotator(learner=quick("LinearProbe"), mask_steps=0, device=device)
    tumour, fat = annotator.fit([tile(i) for i in range(12)], ["tumour", "fat"] * 6).annotate(
        [tile(20), tile(21)]
    )
    assert fat.areas["fat"] > 0.95
    assert (tumour.mask[:, :20] == -1).all() and (tumour.mask[:, 32:] == 1).all()


def test_blank_regions_do_not_teach_the_classifier(device):
    bags = torchmil.Bags([torch.tensor([[1.0, 0, 0], [0, 1, 0], [0, 0, 1]])] * 4).to(device)
    both = torch.tensor([[1.0, 1, 0]] * 4, device=device)
    scores = torch.tensor([[0.9, 0.1], [0.6, 0.4], [0.1, 0.9]] * 4, device=device)
    filled = torch.tensor([[1.0], [1], [0]] * 4, device=device)
    evidence = Evidence(both, both, torch.zeros(12, 3, device=device), scores, filled)
    assert train_classifier(bags, evidence, False)[2][:2].argmax(1).tolist() == [0, 1]
    unweighted = evidence._replace(filled=torch.ones_like(filled))
    assert train_classifier(bags, unweighted, False)[2][:2].argmax(1).tolist() == [0, 0]


def test_a_mark_in_a_corner_does_not_hide_a_lesion(specks):
    lesion = torch.zeros(48, 48)
    lesion[18:30, 18:30] = 1
    corner = torch.zeros(48, 48)
    corner[:3, :3] = 1
    seeds = corner.clone()
    seeds[22:27, 22:27] = 1
    assert outlined(specks[1], seeds, lesion + corner / 2)[lesion > 0].float().mean() > 0.8


def test_lone_spots_stay_in_the_mask_beside_a_blob(specks):
    seeds = torch.zeros(48, 48)
    seeds[4:14, 4:14] = 1
    seeds[36, 4:44:2] = 0.9
    mask = outlined(specks[1], seeds)
    assert mask[36, 4:44:2].all() and mask[6:12, 6:12].all() and not mask[26:33].any()


def test_the_mask_of_scattered_findings_fills_the_gaps_between_them(specks):
    seeds = torch.zeros(48, 96)
    seeds[::6, :43:6] = 1
    mask = outlined(specks[1], seeds, scattered=True)
    assert mask[:42, :42].all() and not mask[:, 48:].any()


def test_extracted_bags_give_what_their_images_do_until_those_are_gone(specks, cli, tmp_path):
    root, model = specks
    images = shutil.copytree(root / "images", tmp_path / "images")
    options = ("--features", "color_moments", "--regions", 4, "--affinity", "colour")
    cli("extract", images, *options, "--out", tmp_path / "bags")
    of_bags = clone(model).fit(tmp_path / "bags", root / "labels.csv")
    for found, expected in zip(of_bags.annotate(tmp_path / "bags")[:4], model.annotate(images)):
        assert found.scores == pytest.approx(expected.scores, abs=0.02)
        assert (found.mask == expected.mask).mean() > 0.995
    shutil.rmtree(images)
    with pytest.warns(UserWarning, match="map cannot vote"):
        assert np.isfinite(model.predict_proba(tmp_path / "bags")).all()
    blind = clone(model).set_params(learner=quick("LinearProbe")).fit(tmp_path / "bags", root / "labels.csv")
    with pytest.raises(InputError, match="`fit_masks`"):
        blind.annotate([NEW[1][0]])[0].outlines()


def test_fit_masks_leaves_every_confidence_as_it_was(specks, cli, tmp_path):
    root, model = specks
    model.save(tmp_path / "first")
    (tmp_path / "drawn").mkdir()
    for i in (1, 3, 5):
        shapes = outlines(speckled(i, True)[1] - 1, ["speck"])["features"]
        (tmp_path / f"drawn/{i:02}.geojson").write_text(json.dumps(shapes))
    given = (root / "images", "--labels", root / "labels.csv", "--masks", tmp_path / "drawn")
    assert cli("fit-masks", tmp_path / "first", *given, "--out", tmp_path / "second").status == 0
    images = [image for image, _ in NEW[:4]]
    second = torchmil.load(tmp_path / "second", model.device)
    assert (
        second.predict_proba(images) == torchmil.load(tmp_path / "first", model.device).predict_proba(images)
    ).all()
    assert not torch.equal(second.mask_model_.head.hidden, model.mask_model_.head.hidden)


def test_predict_maps_gives_a_batch_for_the_predicted_or_the_known_terms(lesions, device):
    pictures = [section(98, 0)[0], section(99, 0.25)[0]]
    images = torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2).to(device) / 255
    maps = lesions.predict_maps(images)
    assert (maps.shape, maps.device) == ((2, 1, 64, 64), device) and not maps[0].any()
    assert iou(maps[1, 0].cpu().numpy() > 0.5, section(99, 0.25)[1]) > 0.8
    assert torch.equal(lesions.predict_maps(images, [[], ["tumour"]]) > 0.5, maps > 0.5)
    assert not lesions.predict_maps(images, torch.zeros(2, 1)).any()
    with pytest.raises(InputError, match="some of 'tumour'"):
        lesions.predict_maps(images, [["stroma"], []])


def test_a_class_named_normal_is_the_background_of_the_others(device):
    images = [section(i, 0.25 * (i % 2))[0] for i in range(16)]
    model = Annotator(learner=quick("LinearProbe"), device=device).fit(images, ["normal", "tumour"] * 8)
    healthy, diseased = model.annotate([section(98, 0)[0], section(99, 0.25)[0]])
    assert healthy.areas["normal"] == 1 and iou(diseased.mask == 1, section(99, 0.25)[1]) > 0.8


def test_glass_and_black_corners_get_no_term_in_any_stain(device):
    radius = np.hypot(*(np.mgrid[:128, :128] - 63.5)) / 2
    cores = [section(i, 0.2 * (i % 2), 128)[0][..., [1, 0, 2]] for i in range(13)]  # green, as in trichrome
    for core in cores:
        core[radius > 24] = 240
        core[radius > 34] = 0
    model = Annotator(learner=quick("LinearProbe"), device=device)
    with pytest.warns(UserWarning, match="no negative example"):
        model.fit(cores[1:], [["gland", "stroma"], ["stroma"]] * 6)
    mask = model.annotate(cores[:1])[0].mask
    assert (mask[radius > 26] >= 0).mean() < 0.1 and (mask[radius < 22] >= 0).mean() > 0.95


def test_a_long_image_is_not_shrunk_like_a_square_one(lesions):
    (result,) = lesions.annotate([np.tile(section(99, 0.25)[0], (1, 5, 1))])
    assert result.layout.ids.shape == (43, 213)
