"""The graph of superpixels, and decompositions of small matrices."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchmil.kernels.gpu.launching import entries, for_any_size, for_each, launch
from torchmil.kernels.spectral import FAINTEST, FLOOR

# Hestenes' one-sided Jacobi method in float64, with one program for each matrix.

_SIDES = (32, 64)  # each has its binary; a larger one would not fit in the registers
_MOST_SWEEPS = 30


def _orthogonalise(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """``rotation @ matrix``, whose rows are orthogonal to each other, and that rotation."""
    size = matrix.shape[-1]
    pair = torch.stack(
        [matrix, torch.eye(size, device=matrix.device, dtype=matrix.dtype).expand_as(matrix)], 1
    ).contiguous()
    side = min(side for side in _SIDES if side >= size)
    launch(_jacobi, len(matrix), pair, size, _MOST_SWEEPS, SIDE=side, num_warps=side // 8)
    return pair[:, 0], pair[:, 1]


@triton.jit
def _rotate(first: tl.tensor, second: tl.tensor, real: tl.tensor, cosine: tl.tensor, sine: tl.tensor) -> None:
    a, b = tl.load(first, real, 0.0, volatile=True), tl.load(second, real, 0.0, volatile=True)
    tl.debug_barrier()
    tl.store(first, cosine[:, None] * a - sine[:, None] * b, real)
    tl.store(second, sine[:, None] * a + cosine[:, None] * b, real)


@for_any_size
def _jacobi(pairs: tl.tensor, size: tl.tensor, sweeps: tl.tensor, SIDE: tl.constexpr) -> None:
    """Rows meet as the players of a round-robin tournament do, so each step turns disjoint pairs."""
    matrix, table, column = (
        pairs + tl.program_id(0) * 2 * size * size,
        tl.arange(0, SIDE // 2),
        tl.arange(0, SIDE)[None, :],
    )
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


def nearest_rotation(matrix: Tensor) -> Tensor:
    if matrix.shape[-1] > max(_SIDES):
        return NotImplemented
    # A label that no node has leaves a row of zeros, which needs some direction.
    nudge = 1e-9 * torch.eye(matrix.shape[-1], device=matrix.device, dtype=torch.float64)
    rows, rotation = _orthogonalise(matrix.double() + nudge)
    return (rotation.mT @ torch.nn.functional.normalize(rows, dim=2, eps=1e-100)).to(matrix.dtype)


def rayleigh_ritz(basis: Tensor, product: Tensor) -> tuple[Tensor, Tensor]:
    if basis.shape[1] > max(_SIDES):
        return NotImplemented
    # Shifted to be positive definite, the matrix has its eigenvalues as its singular values.
    matrix = basis.double() @ product.double().mT
    matrix = (matrix + matrix.mT) / 2 + 2 * torch.eye(
        basis.shape[1], device=basis.device, dtype=torch.float64
    )
    rows, rotation = _orthogonalise(matrix)
    values, order = rows.norm(dim=2).sort(descending=True, stable=True)
    return (values - 2).to(basis.dtype), rotation.take_along_dim(order[..., None], 1).to(basis.dtype)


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
