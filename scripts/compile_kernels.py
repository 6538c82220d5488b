"""Build every Triton kernel for an A100 and an H100, with no GPU, and print its shared memory."""

import sys
from importlib import import_module
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from torchmil.kernels import dispatch, probes

MOST_SHARED_BYTES = 48 * 1024  # what every CUDA device has
built = set()


def build(
    program: JITFunction, *arguments: Any, grid: Any, warmup: bool, num_warps: int = 4, **constants: Any
) -> None:
    """Stands in for a launch. As a real one does, it makes the whole number 1 a constant."""
    named = dict(zip(program.arg_names, arguments))
    constants |= {name: 1 for name, value in named.items() if type(value) is int and value == 1}
    signature = {
        name: "constexpr" if name in constants else mangle_type(named[name]) for name in program.arg_names
    }
    if (key := repr((program.fn, signature, constants))) in built:
        return
    built.add(key)
    for capability in (80, 90):
        source, target = ASTSource(program, signature, constants), GPUTarget("cuda", capability, 32)
        kernel = triton.compile(source, target=target, options={"num_warps": num_warps})
        name = f"{program.fn.__module__.rpartition('.')[2]}.{program.fn.__name__}"
        print(name, f"sm_{capability}", kernel.metadata.shared, "bytes of shared memory", flush=True)
        if not kernel.asm["cubin"] or kernel.metadata.shared > MOST_SHARED_BYTES:
            sys.exit(f"{name} does not fit sm_{capability}")


def main() -> None:
    for module in ("features.region_features", "segmentation.ncut", "functional"):
        import_module(f"torchmil.{module}")  # they import every operation
    JITFunction.run = build
    for name in dispatch.REFERENCES:
        if version := dispatch.compiled_version(name, "gpu"):
            for arguments in probes.calls(name, torch.device("cpu")):
                version(*arguments)


if __name__ == "__main__":
    main()
