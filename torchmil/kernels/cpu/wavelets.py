"""The Haar transform and the maps of its bands, a row at a time."""

from typing import Any

import numpy as np
from numpy import float32 as f32
from torch import Tensor

from torchmil.kernels.cpu.compiling import exact
from torchmil.kernels.cpu.threads import in_parallel
from torchmil.kernels.wavelets import TIE_STEP, halved


def haar(planes: Tensor, channels: tuple[int, ...]) -> Tensor:
    bands, chosen = halved(planes, 4 * len(channels)), np.array(channels, dtype=np.int64)
    scratch = [(planes.shape[3] + 1, f32), (planes.shape[3] + 1, f32)]
    in_parallel(
        _haar, len(planes) * len(channels), bands.numel(), planes.contiguous(), chosen, bands, scratch=scratch
    )
    return bands


@exact
def _haar(start: int, stop: int, planes: Any, channels: Any, bands: Any, sums: Any, steps: Any) -> None:
    height, width = planes.shape[2:]
    for task in range(start, stop):
        image, c = task // len(channels), task % len(channels)
        for y in range(bands.shape[2]):
            top, bottom = (
                planes[image, channels[c], 2 * y],
                planes[image, channels[c], min(2 * y + 1, height - 1)],
            )
            for x in range(width):
                sums[x], steps[x] = (top[x] + bottom[x]) * f32(0.5), (top[x] - bottom[x]) * f32(0.5)
            sums[width], steps[width] = sums[width - 1], steps[width - 1]
            for band in range(2):
                row = steps if band else sums
                low, high = bands[image, 4 * c + band, y], bands[image, 4 * c + band + 2, y]
                for x in range(len(low)):
                    low[x], high[x] = row[2 * x] + row[2 * x + 1], row[2 * x] - row[2 * x + 1]


def block_energy(bands: Tensor) -> Tensor:
    energy = halved(bands, 3)
    scratch = [(bands.shape[3] + 1, f32)]
    in_parallel(_energy, 3 * len(bands), bands.numel(), bands.contiguous(), energy, scratch=scratch)
    return energy


@exact
def _energy(start: int, stop: int, bands: Any, energy: Any, squares: Any) -> None:
    height, width = bands.shape[2:]
    for task in range(start, stop):
        image, c = task // 3, task % 3
        for y in range(energy.shape[2]):
            top, bottom = bands[image, c + 1, 2 * y], bands[image, c + 1, min(2 * y + 1, height - 1)]
            for x in range(width):
                squares[x] = top[x] * top[x] + bottom[x] * bottom[x]
            squares[width], out = squares[width - 1], energy[image, c, y]
            for x in range(len(out)):
                out[x] = np.sqrt(squares[2 * x] + squares[2 * x + 1]) * f32(0.5)


def edge_types(bands: Tensor, threshold: float) -> Tensor:
    types = bands.new_empty(len(bands), 5, *bands.shape[2:])
    in_parallel(
        _edges, len(bands), types.numel(), bands.contiguous().flatten(2), f32(threshold), types.flatten(2)
    )
    return types


@exact
def _edges(start: int, stop: int, bands: Any, threshold: Any, types: Any) -> None:
    step, diagonal = f32(TIE_STEP) * threshold, f32(0.5**0.5)
    for image in range(start, stop):
        lh, hl, hh, out = bands[image, 1], bands[image, 2], bands[image, 3], types[image]
        for x in range(len(lh)):
            a, b = abs(lh[x]), abs(hl[x]) - step
            c, d = (
                abs(lh[x] + hl[x]) * diagonal - f32(2) * step,
                abs(lh[x] - hl[x]) * diagonal - f32(3) * step,
            )
            e = abs(hh[x] + hh[x]) - f32(4) * step
            best = max(a, b, c, d, e, threshold)
            out[0, x], out[1, x], out[2, x], out[3, x], out[4, x] = (
                a >= best,
                b >= best,
                c >= best,
                d >= best,
                e >= best,
            )
