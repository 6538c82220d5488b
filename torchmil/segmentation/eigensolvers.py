"""Leading eigenvectors of D^-1/2 W D^-1/2, batched over images."""

import math
from functools import cache

import torch
from torch import Tensor

from torchmil.kernels.small_matrices import rayleigh_ritz
from torchmil.kernels.spectral import inverse_iteration, orthonormal
from torchmil.runtime import Draws, can_read
from torchmil.segmentation.affinity import PixelGraph


@cache
def _random_start(rows: int, nodes: int, seed: int, device: torch.device) -> Tensor:
    """Kept on the device, so that a cut uploads nothing and can be captured as a CUDA graph."""
    with torch.inference_mode(False):
        return Draws(seed, device).normal(rows, nodes)


def dense_eigenvectors(
    weights: Tensor, count: int, seed: int, solves: int = 4, spare: int | None = None
) -> tuple[Tensor, Tensor]:
    """Shift and invert: one Cholesky factor, a few block solves, then Rayleigh-Ritz.

    Takes ``(B, N, N)`` weights. Returns the ``(B, count)`` eigenvalues and the
    ``(B, count, N)`` eigenvectors mapped back by D^-1/2. The block has ``spare`` more vectors than that.
    """
    nodes, inverse_root = weights.shape[-1], weights.sum(-1).rsqrt_()[:, None]
    draw = _random_start if can_read(weights) else _random_start.__wrapped__
    start = draw(min(nodes, count + (spare or count + 4)), nodes, seed, weights.device)
    basis = inverse_iteration(weights, inverse_root[:, 0], start, solves)
    values, rotation = rayleigh_ritz(basis, (basis * inverse_root) @ weights * inverse_root)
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
        fresh = orthonormal(_chebyshev(graph, basis, degree, -1.0, 1 - gap))
        ritz, rotation = rayleigh_ritz(fresh, graph.add_product_(torch.zeros_like(fresh), fresh))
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
