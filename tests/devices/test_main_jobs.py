"""The main jobs give the CPU's results on an accelerator. Without one, `test_other_device.py` runs these."""

import numpy as np
import pytest
import torch
from samples import planted

import torchmil
from torchmil import Annotator, Bags, Ensemble, NCut
from torchmil.core.devices import is_accelerator, resolve_device
from torchmil.demo import paint_tissue, write_pyramid


@pytest.fixture(autouse=True)
def _needs_an_accelerator(device):
    if device.type == "cpu":
        pytest.skip("the device is the CPU")


def test_the_device_takes_the_gpus_path_and_keeps_its_rules(device):
    assert is_accelerator(device) and resolve_device("auto") == device
    with pytest.raises(RuntimeError, match="device"):
        torch.ones(2, device=device) + torch.ones(2)
    with pytest.raises(TypeError):
        torch.ones(2, device=device).numpy()


@pytest.mark.parametrize("task", ["terms", "survival"])
def test_the_default_learner_takes_bags_from_the_host(device, task):
    rows, y = planted(24)
    bags = Bags(rows, sources={"colour": slice(0, 2), "texture": slice(2, 4)})
    y = y if task == "terms" else np.stack([100 - 50 * y[:, 0] + np.arange(24), np.ones(24)], 1)
    found, expected = (Ensemble(device=each).fit(bags, y, task=task) for each in (device, "cpu"))
    assert found.centre_.device == device
    np.testing.assert_allclose(
        found.predict_values(rows),
        expected.predict_values(rows),
        atol=0.05 if device.type == "cuda" else 1e-3,
    )


def test_images_become_terms_and_masks_that_the_cpu_repeats(device, folder, mosaics, tmp_path):
    images = sorted((folder / "images").iterdir())[:8]
    model = Annotator(NCut(4), "dwt", torchmil.LinearProbe(), mask_steps=2, device=device)
    model.fit(images, mosaics.terms[:8]).save(tmp_path / "model")
    (found,), (expected,) = (
        each.annotate(images[:1]) for each in (model, torchmil.load(tmp_path / "model", "cpu"))
    )
    assert found.scores == pytest.approx(expected.scores, abs=0.02)
    assert (found.mask == expected.mask).mean() > 0.95


def test_a_slide_becomes_the_same_bag(cli, tmp_path):
    write_pyramid(tmp_path / "slide.tif", paint_tissue(True, np.random.default_rng(0), 128), 0.5)
    options = ("extract", tmp_path / "slide.tif", "--mpp", 0.5, "--tile", 64, "--features", "color_moments")
    cli(*options, "--out", tmp_path / "found")
    cli(*options, "--out", tmp_path / "expected", "--device", "cpu")
    found, expected = (torchmil.io.read_bags(tmp_path / name)[0].instances for name in ("found", "expected"))
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)


def test_an_exported_file_runs_on_another_device(device, tmp_path):
    rows, y = planted(24)
    learner = torchmil.LinearProbe(device=device).fit(rows, y)
    torchmil.export(learner, tmp_path / "m.pt2")
    module = torch.export.load(tmp_path / "m.pt2").module()
    for each in ("cpu", device):
        found = module.to(each)(torch.from_numpy(rows[0]).to(each))[0]
        np.testing.assert_allclose(found.cpu(), learner.predict_proba(rows[:1])[0], atol=1e-4)
