"""Decompositions of batches of small square matrices.

On a CPU, LAPACK is already the compiled version. On a GPU, torch's solvers make the host wait.
"""

import torch
from torch import Tensor

from torchmil.kernels.dispatch import kernel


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
