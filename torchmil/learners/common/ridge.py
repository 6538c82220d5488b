"""Ridge regression, whose held-out predictions in closed form also choose kernels and feature sources."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchmil.core.devices import Draws, upload
from torchmil.core.folds import assign_folds, split_rows
from torchmil.learners.common.scaling import ScaledBags
from torchmil.tasks import Task

# Ridge regression for several noise levels at once, with held-out predictions in closed form.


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


# Kernel ridge regression on bags, whose kernel's mixture and noise are chosen on held-out predictions.

_LOW_NOISES = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0)
_NOISES = {"low": _LOW_NOISES, "high": (*_LOW_NOISES, 3.0, 10.0), "extreme": (2.0,)}
_SHARES = (0.0, 0.4, 0.8)
SOME = 1024  # bags on which the mixture is chosen

Index = Tensor | slice


class Mixture(NamedTuple):
    """A fit. Its prediction is the kernel against the inducing bags times ``weights``, plus ``mean``.

    Attributes:
        share: that of the kernel on the columns' extremes.
        held_out: the ``(B, T)`` predictions without each bag or its group's fold.
    """

    share: float
    noise: float
    weights: Tensor
    mean: Tensor
    held_out: Tensor


def inducing_bags(y: np.ndarray, count: int, seed: int) -> np.ndarray:
    """A random subset that favours bags with rare terms."""
    marks = np.concatenate([y > 0, y <= 0], axis=1)
    rarity = (marks / np.maximum(marks.sum(0), 1)).max(1) + 1 / len(y)
    rng = np.random.default_rng(seed)
    return np.sort(rng.choice(len(y), min(count, len(y)), replace=False, p=rarity / rarity.sum()))


def fit_mixture(
    kernel: Callable[[float, Index, Index], Tensor],
    rows: Tensor,
    y: Tensor,
    groups: np.ndarray | None,
    task: Task,
    noise: float | None,
    seed: int,
) -> Mixture:
    """Fit ``(B, T)`` labels, with the bags of ``rows`` as the inducing ones.

    ``kernel(share, bags, inducing)`` gives the float64 kernel between some bags and some inducing ones.
    """
    mean = task.ridge_targets(y).nanmean(0)
    targets = (task.ridge_targets(y) - mean).double()
    noises = targets.new_tensor(_NOISES[task.noise] if noise is None else [noise])
    grouped = groups is not None and groups.max() > 0
    folds = assign_folds(y.cpu().numpy(), groups, 10, seed) if grouped else None

    def fit(share: float, some: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """On all the bags, or on only ``some`` of the inducing ones."""
        kept, columns = (slice(None), slice(None)) if some is None else (rows[some], some)
        inner = folds if some is None or folds is None else folds[rows[some].cpu().numpy()]
        inducing = rows if some is None else torch.arange(len(some), device=y.device)
        weights, held_out = kernel_ridge(kernel(share, kept, columns), inducing, targets[kept], noises, inner)
        return weights, held_out, (held_out - targets[kept]).square().nanmean((1, 2))

    shares = [_SHARES[1]] if task.noise == "extreme" else list(_SHARES)
    if len(rows) > SOME and len(shares) > 1:
        sample = Draws(seed, y.device).subset(len(rows), SOME)
        shares = [min(shares, key=lambda share: float(fit(share, sample)[2].min()))]
    weights, held_out, errors = map(torch.cat, zip(*map(fit, shares)))
    best = int(errors.argmin())
    share, level = divmod(best, len(noises))
    return Mixture(shares[share], float(noises[level]), weights[best].clone(), mean, held_out[best] + mean)


# How much each feature source should count, judged on bags and groups that were held out.
# Colour often tells which patient an image comes from, and not which disease. With an equal share of the
# variance, such a source drowns the one that carries over to new patients.

_MOST_BAGS = 2048
_SOURCE_NOISES = (3e-5, 3e-4, 3e-3, 0.03, 0.3)  # for features whose squares add up to one
_TRIALS, _MANY_GROUPS = 40, 30
_FLOOR = 0.002  # of the best source's weight


def source_weights(data: ScaledBags, y: Tensor, groups: np.ndarray | None, seed: int) -> dict[str, float]:
    """Each source's share of the variance, as a multiple of an equal share.

    A source's skill is the share of the labels' variance that a ridge regression on its bag means explains,
    held out. From that is taken what it explains by luck, when whole groups' labels are flipped at random.
    With a dozen patients that is much for a source that follows the patient, and little for any other.
    The weights stay equal unless the groups are few, or following the skills lowers the joint error.
    """
    equal = dict.fromkeys(data.sources, 1.0)
    if len(equal) < 2 or len(data) < 8:
        return equal
    kept = np.sort(np.random.default_rng(seed).permutation(len(data))[:_MOST_BAGS])
    rows, grouped = upload(kept, y.device), groups is not None and groups.max() > 0
    means, y = data.area_means()[rows].double(), y[rows]
    units = np.unique(groups[kept] if groups is not None and grouped else kept, return_inverse=True)[1]
    folds = assign_folds(y.cpu().numpy(), units, 6, seed) if grouped else None
    means, targets, owners = means - means.mean(0), (y - y.nanmean(0)).double(), upload(units, y.device)

    def errors(features: Tensor, signs: Tensor | None = None) -> Tensor:
        """``(bags, trials)`` squared errors at each trial's best penalty. A trial flips some targets."""
        features = features / features.square().sum().sqrt().clamp_min(1e-12)
        trials = targets[:, None] if signs is None else targets[:, None, common] * signs[..., None]
        held_out = ridge(features, trials.flatten(1), targets.new_tensor(_SOURCE_NOISES), folds)[1]
        found = (held_out.unflatten(2, trials.shape[1:]) - trials).square().nansum(3)
        return found.take_along_dim(found.sum(1, keepdim=True).argmin(0, keepdim=True), 0)[0]

    def skill(features: Tensor) -> float:
        real = 1 - errors(features).sum() / targets.square().nansum()
        lucky = 1 - errors(features, signs).sum(0) / targets[:, common].square().nansum()
        return max(0.0, float(real - lucky.quantile(0.95).clamp_min(0)))

    common = targets.square().nansum(0).argsort(descending=True)[:4]
    signs = Draws(seed, y.device).normal(units.max() + 1, _TRIALS).sign().double()[owners]
    skills = np.array([skill(means[:, run]) for run in data.sources.values()])
    if not skills.any():
        return equal
    weights = np.maximum((skills / skills.max()) ** 2, _FLOOR)
    columns = upload(
        np.repeat(np.sqrt(weights), [run.stop - run.start for run in data.sources.values()]), y.device
    )
    plain, weighted = float(errors(means).sum()), float(errors(means * columns).sum())
    # With groups, luck flatters the equal weights too. Without, only a clear gain counts.
    doubtful = grouped and skills.min() < 0.2 * skills.max() and units.max() < _MANY_GROUPS
    return (
        dict(zip(equal, (weights / weights.mean()).tolist()))
        if doubtful or weighted < (1 if grouped else 0.95) * plain
        else equal
    )
