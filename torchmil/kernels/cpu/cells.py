"""The cells' filters, resampling, dilation and the walk, a row at a time."""

from functools import lru_cache

import numpy as np
import torch
from numpy import float32 as f32
from torch import Tensor

from torchmil.kernels.cells import CELL, CHANNELS, COLOUR_WEIGHT, FAINTEST, LEVELS, REACH
from torchmil.kernels.cpu.compiling import clear, exact, in_parallel, reordered

_EXTREMES = 6  # channels
_PER_LEVEL = 12


def filter_pyramid(luv: Tensor) -> Tensor:
    count, _, height, width = luv.shape
    cells = luv.new_empty(count, CHANNELS, height // CELL, width // CELL)
    scratch = [((height + 2, width + 2), f32), ((3, height // 2, width // 2), f32), ((12, width + 2), f32)]
    in_parallel(_pyramid, count, luv.numel(), luv.contiguous(), cells, scratch=scratch)
    cells[:, :_EXTREMES].mul_(COLOUR_WEIGHT)
    cells[:, _EXTREMES:-3].add_(FAINTEST).log_()
    cells[:, -3:].mul_(COLOUR_WEIGHT)
    return cells


@exact
def _pyramid(
    start: int,
    stop: int,
    luv: np.ndarray,
    cells: np.ndarray,
    smooth: np.ndarray,
    colours: np.ndarray,
    lines: np.ndarray,
) -> None:
    for image in range(start, stop):
        height, width = luv.shape[2:]
        for channel in range(3):
            _halve(luv[image, channel], 0, height, width, colours[channel])
        _extremes(colours, cells[image], lines)
        for level in range(LEVELS):
            side = CELL >> level
            out = cells[image, _EXTREMES + _PER_LEVEL * level :]
            for channel in range(3 if level else 1):
                plane = colours[channel] if level else luv[image, 0]
                _blur(plane, height, width, smooth, lines[0])
                if channel:
                    _pool_detail(plane, smooth, side, out[5 + channel], lines[0])
                else:
                    _pool_ridges(smooth, side, out, lines)
                if level == 0:
                    _pool_grain(plane, out[6], out[7], lines)
                elif side > 1:
                    _halve(smooth, 1, height, width, plane)
                else:
                    _copy(plane, out[8 + channel])
            height, width = height // 2, width // 2


@exact
def _extremes(colours: np.ndarray, out: np.ndarray, lines: np.ndarray) -> None:
    high, low = lines[0], lines[1]
    for channel in range(3):
        plane = colours[channel]
        for y in range(out.shape[1]):
            a, b, c, d = plane[4 * y], plane[4 * y + 1], plane[4 * y + 2], plane[4 * y + 3]
            for x in range(len(a)):
                high[x] = max(a[x], b[x], c[x], d[x])
                low[x] = min(a[x], b[x], c[x], d[x])
            highest, lowest = out[channel, y], out[3 + channel, y]
            for x in range(len(highest)):
                highest[x] = max(high[4 * x], high[4 * x + 1], high[4 * x + 2], high[4 * x + 3])
                lowest[x] = min(low[4 * x], low[4 * x + 1], low[4 * x + 2], low[4 * x + 3])


@exact
def _pool_grain(grey: np.ndarray, across: np.ndarray, down: np.ndarray, lines: np.ndarray) -> None:
    steps, rises = lines[0], lines[1]
    for row in range(len(across)):
        clear(lines[:2])
        for y in range(CELL * row, CELL * row + CELL, 2):
            top, bottom = grey[y], grey[y + 1]
            for x in range(len(top) // 2):
                a, b, c, d = top[2 * x], top[2 * x + 1], bottom[2 * x], bottom[2 * x + 1]
                steps[x] += (abs(b - a) + abs(d - c)) * f32(0.5)
                rises[x] += (abs(c - a) + abs(d - b)) * f32(0.5)
        _mean_across(steps, CELL // 2, across[row])
        _mean_across(rises, CELL // 2, down[row])


@exact
def _blur(plane: np.ndarray, height: int, width: int, smooth: np.ndarray, line: np.ndarray) -> None:
    """The top left of a plane, blurred, into ``smooth`` with a border of its repeated edges."""
    for row in range(height + 2):
        y = min(max(row - 1, 0), height - 1)
        up, middle, down, out = plane[max(y - 1, 0)], plane[y], plane[min(y + 1, height - 1)], smooth[row]
        for x in range(width):
            line[x + 1] = up[x] + down[x] + f32(2) * middle[x]
        line[0], line[width + 1] = line[1], line[width]
        for x in range(width):
            out[x + 1] = (line[x] + line[x + 2] + f32(2) * line[x + 1]) * f32(1 / 16)
        out[0], out[width + 1] = out[1], out[width]


@exact
def _pool_ridges(smooth: np.ndarray, side: int, out: np.ndarray, lines: np.ndarray) -> None:
    """Each cell's six mean responses and four strongest ridges, into the channels from 0 and from 8 on."""
    width = side * out.shape[2]
    larger, smaller = lines[10], lines[11]
    for row in range(out.shape[1]):
        clear(lines)
        for y in range(side * row, side * row + side):
            up, middle, down = smooth[y], smooth[y + 1], smooth[y + 2]
            slope, rise = lines[0], lines[1]
            for x in range(width):
                slope[x] += abs(middle[x + 2] - middle[x])
                rise[x] += abs(down[x + 1] - up[x + 1])
            for x in range(width):
                across, along = middle[x] + middle[x + 2], up[x + 1] + down[x + 1]
                twist = (down[x + 2] - down[x]) - (up[x + 2] - up[x])
                mean = (across + along) * f32(0.5) - f32(2) * middle[x + 1]
                gap = np.sqrt((across - along) * (across - along) + twist * twist * f32(0.25)) * f32(0.5)
                larger[x], smaller[x] = mean + gap, mean - gap
            for kind in range(4):
                values, sign = smaller if kind in (1, 2) else larger, f32(1 - 2 * (kind & 1))
                total, peak = lines[2 + kind], lines[6 + kind]
                for x in range(width):
                    ridge = max(sign * values[x], f32(0))
                    total[x] += ridge
                    peak[x] = max(peak[x], ridge)
        for kind in range(6):
            _mean_across(lines[kind], side, out[kind, row])
        for kind in range(4 if side > 1 else 0):
            peak, cells = lines[6 + kind], out[8 + kind, row]
            for x in range(len(cells)):
                strongest = f32(0)
                for step in range(side):
                    strongest = max(strongest, peak[np.uint64(side * x + step)])
                cells[x] = strongest


@exact
def _mean_across(sums: np.ndarray, side: int, cells: np.ndarray) -> None:
    """From the sums down the columns of a row of cells, to the cells' means."""
    for x in range(len(cells)):
        total = f32(0)
        for step in range(side):
            total += sums[np.uint64(side * x + step)]
        cells[x] = total * (f32(1) / f32(side * side))


@exact
def _pool_detail(plane: np.ndarray, smooth: np.ndarray, side: int, out: np.ndarray, sums: np.ndarray) -> None:
    """Each cell's mean distance between a plane and its blur."""
    width = side * out.shape[1]
    for row in range(len(out)):
        for x in range(width):
            sums[x] = 0
        for y in range(side * row, side * row + side):
            sharp, blurred = plane[y], smooth[y + 1]
            for x in range(width):
                sums[x] += abs(sharp[x] - blurred[x + 1])
        _mean_across(sums, side, out[row])


@exact
def _copy(plane: np.ndarray, out: np.ndarray) -> None:
    for y in range(out.shape[0]):
        for x in range(out.shape[1]):
            out[y, x] = plane[y, x]


@exact
def _halve(source: np.ndarray, border: int, height: int, width: int, plane: np.ndarray) -> None:
    """The means of 2 x 2 blocks. The ``source`` has a ``border`` of that many places."""
    for y in range(height // 2):
        top, bottom, out = source[2 * y + border, border:], source[2 * y + border + 1, border:], plane[y]
        for x in range(width // 2):
            out[x] = (top[2 * x] + top[2 * x + 1] + bottom[2 * x] + bottom[2 * x + 1]) * f32(0.25)


def resample(planes: Tensor, height: int, width: int) -> Tensor:
    count, channels, rows, columns = planes.shape
    out = planes.new_empty(count, channels, height, width, dtype=torch.float32)
    down, across = _taps(rows, height), _taps(columns, width)
    # The pass across does not vectorise, so it comes where there are fewer rows.
    between = (height, columns) if height < rows else (rows, width)
    arguments = planes.contiguous().flatten(0, 1), *down, *across, out.flatten(0, 1)
    in_parallel(
        _resample, count * channels, (planes.numel() + out.numel()) // 4, *arguments, scratch=[(between, f32)]
    )
    return out


@lru_cache(256)
def _taps(old: int, new: int) -> tuple[np.ndarray, np.ndarray]:
    """``(taps, new)``: the old places that each new one averages, and their weights under a tent."""
    radius = max(1, old / new)
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    places = np.floor(centres - radius) + np.arange(1, 1 + np.ceil(2 * radius))[:, None]
    weights = (1 - np.abs(places - centres) / radius).clip(0) * (places >= 0) * (places < old)
    return places.clip(0, old - 1).astype(np.uint32), (weights / weights.sum(0)).astype(f32)


@reordered
def _resample(
    start: int,
    stop: int,
    planes: np.ndarray,
    rows: np.ndarray,
    row_weights: np.ndarray,
    columns: np.ndarray,
    column_weights: np.ndarray,
    out: np.ndarray,
    between: np.ndarray,
) -> None:
    for task in range(start, stop):
        if out.shape[1] < planes.shape[1]:
            _mix_rows(planes[task], rows, row_weights, between)
            _mix_columns(between, columns, column_weights, out[task])
        else:
            _mix_columns(planes[task], columns, column_weights, between)
            _mix_rows(between, rows, row_weights, out[task])


@reordered
def _mix_rows(plane: np.ndarray, rows: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
    for y in range(len(out)):
        line, source, weight = out[y], plane[rows[0, y]], weights[0, y]
        for x in range(len(line)):
            line[x] = weight * source[x]
        for tap in range(1, len(rows)):
            source, weight = plane[rows[tap, y]], weights[tap, y]
            for x in range(len(line)):
                line[x] += weight * source[x]


@reordered
def _mix_columns(plane: np.ndarray, columns: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
    clear(out)
    for y in range(len(out)):
        line, source = out[y], plane[y]
        for tap in range(len(columns)):
            places, shares = columns[tap], weights[tap]
            for x in range(len(line)):
                line[x] += shares[x] * source[places[x]]


def dilated(planes: Tensor, side: int) -> Tensor:
    out = planes.new_empty(planes.shape)
    arguments = planes.contiguous().flatten(0, 1), side // 2, out.flatten(0, 1)
    scratch = [(planes.shape[3] + side, f32)]
    in_parallel(_dilate, len(planes) * planes.shape[1], planes.numel(), *arguments, scratch=scratch)
    return out


@exact
def _dilate(
    start: int, stop: int, planes: np.ndarray, reach: int, out: np.ndarray, padded: np.ndarray
) -> None:
    height, width = planes.shape[1:]
    for task in range(start, stop):
        for y in range(height):
            for x in range(len(padded)):
                padded[x] = -np.inf
            for row in range(max(y - reach, 0), min(y + reach + 1, height)):
                _raise_to(planes[task, row], padded[reach : reach + width])
            line = out[task, y]
            for x in range(width):
                line[x] = padded[x]
            for shift in range(1, 2 * reach + 1):
                _raise_to(padded[shift:], line)


@exact
def _raise_to(source: np.ndarray, line: np.ndarray) -> None:
    for x in range(len(line)):
        line[x] = max(line[x], source[x])


def walk(scores: Tensor, weights: Tensor, steps: int, restart: float) -> Tensor:
    count, columns, height, width = scores.shape
    spread = scores.new_zeros(scores.shape)
    arguments = scores.contiguous(), weights.contiguous(), steps, f32(restart), spread
    scratch = [((height + 2 * REACH, width + 2 * REACH), f32)]
    in_parallel(_walk, count * columns, steps * scores.numel(), *arguments, scratch=scratch)
    return spread


@reordered
def _walk(
    start: int,
    stop: int,
    scores: np.ndarray,
    weights: np.ndarray,
    steps: int,
    restart: np.float32,
    spread: np.ndarray,
    padded: np.ndarray,
) -> None:
    columns, height, width = scores.shape[1:]
    for task in range(start, stop):
        image = task // columns
        first, plane = scores[image, task % columns], spread[image, task % columns]
        _copy(first, plane)
        for _ in range(steps if first.any() else 0):
            for row in range(len(padded)):
                source, line = plane[min(max(row - REACH, 0), height - 1)], padded[row]
                for x in range(width):
                    line[x + REACH] = source[x]
                for x in range(REACH):
                    line[x], line[width + REACH + x] = source[0], source[width - 1]
            for y in range(height):
                source, out = first[y], plane[y]
                for x in range(width):
                    out[x] = restart * source[x]
                for down in range(5):
                    line, links = padded[y + down], weights[image]
                    a, b, c = links[5 * down, y], links[5 * down + 1, y], links[5 * down + 2, y]
                    d, e = links[5 * down + 3, y], links[5 * down + 4, y]
                    for x in range(width):
                        near = a[x] * line[x] + b[x] * line[x + 1] + c[x] * line[x + 2]
                        out[x] += near + d[x] * line[x + 3] + e[x] * line[x + 4]
