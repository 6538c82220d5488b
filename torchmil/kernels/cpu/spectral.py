"""The superpixels' graph, and a Cholesky factor with its solves, an image at a time."""

import numpy as np
import torch.nn.functional as F
from numpy import float32 as f32
from numpy import uint64 as u64  # an unsigned index needs no test for wrapping, so its loop vectorises
from torch import Tensor

from torchmil.kernels.cpu.compiling import PRODUCT_LANES as LANES
from torchmil.kernels.cpu.compiling import PRODUCT_ROWS as ROWS
from torchmil.kernels.cpu.compiling import clear, decay, in_parallel, reordered, subtract_product
from torchmil.kernels.spectral import FAINTEST, FLOOR, SHIFT, most_typical

_MOST_NODES = 1024  # larger matrices leave the cache, and LAPACK's blocking wins


def affinity(colour: Tensor, place: Tensor, area: Tensor) -> Tensor:
    weights = area.new_empty(*area.shape, area.shape[1])
    nodes = np.concatenate([part.detach().numpy() for part in (colour.mT, place.mT, area[:, None])], 1)
    in_parallel(_affinity, area.numel(), weights.numel(), np.ascontiguousarray(nodes), weights)
    return weights


@reordered
def _affinity(start: int, stop: int, nodes: np.ndarray, weights: np.ndarray) -> None:
    count = nodes.shape[2]
    for task in range(start, stop):
        n, i, out = nodes[task // count], task % count, weights[task // count, task % count]
        light, u, v, y, x, area = n[0, i], n[1, i], n[2, i], n[3, i], n[4, i], n[5, i]
        for j in range(count):
            dl, du, dv = n[0, j] - light, n[1, j] - u, n[2, j] - v
            out[j] = decay(min(np.sqrt(dl * dl + du * du + dv * dv), f32(FAINTEST))) + f32(FLOOR)
        for j in range(count):
            dy, dx = n[3, j] - y, n[4, j] - x
            out[j] *= decay(min(dy * dy + dx * dx, f32(FAINTEST))) * area * n[5, j]


def pivots(points: Tensor) -> Tensor:
    rest = F.normalize(points.double(), dim=1).contiguous()
    chosen = most_typical(rest)[:, None].repeat(1, points.shape[1])
    scratch = [((points.shape[1],), np.float64), ((2, points.shape[2]), np.float64)]
    in_parallel(_pivot, len(rest), rest.numel() * points.shape[1], rest, chosen, scratch=scratch)
    return chosen


@reordered
def _pivot(
    start: int, stop: int, points: np.ndarray, chosen: np.ndarray, direction: np.ndarray, sums: np.ndarray
) -> None:
    size, nodes = points.shape[1:]
    for image in range(start, stop):
        rest, overlap, strength = points[image], sums[0], sums[1]
        for step in range(1, size):
            length = 0.0
            for i in range(size):
                direction[i] = rest[i, chosen[image, step - 1]]
                length += direction[i] * direction[i]
            clear(sums)
            for i in range(size):
                direction[i] /= max(np.sqrt(length), 1e-12)
                for j in range(nodes):
                    overlap[j] += direction[i] * rest[i, j]
            for i in range(size):
                for j in range(nodes):
                    rest[i, j] -= direction[i] * overlap[j]
                    strength[j] += rest[i, j] * rest[i, j]
            chosen[image, step] = strength.argmax()


def inverse_iteration(weights: Tensor, scale: Tensor, start: Tensor, solves: int) -> Tensor:
    if weights.shape[1] > _MOST_NODES:
        return NotImplemented
    basis = weights.new_empty(len(weights), *start.shape)
    arguments = weights.contiguous(), scale.contiguous(), start.contiguous(), solves, basis
    # Padded to whole blocks with the identity, and a little more so that rows fall in different cache sets.
    count, size = (-(-side // LANES) * LANES for side in start.shape)
    scratch = [((size, size + 16), f32), ((size, count), f32), (start.shape, np.float64)]
    in_parallel(_iterate, len(weights), weights.numel(), *arguments, scratch=scratch)
    return basis


@reordered
def _iterate(
    start: int,
    stop: int,
    weights: np.ndarray,
    scale: np.ndarray,
    first: np.ndarray,
    solves: int,
    basis: np.ndarray,
    upper: np.ndarray,
    columns: np.ndarray,
    rows: np.ndarray,
) -> None:
    count, nodes = first.shape
    size = len(upper)
    for image in range(start, stop):
        clear(upper)
        for i in range(size):
            for j in range(u64(i), u64(nodes)):
                upper[i, j] = -weights[image, i, j] * scale[image, i] * scale[image, j]
            upper[i, i] += f32(SHIFT)
        _factor(upper)
        for solve in range(solves):
            for i in range(nodes):
                for k in range(count):
                    columns[i, k] = basis[image, k, i] if solve else first[k, i]
            _solve(upper, columns)
            for k in range(count):  # Gram-Schmidt
                for i in range(nodes):
                    rows[k, i] = columns[i, k]
                for earlier in range(k + 1):
                    overlap = 0.0
                    for i in range(nodes):
                        overlap += rows[k, i] * rows[earlier, i]
                    for i in range(nodes if earlier < k else 0):
                        rows[k, i] -= overlap * rows[earlier, i]
                inverse = 1 / np.sqrt(overlap + 1e-30)
                for i in range(nodes):
                    rows[k, i] *= inverse
                    basis[image, k, i] = rows[k, i]


@reordered
def _factor(upper: np.ndarray) -> None:
    """The upper triangle of M becomes U, with M = U^T U. What lies below the diagonal means nothing."""
    size, line = upper.shape
    for top in range(0, size, ROWS):
        for left in range(top // LANES * LANES, size, LANES):
            subtract_product(
                (upper, top * line + left, line), (upper, top, 1, line), (upper, left, line), top
            )
        for i in range(top, top + ROWS):
            row = upper[i, i:size]
            for k in range(top, i):
                above, share = upper[k, i:size], upper[k, i]
                for j in range(len(row)):
                    row[j] -= share * above[j]
            inverse = f32(1) / np.sqrt(row[0])
            for j in range(len(row)):
                row[j] *= inverse


@reordered
def _solve(upper: np.ndarray, columns: np.ndarray) -> None:
    """``columns`` becomes M^-1 ``columns``: down the rows with U^T, then back up with U."""
    (size, line), width = upper.shape, columns.shape[1]
    for step in range(0, 2 * size, ROWS):
        down = step < size
        top = step if down else 2 * size - ROWS - step
        known, count = (0, top) if down else (top + ROWS, size - top - ROWS)
        factors = (upper, top, np.intp(1), line) if down else (upper, top * line + known, line, np.intp(1))
        for left in range(0, width, LANES):
            subtract_product(
                (columns, top * width + left, width), factors, (columns, known * width + left, width), count
            )
        for r in range(ROWS):
            i = top + r if down else top + ROWS - 1 - r
            for earlier in range(r):
                k = top + earlier if down else top + ROWS - 1 - earlier
                share = upper[min(i, k), max(i, k)]
                for j in range(width):
                    columns[u64(i), j] -= share * columns[u64(k), j]
            inverse = f32(1) / upper[i, i]
            for j in range(width):
                columns[u64(i), j] *= inverse
