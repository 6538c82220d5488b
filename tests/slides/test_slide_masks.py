"""A slide's outlines follow its tissue, and outlines on a slide teach its tiles."""

import json

import numpy as np
import pytest
from samples import iou

import torchmil
from torchmil import Annotator, LinearProbe, Tiling
from torchmil.demo import compose_slide
from torchmil.io.outlines.drawn import rasterize
from torchmil.io.outlines.shapes import outlines, read_shapes

pytestmark = pytest.mark.usefixtures("good_maps")

OPTIONS = ("--mpp", 1, "--tile", 32, "--features", "color_moments")


def lesion_of(result):
    """The mask of new/1.tif at the size of its truth."""
    return result.mask[1::2, 1::2] == 0


def test_the_head_finds_borders_inside_large_tiles(cohort, device, real_defaults):
    truth = np.load(cohort / "truth.npy") == 1
    found = []
    for steps in (0, 200):
        model = Annotator(features="color_moments", tiling=Tiling(1.0, 48), mask_steps=steps, device=device)
        (result,) = model.fit(cohort / "train", cohort / "labels.csv").annotate([cohort / "new/1.tif"])
        found.append(iou(lesion_of(result), truth))
    by_tiles, by_head = found
    assert by_head > max(by_tiles, 0.75)


def test_mask_areas_outlines_and_heat_map_agree(slide_model, cohort, tmp_path):
    (result,) = torchmil.load(slide_model).annotate([cohort / "new/1.tif"])
    (tmp_path / "1.geojson").write_text(json.dumps(result.outlines()))
    shapes = [(1, shape.geometry) for shape in read_shapes(tmp_path / "1.geojson")]
    assert ((result.term_map("lesion") > 0.5) == (result.mask == 0)).all()
    assert iou(rasterize(shapes, *result.mask.shape) == 1, result.mask == 0) > 0.95
    assert sum(shape.area for _, shape in shapes) * 0.25e-3**2 == pytest.approx(
        result.areas_mm2["lesion"], rel=0.03
    )


def test_an_outline_on_a_slide_teaches_the_tiles_of_its_feature_file(cli, cohort, pieces, tmp_path):
    """The outlines say that the term means the tissue around the crowded patch, which no label could."""
    rng = np.random.default_rng(1)  # as the cohort drew its slides
    truths = [compose_slide(pieces[0], pieces[1] * (i % 2), (768, 576), rng)[1] for i in range(4)]
    (tmp_path / "drawn").mkdir()
    features = outlines(truths[3], ["lesion", "none"])["features"]
    (tmp_path / "drawn/3.geojson").write_text(json.dumps(features))
    cli("extract", cohort / "train", *OPTIONS, "--format", "h5", "--out", tmp_path / "f")
    shares = []
    for masks in (None, tmp_path / "drawn"):
        model = Annotator(learner=LinearProbe(), device="cpu").fit(
            tmp_path / "f", cohort / "labels.csv", masks=masks
        )
        (result,) = model.annotate(tmp_path / "f/3.h5")
        shares.append((result.mask[truths[3] == 1] == 0).mean())
    assert shares[0] > 0.6 and shares[1] < 0.2
