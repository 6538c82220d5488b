"""From slides to models, maps, outlines, feature files and the viewer."""

import csv
import json
import shutil

import h5py
import numpy as np
import onnxruntime
import pytest
import shapely
import torch
from filelock import FileLock
from PIL import Image
from samples import iou

import torchmil
from torchmil import Annotator, LinearProbe, NCut, Tiling, export
from torchmil.annotator.maps.slide_grid import field_grid, join_fields
from torchmil.core.layouts import SlideGeometry, Tiles
from torchmil.demo import GLASS, write_pyramid
from torchmil.extraction.features.backbones import Backbone
from torchmil.inputs import bag_by
from torchmil.io import open_slide
from torchmil.io.outlines.shapes import outlines
from torchmil.tasks import Classes, Terms

OPTIONS = ("--mpp", 1, "--tile", 32, "--features", "color_moments")


def covered(collection, shape, scale=1):
    y, x = (np.indices(shape) + 0.5) * scale
    outline = shapely.union_all([shapely.geometry.shape(each["geometry"]) for each in collection["features"]])
    return shapely.contains_xy(outline, x, y)


def test_slide_labels_give_outlines_at_full_resolution(cli, cohort, tmp_path):
    fitted = cli(
        "fit", cohort / "train", "--labels", cohort / "labels.csv", *OPTIONS, "--out", tmp_path / "m"
    )
    assert fitted.status == 0 and "10 slides" in fitted.out
    outputs = [part for name in ("outlines", "masks", "overlays") for part in (f"--{name}", tmp_path / name)]
    result = cli("annotate", tmp_path / "m", cohort / "new", *outputs)
    assert [row["terms"] for row in csv.DictReader(result.out.splitlines())] == ["", "lesion"]
    truth = np.load(cohort / "truth.npy")[::4, ::4] == 1
    clear, lesion = (json.loads((tmp_path / f"outlines/{i}.geojson").read_text()) for i in range(2))
    assert not clear["features"] and iou(covered(lesion, truth.shape, 8), truth) > 0.6
    assert (
        Image.open(tmp_path / "masks/1.png").size == (1536, 1152) and (tmp_path / "overlays/1.png").exists()
    )


def test_areas_are_shares_of_the_tissue_and_square_millimetres(slide_model, cohort):
    (result,), truth = (
        torchmil.load(slide_model).annotate([cohort / "new/1.tif"]),
        np.load(cohort / "truth.npy"),
    )
    assert result.mask.shape == result.term_map("lesion").shape == (1152, 1536)
    assert result.areas["lesion"] == pytest.approx((truth == 1).sum() / (truth >= 0).sum(), abs=0.08)
    assert result.areas_mm2["lesion"] == pytest.approx((result.mask == 0).sum() * 0.25e-3**2, rel=0.01)
    assert result.slide_map.tissue_mm2 == pytest.approx((truth >= 0).sum() * 0.5e-3**2, rel=0.1)


def test_bad_slides_are_named_and_the_rest_go_on(cli, slide_model, cohort, tmp_path):
    shutil.copytree(cohort / "new", tmp_path / "s")
    write_pyramid(tmp_path / "s/blank.tif", np.full((300, 300, 3), GLASS, np.uint8), 0.5)
    (tmp_path / "s/broken.ndpi").write_bytes(b"II*\0 nothing")
    Image.new("RGB", (200, 200), "orchid").save(tmp_path / "s/flat.png")
    result = cli("annotate", slide_model, tmp_path / "s")
    assert result.status == 2 and len(result.out.splitlines()) == 3
    assert all(text in result.err for text in ("blank.tif: no tissue", "broken.ndpi: damaged", "--slide-mpp"))
    assert cli("annotate", slide_model, tmp_path / "s/flat.png", "--slide-mpp", 1).status == 0
    assert "fitted with mpp=1.0" in cli("annotate", slide_model, cohort / "new", "--mpp", 2).err


def test_a_saved_model_keeps_its_stain_normalisation_and_forgets_the_files_resolution(
    cohort, tmp_path, device
):
    network = torch.nn.Conv2d(3, 6, 3)
    model = Annotator(
        features=network, learner=LinearProbe(), tiling=Tiling(2, 32, stain=True), device=device
    )
    model.fit(cohort / "train", cohort / "labels.csv")
    expected = model.predict_proba(cohort / "new")
    with pytest.warns(UserWarning, match="states 0.25"):
        model.set_params(tiling=Tiling(2, 32, stain=True, slide_mpp=0.5)).predict(cohort / "new")
    model.save(tmp_path / "m")
    loaded = torchmil.load(tmp_path / "m", device, features=network)
    assert np.allclose(loaded.predict_proba(cohort / "new"), expected)
    loaded.extractor_.stain_reference /= 2
    assert not np.allclose(loaded.predict_proba(cohort / "new"), expected)


@pytest.mark.parametrize("task", ["classes", "terms"])
def test_a_swept_slides_confidence_follows_its_lesion(cohort, fields, task, device):
    model = Annotator(NCut(2), "color_moments", LinearProbe(), task=task, device=device).fit(*fields)
    model.set_params(tiling=Tiling(0.5, 64, overlap=0))
    clear, diseased = model.annotate(cohort / "new")
    assert model.predict_proba(cohort / "new")[1] == pytest.approx(list(diseased.scores.values()))
    assert clear.terms == ["stroma"]
    assert diseased.scores["lesion"] > 0.9  # as in the most confident fields, which lie wholly in the lesion
    if task == "classes":
        assert diseased.terms == ["lesion"] and sum(diseased.scores.values()) == pytest.approx(1)
    else:
        assert sorted(diseased.terms) == ["lesion", "stroma"]


def test_a_model_of_fields_goes_across_a_slide(cli, cohort, fields, tmp_path, device):
    Annotator(NCut(2), "color_moments", LinearProbe(), device=device).fit(*fields).save(tmp_path / "m")
    result = cli(
        "annotate", tmp_path / "m", cohort / "new/1.tif", "--mpp", 0.5, "--tile", 64, "--outlines", tmp_path
    )
    found, truth = (
        json.loads(next(tmp_path.rglob("1.geojson")).read_text()),
        np.load(cohort / "truth.npy")[::4, ::4],
    )
    assert result.status == 0
    for value, term in enumerate(["stroma", "lesion"]):
        mine = [each for each in found["features"] if each["properties"]["classification"]["name"] == term]
        assert iou(covered({"features": mine}, truth.shape, 8), truth == value) > 0.65


def test_fields_that_disagree_blend_without_a_step():
    corners = np.array([[0, 0], [32, 0]])
    tiles = Tiles(corners, 64, SlideGeometry((96, 64)))
    grid, side = field_grid(tiles, 64, 1)
    fields = [np.full((2, side, side), value, np.float32) for value in (0, 1)]
    line = join_fields(tiles, grid, 2, fields).scores[0, 10]
    assert (line[0], line[-1]) == (0, 1) and np.abs(np.diff(line)).max() < 0.11


def test_a_tile_goes_to_its_best_class_if_the_slide_has_it():
    tiles, scores = (
        Tiles(np.array([[0, 0], [10, 0], [30, 0]])),
        np.array([[0.9, 0.4], [0.6, 0.9], [0.4, 0.1]]),
    )
    result = torchmil.Annotation("x", ["a"], {"a": 0.6, "b": 0.4}, scores, None, tiles, exclusive=True)
    assert result.slide_map.mask(1, 4).tolist() == [[0, -1, -1, -1]]


@pytest.mark.parametrize("kind", ["shards", "h5", "stamp"])
def test_extracted_slides_resume_and_give_the_same_maps(cli, slide_model, cohort, tmp_path, kind):
    command = "extract", cohort / "new", *OPTIONS, "--format", kind, "--out", tmp_path / "f"
    assert "2 extracted now" in cli(*command).out
    next(path for path in (tmp_path / "f").iterdir() if path.name.startswith(("1.", "shard"))).write_bytes(
        b""
    )
    assert "1 extracted now, 1 already there" in cli(*command).out
    assert "another configuration" in cli(*command, "--stain").err
    beside = () if kind == "shards" else ("--slide-folder", cohort / "new")
    result = cli("annotate", slide_model, tmp_path / "f", *beside, "--outlines", tmp_path / "o")
    assert result.status == 0 and "warning" not in result.err
    (direct,) = torchmil.load(slide_model).annotate([cohort / "new/1.tif"])
    found = json.loads((tmp_path / "o/1.geojson").read_text())
    assert iou(covered(found, (144, 192), 8), direct.mask[4::8, 4::8] == 0) > 0.9
    if kind == "stamp":
        assert (
            "--slide-folder" in cli("annotate", slide_model, tmp_path / "f", "--outlines", tmp_path / "o").err
        )


def test_a_model_of_feature_files_refuses_another_encoder_or_scale(cli, cohort, tmp_path):
    cli("extract", cohort / "train", *OPTIONS, "--format", "h5", "--out", tmp_path / "f")
    cli(
        "fit",
        tmp_path / "f",
        "--labels",
        cohort / "labels.csv",
        "--learner",
        "linear-probe",
        "--out",
        tmp_path / "m",
    )
    with h5py.File(tmp_path / "f/3.h5", "r+") as file:
        file["features"].attrs["encoder"] = "uni_v1"
    with h5py.File(tmp_path / "f/4.h5", "r+") as file:
        file["coords"].attrs["level0_mpp"] = 1.0
    for name, cause in ("3.h5", "'uni_v1', not 'color_moments'"), ("4.h5", "2 microns per pixel, not 1"):
        for command in ("annotate", "suggest"):
            done = cli(command, tmp_path / "m", tmp_path / "f" / name)
            assert done.status == 2 and cause in done.err and name not in done.out


def test_an_extraction_never_loses_another_ones_bags(cli, cohort, tmp_path):
    out = ("--out", tmp_path / "f")
    assert cli("extract", cohort / "train", *OPTIONS, *out).status == 0
    assert "would lose 8 of its 10" in cli("extract", cohort / "new", *OPTIONS, *out).err
    with FileLock(tmp_path / "f/.lock"):
        assert "another torchmil extract" in cli("extract", cohort / "train", *OPTIONS, *out).err
    shutil.copytree(cohort / "train", tmp_path / "fewer", ignore=shutil.ignore_patterns("9.tif"))
    assert "removing the bags of '9.tif'" in cli("extract", tmp_path / "fewer", *OPTIONS, *out).err


def test_an_export_with_tiles_answers_as_the_model_does(cohort, tmp_path, monkeypatch):
    settings = {"name": "torchvision:tiny", "library": "torchvision", "size": 32, "stride": 8, "fixed": False}
    settings |= {"mean": [0.5] * 3, "std": [0.25] * 3, "interpolation": "bilinear"}
    backbone = Backbone(torch.nn.Conv2d(3, 4, 8, 8), settings)
    model = Annotator(
        features=backbone, learner=LinearProbe(), tiling=Tiling(2, 32), mask_steps=0, device="cpu"
    )
    model.fit(cohort / "train", cohort / "labels.csv")
    export(model, tmp_path / "m.pt2", tiles=True)
    (result,) = model.annotate([cohort / "new" / "1.tif"])
    with open_slide(cohort / "new" / "1.tif") as slide:
        tiles = torch.stack([slide.read(x, y, 32, 32, 2.0) for x, y in result.coords])
    loaded = torch.export.load(tmp_path / "m.pt2").module()
    confidences, scores = loaded(tiles)
    with pytest.raises(RuntimeError, match="dtype"):
        loaded(tiles / 255)
    assert float(confidences[-1]) == pytest.approx(result.scores["lesion"], abs=0.02)
    assert len(scores) == len(tiles)
    torch.testing.assert_close(model.to_module()(tiles / 255)[0], confidences)
    monkeypatch.setattr("torchmil.annotator.export._LARGEST_ONNX", 0)
    export(model, tmp_path / "m.onnx", tiles=True)
    assert {path.name for path in tmp_path.glob("*onnx*")} == {"m.onnx", "m.onnx.data"}
    found = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"tiles": tiles.numpy()})[0]
    np.testing.assert_allclose(found, confidences, atol=1e-4)


@pytest.fixture
def truth_as_files(cohort, tmp_path):
    """The true mask of new/1.tif at half its size in png/, and its outlines in geojson/."""
    truth = np.load(cohort / "truth.npy")
    for kind in ("png", "geojson"):
        (tmp_path / kind).mkdir()
    Image.fromarray((truth + 1).astype(np.uint8)).save(tmp_path / "png/1.png")
    (tmp_path / "png/mask_values.csv").write_text("value,term\n1,stroma\n2,lesion\n")
    (tmp_path / "geojson/1.geojson").write_text(json.dumps(outlines(truth, ["stroma", "lesion"], (2, 2))))
    (tmp_path / "l.csv").write_text("image,terms\n1,lesion\n")
    return truth


@pytest.mark.parametrize("kind", ["png", "geojson"])
def test_a_slides_mask_is_scored(cli, slide_model, cohort, truth_as_files, tmp_path, kind):
    (result,) = torchmil.load(slide_model).annotate([cohort / "new/1.tif"])
    tissue, lesion = truth_as_files >= 0, truth_as_files == 1
    x, y = result.coords[result.top_region("lesion")] // 2
    given = "--labels", tmp_path / "l.csv", "--masks", tmp_path / kind, "--json"
    scores = json.loads(cli("evaluate", slide_model, cohort / "new", *given).out)
    assert scores["miou"] == pytest.approx(iou((result.mask[1::2, 1::2] == 0) & tissue, lesion), abs=0.01)
    assert scores["top_region_purity"] == pytest.approx(lesion[y : y + 64, x : x + 64].mean(), abs=0.01)


def test_a_mask_that_cannot_be_placed_on_its_slide_is_refused(
    cli, slide_model, cohort, truth_as_files, tmp_path
):
    given = "--labels", tmp_path / "l.csv", "--masks", tmp_path / "png", "--json"
    cli("extract", cohort / "new/1.tif", *OPTIONS, "--format", "h5", "--out", tmp_path / "f")
    expected = json.loads(cli("evaluate", slide_model, tmp_path / "f", *given).out)["miou"]
    with h5py.File(tmp_path / "f/1.h5", "r+") as file:
        del file["coords"].attrs["level0_width"]
    assert (
        "must have full size; or give --slide-folder"
        in cli("evaluate", slide_model, tmp_path / "f", *given).err
    )
    Image.open(tmp_path / "png/1.png").resize((1536, 1152), 0).save(tmp_path / "png/1.png")
    found = json.loads(cli("evaluate", slide_model, tmp_path / "f", *given).out)["miou"]
    assert found == pytest.approx(expected, abs=0.01)
    Image.new("L", (500, 500)).save(tmp_path / "png/1.png")
    assert "not the shape of the slide" in cli("evaluate", slide_model, cohort / "new", *given).err


def test_each_of_a_patients_slides_gets_its_maps(cli, slide_model, cohort, tmp_path):
    cli("extract", cohort / "new", *OPTIONS, "--format", "stamp", "--out", tmp_path / "f")
    (tmp_path / "s.csv").write_text("slide,patient\n0,p\n1,p\n")
    common = "annotate", slide_model, tmp_path / "f", "--slide-folder", cohort / "new", "--areas"
    apart = list(csv.DictReader(cli(*common, "--outlines", tmp_path / "apart").out.splitlines()))
    patients = "--slides", tmp_path / "s.csv", "--bag-by", "patient", "--report", tmp_path / "r.html"
    (row,) = csv.DictReader(cli(*common, *patients, "--outlines", tmp_path / "o").out.splitlines())
    assert (row["image"], row["terms"]) == ("p", "lesion")
    assert (tmp_path / "o/1.geojson").read_text() == (tmp_path / "apart/1.geojson").read_text()
    assert (tmp_path / "o/0.geojson").exists() and "p: 1.h5" in (tmp_path / "r.html").read_text()
    assert float(row["mm2:lesion"]) == pytest.approx(
        sum(float(each["mm2:lesion"]) for each in apart), rel=0.05
    )
    assert float(row["area:lesion"]) == pytest.approx(float(apart[1]["area:lesion"]) / 2, rel=0.1)


def test_a_patient_has_the_terms_of_their_swept_slides_and_no_more(cohort, fields, device):
    model = Annotator(NCut(2), "color_moments", LinearProbe(), task="terms", device=device).fit(*fields)
    model.set_params(tiling=Tiling(1, 64, overlap=0))
    table = torchmil.Labels(["0", "2", "4"], [], np.zeros((3, 0)), {"patient": ["p"] * 3})
    apart = model.predict_proba(table.paths_in(cohort / "train"))
    assert model.predict_proba(bag_by(cohort / "train", table, "patient")[0])[0] == pytest.approx(
        apart.max(0)
    )


def test_a_small_slides_term_is_not_lost_among_a_patients_other_fields():
    slides = np.repeat([[0.95], [0.05]], [5, 2000], axis=0)
    assert (Terms().join_slides(slides), Classes().join_slides(slides) < 0.06) == (0.95, True)
