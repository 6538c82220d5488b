"""A kernel machine over whole bags that keeps nothing of its training bags."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from torchmil.core.bags import Bags, bag_max, bag_mean
from torchmil.core.devices import Draws, constant, upload
from torchmil.core.errors import check_count, check_positive
from torchmil.core.memory import spans
from torchmil.functional import FEWEST_OWNERS, centred_squared_distance, owners_of
from torchmil.learners.common import set_kernels
from torchmil.learners.common.base import Learner
from torchmil.learners.common.calibration import Calibrator
from torchmil.learners.common.ridge import SOME, Index, fit_mixture, inducing_bags
from torchmil.learners.common.scaling import ScaledBags

# Vectors whose products approximate a Gaussian kernel, so that a kernel machine needs only weights.

_SIDE = 64
WAVES = _SIDE**2


def random_signs(width: int, draws: Draws) -> Tensor:
    """``(rows, 64, 64)``: all that is random in `gaussian_features` of up to that many columns."""
    return draws.normal(1 + math.ceil(width / WAVES), WAVES).sign().view(-1, _SIDE, _SIDE)


def hadamard(device: torch.device) -> Tensor:
    """The orthogonal ``(64, 64)`` matrix that mixes the columns."""
    from scipy import linalg

    return torch.tensor(linalg.hadamard(_SIDE) / math.sqrt(_SIDE), dtype=torch.float32, device=device)


def gaussian_features(z: Tensor, signs: Tensor, mixing: Tensor) -> Tensor:
    """``(B, 1 + D + WAVES)`` for ``(B, D)``. The product of two rows is about exp(-|z - z'|^2).

    That kernel is a(z) a(z') exp(2 z.z'), with a(z) = exp(-|z|^2). The first two terms of its Taylor series
    are exact here. Random Fourier features (Rahimi and Recht) stand in only for the rest, so they err little.

    >>> z = torch.tensor([[0.5, 0.0, 0.1, 0.3], [0.0, 0.5, 0.3, 0.1]])
    >>> features = gaussian_features(z, random_signs(4, Draws(0, z.device)), hadamard(z.device))
    >>> round(float(features[0] @ features[1]), 1), round(math.exp(-0.58), 1)
    (0.6, 0.6)
    """
    envelope = z.square().sum(1, keepdim=True).neg().exp()
    phases = _project(z, signs, mixing)
    rest = phases.cos() + phases.sin() - envelope * (1 + phases)
    return torch.cat([envelope, math.sqrt(2) * envelope * z, rest / _SIDE], 1)


def _project(z: Tensor, signs: Tensor, mixing: Tensor) -> Tensor:
    """Products with directions whose entries have a variance of two, by structured orthogonal matrices.

    The method is that of Yu et al.'s orthogonal random features. No large matrix is stored or multiplied.
    """
    pieces = math.ceil(z.shape[1] / WAVES)
    squares = F.pad(z, (0, pieces * WAVES - z.shape[1])).unflatten(1, (pieces, _SIDE, _SIDE))
    mixed = mixing @ (squares * signs[1 : 1 + pieces]).sum(1) @ mixing
    return (mixing @ (mixed * signs[0]) @ mixing).flatten(1) * math.sqrt(2 * WAVES)


# The learner.

# The most landmarks, and the s of the kernel between instances, exp(-s d^2).
_FOR_SMALL_BAGS = 1024, 4.0
_FOR_LARGE_BAGS = 256, 2.0
_SMALL_BAG = 32  # instances on average
_SAMPLED = 16384  # instances that the landmarks are found among
_KNOTS = (-2.5, -0.5, 0.5, 2.5)  # in deviations from the mean
_MEAN_DISTANCES = (0.6, 0.6, 0.6, 0.6, 0.9)  # squared, between two bags, that each summary is scaled to
_BAGS_AT_ONCE = 2048
# The kernel has three parts: the summaries over the landmarks, the extremes, and the scene.
_PART_OF = (0, 0, 0, 1, 2)


@dataclass(eq=False, repr=False, kw_only=True)
class SummaryRidge(Learner):
    """Ridge regression on random features of a bag's summaries, then a logistic link, or a linear one.

    It approximates `SetKernelGP`, and holds only weights, so a model can be shared. Three summaries compare
    a bag with landmarks, each of which averages several patients' instances: its mean kernel embedding, and
    for each landmark its highest kernel value and its highest cosine. A fourth is its columns' extremes.
    Where bags have areas, a fifth describes the picture as a whole, and counts for half. Each summary gets
    a Gaussian kernel. The share of the extremes and the noise come from closed-form held-out predictions.

    Args:
        landmarks: how many there are at most. By default 1,024, or 256 for bags of over 32 instances.
        weigh_sources: whether to learn how much each feature source counts.
        noise: the noise variance, against a kernel of variance one. By default chosen.
        standardize, seed, device, memory_budget: as for every `Learner`.

    >>> bags = [np.full((2, 1), value) for value in (0.0, 0.5, 1.0, 8.0, 8.5, 9.0)]
    >>> SummaryRidge().fit(bags, [0, 0, 0, 1, 1, 1]).predict([np.full((3, 1), 8.2)]).tolist()
    [1]
    """

    learns_outcomes = True

    landmarks: int | None = None
    weigh_sources: bool = True
    noise: float | None = None

    def _fit(self, data: ScaledBags, y: Tensor, groups: np.ndarray | None) -> Tensor:
        check_count("landmarks", self.landmarks, optional=True)
        check_positive("noise", self.noise, optional=True)
        summaries = self._fit_summaries(data, groups)
        self.signs_ = random_signs(max(each.shape[1] for each in summaries), Draws(self.seed, y.device))
        self.mixing_ = hadamard(y.device)
        # The kernel's float64 copies then take about 4 GB at most.
        affordable = max(SOME, 36_000_000 // len(data))
        rows = upload(inducing_bags(y.cpu().numpy(), affordable, self.seed), y.device)
        parts = y.new_zeros(_PART_OF[len(summaries) - 1] + 1, len(data), len(rows))
        for part, summary in zip(_PART_OF, summaries):
            inducing = self._features(summary[rows])
            for span in spans(len(data), _BAGS_AT_ONCE):
                features = inducing[span] if len(rows) == len(data) else self._features(summary[span])
                parts[part, span] += features @ inducing.T

        def kernel(extremes: float, bags: Index, inducing: Index) -> Tensor:
            shares = _shares(extremes, len(parts))
            weighted = (share * part[bags][:, inducing].double() for share, part in zip(shares, parts))
            return reduce(Tensor.add_, weighted)

        fitted = fit_mixture(kernel, rows, y, groups, self.task, self.noise, self.seed)
        shares = _shares(fitted.share, len(parts))
        weights = [
            shares[part] * self._features(summary[rows]).T @ fitted.weights.float()
            for part, summary in zip(_PART_OF, summaries)
        ]
        self.weights_ = torch.cat(weights)
        self.mean_ = fitted.mean
        self.noise_ = fitted.noise
        self.link_ = Calibrator(1, y.shape[1], y.device)
        return self.link_.fit((fitted.held_out - self.task.middle).float()[None], y, self.task)

    def _fit_summaries(self, data: ScaledBags, groups: np.ndarray | None) -> list[Tensor]:
        """Learn the landmarks and the summaries' scales. Returns the training bags' `_summaries`."""
        large = data.total > _SMALL_BAG * len(data)
        count, self.sharpness_ = _FOR_LARGE_BAGS if large else _FOR_SMALL_BAGS
        rows = data.sample(_SAMPLED, np.random.default_rng(self.seed))
        self.landmarks_ = data.centres(self.landmarks or count, rows, groups, self.seed)
        self.whitening_ = set_kernels.landmark_whitening(self.landmarks_ * self.sharpness_**0.5)
        areas = data.store.first.areas
        self.bands_ = 0 if areas is None else areas.shape[1]
        statistics = data.per_bag(self._statistics, 4 * len(self.landmarks_) + 2 * data.width)
        self.usual_ = statistics.mean(0)
        *_, extremes, bands = self._split(statistics - self.usual_)
        self.spreads_ = extremes.std(0, correction=0)
        if self.bands_:
            owners = owners_of(np.arange(len(data)), groups)
            self.axes_, self.damping_ = _shared_axes(bands.unflatten(1, (self.bands_, -1)), owners)
        encoded = self._encoded(statistics)
        self.origins_ = torch.cat([each.mean(0) for each in encoded])
        wanted = constant(_MEAN_DISTANCES, statistics, torch.float32)[: len(encoded)]
        mean_distances = torch.stack([2 * each.var(0, correction=0).sum() for each in encoded])
        self.units_ = torch.where(mean_distances > 1e-10, wanted / mean_distances, 0).sqrt()
        return list(self._summaries(statistics))

    def _statistics(self, bags: Bags) -> Tensor:
        """``(B, columns)``: all that the summaries need from the instances, side by side."""
        squared = centred_squared_distance(bags.instances, self.landmarks_)
        cosines = bag_max(set_kernels.cosines(bags.instances, self.landmarks_, squared), bags.sizes)
        likeness = set_kernels.likeness_(self.sharpness_ * squared)
        embedding = bag_mean(likeness, bags.sizes) @ self.whitening_
        bands = [set_kernels.band_means(bags, self.bands_).flatten(1)] if self.bands_ else []
        nearest = bag_max(likeness, bags.sizes)
        return torch.cat([embedding, nearest, cosines, set_kernels.extremes(bags), *bands], 1)

    def _split(self, statistics: Tensor) -> tuple[Tensor, ...]:
        width = self.n_features_in_
        return statistics.split([len(self.landmarks_)] * 3 + [2 * width, self.bands_ * width], 1)

    def _encoded(self, statistics: Tensor) -> list[Tensor]:
        """The summaries, in forms whose squared distances mean something."""
        *by_landmark, extremes, bands = self._split(statistics - self.usual_)
        encoded = [*by_landmark, _thermometers(extremes, self.spreads_)]
        if not self.bands_:
            return encoded
        bands = bands.unflatten(1, (self.bands_, self.n_features_in_))
        return [*encoded, set_kernels.scenes(bands - (bands @ self.axes_.T * self.damping_) @ self.axes_)]

    def _summaries(self, statistics: Tensor) -> Iterator[Tensor]:
        """Each summary, centred and scaled for its kernel exp(-squared distance)."""
        encoded = self._encoded(statistics)
        origins = self.origins_.split([each.shape[1] for each in encoded])
        return ((each - origin) * unit for each, origin, unit in zip(encoded, origins, self.units_))

    def _features(self, summary: Tensor) -> Tensor:
        return gaussian_features(summary, self.signs_, self.mixing_)

    def _build_children(self, state: dict[str, Tensor]) -> None:
        self.link_ = Calibrator(1, len(self.learned_), self.learned_.device)

    def _floats_per_instance(self) -> int:
        return 4 * len(self.landmarks_) + 2 * self.n_features_in_

    def _predict(self, bags: Bags) -> Tensor:
        at_once = self._budget(bags.device) // (8 * len(self.weights_) + 32 * WAVES)
        latent = torch.cat([self._latent(run) for run in bags.in_runs(at_once)])
        return self.task.activate(self.link_((latent - self.task.middle)[None]))

    def _latent(self, bags: Bags) -> Tensor:
        """The summaries get their features together. Padding one with zeros only adds features of zero."""
        summaries = list(self._summaries(self._statistics(bags)))
        widths = [each.shape[1] for each in summaries]
        padded = torch.cat([F.pad(each, (0, max(widths) - each.shape[1])) for each in summaries])
        features = self._features(padded).unflatten(0, (len(widths), -1))
        runs = [
            run for each, width in zip(features, widths) for run in (each[:, : 1 + width], each[:, -WAVES:])
        ]
        return torch.cat(runs, 1) @ self.weights_ + self.mean_


def _shares(extremes: float, parts: int) -> list[float]:
    """How much each summary of each of the kernel's parts counts."""
    shares = [(1 - extremes) / 3, extremes]
    return shares if parts == 2 else [shares[0] / 2, shares[1] / 2, 0.5]


def _thermometers(centred: Tensor, spreads: Tensor) -> Tensor:
    """Each column as three ramps, between which the squared distance is about the column's own distance.

    A Gaussian kernel on them is so close to Laplace's on the columns, which one wild column does not upset.
    """
    knots = constant(_KNOTS, centred, torch.float32)
    widths = knots[1:] - knots[:-1]
    ramps = ((centred / spreads.clamp_min(1e-9))[..., None] - knots[:-1]) / widths
    return (ramps.clamp(0.0, 1.0) * (widths * spreads[:, None]).sqrt()).flatten(1)


def _shared_axes(bands: Tensor, owners: np.ndarray) -> tuple[Tensor, Tensor]:
    """The ``(k, D)`` axes along which ``(B, bands, D)`` vary most, and how much of each to take away.

    Damping them lets finer differences count too. An axis that one owner accounts for is left out.
    """
    loadings, singular, axes = torch.linalg.svd(bands.flatten(0, 1), full_matrices=False)
    variances = singular.square()
    floor = variances.sum() / bands.shape[2] + 1e-12
    by_bag = loadings.square().unflatten(0, bands.shape[:2]).sum(1)
    by_owner = by_bag.new_zeros(int(owners.max()) + 1, len(axes)).index_add_(
        0, upload(owners, bands.device), by_bag
    )
    count = max(1, len(bands) // FEWEST_OWNERS)
    is_shared = by_owner.amax(0) < 0.5
    damping = 1 - (floor / (variances + floor)).sqrt()
    return (axes * is_shared[:, None])[:count], damping[:count]
