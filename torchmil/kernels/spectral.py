"""The dense graph of superpixels, and the subspace of its leading eigenvectors."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchmil.kernels.dispatch import kernel
from torchmil.kernels.distances import squared_distance

# Decompositions of batches of small square matrices.
# On a CPU, LAPACK is already the compiled version. On a GPU, torch's solvers make the host wait.


@kernel
def nearest_rotation(matrix: Tensor) -> Tensor:
    """The orthogonal matrix closest to each of ``(B, n, n)``: U V^T of its singular value decomposition."""
    left, _, right = torch.linalg.svd(matrix)
    return left @ right


@kernel
def rayleigh_ritz(basis: Tensor, product: Tensor) -> tuple[Tensor, Tensor]:
    """Ritz values ``(B, k)``, largest first, and the rotation that takes the basis to their vectors.

    ``basis (B, k, N)`` has orthonormal rows. ``product`` is the basis times a symmetric operator whose
    eigenvalues lie in -1..1.
    """
    values, vectors = torch.linalg.eigh(basis.double() @ product.double().mT)
    return values.flip(-1).to(basis.dtype), vectors.flip(-1).mT.to(basis.dtype)


def pivoted_columns(points: Tensor) -> Tensor:
    """``(B, p)``: which of the unit columns of ``(B, p, N)`` Gram-Schmidt with pivoting takes."""
    chosen = [most_typical(points)]
    rest = points
    for _ in range(points.shape[1] - 1):
        direction = F.normalize(rest.take_along_dim(chosen[-1][:, None, None], 2), dim=1)
        rest = torch.baddbmm(rest, direction, direction.mT @ rest, alpha=-1)
        chosen.append(rest.square().sum(1).argmax(1))
    return torch.stack(chosen, 1)


def most_typical(points: Tensor) -> Tensor:
    """``(B,)``: the first pivot. All columns have length one, so their lengths cannot tell."""
    return (points.mean(2)[:, None] @ points)[:, 0].argmax(1)


@kernel
def pivots(points: Tensor) -> Tensor:
    """`pivoted_columns`, in float64."""
    return pivoted_columns(F.normalize(points.double(), dim=1))


# The graph and its subspace.

FAINTEST = 20.0  # beyond exp(-20), products turn denormal, which CPUs handle slowly
FLOOR = 1e-5  # of the likeness, so that an odd superpixel stays tied to its neighbours
SHIFT = 1.002  # just above the largest eigenvalue, which is 1


@kernel
def affinity(colour: Tensor, place: Tensor, area: Tensor) -> Tensor:
    """``(B, N, N)``: W = (exp(-|colour difference|) + 1e-5) x exp(-|place difference|^2) x both areas.

    ``colour`` is ``(B, N, 3)``, ``place`` ``(B, N, 2)`` and ``area`` ``(B, N)``.
    """
    likeness = squared_distance(colour, colour).sqrt_().clamp_max_(FAINTEST).neg_().exp_().add_(FLOOR)
    nearness = squared_distance(place, place).clamp_max_(FAINTEST).neg_().exp_()
    return likeness.mul_(nearness).mul_(area[:, :, None]).mul_(area[:, None, :])


def orthonormal(rows: Tensor) -> Tensor:
    """Cholesky QR of ``(B, k, N)``. Unlike Householder QR it is batched on a GPU; float64 makes it safe."""
    rows64 = rows.double()
    gram = rows64 @ rows64.mT
    gram.diagonal(dim1=1, dim2=2).mul_(1 + 1e-12).add_(1e-30)
    factor = torch.linalg.cholesky_ex(gram).L
    return torch.linalg.solve_triangular(factor, rows64, upper=False).to(rows.dtype)


@kernel
def inverse_iteration(weights: Tensor, scale: Tensor, start: Tensor, solves: int) -> Tensor:
    """``(B, k, N)`` orthonormal rows: those of ``start (k, N)``, times (1.002 I - S W S)^-1 ``solves`` times.

    W is ``weights (B, N, N)``, and S has ``scale (B, N)`` on its diagonal. On a GPU this is already a few
    batched calls of cuSOLVER and cuBLAS, so it has no Triton version.
    """
    shifted = (weights * scale[:, None]).mul_(-scale[..., None])
    shifted.diagonal(dim1=1, dim2=2).add_(SHIFT)
    factor, basis = torch.linalg.cholesky_ex(shifted).L, start.expand(len(weights), -1, -1)
    for _ in range(solves):
        half = torch.linalg.solve_triangular(factor, basis.mT, upper=False)
        basis = orthonormal(torch.linalg.solve_triangular(factor.mT, half, upper=True).mT)
    return basis
