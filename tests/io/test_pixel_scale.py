"""A model reads all its images at one depth and one resolution, which its fit settles."""

import numpy as np
import pytest
import tifffile
from PIL import Image

import torchmil
from torchmil import Annotator, InputError, LinearProbe, NCut
from torchmil.demo import paint_tissue, write_pyramid

CLASSES = ["sparse", "crowded"] * 6


@pytest.fixture(scope="module")
def fields():
    rng = np.random.default_rng(0)
    return [paint_tissue(bool(i % 2), rng, 64) for i in range(12)]


def saved(folder, images, mpp=None):
    folder.mkdir()
    stated = {} if mpp is None else {"resolution": (1e4 / mpp,) * 2, "resolutionunit": "CENTIMETER"}
    for i, image in enumerate(images):
        tifffile.imwrite(folder / f"{i:02}.tif", image, photometric="rgb", **stated)
    return folder


def fitted(images, path):
    Annotator(NCut(4), "dwt+lbp", LinearProbe(), mask_steps=0).fit(images, CLASSES).save(path)
    return torchmil.load(path)


def twelve_bits(image):
    return np.rint(image * (4095 / 255)).astype(np.uint16)


def test_twelve_bits_give_the_answers_of_eight(fields, tmp_path):
    plain = fitted(fields, tmp_path / "plain")
    deep = saved(tmp_path / "deep", map(twelve_bits, fields))
    expected = plain.predict_proba(fields)
    np.testing.assert_allclose(fitted(deep, tmp_path / "model").predict_proba(deep), expected, atol=1e-5)
    with pytest.raises(InputError, match="`bits=12`"):
        plain.predict_proba(deep)
    np.testing.assert_allclose(plain.set_params(bits=12).predict_proba(deep), expected, atol=1e-5)


def test_fields_of_another_resolution_are_resampled(fields, tmp_path):
    model = fitted(saved(tmp_path / "train", fields, 0.5), tmp_path / "model")
    finer = [
        np.array(Image.fromarray(field).resize((192, 192), Image.Resampling.LANCZOS)) for field in fields
    ]
    results = model.annotate(saved(tmp_path / "finer", finer, 0.5 / 3))
    assert [each.terms for each in results] == [[name] for name in CLASSES]
    assert results[0].mask.shape == (192, 192)
    with pytest.raises(InputError, match="lacks the detail"):
        model.annotate(saved(tmp_path / "coarse", fields[:1], 4.0))


def test_a_slide_is_not_shrunk_to_one_picture(fields, annotator, tmp_path):
    write_pyramid(tmp_path / "slide.tif", np.tile(fields[0], (16, 16, 1)), 0.5)
    with pytest.raises(InputError, match=r"`Tiling\.mpp`"):
        annotator.annotate([tmp_path / "slide.tif"])
