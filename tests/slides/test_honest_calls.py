"""A model says when a slide is unlike its training slides, and when the majority hides a lesion."""

import csv

import numpy as np
import pytest
from samples import planted
from skimage import data

import torchmil
from torchmil import Annotator, Bags, InputError, LinearProbe, NCut, Tiling
from torchmil.annotator.sweeping import solid_confidences
from torchmil.core.layouts import Tiles
from torchmil.demo import write_pyramid
from torchmil.inputs import bag_by


def test_a_photograph_and_a_fluorescence_scan_are_unfamiliar_slides(cli, slide_model, cohort, tmp_path):
    write_pyramid(tmp_path / "photograph.tif", data.coffee(), 0.5)
    glowing = np.zeros((512, 512, 3), np.uint8)
    glowing[100:400, 100:400, 1] = data.gravel()[:300, :300]
    write_pyramid(tmp_path / "fluorescence.tif", glowing, 0.5)
    results = torchmil.load(slide_model).annotate([*sorted(tmp_path.iterdir()), cohort / "new/1.tif"])
    assert [(each.unfamiliar, each.terms) for each in results] == [
        (True, []),
        (True, []),
        (False, ["lesion"]),
    ]
    assert cli("annotate", slide_model, tmp_path).out.splitlines()[1:] == [
        "fluorescence.tif,[no call],",
        "photograph.tif,[no call],",
    ]


def test_bags_of_other_features_are_unfamiliar_and_new_bags_are_not(device):
    bags, y = planted(40)
    model = Annotator(learner=LinearProbe(), device=device).fit(Bags(bags), [["a"] * row[0] for row in y])
    new, _ = planted(40, seed=1)
    assert not any(each.unfamiliar for each in model.annotate(Bags(new)))
    assert all(each.unfamiliar for each in model.annotate(Bags([bag + 30 for bag in new])))


@pytest.fixture(scope="module")
def field_model(fields, device, tmp_path_factory):
    images, terms = fields
    classes = ["benign" if names == ["stroma"] else "malignant" for names in terms]
    path = tmp_path_factory.mktemp("fields") / "model"
    Annotator(NCut(2), "color_moments", LinearProbe(), mask_steps=0, device=device).fit(images, classes).save(
        path
    )
    return path


def test_one_solid_lesion_decides_and_the_majority_does_not_hide_it(cli, field_model, cohort):
    command = "annotate", field_model, cohort / "new", "--mpp", 0.5, "--tile", 64, "--overlap", 0
    for named in ((), ("--lesion", "Malignant")):
        rows = csv.DictReader(cli(*command, *named).out.splitlines())
        assert [row["terms"] for row in rows] == ["benign", "malignant"]


def test_a_lesion_on_one_slide_decides_for_the_patient(field_model, cohort):
    model = torchmil.load(field_model).set_params(tiling=Tiling(0.5, 64, overlap=0), lesion="malignant")
    table = torchmil.Labels(["0", "1"], [], np.zeros((2, 0)), {"patient": ["p", "p"]})
    (patient,) = model.annotate(bag_by(cohort / "new", table, "patient")[0])
    assert patient.terms == ["malignant"] and sum(patient.scores.values()) == pytest.approx(1)


def test_scattered_fields_are_no_solid_lesion():
    corners = np.argwhere(np.ones((6, 6)))
    chequered = corners.sum(1) % 2
    block = (corners < 2).all(1)
    fields = np.stack([chequered, block], 1) * 0.8 + 0.1
    assert solid_confidences(fields, Tiles(corners * 10, extent=10)) == pytest.approx([0.1, 0.9])


def test_a_lesion_that_is_no_class_is_refused_before_the_fit(fields):
    with pytest.raises(InputError, match="one of the classes 'lesion', 'stroma', got 'tumour'"):
        Annotator(lesion="tumour", segmenter=NCut(2), features="no such features").fit(*fields)
