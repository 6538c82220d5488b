"""The Haar transform and the maps of its bands, each in one pass."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchmil.kernels.gpu.launching import entries, for_any_size, for_each
from torchmil.kernels.wavelets import TIE_STEP, halved
from torchmil.runtime import constant


@triton.jit
def _block(plane: tl.tensor, cell: tl.tensor, height: tl.tensor, width: tl.tensor) -> Any:
    """The four values of a 2x2 block, with the plane's edge repeated."""
    y, x = cell // ((width + 1) // 2) * 2, cell % ((width + 1) // 2) * 2
    top, bottom, right = (
        plane + y * width,
        plane + tl.minimum(y + 1, height - 1) * width,
        tl.minimum(x + 1, width - 1),
    )
    return tl.load(top + x), tl.load(top + right), tl.load(bottom + x), tl.load(bottom + right)


def haar(planes: Tensor, channels: tuple[int, ...]) -> Tensor:
    bands, chosen = halved(planes, 4 * len(channels)), constant(channels, planes, torch.int32)
    for_each(
        _haar,
        bands.numel() // 4,
        planes,
        chosen,
        bands,
        len(channels),
        *planes.shape[1:],
        bands[0, 0].numel(),
    )
    return bands


@for_any_size
def _haar(
    total: tl.tensor,
    planes: tl.tensor,
    chosen: tl.tensor,
    bands: tl.tensor,
    count: tl.tensor,
    channels: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    cells: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    index, real = entries(total, BLOCK)
    number, cell = index // cells, index % cells
    plane = planes + (number // count * channels + tl.load(chosen + number % count)) * height * width
    a, b, c, d = _block(plane, cell, height, width)
    out = bands + 4 * number * cells + cell
    tl.store(out, ((a + c) + (b + d)) * 0.5, real)
    tl.store(out + cells, ((a - c) + (b - d)) * 0.5, real)
    tl.store(out + 2 * cells, ((a + c) - (b + d)) * 0.5, real)
    tl.store(out + 3 * cells, ((a - c) - (b - d)) * 0.5, real)


def block_energy(bands: Tensor) -> Tensor:
    energy = halved(bands, 3)
    for_each(_energy, energy.numel(), bands, energy, *bands.shape[2:], energy[0, 0].numel())
    return energy


@for_any_size
def _energy(
    total: tl.tensor,
    bands: tl.tensor,
    energy: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    cells: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    index, real = entries(total, BLOCK)
    number = index // cells
    a, b, c, d = _block(bands + (number + number // 3 + 1) * height * width, index % cells, height, width)
    tl.store(energy + index, tl.sqrt(a * a + b * b + c * c + d * d) * 0.5, real)


def edge_types(bands: Tensor, threshold: float) -> Tensor:
    types = bands.new_empty(len(bands), 5, *bands.shape[2:])
    for_each(
        _edges,
        types.numel() // 5,
        bands,
        types,
        bands.shape[1],
        bands[0, 0].numel(),
        float(threshold),
        TIE_STEP * threshold,
    )
    return types


@for_any_size
def _edges(
    total: tl.tensor,
    bands: tl.tensor,
    types: tl.tensor,
    channels: tl.tensor,
    cells: tl.tensor,
    threshold: tl.tensor,
    step: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    index, real = entries(total, BLOCK)
    at, out = (
        bands + index // cells * channels * cells + index % cells,
        types + index // cells * 5 * cells + index % cells,
    )
    lh, hl, hh = tl.load(at + cells), tl.load(at + 2 * cells), tl.load(at + 3 * cells)
    a, b, e = tl.abs(lh), tl.abs(hl) - step, 2 * tl.abs(hh) - 4 * step
    c, d = tl.abs(lh + hl) * 0.70710678 - 2 * step, tl.abs(lh - hl) * 0.70710678 - 3 * step
    best = tl.maximum(tl.maximum(tl.maximum(a, b), tl.maximum(c, d)), tl.maximum(e, threshold))
    tl.store(out, (a >= best).to(tl.float32), real)
    tl.store(out + cells, (b >= best).to(tl.float32), real)
    tl.store(out + 2 * cells, (c >= best).to(tl.float32), real)
    tl.store(out + 3 * cells, (d >= best).to(tl.float32), real)
    tl.store(out + 4 * cells, (e >= best).to(tl.float32), real)
