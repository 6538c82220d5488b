"""Ridge regression for several noise levels at once, with held-out predictions in closed form."""

import numpy as np
import torch
from torch import Tensor

from torchmil.runtime import upload
from torchmil.runtime.folds import split_rows


def kernel_ridge(
    kernel: Tensor, rows: Tensor, targets: Tensor, noises: Tensor, folds: np.ndarray | None
) -> tuple[Tensor, Tensor]:
    """`ridge` on Nystrom features over the inducing ``rows``; with all bags inducing, the exact GP."""
    values, vectors = torch.linalg.eigh((kernel[rows] + kernel[rows].T) / 2)
    # Directions within reach of the most negative eigenvalue are artefacts of the indefiniteness.
    scale = torch.where(values > (-values[0]).clamp_min(1e-5), values.clamp_min(1e-5).rsqrt(), 0)
    exact = len(rows) == len(kernel)
    features = vectors * (values * scale) if exact else kernel @ (vectors * scale)
    weights, held_out = ridge(features, targets, noises, folds, orthogonal=exact)
    return (vectors * scale) @ weights, held_out


def ridge(
    features: Tensor, targets: Tensor, noises: Tensor, folds: np.ndarray | None, orthogonal: bool = False
) -> tuple[Tensor, Tensor]:
    """The weights ``(noises, M, T)``, and predictions ``(noises, B, T)`` without each bag or its fold.

    Terms that know the labels of the same bags share one eigendecomposition, across noise levels too.
    ``orthogonal`` says that the features' columns are, which saves it where all labels are known.
    """
    patterns, pattern_of = np.unique(~targets.isnan().cpu().numpy(), axis=1, return_inverse=True)
    weights = features.new_empty(len(noises), features.shape[1], targets.shape[1])
    held_out = features.new_empty(len(noises), *targets.shape)
    for p, known in enumerate(patterns.T):
        terms = upload(np.flatnonzero(pattern_of.ravel() == p), features.device)
        y, mask = targets[:, terms].nan_to_num(), upload(known.copy(), features.device)[:, None]
        if orthogonal and known.all():
            values, vectors, queries = features.square().sum(0), None, features
        else:
            values, vectors = torch.linalg.eigh((features * mask).T @ features)
            queries = features @ vectors
        seen, precisions = queries * mask, values.clamp_min(0) + noises[:, None]
        solution = (seen.T @ y) / precisions[..., None]
        fitted = queries @ solution
        if folds is None:
            leverage = (precisions.reciprocal() @ seen.square().T)[..., None]
            fitted = (fitted - leverage * y) / (1 - leverage)
        else:
            for rows in (upload(held, y.device) for _, held in split_rows(folds)):
                fitted[:, rows] -= queries[rows] @ _influence(
                    seen[rows], y[rows] - fitted[:, rows], precisions
                )
        weights[:, :, terms], held_out[:, :, terms] = (
            solution if vectors is None else vectors @ solution,
            fitted,
        )
    return weights, held_out


def _influence(out: Tensor, residuals: Tensor, precisions: Tensor) -> Tensor:
    """How much of the solution is owed to the rows ``out``, by whichever system is the smaller (Woodbury)."""
    if len(out) > out.shape[1]:
        rest = torch.diag_embed(precisions) - out.T @ out
        return torch.cholesky_solve(out.T @ residuals, torch.linalg.cholesky_ex(rest).L)
    solved = out.T / precisions[..., None]
    rest = torch.eye(len(out), device=out.device, dtype=out.dtype) - out @ solved
    return solved @ torch.cholesky_solve(residuals, torch.linalg.cholesky_ex(rest).L)
