"""The graph of superpixels, and decompositions of small matrices."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchmil.kernels.gpu.launching import entries, for_any_size, for_each, launch
from torchmil.kernels.spectral import FAINTEST, FLOOR, most_typical

# Hestenes' one-sided Jacobi method in float64, with one program for each matrix.

_SIDES = (32, 64)  # each has its binary; a larger one would not fit in the registers
_MOST_SWEEPS = 30


def _orthogonalise(pairs: Tensor, square: Tensor, polar: bool) -> None:
    """Turn the rows of each ``pairs[:, 0]`` until they are orthogonal, with the rotation in ``pairs[:, 1]``.

    If ``polar``, the matrices are taken from ``square`` instead, and their nearest rotations replace them.
    """
    size = pairs.shape[-1]
    side = min(side for side in _SIDES if side >= size)
    launch(_jacobi, len(pairs), pairs, square, int(polar), size, _MOST_SWEEPS, SIDE=side, num_warps=side // 8)


@triton.jit
def _rotate(first: tl.tensor, second: tl.tensor, real: tl.tensor, cosine: tl.tensor, sine: tl.tensor) -> None:
    a, b = tl.load(first, real, 0.0, volatile=True), tl.load(second, real, 0.0, volatile=True)
    tl.debug_barrier()
    tl.store(first, cosine[:, None] * a - sine[:, None] * b, real)
    tl.store(second, sine[:, None] * a + cosine[:, None] * b, real)


@triton.jit
def _begin(
    matrix: tl.tensor, square: tl.tensor, polar: tl.tensor, size: tl.tensor, SIDE: tl.constexpr
) -> None:
    column = tl.arange(0, SIDE)
    for row in range(size):
        entry, identity = row * size + column, (column == row).to(tl.float64)
        tl.store(matrix + size * size + entry, identity, column < size)
        if polar > 0:  # a label that no node has leaves a row of zeros, which needs some direction
            given = tl.load(square + entry, column < size, 0.0).to(tl.float64)
            tl.store(matrix + entry, given + 1e-9 * identity, column < size)


@triton.jit
def _store_polar_factor(matrix: tl.tensor, square: tl.tensor, size: tl.tensor, SIDE: tl.constexpr) -> None:
    """The rotation's transpose times the normalised rows, 16 rows at a time to fit the registers."""
    column = tl.arange(0, SIDE)
    for top in range(0, size, 16):
        row, nearest = top + tl.arange(0, 16), tl.zeros((16, SIDE), tl.float64)
        for k in range(size):
            found = tl.load(matrix + k * size + column, column < size, 0.0, volatile=True)
            turn = tl.load(matrix + (size + k) * size + row, row < size, 0.0, volatile=True)
            length = tl.sqrt(tl.sum(found * found, 0))
            nearest += turn[:, None] * (found / tl.where(length > 0, length, 1.0))[None, :]
        inside = (row < size)[:, None] & (column < size)[None, :]
        tl.store(square + row[:, None] * size + column[None, :], nearest.to(tl.float32), inside)


@for_any_size
def _jacobi(
    pairs: tl.tensor,
    squares: tl.tensor,
    polar: tl.tensor,
    size: tl.tensor,
    sweeps: tl.tensor,
    SIDE: tl.constexpr,
) -> None:
    """Rows meet as the players of a round-robin tournament do, so each step turns disjoint pairs."""
    matrix, table, column = (
        pairs + tl.program_id(0) * 2 * size * size,
        tl.arange(0, SIDE // 2),
        tl.arange(0, SIDE)[None, :],
    )
    square = squares + tl.program_id(0) * size * size
    _begin(matrix, square, polar, size, SIDE)
    tl.debug_barrier()
    rounds = size + size % 2 - 1
    left = tl.full((), 0, tl.int32) + sweeps
    while left > 0:
        turned = tl.full((), 0, tl.int32)
        for step in range(rounds):
            i, j = (
                (step + table) % rounds,
                tl.where(table == 0, rounds, (step + rounds * SIDE - table) % rounds),
            )
            real = ((2 * table <= rounds) & (j < size))[:, None] & (column < size)
            first, second = matrix + i[:, None] * size + column, matrix + j[:, None] * size + column
            a, b = tl.load(first, real, 0.0, volatile=True), tl.load(second, real, 0.0, volatile=True)
            aa, bb, ab = tl.sum(a * a, 1), tl.sum(b * b, 1), tl.sum(a * b, 1)
            skew = ab * ab > 1e-22 * aa * bb
            ratio = (bb - aa) / tl.where(skew, 2 * ab, 1.0)
            tangent = tl.where(ratio < 0, -1.0, 1.0) / (tl.abs(ratio) + tl.sqrt(1 + ratio * ratio))
            tangent = tl.where(skew, tangent, 0.0)
            cosine = 1 / tl.sqrt(1 + tangent * tangent)
            _rotate(first, second, real, cosine, cosine * tangent)
            _rotate(first + size * size, second + size * size, real, cosine, cosine * tangent)
            turned = tl.maximum(turned, tl.max(skew.to(tl.int32), 0))
            tl.debug_barrier()
        left = (left - 1) * turned
    if polar > 0:
        _store_polar_factor(matrix, square, size, SIDE)


def nearest_rotation(matrix: Tensor) -> Tensor:
    if matrix.shape[-1] > max(_SIDES) or matrix.dtype != torch.float32:
        return NotImplemented
    nearest = matrix.clone(memory_format=torch.contiguous_format)
    _orthogonalise(matrix.new_empty((len(matrix), 2, *matrix.shape[1:]), dtype=torch.float64), nearest, True)
    return nearest


def rayleigh_ritz(basis: Tensor, product: Tensor) -> tuple[Tensor, Tensor]:
    if basis.shape[1] > max(_SIDES):
        return NotImplemented
    # Shifted to be positive definite, the matrix has its eigenvalues as its singular values.
    matrix = basis.double() @ product.double().mT
    pairs = matrix.new_empty(len(matrix), 2, *matrix.shape[1:])
    rows, rotation = pairs.unbind(1)
    torch.lerp(matrix, matrix.mT, 0.5, out=rows).diagonal(dim1=1, dim2=2).add_(2)
    _orthogonalise(pairs, basis.new_empty(1, dtype=torch.float32), False)
    values, order = rows.norm(dim=2).sort(descending=True, stable=True)
    return (values - 2).to(basis.dtype), rotation.take_along_dim(order[..., None], 1).to(basis.dtype)


# Gram-Schmidt with pivoting, with one program for each image.


def pivots(points: Tensor) -> Tensor:
    if points.shape[1] > max(_SIDES):
        return NotImplemented
    rest = torch.nn.functional.normalize(points.double(), dim=1).contiguous()
    chosen = most_typical(rest)[:, None].repeat(1, points.shape[1])
    launch(_pivot, len(rest), rest, chosen, *rest.shape[1:], SIDE=max(_SIDES), BLOCK=64, num_warps=8)
    return chosen


@for_any_size
def _pivot(
    points: tl.tensor,
    chosen: tl.tensor,
    size: tl.tensor,
    nodes: tl.tensor,
    SIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.arange(0, SIDE)
    rest, chosen = points + (tl.program_id(0) * size + row) * nodes, chosen + tl.program_id(0) * size
    pivot = tl.load(chosen).to(tl.int32)
    for step in range(1, size):
        direction = tl.load(rest + pivot, row < size, 0.0, volatile=True)
        direction = (direction / tl.maximum(tl.sqrt(tl.sum(direction * direction, 0)), 1e-12))[:, None]
        best = tl.full((), -1.0, tl.float64)
        tl.debug_barrier()
        for start in range(0, nodes, BLOCK):
            node = start + tl.arange(0, BLOCK)
            at, real = rest[:, None] + node[None, :], (row < size)[:, None] & (node < nodes)[None, :]
            block = tl.load(at, real, 0.0, volatile=True)
            block -= direction * tl.sum(direction * block, 0)[None, :]
            tl.debug_barrier()
            tl.store(at, block, real)
            strength = tl.sum(block * block, 0)
            most = tl.max(strength, 0)
            pivot = tl.where(most > best, tl.min(tl.where(strength == most, node, nodes), 0), pivot)
            best = tl.maximum(best, most)
        tl.store(chosen + step, pivot.to(tl.int64))
        tl.debug_barrier()


# The superpixels' graph in one pass.


def affinity(colour: Tensor, place: Tensor, area: Tensor) -> Tensor:
    weights = area.new_empty(*area.shape, area.shape[1])
    for_each(_affinity, weights.numel(), colour, place, area, weights, area.shape[1], FAINTEST, FLOOR)
    return weights


@triton.jit
def _squared(rows: tl.tensor, i: tl.tensor, j: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    total = tl.zeros_like(i).to(tl.float32)
    for c in tl.static_range(WIDTH):
        step = tl.load(rows + i * WIDTH + c) - tl.load(rows + j * WIDTH + c)
        total += step * step
    return total


@for_any_size
def _affinity(
    total: tl.tensor,
    colour: tl.tensor,
    place: tl.tensor,
    area: tl.tensor,
    weights: tl.tensor,
    nodes: tl.tensor,
    faintest: tl.tensor,
    floor: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    index, real = entries(total, BLOCK)
    i = index // nodes
    j = i - i % nodes + index % nodes
    likeness = tl.exp(-tl.minimum(tl.sqrt(_squared(colour, i, j, 3)), faintest)) + floor
    nearness = tl.exp(-tl.minimum(_squared(place, i, j, 2), faintest))
    tl.store(weights + index, likeness * nearness * (tl.load(area + i) * tl.load(area + j)), real)
