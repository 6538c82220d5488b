"""A Gaussian process over whole bags."""

import numpy as np
import torch
from torch import Tensor

from torchmil.bags import Bags
from torchmil.decisions.calibration import Calibrator
from torchmil.decisions.folds import assign_folds
from torchmil.errors import check_count, check_positive
from torchmil.functional.kmeans import kmeans
from torchmil.learners.core import set_kernels
from torchmil.learners.core.base import Learner
from torchmil.learners.core.scaling import ScaledBags
from torchmil.runtime import Device

_NOISES = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0)
_MINIMAX_SHARES = (0.0, 0.4, 0.8)
_LANDMARKS = 256


class SetKernelGP(Learner):
    """GP regression on the labels with a kernel between bags, then a logistic link.

    The kernel mixes exp(-distance / its mean) for three distances: MMD^2 and AHD in equal parts, and the
    L1 distance between the columns' extremes. AHD can make it indefinite, so its spectrum is clipped. The
    share of the third, the noise level and the link come from closed-form leave-one-out predictions.

    Args:
        inducing: with more training bags than this, a random subset of them carries the model.
        noise: the noise variance, against a kernel of variance one. By default chosen.
        summarize: compare bags by summaries over 256 landmarks, at a cost that is linear in their
            size. By default, when bags are large and comparing all instances would be slow.
    """

    instances_: Tensor
    sizes_: Tensor
    likeness_: Tensor
    landmarks_: Tensor
    whitening_: Tensor
    summaries_: Tensor
    extremes_: Tensor
    scales_: Tensor
    weights_: Tensor
    mean_: Tensor

    def __init__(
        self,
        *,
        inducing: int = 1024,
        noise: float | None = None,
        summarize: bool | None = None,
        standardize: bool = True,
        seed: int = 0,
        device: Device = None,
        memory_budget: int | None = None,
    ) -> None:
        super().__init__(standardize, seed, device, memory_budget)
        self.inducing, self.noise, self.summarize = inducing, noise, summarize

    def _fit(self, data: ScaledBags, y: Tensor, groups: np.ndarray | None) -> Tensor:
        check_count("inducing", self.inducing)
        check_positive("noise", self.noise, optional=True)
        labels = y.cpu().numpy()
        chosen = _inducing_bags(labels, self.inducing, np.random.default_rng(self.seed))
        rows = torch.as_tensor(chosen, device=y.device)
        extremes = torch.cat([set_kernels.extremes(chunk) for chunk in data.chunks(data.width)])
        self.extremes_ = extremes[rows]
        between = torch.cat([self._fit_distances(data, chosen), self._minimax(extremes)])
        self.scales_, self.mean_ = between[:, rows].mean((1, 2)).clamp_min(1e-6), y.nanmean(0)
        targets = (y - self.mean_).double()
        noises = targets.new_tensor(_NOISES if self.noise is None else [self.noise])
        folds = None if groups is None or groups.max() == 0 else assign_folds(labels, groups, 10, self.seed)
        fits = [_regress(self._kernel(between, s), rows, targets, noises, folds) for s in _MINIMAX_SHARES]
        weights, held_out = map(torch.cat, zip(*fits))
        best = int((held_out - targets).square().nanmean((1, 2)).argmin())
        self.minimax_, self.noise_ = _MINIMAX_SHARES[best // len(noises)], float(noises[best % len(noises)])
        self.weights_ = weights[best].clone()
        self.link_ = Calibrator(1, y.shape[1], y.device, per_term=False)
        return self.link_.fit((held_out[best] + self.mean_ - 0.5).float()[None], y)

    def _fit_distances(self, data: ScaledBags, chosen: np.ndarray) -> Tensor:
        """Keep what the inducing bags need, and return ``(2, all bags, inducing bags)`` distances."""
        operations = 4.0 * data.total * data.sizes[chosen].sum() * (data.width + 32)
        large = data.total > 32 * len(data) and operations > 5e11
        self.summarized_ = bool(large if self.summarize is None else self.summarize)
        if self.summarized_:
            sample = data.rows(data.sample(64 * _LANDMARKS, np.random.default_rng(self.seed)))
            self.landmarks_ = kmeans(sample, _LANDMARKS, seed=self.seed, memory_budget=self._tile_budget)
            self.whitening_ = set_kernels.landmark_whitening(self.landmarks_)
            summaries = torch.cat([self._summaries(chunk) for chunk in data.chunks(4 * _LANDMARKS)], 1)
            self.summaries_ = summaries[:, chosen]
            return set_kernels.summary_distances(summaries, self.summaries_)
        self._refuse_if_too_slow(data, operations)
        inducing = Bags.from_packed(data.rows(data.rows_of(chosen)), data.sizes[chosen])
        self.instances_, self.sizes_ = inducing.instances, inducing.sizes
        self.likeness_ = set_kernels.self_likeness(inducing, self._tile_budget)
        if len(chosen) == len(data):  # one triangle is enough
            return set_kernels.exact_distances(inducing, inducing, self.likeness_, self._tile_budget)
        return torch.cat([self._distances(chunk) for chunk in data.chunks(len(chosen))], 1)

    def _summaries(self, bags: Bags) -> Tensor:
        return set_kernels.summarize(bags, self.landmarks_, self.whitening_)

    def _distances(self, bags: Bags) -> Tensor:
        if self.summarized_:
            return set_kernels.summary_distances(self._summaries(bags), self.summaries_)
        inducing = Bags.from_packed(self.instances_, self.sizes_)
        return set_kernels.exact_distances(bags, inducing, self.likeness_, self._tile_budget)

    def _minimax(self, extremes: Tensor) -> Tensor:
        return torch.cdist(extremes, self.extremes_, p=1)[None]

    def _kernel(self, between: Tensor, minimax: float) -> Tensor:
        """From the three distances. Where its share is zero, the third may be left out."""
        kernels = (between / -self.scales_[: len(between), None, None]).exp_().double()
        return torch.lerp(kernels[:2].mean(0), kernels[-1], minimax)

    def _build_children(self, state: dict[str, Tensor]) -> None:
        self.link_ = Calibrator(1, len(self.learned_), self.learned_.device, per_term=False)

    def _floats_per_instance(self) -> int:
        return 8 * len(self.weights_) + 8 * _LANDMARKS

    def _predict(self, bags: Bags) -> Tensor:
        between = self._distances(bags)
        if self.minimax_:
            between = torch.cat([between, self._minimax(set_kernels.extremes(bags))])
        latent = self._kernel(between, self.minimax_) @ self.weights_ + self.mean_
        return self.link_((latent - 0.5).float()[None]).sigmoid()


def _inducing_bags(y: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """A random subset that favours bags with rare terms."""
    marks = np.concatenate([y == 1, y == 0], axis=1)
    rarity = (marks / np.maximum(marks.sum(0), 1)).max(1) + 1 / len(y)
    return np.sort(rng.choice(len(y), min(count, len(y)), replace=False, p=rarity / rarity.sum()))


def _regress(
    kernel: Tensor, rows: Tensor, targets: Tensor, noises: Tensor, folds: np.ndarray | None
) -> tuple[Tensor, Tensor]:
    """`_ridge` on Nystrom features over the inducing ``rows``; with all bags inducing, the exact GP."""
    values, vectors = torch.linalg.eigh((kernel[rows] + kernel[rows].T) / 2)
    # Directions within reach of the most negative eigenvalue are artefacts of the indefiniteness.
    floor = (-values[0]).clamp_min(1e-5)
    to_features = vectors * torch.where(values > floor, values.clamp_min(1e-5).rsqrt(), 0)
    weights, held_out = _ridge(kernel @ to_features, targets, noises, folds)
    return to_features @ weights, held_out


def _ridge(
    features: Tensor, targets: Tensor, noises: Tensor, folds: np.ndarray | None
) -> tuple[Tensor, Tensor]:
    """The posterior mean weights ``(noises, M, T)``, and held-out predictions ``(noises, B, T)``.

    Terms that know the labels of the same bags share one eigendecomposition, across noise levels too.
    """
    patterns, pattern_of = np.unique(~targets.isnan().cpu().numpy(), axis=1, return_inverse=True)
    weights = features.new_empty(len(noises), features.shape[1], targets.shape[1])
    held_out = features.new_empty(len(noises), *targets.shape)
    for p, known in enumerate(patterns.T):
        terms = torch.as_tensor(np.flatnonzero(pattern_of.ravel() == p), device=features.device)
        seen = features * torch.as_tensor(known, device=features.device)[:, None]
        y = targets[:, terms].nan_to_num()
        values, vectors = torch.linalg.eigh(seen.T @ seen)
        rotated, inverse = seen @ vectors, 1 / (values.clamp_min(0) + noises[:, None])
        solution = vectors @ (inverse[..., None] * (rotated.T @ y))
        fitted = features @ solution
        if folds is None:
            leverage = (inverse @ rotated.square().T)[..., None]
            fitted = (fitted - leverage * y) / (1 - leverage)
        else:
            for fold in np.unique(folds):
                rows = torch.as_tensor(np.flatnonzero(folds == fold), device=features.device)
                fitted[:, rows] = _without(rotated, y, rows, values, noises, features[rows] @ vectors)
        weights[:, :, terms], held_out[:, :, terms] = solution, fitted
    return weights, held_out


def _without(
    rotated: Tensor, y: Tensor, rows: Tensor, values: Tensor, noises: Tensor, queries: Tensor
) -> Tensor:
    """Predictions at ``queries`` from a fit that leaves ``rows`` out."""
    out = rotated[rows]
    precision = torch.diag_embed(values.clamp_min(0) + noises[:, None]) - out.T @ out
    moment = (rotated.T @ y - out.T @ y[rows]).expand(len(noises), -1, -1)
    return queries @ torch.cholesky_solve(moment, torch.linalg.cholesky_ex(precision).L)
