"""A lesion comes back where it was, in QuPath's coordinates and at its true area."""

import csv
import json
import tempfile
import warnings
from functools import cache
from pathlib import Path

import h5py
import numpy as np
import pytest
import shapely
import tifffile
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from PIL import Image
from scanners import write_leica

import torchmil
from torchmil import Annotator, InputError, LinearProbe, NCut, Tiling
from torchmil.cli import main
from torchmil.inputs.opening import as_inputs

GLASS, PINK, PURPLE = (243, 241, 243), (225, 150, 195), (110, 60, 150)
SIZE = (512, 384)  # microns
LESION = (128, 96, 320, 288)
TILE = 32  # microns
SCALES = (0.4, 0.5, 0.8, 1.0)
BOTH = ("--features", "color_moments", "--learner", "linear-probe", "--mask-steps", 0)


def section(mpp, lesion=LESION):
    shape = round(SIZE[1] / mpp), round(SIZE[0] / mpp)
    pixels = np.full((*shape, 3), GLASS)
    for (left, top, right, bottom), colour in (((32, 32, 480, 352), PINK), (lesion, PURPLE)):
        pixels[round(top / mpp) : round(bottom / mpp), round(left / mpp) : round(right / mpp)] = colour
    return (pixels + np.random.default_rng(0).integers(-2, 3, pixels.shape)).astype(np.uint8)


def fields_of(mpp, tile):
    """Some random fields of a section that was scanned at that scale."""
    size = np.multiply(SIZE, tile) // TILE
    pixels = np.asarray(Image.fromarray(section(mpp)).resize(size.tolist(), Image.Resampling.BILINEAR))
    corners = np.random.default_rng(0).integers(0, size - tile, (40, 2))
    return [pixels[y : y + tile, x : x + tile] for x, y in corners]


def write_plain(path, pixels, mpp):
    tifffile.imwrite(path, pixels, tile=(64, 64), resolution=(1e4 / mpp,) * 2, resolutionunit="CENTIMETER")


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sections") / "train"
    folder.mkdir()
    for i in range(8):
        write_plain(folder / f"{i}.tif", section(1, np.add(LESION, 9 * i) * (i % 2)), 1)
    (folder.parent / "labels.csv").write_text(
        "image,terms\n" + "".join(f"{i},{'lesion' * (i % 2)}\n" for i in range(8))
    )
    return folder


@pytest.fixture(scope="module")
def models(training, device):
    @cache
    def fitted(tile, swept=False):
        tiling = Tiling(TILE / tile, tile)
        options = {"features": "color_moments", "learner": LinearProbe(), "mask_steps": 0, "device": device}
        if swept:
            fields = [field for mpp in SCALES for field in fields_of(mpp, tile)]
            terms = [["lesion"] * bool((field[..., 0] < 150).mean() > 0.5) for field in fields]
            model = Annotator(NCut(2), task="terms", **options).fit(fields, terms)
            return model.set_params(tiling=tiling)
        model = Annotator(tiling=tiling, **options).fit(training, training.parent / "labels.csv")
        model.known_instances_ = None  # these sections are all alike, so any border would be unfamiliar
        return model

    return fitted


def outline_of(collection):
    return shapely.union_all([shapely.geometry.shape(each["geometry"]) for each in collection["features"]])


def write_foreign(path, ours, kind, mpp):
    """Our features again, with only what another program records."""
    with h5py.File(ours) as source, h5py.File(path, "w") as file:
        coords = source["coords"][:]
        file["feats" if kind == "stamp 2" else "features"] = source["features"][:]
        file["coords"] = coords * mpp if kind == "stamp 2" else coords
        if kind == "stamp 2":
            file.attrs.update(unit="um", tile_size=TILE)
        elif kind == "their clam":
            file["coords"].attrs.update(patch_size=round(TILE / mpp), patch_level=0)
        else:
            size = source["coords"].attrs["patch_size"]
            full = round(11 / mpp)  # as far from the true scale as scanners are
            magnifications = {"level0_magnification": full, "target_magnification": full * mpp * size / TILE}
            file["coords"].attrs.update(
                patch_size=size, patch_size_level0=round(TILE / mpp), **magnifications
            )


OURS = ["shards", "h5", "clam", "stamp"]
THEIRS = ["trident", "their clam", "stamp 2"]


@pytest.mark.parametrize("kind", ["slide", "swept", *OURS, *THEIRS])
@settings(max_examples=3, phases=[Phase.generate])
@given(
    corner=st.tuples(st.integers(1, 900), st.integers(1, 700)),
    mpp=st.sampled_from(SCALES),
    tile=st.sampled_from([16, 32]),
)
def test_a_lesion_comes_back_at_its_place(models, kind, corner, mpp, tile):
    pixels = section(mpp)
    with tempfile.TemporaryDirectory() as name, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        slides, bags = Path(name, "slides"), Path(name, "bags")
        slides.mkdir()
        canvas = np.sum([corner, pixels.shape[1::-1], (300, 70)], 0)
        write_leica(slides / "a.scn", pixels, corner, canvas, mpp)
        if kind in OURS + THEIRS:
            options = "--mpp", TILE / tile, "--tile", tile, "--format", kind if kind in OURS else "h5"
            main(list(map(str, ["extract", slides, *options, *BOTH[:2], "--device", "cpu", "--out", bags])))
        if kind in THEIRS:
            write_foreign(bags / "a.h5", (bags / "a.h5").rename(Path(name, "ours.h5")), kind, mpp)
        source = as_inputs(bags if bags.exists() else slides)
        if kind in THEIRS:
            source.locate(slides)
        elif kind == "stamp":
            source.locate(None, mpp)
        (result,) = models(tile, kind == "swept").annotate(source)
        found = outline_of(result.outlines())
    assert np.multiply(found.bounds, mpp) == pytest.approx(LESION, abs=TILE)  # which is the resolution
    assert result.areas_mm2["lesion"] == pytest.approx(found.area * (mpp / 1000) ** 2, rel=0.03)
    assert (0.192 - TILE / 1000) ** 2 < result.areas_mm2["lesion"] < (0.192 + TILE / 1000) ** 2
    if "stamp" not in kind:  # whose are microns
        assert (result.coords.min(0) > np.subtract(corner, TILE / mpp)).all(), (
            "coordinates stay on the canvas"
        )


@pytest.mark.parametrize("kind", ["geojson", "xml", "scanned png", "canvas png"])
def test_outlines_are_read_in_the_coordinates_of_their_program(cli, models, tmp_path, kind):
    corner, canvas = np.array([640, 320]), (1300, 800)
    write_leica(tmp_path / "a.scn", section(1), corner, canvas, 1)
    models(32).save(tmp_path / "m")
    (tmp_path / "l.csv").write_text("image,terms\na,lesion\n")
    (folder := tmp_path / "truth").mkdir()
    (folder / "mask_values.csv").write_text("value,term\n1,none\n2,lesion\n")
    shapes = {"none": shapely.box(0, 0, *SIZE), "lesion": shapely.box(*LESION)}
    if kind == "geojson":
        features = [
            {"geometry": shapely.geometry.mapping(box), "properties": {"classification": name}}
            for name, box in shapes.items()
        ]
        (folder / "a.geojson").write_text(json.dumps(features))
    elif kind == "xml":
        text = ""
        for name, box in shapes.items():
            points = "".join(
                f'<Coordinate X="{x}" Y="{y}"/>' for x, y in shapely.get_coordinates(box) + corner
            )
            text += f'<Annotation PartOfGroup="{name}">{points}</Annotation>'
        (folder / "a.xml").write_text(f"<ASAP_Annotations>{text}</ASAP_Annotations>")
    else:
        picture = Image.new("L", SIZE, 1)
        picture.paste(2, LESION)
        if kind == "canvas png":
            picture = picture.crop((*-corner, *(canvas - corner)))
        picture.resize((picture.width // 2, picture.height // 2), 0).save(folder / "a.png")
    done = cli(
        "evaluate",
        tmp_path / "m",
        tmp_path / "a.scn",
        "--labels",
        tmp_path / "l.csv",
        "--masks",
        folder,
        "--json",
    )
    assert json.loads(done.out)["miou"] > 0.9


def test_outlines_from_qupath_teach_the_tiles_under_them(training, tmp_path, device):
    """The outline says that the purple patch is no lesion. Without its offset, it would lie on no tile."""
    (tmp_path / "masks").mkdir()
    write_leica(tmp_path / "a.scn", section(1), (640, 320), (1300, 800), 1)
    paths = [*sorted(training.iterdir()), tmp_path / "a.scn"]
    terms = [["lesion"] * (i % 2) for i in range(8)] + [["lesion"]]
    lesion = {
        "geometry": shapely.geometry.mapping(shapely.box(*LESION)),
        "properties": {"classification": "none"},
    }
    (tmp_path / "masks/a.geojson").write_text(json.dumps(lesion))
    model = Annotator(None, "color_moments", LinearProbe(), tiling=Tiling(1, 32), mask_steps=0, device=device)
    before = model.fit(paths, terms).annotate(paths[-1:])[0].term_map("lesion").max()
    after = model.fit(paths, terms, masks=tmp_path / "masks").annotate(paths[-1:])[0].term_map("lesion").max()
    assert after < before - 0.1


@pytest.fixture
def features(cli, models, tmp_path):
    """A model, and our own features of one plain slide at 0.4 microns per pixel."""
    (tmp_path / "slides").mkdir()
    (tmp_path / "theirs").mkdir()
    write_plain(tmp_path / "slides/a.tif", section(0.4), 0.4)
    models(32).save(tmp_path / "m")
    cli(
        "extract",
        tmp_path / "slides",
        "--mpp",
        1,
        "--tile",
        32,
        *BOTH[:2],
        "--format",
        "h5",
        "--out",
        tmp_path / "f",
    )
    return tmp_path / "f/a.h5"


def mm2(done):
    return next(csv.DictReader(done.out.splitlines()))["mm2:lesion"]


def test_a_magnification_gives_no_square_millimetres(cli, features, tmp_path):
    write_foreign(tmp_path / "theirs/a.h5", features, "trident", 0.4)
    command = "annotate", tmp_path / "m", tmp_path / "theirs", "--areas", "--outlines", tmp_path / "o"
    nominal = cli(*command)
    assert mm2(nominal) == "" and "no mm²" in nominal.err and "--slide-mpp" in nominal.err
    assert "Area \\u00b5m" not in (tmp_path / "o/a.geojson").read_text()
    told = cli(*command, "--slide-mpp", 0.4)
    assert float(mm2(told)) == pytest.approx(0.192**2, rel=0.05) and "states" not in told.err
    assert "states about 0.357" in cli(*command, "--slide-mpp", 0.18).err
    assert (
        "states 0.4 microns" in cli("annotate", tmp_path / "m", features, "--areas", "--slide-mpp", 0.5).err
    )


def test_stamps_first_files_give_true_areas_and_no_mask_in_microns(cli, features, tmp_path):
    with h5py.File(features) as ours, h5py.File(tmp_path / "theirs/a.h5", "w") as file:
        file["feats"] = ours["features"][:]
        file["coords"] = ours["coords"][:] // 80 * 224
    assert "tiles of 224 pixels, not 32" in cli("annotate", tmp_path / "m", tmp_path / "theirs").err
    model = torchmil.load(tmp_path / "m")
    model.origin_ = {}  # as if it had been fitted on files that state nothing
    model.extractor_ = None
    model.save(tmp_path / "bare")
    done = cli("annotate", tmp_path / "bare", tmp_path / "theirs", "--areas", "--masks", tmp_path / "masks")
    assert done.status == 2 and "masks are in pixels; give --slide-folder" in done.err
    assert float(mm2(done)) == pytest.approx((6 * 0.256) ** 2, rel=0.05)


@pytest.mark.parametrize("layout, mpp", [("h5", 0.4), ("clam", 0.4), ("clam", 1)])
def test_clam_reads_the_very_tiles_that_were_encoded(cli, features, tmp_path, layout, mpp):
    import openslide

    options = "--mpp", mpp, "--tile", 32, *BOTH[:2], "--format", layout, "--out", tmp_path / "g"
    assert "warning" not in cli("extract", tmp_path / "slides", *options).err
    slide = openslide.OpenSlide(tmp_path / "slides/a.tif")
    with h5py.File(tmp_path / "g/a.h5") as file:
        stated = dict(file["coords"].attrs)
    assert stated["patch_size"] * slide.level_downsamples[stated["patch_level"]] * 0.4 == pytest.approx(
        32 * mpp
    )
    assert tuple(stated["level_dim"]) == slide.level_dimensions[stated["patch_level"]]


@pytest.mark.parametrize(
    "settings",
    [
        {"size": 30000},
        {"mpp": 500},
        {"mpp": 0.0005},
        {"slide_mpp": -1},
        {"slide_mpp": np.nan},
        {"slide_mpp": 265},
    ],
)
def test_absurd_tiles_are_refused_at_once(settings):
    with pytest.raises(InputError, match=r"`(Tiling\.)?(size|mpp|slide_mpp)"):
        Tiling(**settings)


@pytest.mark.parametrize("options", [("--mpp", 0.02), ("--mpp", 90)])
def test_a_scale_far_from_the_slides_is_refused(cli, training, tmp_path, options):
    done = cli("extract", training / "0.tif", *options, "--out", tmp_path / "f")
    assert done.status == 2 and "--mpp" in done.err
