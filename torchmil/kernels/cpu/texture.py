"""The Haar transform, local binary patterns and dense SIFT."""

import numpy as np
import torch
from numpy import float32 as f32
from numpy import uint64 as u64  # an unsigned index needs no test for wrapping, so its loop vectorises
from torch import Tensor

from torchmil.kernels.cpu.compiling import clear, exact, in_parallel
from torchmil.kernels.texture import ARCTANGENT, PATTERN_OF_CODE, SIFT_CLIP, SIFT_EPSILON, TIE_STEP, halved

# The Haar transform and the maps of its bands, a row at a time.


def haar(planes: Tensor, channels: tuple[int, ...]) -> Tensor:
    bands, chosen = halved(planes, 4 * len(channels)), np.array(channels, dtype=np.int64)
    scratch = [(planes.shape[3] + 1, f32), (planes.shape[3] + 1, f32)]
    in_parallel(
        _haar, len(planes) * len(channels), bands.numel(), planes.contiguous(), chosen, bands, scratch=scratch
    )
    return bands


@exact
def _haar(
    start: int,
    stop: int,
    planes: np.ndarray,
    channels: np.ndarray,
    bands: np.ndarray,
    sums: np.ndarray,
    steps: np.ndarray,
) -> None:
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
def _energy(start: int, stop: int, bands: np.ndarray, energy: np.ndarray, squares: np.ndarray) -> None:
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
def _edges(start: int, stop: int, bands: np.ndarray, threshold: np.float32, types: np.ndarray) -> None:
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


# Local binary patterns and dense SIFT, a row at a time.

_PATTERN_OF_CODE = np.array(PATTERN_OF_CODE, dtype=np.uint8)
_EIGHTHS = (np.array(ARCTANGENT) * 4 / np.pi).astype(f32)
_TENT = np.array([0.25, 0.75, 0.75, 0.25], dtype=f32)  # a pixel's weight across its cell


@exact
def _padded(plane: np.ndarray, white: np.float32, out: np.ndarray) -> None:
    """``plane / white``, one pixel in from the top left of ``out``, with its edges repeated all around."""
    height, width = plane.shape
    for y in range(len(out)):
        source, row = plane[min(max(y - 1, 0), height - 1)], out[y]
        for x in range(width):
            row[x + 1] = source[x] / white
        row[0] = row[1]
        for x in range(width + 1, len(row)):
            row[x] = row[width]


def binary_patterns(planes: Tensor, margin: float) -> Tensor:
    patterns = planes.new_empty(planes[:, 0].shape, dtype=torch.uint8)
    scratch = [((planes.shape[2] + 2, planes.shape[3] + 2), f32)]
    in_parallel(
        _patterns,
        len(planes),
        4 * patterns.numel(),
        planes.contiguous(),
        f32(margin),
        patterns,
        scratch=scratch,
    )
    return patterns


@exact
def _patterns(
    start: int, stop: int, planes: np.ndarray, margin: np.float32, patterns: np.ndarray, light: np.ndarray
) -> None:
    height, width = planes.shape[2:]
    for image in range(start, stop):
        _padded(planes[image, 0], f32(1), light)
        for y in range(height):
            up, row, down, out = light[y], light[y + 1], light[y + 2], patterns[image, y]
            for x in range(width):
                bar = row[x + 1] + margin
                upper = (
                    (up[x] > bar) | (up[x + 1] > bar) << 1 | (up[x + 2] > bar) << 2 | (row[x + 2] > bar) << 3
                )
                lower = (
                    (down[x + 2] > bar)
                    | (down[x + 1] > bar) << 1
                    | (down[x] > bar) << 2
                    | (row[x] > bar) << 3
                )
                out[x] = upper | lower << 4
            for x in range(width):
                out[x] = _PATTERN_OF_CODE[out[x]]


def dense_sift(planes: Tensor, white: float) -> Tensor:
    descriptors = planes.new_empty(len(planes), 128, (planes.shape[2] + 3) // 4, (planes.shape[3] + 3) // 4)
    rows, columns = descriptors.shape[2:]
    cells = 8 * (rows + 3), columns + 3  # by row, then orientation; with an empty border
    scratch = [((4 * rows + 2, 4 * columns + 2), f32), ((4, 4 * columns), f32), (cells, f32)]
    in_parallel(
        _sift, len(planes), descriptors.numel(), planes.contiguous(), f32(white), descriptors, scratch=scratch
    )
    return descriptors


@exact
def _direction(dy: np.float32, dx: np.float32) -> np.float32:
    """atan2 in eighths of a turn, 0..8."""
    t = min(abs(dx), abs(dy)) / max(abs(dx), abs(dy), f32(1e-30))
    angle = f32(0)
    for i in range(9):
        angle = angle * (t * t) + _EIGHTHS[i]
    angle = f32(2) - angle * t if abs(dy) > abs(dx) else angle * t
    angle = f32(4) - angle if dx < 0 else angle
    return f32(8) - angle if dy < 0 else angle


@exact
def _sift(
    start: int,
    stop: int,
    planes: np.ndarray,
    white: np.float32,
    descriptors: np.ndarray,
    grey: np.ndarray,
    lines: np.ndarray,
    cells: np.ndarray,
) -> None:
    rows, columns = descriptors.shape[2:]
    magnitude, angle, length, total = lines[0], lines[1], lines[2], lines[3]
    for image in range(start, stop):
        _padded(planes[image, 0], white, grey)
        clear(cells)
        for y in range(4 * rows):
            up, row, down = grey[y], grey[y + 1], grey[y + 2]
            for x in range(4 * columns):
                dx, dy = (row[x + 2] - row[x]) * f32(0.5), (down[x + 1] - up[x + 1]) * f32(0.5)
                squared = dx * dx + dy * dy
                magnitude[x] = np.sqrt(squared + f32(SIFT_EPSILON)) if squared > 0 else f32(0)
                angle[x] = _direction(dy, dx + f32(SIFT_EPSILON))
            base, weight = 8 * ((y + 6) >> 2), _TENT[(y + 2) & 3]
            for x in range(4 * columns):
                lower, vote = np.int32(angle[x]), magnitude[x] * weight * _TENT[(x + 2) & 3]
                share = (angle[x] - f32(lower)) * vote
                cells[u64(base + (lower & 7)), (x + 6) >> 2] += vote - share
                cells[u64(base + ((lower + 1) & 7)), (x + 6) >> 2] += share
        for y in range(rows):
            for x in range(columns):
                length[x] = total[x] = 0
            for c in range(128):
                source, shift = u64(8 * (y + (c >> 2 & 3)) + (c >> 4)), c & 3
                for x in range(columns):
                    length[x] += cells[source, x + shift] * cells[source, x + shift]
            for x in range(columns):
                length[x] = f32(1) / max(np.sqrt(length[x]), f32(1e-12))
            for c in range(128):
                source, shift = u64(8 * (y + (c >> 2 & 3)) + (c >> 4)), c & 3
                for x in range(columns):
                    clipped = min(cells[source, x + shift] * length[x], f32(SIFT_CLIP))
                    descriptors[image, c, y, x] = clipped
                    total[x] += clipped
            for x in range(columns):
                total[x] = f32(1) / max(total[x], f32(1e-12))
            for c in range(128):
                for x in range(columns):
                    descriptors[image, c, y, x] = np.sqrt(
                        descriptors[image, c, y, x] * total[x] + f32(SIFT_EPSILON)
                    )
