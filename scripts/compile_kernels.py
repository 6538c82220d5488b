"""Build the Triton kernels for an A100 and an H100, with no GPU, and check what real jobs would build.

    python scripts/compile_kernels.py [CAPABILITY...]

It prints a line for each binary. It fails if one needs too much shared memory or spills registers, or if
a job needs a binary that no probe checks.
"""

import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import triton
from PIL import Image
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

import torchmil
from torchmil.demo import make_mosaics
from torchmil.kernels import dispatch, probes

MOST_SHARED_BYTES = 48 * 1024  # what every CUDA device has


class AbsentCard:
    """Enough of a driver for Triton to choose and compile its binaries as it does for a real launch."""

    def __init__(self, capability: int) -> None:
        self.capability = capability

    def get_current_device(self) -> int:
        return self.capability

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.capability, 32)


def launch_probes() -> None:
    """Go through the launches of every probe."""
    for name in dispatch.REFERENCES:
        if version := dispatch.compiled_version(name, "gpu"):
            for arguments in probes.calls(name, torch.device("cpu")):
                version(*arguments)


def beside_triton(name: str, backend: str, device: torch.device) -> Callable[..., Any]:
    """An operation that goes through Triton's launches, and then gives the CPU's answer."""

    def run(*arguments: Any, **options: Any) -> Any:
        if gpu := dispatch.compiled_version(name, "gpu"):
            gpu(*arguments, **options)
        cpu = dispatch.compiled_version(name, "cpu")
        return cpu(*arguments, **options) if cpu else NotImplemented

    return run


def launch_jobs() -> None:
    """Go through the launches of a default fit, and of images of many sizes with other cuts and features."""
    mosaics = make_mosaics(20)
    sizes = [(1, 1), (3, 40), (16, 16), (384, 256), *np.random.default_rng(0).integers(9, 400, (16, 2))]
    images = [np.array(Image.fromarray(x).resize(tuple(size))) for x, size in zip(mosaics.images, sizes)]
    with patch.object(dispatch, "_first_use", beside_triton), patch.object(dispatch, "_versions", {}):
        annotator = torchmil.Annotator(mask_steps=2, device="cpu").fit(mosaics.images, mosaics.terms)
        for result in annotator.annotate(images):
            result.areas  # noqa: B018
        describe = torchmil.RegionFeatures(["pool", "dwt"])
        batch = torch.from_numpy(mosaics.images[0]).permute(2, 0, 1)[None, :, :33, :48]
        for cut in (torchmil.NCut(), torchmil.NCut(24), torchmil.NCut(2, "pixels")):
            describe(batch, cut(batch))


def variants(work: Callable[[], None]) -> set[tuple[str, str]]:
    """Each program and key that ``work`` would compile. Nothing is compiled."""
    found = set()

    def note(*, key: str, fn: Any, **_: Any) -> bool:
        found.add((fn.name, key))
        return True

    with patch.object(triton.knobs.runtime, "jit_cache_hook", note):
        work()
    return found


def resources(cubin: bytes) -> dict[str, int]:
    """What a binary needs of a card: registers as REG, and the bytes that they spill as STACK."""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "kernel.cubin")
        path.write_bytes(cubin)
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", path], text=True)
    return {name: int(value) for name, value in re.findall(r"(REG|STACK):(\d+)", usage)}


def build(capability: int) -> None:
    """Compile what the probes launch, and check that each binary fits."""
    triton.runtime.driver.set_active(AbsentCard(capability))
    binaries = []
    run = JITFunction.run
    with patch.object(JITFunction, "run", lambda *given, **named: binaries.append(run(*given, **named))):
        launch_probes()
    for binary in dict.fromkeys(binaries):
        needs = resources(binary.asm["cubin"])
        shared = binary.metadata.shared
        print(f"{binary.name} sm_{capability}: {needs['REG']} registers, {shared} bytes of shared memory")
        if needs["STACK"] or shared > MOST_SHARED_BYTES:
            sys.exit(f"{binary.name} does not fit sm_{capability}, and spills {needs['STACK']} bytes")


def main() -> None:
    import_module("torchmil.annotator.estimator")  # which imports every operation
    run = JITFunction.run
    JITFunction.run = lambda *given, **named: run(
        *given, **named | {"warmup": True}
    )  # stop before the launch
    triton.runtime.driver.set_active(AbsentCard(90))
    probed, used = variants(launch_probes), variants(launch_jobs)
    print(f"The probes need {len(probed)} binaries, and the jobs {len(used)}.")
    if used - probed:
        sys.exit("No probe checks these:\n" + "\n".join(map(str, sorted(used - probed))))
    for capability in sys.argv[1:] or (80, 90):
        build(int(capability))


if __name__ == "__main__":
    main()
