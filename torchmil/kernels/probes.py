"""Small calls of every operation, on which a compiled version must agree with its reference.

On a GPU they use the very binaries that real jobs do, which ``scripts/compile_kernels.py`` checks.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchmil.core.bags import Bags
from torchmil.core.devices import Draws, constant, full_precision
from torchmil.kernels.color import ColorGrid
from torchmil.kernels.regions import Partition
from torchmil.kernels.superpixels import Grid

Arguments = tuple[Any, ...]

# The share of entries that may differ, where rounding decides which side of an edge a value falls on.
_TIES = {"color_cells": 0.002, "edge_types": 0.002, "slic": 0.02}


def calls(
    name: str, device: torch.device, height: int = 19, width: int = 35, count: int = 5
) -> list[Arguments]:
    """Arguments for an operation: two images of that size with ``count`` regions, or ``count`` bags."""
    draws = Draws(0, device)

    def whole(limit: int, *shape: int) -> Tensor:
        return (draws.uniform(*shape) * limit).long()

    def planes(channels: int, stride: int = 1) -> Tensor:
        return 20 * draws.normal(2, channels, -(-height // stride), -(-width // stride))

    def regions() -> Partition:
        return Partition(whole(count, 2, height, width).sort().values, count)

    def bags(number: int, columns: int, largest: int) -> Bags:
        sizes = np.random.default_rng(number).integers(1, largest + 1, number)
        return Bags.from_packed(draws.normal(int(sizes.sum()), columns) / columns**0.5, sizes)

    def graphs() -> list[tuple[Tensor, Tensor]]:
        """Neighbours as pixels and as superpixels have them, each with a 0 or 1 for every node."""
        grid = Grid(height, width, 1)
        lists = grid.window(1, device)[0][:, 1::2], grid.window(2, device)[0]
        return [(each.expand(2, -1, -1), whole(2, 2, height * width)) for each in lists]

    def strays(neighbours: Tensor, kept: Tensor) -> Arguments:
        piece = torch.arange(height * width, device=device).expand(2, -1) // 3 * 3
        region = torch.where(kept > 0, whole(count, *piece.shape), -1).gather(1, piece)
        return region, piece, neighbours, whole(9, *neighbours.shape).float(), count

    def sparse(size: int) -> Tensor:
        """One matrix that is diagonal but for a corner, so that few rotations settle it."""
        matrix = torch.eye(size, device=device)[None]
        matrix[0, 0, -1] = 0.5
        return matrix

    def ritz(noise: Tensor) -> Arguments:
        size = noise.shape[1]
        basis = torch.eye(size, device=device).expand_as(noise)
        return basis, basis * torch.linspace(-0.7, 0.7, size, device=device) + noise + noise.mT

    def spectrum() -> list[Arguments]:
        weights = draws.uniform(2, width, width)
        weights = weights + weights.mT
        return [(weights, 0.9 * weights.sum(-1).rsqrt(), draws.normal(min(side, width), width), 1)]

    images, side = whole(256, 2, 3, height, width).to(torch.uint8), min(count, 30)
    grid = Grid.plan(height, width, count)
    makers: dict[str, Callable[[], list[Arguments]]] = {
        "rgb_to_luv": lambda: [(images,), (images.repeat(1, 1, 2, 2), True)],
        "color_cells": lambda: [
            (images, ColorGrid((8, 4, 2), hsv=True)),
            (images / 255, ColorGrid((8, 4, 2), hsv=True)),
            (images, ColorGrid((4, 4, 4))),
            (planes(3), ColorGrid((4, 4, 4), (0, -30, -30), (100, 50, 50))),
        ],
        "region_moments": lambda: [
            (planes(3), regions(), 1, 3),
            (planes(5, 4), regions(), 4, 2, True),
            (planes(2, 8), regions(), 8),
        ],
        "region_bands": lambda: [(regions(),), (Partition(regions().ids, count, 1 + whole(height, 2, 2)),)],
        "region_shapes": lambda: [(regions(),), (regions(), True)],
        "region_histogram": lambda: [(images[:, 0, ::s, ::s] % 59, regions(), 59, s) for s in (1, 4)],
        "region_matches": lambda: [(images[:, 0] % 3, regions(), 3, 3)],
        "haar": lambda: [(planes(3), (0, 2))],
        "block_energy": lambda: [(planes(4),)],
        "edge_types": lambda: [(planes(4), 20.0)],
        "binary_patterns": lambda: [(planes(2), 2.0)],
        "dense_sift": lambda: [(planes(2), 200.0)],
        "filter_pyramid": lambda: [(100 * draws.uniform(2, 3, 8 * -(-height // 4), 8 * -(-width // 4)),)],
        "resample": lambda: [
            (images, 7, 5),
            *((planes(2), *size) for size in ((7, 5), (3 * height, 2 * width + 1), (2, 2 * width))),
        ],
        "dilated": lambda: [(planes(2), side) for side in (3, 9, 2 * width + 1)],
        "walk": lambda: [
            (
                planes(2).abs() * constant((0, 1), images, torch.float32)[:, None, None],
                draws.uniform(2, 25, height, width) / 12,
                3,
                0.1,
            )
        ],
        "slic": lambda: [(10 * draws.normal(2, 3, *grid.size), grid, 25.0)],
        "touching": lambda: [(whole(grid.nodes, 2, *grid.size).sort().values, grid)],
        "affinity": lambda: [(draws.normal(2, count, 3), draws.normal(2, count, 2), draws.uniform(2, count))],
        "inverse_iteration": spectrum,
        "pivots": lambda: [(draws.normal(2, min(side, 12), 2 * width + 12),)],
        "components": lambda: [(kept, neighbours) for neighbours, kept in graphs()],
        "join_strays": lambda: [strays(*graph) for graph in graphs()],
        "nearest_rotation": lambda: [(draws.normal(2, side, side),), (sparse(33),)],
        "rayleigh_ritz": lambda: [ritz(draws.normal(2, side, side) / (8 * side)), ritz(sparse(33) / 8)],
        "bag_distances": lambda: [
            (bags(2, 9, 20), bags(count, 9, 3), True),
            (bags(2, width, 16), bags(count, width, 3), True),
            (*[bags(3, height, 4)] * 2, False),
        ],
        "listed_distances": lambda: [(bags(3, height, 4), bags(count, height, 3), whole(count, 3, 4))],
        "nearest_instances": lambda: [(bags(3, 9, 20), draws.normal(count, 9))],
    }
    return makers[name]()


@full_precision
def check(
    name: str, reference: Callable[..., Any], version: Callable[..., Any], device: torch.device, **shape: int
) -> None:
    """Raise if ``version`` differs from ``reference`` by more than rounding. ``shape`` goes to `calls`."""
    for arguments in calls(name, device, **shape):
        results: Any = version(*arguments), reference(*arguments)
        if name == "rayleigh_ritz":  # the signs of eigenvectors are arbitrary
            results = tuple(torch.cat([values[:, None], rotation.abs()], 1) for values, rotation in results)
        if name == "dense_sift":  # a root magnifies the rounding of a value near zero
            results = tuple(result.square() for result in results)
        found, expected = results
        if (found.shape, found.dtype) != (expected.shape, expected.dtype):
            raise RuntimeError(f"it gives {found.dtype} {tuple(found.shape)}, unlike its reference")
        error = (found.double() - expected.double()).abs()
        allowed = 2e-4 * (expected.abs() + expected.abs().mean()) + 1e-5 if found.is_floating_point() else 0
        wrong = float((~(error <= allowed)).double().mean())
        if wrong > _TIES.get(name, 0):
            raise RuntimeError(f"it differs from its reference in {wrong:.1%} of a probe's values")
