"""Options and fixtures for the tests and the doctests."""

import gc
import os
import pkgutil
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

STEPS = "torchmil.annotator.maps.training._MOST_STEPS"
# Most tests need no good model. The others ask for `good_maps` or `real_defaults`.
SHORT_TRAINING = {
    STEPS: 16,
    "torchmil.annotator.maps.examples._MOST_TILES": 160,
    "torchmil.learners.common.calibration._STEPS": 60,
    "torchmil.learners.ensemble._GPMIL": {"inducing": 32, "alpha": 1.0, "kl_weight": 0.2, "max_steps": 20},
}

settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=25,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="run the tests on this torch device, such as cuda")


def pytest_configure(config):
    if config.getoption("--device") == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported


def pytest_collection_finish():
    """Spare the collector its searches through the libraries' millions of objects."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(scope="session")
def device(request):
    return torch.zeros(1, device=request.config.getoption("--device")).device


@pytest.fixture(scope="session")
def data():
    """The public data sets. Tests that need them skip without TORCHMIL_DATA."""
    if not os.environ.get("TORCHMIL_DATA"):
        pytest.skip("TORCHMIL_DATA is not set")
    return Path(os.environ["TORCHMIL_DATA"]).resolve()


@pytest.fixture(scope="session", autouse=True)
def _short_training():
    real = {name: pkgutil.resolve_name(name) for name in SHORT_TRAINING}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in SHORT_TRAINING.items():
            patch.setattr(name, value)
        yield real


@pytest.fixture
def real_defaults(_short_training, monkeypatch):
    """Everything trains for as long as it does for a user."""
    for name, value in _short_training.items():
        monkeypatch.setattr(name, value)


@pytest.fixture(scope="module")
def good_maps():
    """For the tests of what the head finds."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(STEPS, 60)
        yield


@pytest.fixture(autouse=True)
def _same_random_inputs():
    torch.manual_seed(0)
