"""Every tumour has a red rim that is no tumour. Terms cannot tell the two apart, and a few outlines can."""

import json
import shutil

import numpy as np
import pytest
import shapely
from PIL import Image
from samples import iou, quick, section

import torchmil
from torchmil import Annotator, InputError, NCut
from torchmil.demo import make_findings
from torchmil.io.outlines.shapes import outlines

pytestmark = pytest.mark.usefixtures("good_maps")

RED = (190, 50, 70)
TERMS = [[], ["tumour"]] * 8
OUTLINED = (1, 3, 5)
FIT = ("--learner", "linear-probe", "--mask-steps", 80)


def rimmed(seed):
    """An image and its truth: 0 for tumour, 1 for the rim, and -1 elsewhere. Odd seeds have a tumour."""
    image, core = section(seed, 0.2 * (seed % 2))
    _, whole = section(seed, 0.33 * (seed % 2))
    image[whole & ~core] = RED
    return image, np.select([core, whole], [0, 1], -1)


def features_of(seed, rim="Ignore*"):
    return outlines(rimmed(seed)[1], ["Tumour", rim])["features"]


def write_png(folder, seed):
    Image.fromarray((rimmed(seed)[1] + 1).astype(np.uint8)).save(folder / f"{seed}.png")
    (folder / "mask_values.csv").write_text("value,term\n1,tumour\n2,none\n")


def write_geojson(folder, seed):
    (folder / f"{seed}.png.geojson").write_text(json.dumps(features_of(seed)))


def write_asap(folder, seed):
    """ASAP has no holes, so the tumour lies on top of a larger shape. The numbers have decimal commas."""
    annotations = ""
    for feature in features_of(seed, "Exclusion"):
        corners = "".join(
            f'<Coordinate Order="{i}" X="{x}" Y="{y}"/>'.replace(".", ",")
            for i, (x, y) in enumerate(feature["geometry"]["coordinates"][0])
        )
        group = feature["properties"]["classification"]["name"]
        annotations += f'<Annotation Type="Polygon" PartOfGroup="{group}">'
        annotations += f"<Coordinates>{corners}</Coordinates></Annotation>"
    content = f"<ASAP_Annotations><Annotations>{annotations}</Annotations></ASAP_Annotations>"
    (folder / f"{seed}.xml").write_text(content)


def write_scribbles(folder, seed):
    """A line across the tumour, and one along the middle of its rim."""
    y, x = np.argwhere(rimmed(seed)[1] == 0).mean(0) + 0.5
    lines = {
        "tumour": shapely.LineString([(x - 9, y), (x + 9, y)]),
        "none": shapely.Point(x, y).buffer(17).boundary,
    }
    features = [
        {"geometry": shapely.geometry.mapping(line), "properties": {"classification": {"name": name}}}
        for name, line in lines.items()
    ]
    (folder / f"{seed}.geojson").write_text(json.dumps(features))


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """A folder of images, with labels.csv beside it."""
    folder = tmp_path_factory.mktemp("rimmed") / "images"
    folder.mkdir()
    for seed in range(len(TERMS)):
        Image.fromarray(rimmed(seed)[0]).save(folder / f"{seed}.png")
    rows = "".join(f"{seed}.png,{''.join(terms)}\n" for seed, terms in enumerate(TERMS))
    (folder.parent / "labels.csv").write_text("image,terms\n" + rows)
    return folder


@pytest.fixture
def fit(images, device):
    def run(masks, steps=0, seed=0, **options):
        annotator = Annotator(learner=quick("LinearProbe"), mask_steps=steps, seed=seed, device=device)
        return annotator.fit(images, images.parent / "labels.csv", masks=masks, **options)

    return run


def claimed(annotator):
    """The shares of a new image's tumour and of its rim that the mask calls tumour."""
    image, truth = rimmed(99)
    found = annotator.annotate([image])[0].mask == 0
    return found[truth == 0].mean(), found[truth == 1].mean()


@pytest.mark.parametrize(
    ("write", "seed"),
    [(write_png, 0), (write_geojson, 1), (write_asap, 2), (write_scribbles, 0), (write_scribbles, 1)],
)
def test_one_outlined_image_takes_the_rim_off_a_new_tumour(fit, tmp_path, write, seed):
    write(tmp_path, 1)
    tumour, rim = claimed(fit(tmp_path, steps=150, seed=seed))
    assert tumour > 0.8 and rim < 0.2


def test_the_loop_of_annotating_correcting_and_fitting_works_as_typed(cli, images, tmp_path):
    command = "fit", images, "--labels", images.parent / "labels.csv", *FIT
    cli(*command, "--out", tmp_path / "first")
    assert min(claimed(torchmil.load(tmp_path / "first"))) > 0.5
    cli("annotate", tmp_path / "first", images, "--outlines", tmp_path / "qupath")
    for seed in OUTLINED:
        corrected = {"type": "FeatureCollection", "features": features_of(seed)}
        (tmp_path / f"qupath/{seed}.geojson").write_text(json.dumps(corrected))
    done = cli(*command, "--masks", tmp_path / "qupath", "--out", tmp_path / "second")
    assert done.status == 0 and "the files that were changed, 3 of 16" in done.err
    image, truth = rimmed(99)
    assert iou(torchmil.load(tmp_path / "second").annotate([image])[0].mask == 0, truth == 0) > 0.75


def test_an_outline_that_contradicts_its_images_terms_is_named(fit, tmp_path):
    write_geojson(tmp_path, 1)
    shutil.copy(tmp_path / "1.png.geojson", tmp_path / "2.geojson")
    with pytest.warns(UserWarning, match=r"labels do not give to '?2\.png \(tumour\)'?;"):
        fit(tmp_path)


def test_a_table_says_what_a_class_stands_for(fit, tmp_path):
    (tmp_path / "1.geojson").write_text(json.dumps(features_of(1, "Capsule")))
    with pytest.warns(UserWarning, match="outlines of 'Capsule' are left out.*`mask_values`"):
        fit(tmp_path)
    (tmp_path / "values.csv").write_text("value,term\nCapsule,none\n")
    tumour, rim = claimed(fit(tmp_path, steps=80, mask_values=tmp_path / "values.csv"))
    assert tumour > 0.5 > rim


def square(name, corner):
    geometry = shapely.geometry.mapping(shapely.box(corner, corner, corner + 9, corner + 9))
    return json.dumps({"geometry": geometry, "properties": {"classification": name}})


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("other.geojson", square("tumour", 5), "nothing there is named like a labelled input"),
        ("1.geojson", square("Tumor", 5), "outlines none of the terms; its classes are 'Tumor'"),
        ("1.geojson", square("tumour", 500), "all its outlines lie outside its image or slide of 64x64"),
        ("1.geojson", "{", "not GeoJSON as QuPath exports it"),
        ("1.xml", "<Annotations/>", "not XML as ASAP saves it"),
        ("1.png", "", "need `mask_values`"),
    ],
)
def test_outlines_that_cannot_be_used_are_refused(fit, tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        fit(tmp_path)


def test_annotating_again_loses_no_corrections(folder, model, tmp_path, cli):
    command = "annotate", model, folder / "images" / "m00.png", "--outlines", tmp_path
    cli(*command)
    assert "was edited" not in cli(*command).err and not list(tmp_path.rglob("*.bak"))
    (written,) = tmp_path.rglob("*.geojson")
    for number, seed in ((1, 1), (2, 3)):
        written.write_text(json.dumps(features_of(seed)))
        assert f"was edited, so it is kept as m00.geojson.{number}.bak" in cli(*command).err
    kept = [json.loads(path.read_text()) for path in sorted(tmp_path.rglob("*.bak"))]
    assert kept == [features_of(1), features_of(3)]


def test_outlines_without_a_class_are_not_scored_as_empty(folder, model, tmp_path, cli):
    (tmp_path / "m00.geojson").write_text(square(None, 5))
    (tmp_path / "l.csv").write_text("image,terms\nm00,gravel\n")
    command = "evaluate", model, folder / "images", "--labels", tmp_path / "l.csv", "--masks", tmp_path
    assert "none of its 1 outlines has a class" in cli(*command).err
    (tmp_path / "mask_values.csv").write_text("value,term\nunclassified,gravel\n")
    assert cli(*command).status == 0


def test_outlines_take_a_shadow_with_a_strong_edge_off_a_lesion(real_defaults, tmp_path, device):
    scans, new = make_findings(24), make_findings(8, seed=1)
    for name in ("scans", "drawn"):
        (tmp_path / name).mkdir()
    for i, (image, mask) in enumerate(zip(scans.images, scans.masks)):
        Image.fromarray(image).save(tmp_path / f"scans/{i:02}.png")
        if i % 2:
            (tmp_path / f"drawn/{i:02}.geojson").write_text(
                json.dumps(outlines(mask, ["lesion"])["features"])
            )
    model = Annotator(NCut(4), "color_moments", quick("LinearProbe"), device=device)
    model.fit(tmp_path / "scans", scans.terms, masks=tmp_path / "drawn")
    masks = [each.with_terms(["lesion"]).mask for each in model.annotate(new.images[1::2])]
    # With its shadow, a lesion's mask has an IoU of about a third.
    assert np.mean([iou(found == 0, true == 0) for found, true in zip(masks, new.masks[1::2])]) > 0.55
