"""Leading eigenvectors of D^-1/2 W D^-1/2, batched over images."""

import math

import torch
from torch import Tensor

from torchmil.runtime import Draws
from torchmil.segmentation.affinity import PixelGraph


def _orthonormal(rows: Tensor) -> Tensor:
    """Cholesky QR of ``(B, k, N)``. Unlike Householder QR it is batched on a GPU; float64 makes it safe."""
    rows64 = rows.double()
    gram = rows64 @ rows64.mT
    gram.diagonal(dim1=1, dim2=2).mul_(1 + 1e-12).add_(1e-30)
    factor = torch.linalg.cholesky_ex(gram).L
    return torch.linalg.solve_triangular(factor, rows64, upper=False).to(rows.dtype)


def _rayleigh_ritz(basis: Tensor, product: Tensor) -> tuple[Tensor, Tensor]:
    """Ritz values, largest first, and the rotation that takes the basis to their vectors."""
    values, rotation = torch.linalg.eigh(basis.double() @ product.double().mT)
    return values.flip(-1).to(basis.dtype), rotation.flip(-1).mT.to(basis.dtype)


def dense_eigenvectors(weights: Tensor, count: int, seed: int, solves: int = 4) -> tuple[Tensor, Tensor]:
    """Shift and invert: one Cholesky factor, a few block solves, then Rayleigh-Ritz.

    Takes ``(B, N, N)`` weights, which it overwrites. Returns the ``(B, count)`` eigenvalues and the
    ``(B, count, N)`` eigenvectors mapped back by D^-1/2.
    """
    shift, nodes = 1.002, weights.shape[-1]
    inverse_root = weights.sum(-1).rsqrt_()[:, None]
    shifted = weights.mul_(inverse_root).mul_(-inverse_root.mT)
    shifted.diagonal(dim1=1, dim2=2).add_(shift)
    factor = torch.linalg.cholesky_ex(shifted).L
    basis = Draws(seed, weights.device).normal(min(nodes, 2 * count + 4), nodes).expand(len(weights), -1, -1)
    for _ in range(solves):
        half = torch.linalg.solve_triangular(factor, basis.mT, upper=False)
        basis = _orthonormal(torch.linalg.solve_triangular(factor.mT, half, upper=True).mT)
    values, rotation = _rayleigh_ritz(basis, shift * basis - basis @ shifted)
    return values[:, :count], (rotation[:, :count] @ basis) * inverse_root


def pixel_eigenvectors(
    graph: PixelGraph,
    start: Tensor,
    count: int,
    *,
    tolerance: float = 2e-5,
    products: int = 1000,
) -> tuple[Tensor, Tensor]:
    """Chebyshev-filtered subspace iteration (Zhou and Saad), which needs only products with the graph.

    ``start (B, k, length)`` is a rough solution with a few more than ``count`` vectors. An image is
    done, and stays as it is, once a filter moves its eigenvalues by less than ``tolerance``, and
    after ``products`` products at the latest. Returns what `dense_eigenvectors` does.
    """
    basis = start * graph.degree.sqrt()[:, None]
    values = basis.new_full(basis.shape[:2], -1.0)
    done = torch.zeros(len(basis), 1, dtype=torch.bool, device=basis.device)
    # Damp the spectrum below 1 - gap. By Weyl's law the block's eigenvalues lie above that even in a flat
    # image, and edges only raise them. The degree bounds the gain at cosh(degree x sqrt(2 gap)) = cosh(4.5),
    # so that the last vectors of the block survive in float32.
    gap = min(0.9, max(0.006, 1.5 * graph.radius**2 * basis.shape[1] / (graph.height * graph.width)))
    degree = round(4.5 / math.sqrt(2 * gap))
    for _ in range(products // degree):
        fresh = _orthonormal(_chebyshev(graph, basis, degree, -1.0, 1 - gap))
        ritz, rotation = _rayleigh_ritz(fresh, graph.add_product_(torch.zeros_like(fresh), fresh))
        settled = (ritz - values)[:, :count].abs().amax(1, keepdim=True) < tolerance
        basis = torch.where(done[..., None], basis, rotation @ fresh)
        values = torch.where(done, values, ritz)
        done |= settled
        if done.all():
            break
    return values[:, :count], basis[:, :count] * graph.inverse_root[:, None]


def _chebyshev(graph: PixelGraph, vectors: Tensor, degree: int, low: float, high: float) -> Tensor:
    """T_degree of the operator, with [low, high] mapped to [-1, 1]: bounded there, steep above."""
    centre, half = (high + low) / 2, (high - low) / 2
    previous, current = vectors.clone(), graph.add_product_(vectors * (-centre / half), vectors, 1 / half)
    for _ in range(degree - 1):
        previous.neg_().add_(current, alpha=-2 * centre / half)
        previous, current = current, graph.add_product_(previous, current, 2 / half)
    return current
