"""``python -m torchmil.kernels.cpu`` compiles the kernels of the default job into Numba's cache."""

from importlib import import_module

import torch

from torchmil.kernels import probes

# In the opposite order to that in which a job needs them, so that this can help one that has just begun.
_OPERATIONS = {
    "cells": ["walk", "dilated", "resample", "filter_pyramid"],
    "distances": ["bag_distances"],
    "texture": ["binary_patterns", "dense_sift", "edge_types", "haar"],
    "color": ["color_cells", "rgb_to_luv"],
    "regions": ["region_bands", "region_histogram", "region_shapes", "region_moments"],
    "spectral": ["inverse_iteration", "affinity"],
    "superpixels": ["join_strays", "components", "touching", "slic"],
}

if __name__ == "__main__":
    torch.set_num_threads(1)
    for module, names in _OPERATIONS.items():
        for name in names:
            version = getattr(import_module(f"torchmil.kernels.cpu.{module}"), name)
            version(*probes.calls(name, torch.device("cpu"))[0])
