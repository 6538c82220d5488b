"""Where and how tensor code runs: devices, memory, precision, random draws, ranks and progress bars."""

from torchmil.runtime.devices import (
    Device,
    can_read,
    constant,
    is_accelerator,
    local_device,
    on_device,
    resolve_device,
    upload,
)
from torchmil.runtime.draws import Draws, seeded
from torchmil.runtime.memory import MIB, chunk_budget, images_per_chunk, is_out_of_memory, shrinking, spans
from torchmil.runtime.precision import at_least_float32, full_precision

__all__ = [
    "MIB",
    "Device",
    "Draws",
    "at_least_float32",
    "can_read",
    "chunk_budget",
    "constant",
    "full_precision",
    "images_per_chunk",
    "is_accelerator",
    "is_out_of_memory",
    "local_device",
    "on_device",
    "resolve_device",
    "seeded",
    "shrinking",
    "spans",
    "upload",
]
