"""A small set of the tests, on a second device that keeps a GPU's rules."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.skipif(shutil.which("c++") is None, reason="no C++ compiler on the PATH")
def test_the_main_jobs_run_on_a_second_device():
    options = ["-p", "devices.other_device", "--device", "other", "-q", "-p", "no:cacheprovider"]
    command = [sys.executable, "-m", "pytest", *options, "tests/devices/test_main_jobs.py"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout + done.stderr
