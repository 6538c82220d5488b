"""Options and fixtures for the tests and the doctests."""

import os
import pkgutil
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

STEPS = "torchmil.annotator.maps.training._MOST_STEPS"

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
def _short_mask_training():
    """A test that needs better masks asks for `good_maps` or `real_defaults`. It yields the real steps."""
    real = pkgutil.resolve_name(STEPS)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(STEPS, 16)
        yield real


@pytest.fixture
def real_defaults(_short_mask_training, monkeypatch):
    """The head trains for as long as it does for a user."""
    monkeypatch.setattr(STEPS, _short_mask_training)


@pytest.fixture(scope="module")
def good_maps():
    """For the tests of what the head finds."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(STEPS, 60)
        yield


@pytest.fixture(autouse=True)
def _same_random_inputs():
    torch.manual_seed(0)
