"""Adds the torch device "other", which keeps a GPU's rules on a machine without one.

It becomes the process's accelerator, so `test_other_device.py` loads it in a process of its own. To run any
tests on it:

    pytest -p devices.other_device --device other tests/nn
"""

import hashlib
import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.utils import cpp_extension

SOURCE = Path(__file__).with_suffix(".cpp")


def compiled():
    version = hashlib.sha256(SOURCE.read_bytes() + torch.__version__.encode()).hexdigest()[:12]
    library = SOURCE.parents[2] / "build" / f"other_device-{version}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        unfinished = library.with_name(f"{library.name}.{os.getpid()}")
        headers = [f"-I{folder}" for folder in cpp_extension.include_paths()]
        linking = [*(f"-L{folder}" for folder in cpp_extension.library_paths()), "-lc10", "-ltorch_cpu"]
        command = ["c++", "-std=c++20", "-shared", "-fPIC", *headers, SOURCE, *linking, "-o", unfinished]
        subprocess.run(command, check=True)
        unfinished.rename(library)
    return library


torch.ops.load_library(compiled())
torch.utils.rename_privateuse1_backend("other")
torch._register_device_module(
    "other",
    SimpleNamespace(
        is_available=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        _is_in_bad_fork=lambda: False,
        manual_seed_all=lambda seed: None,
        get_amp_supported_dtype=lambda: [torch.bfloat16],
    ),
)
