"""Stored features say what they were made from and how, and no other use of them passes in silence."""

import resource
import shutil
import signal

import h5py
import numpy as np
import pytest
from PIL import Image

import torchmil
from torchmil import Annotator, InputError, LinearProbe, NCut, Tiling
from torchmil.core.origin import differences
from torchmil.inputs.opening import as_inputs

OPTIONS = ("--mpp", 1, "--tile", 32, "--features", "color_moments")


@pytest.mark.parametrize("kind", ["shards", "h5", "stamp"])
def test_features_with_stain_normalisation_are_refused_by_a_model_without(
    cli, slide_model, cohort, tmp_path, kind
):
    cli("extract", cohort / "new/1.tif", *OPTIONS, "--stain", "--format", kind, "--out", tmp_path / "f")
    done = cli("annotate", slide_model, tmp_path / "f")
    assert done.status == 2 and "stain normalisation on, not off" in done.err
    assert "(--stain)" in done.err and "--affinity" not in done.err
    again = cli("extract", cohort / "new/1.tif", *OPTIONS, "--format", kind, "--out", tmp_path / "f")
    assert again.status == 2 and "stain normalisation on, not off" in again.err


def test_a_model_of_feature_files_knows_how_they_were_made(cli, cohort, tmp_path):
    cli("extract", cohort / "train", *OPTIONS, "--format", "h5", "--out", tmp_path / "f")
    cli("extract", cohort / "new", *OPTIONS, "--stain", "--format", "h5", "--out", tmp_path / "g")
    model = Annotator(learner=LinearProbe()).fit(tmp_path / "f", cohort / "labels.csv")
    model.save(tmp_path / "m")
    with pytest.raises(InputError, match="stain normalisation on, not off"):
        torchmil.load(tmp_path / "m").predict(tmp_path / "g")
    with pytest.raises(InputError, match="validation set: extracted with stain"):
        Annotator().fit(tmp_path / "f", cohort / "labels.csv", validation=(tmp_path / "g", [[], ["lesion"]]))
    shutil.copy(tmp_path / "g/1.h5", tmp_path / "f/1.h5")
    with pytest.raises(InputError, match=r"'1\.h5': extracted unlike the other files, with stain"):
        model.fit(tmp_path / "f", cohort / "labels.csv")
    with h5py.File(tmp_path / "g/1.h5", "r+") as file:
        del file.attrs["torchmil_origin"]  # as the last release wrote it
    with pytest.raises(InputError, match=r"other options.*`stain`"):
        model.predict([tmp_path / "g/1.h5"])


def test_tiles_are_refused_by_a_model_of_regions(cli, cohort, fields, tmp_path):
    cli("extract", cohort / "new/1.tif", *OPTIONS, "--format", "h5", "--out", tmp_path / "f")
    model = Annotator(NCut(2), "color_moments", LinearProbe(), mask_steps=0).fit(*fields)
    with pytest.raises(InputError, match="tiles as instances, not regions"):
        model.predict(tmp_path / "f")


@pytest.mark.parametrize(
    "first, second, same",
    [
        ("timm:MahmoodLab/UNI2-h", "uni_v2", True),
        ("timm:hf-hub:prov-gigapath/prov-gigapath", "gigapath-ae23d01f", True),
        ("timm:bioptimus/H-optimus-0", "hoptimus0", True),
        ("conch_v15", "conch1_5", True),
        ("timm:MahmoodLab/UNI", "uni_v2", False),
        ("virchow", "virchow2", False),
        ("dwt+timm:resnet18", "timm:resnet18", False),
    ],
)
def test_an_encoder_is_known_by_any_of_its_names(first, second, same):
    assert bool(differences({"encoder": first}, {"encoder": second})) != same


def test_no_file_of_a_removed_or_broken_slide_stays_in_silence(cli, cohort, tmp_path):
    slides = shutil.copytree(cohort / "new", tmp_path / "slides")
    shutil.copy(slides / "0.tif", slides / "2.tif")
    command = "extract", slides, *OPTIONS, "--format", "clam", "--out", tmp_path / "f"
    cli(*command)
    (slides / "0.tif").unlink()
    (slides / "1.tif").write_bytes(b"II*\0 broken")
    done = cli(*command)
    assert done.status == 2 and "also holds '0.h5'" in done.err and "now 1.h5.stale" in done.err
    assert torchmil.io.read_bags(tmp_path / "f")[0].names == ["0.h5", "2.h5"]


def test_a_full_disk_is_one_line(cli, cohort, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        done = cli("extract", cohort / "new/0.tif", *OPTIONS, "--format", "clam", "--out", tmp_path / "f")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert done.status == 2 and "0.h5: cannot write: File too large" in done.err
    assert [path.name for path in (tmp_path / "f").iterdir() if path.name != ".lock"] == []


def test_fields_can_have_their_stain_normalised(cli, cohort, fields, tmp_path):
    images, terms = fields
    (tmp_path / "images").mkdir()
    for i, image in enumerate(images):
        Image.fromarray(image).save(tmp_path / f"images/{i}.png")
    (tmp_path / "l.csv").write_text(
        "image,terms\n" + "".join(f"{i},{each[0]}\n" for i, each in enumerate(terms))
    )
    faded = [(245 * (image / 245) ** 0.6).astype(np.uint8) for image in images]
    shifts = []
    for stain in ((), ("--stain",)):
        options = "--features", "color_moments", "--learner", "linear-probe", "--mask-steps", 0, *stain
        assert (
            cli(
                "fit", tmp_path / "images", "--labels", tmp_path / "l.csv", *options, "--out", tmp_path / "m"
            ).status
            == 0
        )
        model = torchmil.load(tmp_path / "m")
        shifts.append(np.abs(model.predict_proba(images) - model.predict_proba(faded)).mean())
    assert shifts[1] < 0.2 * shifts[0]
    swept = cli(
        "annotate",
        tmp_path / "m",
        cohort / "new/1.tif",
        "--mpp",
        0.5,
        "--tile",
        64,
        "--overlap",
        0,
        "--stain",
        "--coverage",
        0.9,
    )
    assert swept.status == 2 and "hold for single fields" in swept.err


def test_a_model_of_tiles_may_keep_more_of_a_slide_than_it_did(slide_model, cohort):
    model = torchmil.load(slide_model)
    counts = []
    for tiling in (Tiling(1, 32), Tiling(1, 32, keep_ink=True)):
        counts.append(len(model.set_params(tiling=tiling).annotate([cohort / "new/0.tif"])[0].coords))
    assert counts[1] > counts[0]


def test_one_changed_byte_anywhere_makes_a_slide_stale(tmp_path):
    path = tmp_path / "slide.tif"
    content = bytearray(20_000_000)
    path.touch()
    slides = as_inputs([path]).tiled(Tiling())
    digests = set()
    for place in (0, 100_000, 12_345_678):
        content[place] = 1
        path.write_bytes(content)
        digests.add(slides.digest(0))
    assert len(digests) == 3
