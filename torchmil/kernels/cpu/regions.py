"""Statistics by region, summed over the runs of one region within each row."""

import numpy as np
import torch
from numba.core.dispatcher import Dispatcher
from numpy import float32 as f32
from numpy import uint64 as u64  # an unsigned index needs no test for wrapping, so its loop vectorises
from torch import Tensor

from torchmil.kernels.cpu.compiling import Scratch, clear, exact, in_parallel, reordered
from torchmil.kernels.regions import BANDS, Partition


def _run(
    loop: Dispatcher, regions: Partition, shape: tuple[int, ...], scratch: Scratch, *arguments: object
) -> Tensor:
    """``(B, count, *shape)`` from a loop over images."""

    def find() -> tuple[np.ndarray, np.ndarray]:
        runs = np.empty((regions.batch, regions.height * regions.width, 3), np.int32)  # few are ever touched
        firsts = np.zeros((regions.batch, regions.height + 1), np.int64)
        in_parallel(_find_runs, regions.batch, pixels, regions.ids, runs, firsts)
        return runs, firsts

    pixels = regions.ids.numel()
    out = np.zeros((regions.batch, regions.count, *shape), f32)
    in_parallel(loop, regions.batch, pixels, *regions.derive("runs", find), *arguments, out, scratch=scratch)
    return torch.from_numpy(out)


@exact
def _find_runs(start: int, stop: int, ids: np.ndarray, runs: np.ndarray, firsts: np.ndarray) -> None:
    """List each image's runs as a region, a left end and a right end. Row y has those from ``firsts[y]`` on.

    The list is so short that it stays in the cache, which the ``ids`` do not.
    """
    for image in range(start, stop):
        found, run = runs[image], 0
        for y in range(ids.shape[1]):
            row, left = ids[image, y], 0
            for x in range(len(row) - 1):
                if row[x] != row[x + 1]:
                    found[run, 0], found[run, 1], found[run, 2] = row[x], left, x + 1
                    left, run = x + 1, run + 1
            found[run, 0], found[run, 1], found[run, 2] = row[left], left, len(row)
            run += 1
            firsts[image, y + 1] = run


@exact
def _read(runs: np.ndarray, image: int, run: int) -> tuple[int, int, int]:
    return runs[image, run, 0], runs[image, run, 1], runs[image, run, 2]


def region_moments(
    cells: Tensor, regions: Partition, stride: int = 1, order: int = 1, absolute: bool = False
) -> Tensor:
    count, channels = regions.count, cells.shape[1]
    # For one row of cells: each region's pixels in each cell, its span of cells, and the regions present.
    scratch = [((count, cells.shape[3] + 1), f32), ((count, 2), np.int64), (count, np.int64)]
    scratch += [((count, 3 * channels), np.float64), ((count, 1), np.float64)]
    return _run(_moments, regions, (order, channels), scratch, cells.contiguous(), stride, absolute)


@reordered
def _moments(
    start: int,
    stop: int,
    runs: np.ndarray,
    firsts: np.ndarray,
    cells: np.ndarray,
    stride: int,
    absolute: bool,
    out: np.ndarray,
    weights: np.ndarray,
    spans: np.ndarray,
    touched: np.ndarray,
    sums: np.ndarray,
    area: np.ndarray,
) -> None:
    height = firsts.shape[1] - 1
    count, order, channels = out.shape[1:]
    for image in range(start, stop):
        clear(sums)
        clear(area)
        for top in range(0, height, stride):
            present = 0
            for y in range(top, min(top + stride, height)):
                for run in range(firsts[image, y], firsts[image, y + 1]):
                    region, left, right = _read(runs, image, run)
                    first, last = np.int64(u64(left) // u64(stride)), np.int64(u64(right - 1) // u64(stride))
                    for x in range(u64(first), u64(last + 1)):
                        weights[region, x] += f32(stride)
                    weights[region, first] -= left - first * stride
                    weights[region, last] -= (last + 1) * stride - right
                    if spans[region, 1] == 0:
                        touched[present], spans[region, 0] = region, first
                        present += 1
                    spans[region, 0], spans[region, 1] = (
                        min(spans[region, 0], first),
                        max(spans[region, 1], last + 1),
                    )
                    area[region, 0] += right - left
            row = top // stride
            for i in range(present):
                region = touched[i]
                low, high = u64(spans[region, 0]), u64(spans[region, 1])
                for c in range(channels):
                    if order == 1 and not absolute:
                        total = f32(0)
                        for x in range(low, high):
                            total += weights[region, x] * cells[image, c, row, x]
                        sums[region, 3 * c] += total
                        continue
                    # Raw moments cancel when they are centred below, so they are summed in float64.
                    one = two = three = 0.0
                    for x in range(low, high):
                        value = np.float64(
                            abs(cells[image, c, row, x]) if absolute else cells[image, c, row, x]
                        )
                        term = weights[region, x] * value
                        one, two, three = one + term, two + term * value, three + term * value * value
                    sums[region, 3 * c] += one
                    sums[region, 3 * c + 1] += two
                    sums[region, 3 * c + 2] += three
                for x in range(low, high):
                    weights[region, x] = 0
                spans[region, 1] = 0
        for region in range(count):
            share = 1 / max(area[region, 0], 1.0)
            for c in range(channels):
                mean, square = sums[region, 3 * c] * share, sums[region, 3 * c + 1] * share
                out[image, region, 0, c] = mean
                if order > 1:
                    out[image, region, 1, c] = max(square - mean * mean, 0.0)
                if order > 2:
                    cube = sums[region, 3 * c + 2] * share
                    out[image, region, 2, c] = cube - mean * (3 * square - 2 * mean * mean)


def region_shapes(regions: Partition, radii: bool = False) -> Tensor:
    return _run(_shapes, regions, (6 if radii else 3,), [((regions.count, 6), np.float64)])


@reordered
def _shapes(
    start: int, stop: int, runs: np.ndarray, firsts: np.ndarray, out: np.ndarray, sums: np.ndarray
) -> None:
    count, columns = out.shape[1:]
    for image in range(start, stop):
        clear(sums)
        for done in range(0, columns, 3):  # the radii need the centroids, so they take a second pass
            for y in range(firsts.shape[1] - 1):
                for run in range(firsts[image, y], firsts[image, y + 1]):
                    region, left, right = _read(runs, image, run)
                    length = right - left
                    one, two, three = 1.0 * length, 1.0 * length * y, 0.5 * length * (left + right - 1)
                    if done:
                        down, column = f32(y) - out[image, region, 1], out[image, region, 2]
                        first = second = third = f32(0)
                        for x in range(left, right):
                            across = f32(np.int32(x)) - column
                            squared = down * down + across * across
                            radius = np.sqrt(squared)
                            first, second, third = first + radius, second + squared, third + radius * squared
                        one, two, three = first, second, third
                    sums[region, done] += one
                    sums[region, done + 1] += two
                    sums[region, done + 2] += three
            for region in range(count):
                for c in range(done, done + 3):
                    out[image, region, c] = sums[region, c] / (max(sums[region, 0], 1.0) if c else 1.0)


def region_histogram(cells: Tensor, regions: Partition, size: int, stride: int = 1) -> Tensor:
    return _count(cells, regions, size, stride, 0)


def region_matches(cells: Tensor, regions: Partition, size: int, distance: int) -> Tensor:
    return _count(cells, regions, size, 1, distance)


def _count(cells: Tensor, regions: Partition, size: int, stride: int, distance: int) -> Tensor:
    # Neighbouring pixels take turns on four counters, so that one need not wait for the last.
    scratch = [(regions.width, np.uint8), ((regions.count, 4 * size), np.int64)]
    return _run(_tally, regions, (size,), scratch, regions.ids, cells.contiguous(), stride, distance)


@exact
def _tally(
    start: int,
    stop: int,
    runs: np.ndarray,
    firsts: np.ndarray,
    ids: np.ndarray,
    cells: np.ndarray,
    stride: int,
    distance: int,
    out: np.ndarray,
    votes: np.ndarray,
    counts: np.ndarray,
) -> None:
    """Each cell adds one to its region's histogram; or, with a ``distance``, its number of matches."""
    height, width = ids.shape[1:]
    count, size = out.shape[1:]
    for image in range(start, stop):
        clear(counts)
        for y in range(0, height, stride):
            values, owners = cells[image, y // stride], ids[image, y]
            if distance:
                below, inside = min(y + distance, height - 1), y + distance < height
                lower, lower_owners = cells[image, below], ids[image, below]
                for x in range(width):
                    votes[x] = inside & (values[x] == lower[x]) & (owners[x] == lower_owners[x])
                for x in range(width - distance):
                    ahead = u64(x + distance)
                    votes[x] += (values[x] == values[ahead]) & (owners[x] == owners[ahead])
            for run in range(firsts[image, y], firsts[image, y + 1]):
                region, left, right = _read(runs, image, run)
                for x in range(u64((left + stride - 1) // stride), u64((right + stride - 1) // stride)):
                    counts[u64(region), u64(4) * values[x] + (x & u64(3))] += votes[x] if distance else 1
        for region in range(count):
            for value in range(size):
                for turn in range(4):
                    out[image, region, value] += counts[region, 4 * value + turn]


def region_bands(regions: Partition) -> Tensor:
    return _run(_bands, regions, (BANDS,), [], np.array(regions.extents[:, 0].numpy()))


@exact
def _bands(
    start: int, stop: int, runs: np.ndarray, firsts: np.ndarray, heights: np.ndarray, out: np.ndarray
) -> None:
    for image in range(start, stop):
        for y in range(firsts.shape[1] - 1):
            for run in range(firsts[image, y], firsts[image, y + 1]):
                region, left, right = _read(runs, image, run)
                out[image, region, min(y * BANDS // heights[image], BANDS - 1)] += right - left
