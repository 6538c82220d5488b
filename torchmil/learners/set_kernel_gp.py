"""A Gaussian process over whole bags."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torchmil.core.bags import Bags
from torchmil.core.errors import check_count, check_positive
from torchmil.functional import kmeans
from torchmil.learners.common import set_kernels
from torchmil.learners.common.base import Learner
from torchmil.learners.common.calibration import Calibrator
from torchmil.learners.common.ridge import SOME, Index, fit_mixture, inducing_bags
from torchmil.learners.common.scaling import ScaledBags, refuse_if_too_slow

_LANDMARKS = 256


@dataclass(eq=False, repr=False, kw_only=True)
class SetKernelGP(Learner):
    """GP regression on the labels with a kernel between bags, then a logistic link, or a linear one.

    The kernel mixes exp(-distance / its mean) for three distances: MMD^2 and AHD in equal parts, and the
    L1 distance between the columns' extremes. Where bags have areas, half of it compares the pictures as
    wholes. AHD can make it indefinite, so its spectrum is clipped. The share of the extremes, the noise
    level and the link come from closed-form held-out predictions.

    The model keeps its training bags, or a summary of each. `SummaryRidge` is about as good, and does not.

    Args:
        inducing: with more training bags than this, a random subset of them carries the model. By default,
            as many as fit in about 4 GB, which is all of up to 6,000 small bags.
        weigh_sources: whether to learn how much each feature source counts.
        noise: the noise variance, against a kernel of variance one. By default chosen.
        summarize: compare bags by summaries over 256 landmarks, at a cost that is linear in their
            size. By default, when bags are large and comparing all instances would be slow.
        standardize, seed, device, memory_budget: as for every `Learner`.

    >>> bags = [np.full((2, 1), value) for value in (0.0, 0.5, 1.0, 8.0, 8.5, 9.0)]
    >>> SetKernelGP().fit(bags, [0, 0, 0, 1, 1, 1]).predict([np.full((3, 1), 8.2)]).tolist()
    [1]
    """

    learns_outcomes = True

    inducing: int | None = None
    weigh_sources: bool = True
    noise: float | None = None
    summarize: bool | None = None

    def _fit(self, data: ScaledBags, y: Tensor, groups: np.ndarray | None) -> Tensor:
        check_count("inducing", self.inducing, optional=True)
        check_positive("noise", self.noise, optional=True)
        chosen = inducing_bags(y.cpu().numpy(), self.inducing or _affordable(data), self.seed)
        rows = torch.as_tensor(chosen, device=y.device)
        extremes = _extremes(data)
        self.extremes_ = extremes[rows]
        between = torch.cat([self._fit_distances(data, chosen), self._minimax(extremes)])
        self.scales_ = between[:, rows].mean((1, 2)).clamp_min(1e-6)
        scene = self._fit_scenes(data, rows)

        def kernel(minimax: float, bags: Index, inducing: Index) -> Tensor:
            cosines = None if scene is None else scene[bags][:, inducing]
            return self._kernel(between[:, bags][..., inducing], minimax, cosines)

        fitted = fit_mixture(kernel, rows, y, groups, self.task, self.noise, self.seed)
        self.minimax_, self.noise_, self.weights_, self.mean_, held_out = fitted
        self.link_ = Calibrator(1, y.shape[1], y.device)
        return self.link_.fit((held_out - self.task.middle).float()[None], y, self.task)

    def _fit_scenes(self, data: ScaledBags, rows: Tensor) -> Tensor | None:
        """Keep the inducing bags' pictures as wholes, and return every bag's cosines with them."""
        if (areas := data.store.first.areas) is None:
            return None
        bands = data.per_bag(lambda chunk: set_kernels.band_means(chunk, areas.shape[1]), data.width)
        self.scene_centre_ = bands.mean(0)
        self.scene_whitening_ = set_kernels.scene_whitening((bands - self.scene_centre_)[rows])
        scenes = set_kernels.scenes((bands - self.scene_centre_) @ self.scene_whitening_)
        self.scenes_ = scenes[rows]
        return scenes @ self.scenes_.T

    def _scene_cosines(self, bags: Bags) -> Tensor | None:
        if "scenes_" not in self._buffers:
            return None
        bands = set_kernels.band_means(bags, len(self.scene_centre_))
        return set_kernels.scenes((bands - self.scene_centre_) @ self.scene_whitening_) @ self.scenes_.T

    def _fit_distances(self, data: ScaledBags, chosen: np.ndarray) -> Tensor:
        """Keep what the inducing bags need, and return ``(2, all bags, inducing bags)`` distances."""
        operations = 4.0 * data.total * data.sizes[chosen].sum() * (data.width + 32)
        large = data.total > 32 * len(data) and operations > 5e11
        self.summarized_ = bool(large if self.summarize is None else self.summarize)
        if self.summarized_:
            sample = data.rows(data.sample(64 * _LANDMARKS, np.random.default_rng(self.seed)))
            self.landmarks_ = kmeans(
                sample, _LANDMARKS, iterations=5, seed=self.seed, memory_budget=self._tile_budget
            )
            self.whitening_ = set_kernels.landmark_whitening(self.landmarks_)
            self.by_cosines_ = True
            summaries = data.per_bag(self._summaries, 4 * _LANDMARKS, dim=1)
            self.summaries_ = summaries[:, chosen]
            return set_kernels.summary_distances(summaries, self.summaries_)
        refuse_if_too_slow(self, data, operations)
        inducing = Bags.from_packed(data.rows(data.rows_of(chosen)), data.sizes[chosen])
        self.instances_ = inducing.instances
        self.sizes_ = inducing.sizes
        self.likeness_ = set_kernels.self_likeness(inducing, self._tile_budget)
        if len(chosen) == len(data):  # one triangle is enough
            return set_kernels.exact_distances(inducing, inducing, self.likeness_, self._tile_budget)
        return data.per_bag(self._distances, len(chosen), dim=1)

    def _summaries(self, bags: Bags) -> Tensor:
        return set_kernels.summarize(bags, self.landmarks_, self.whitening_, self.by_cosines_)

    def _distances(self, bags: Bags) -> Tensor:
        if self.summarized_:
            return set_kernels.summary_distances(self._summaries(bags), self.summaries_)
        inducing = Bags.from_packed(self.instances_, self.sizes_)
        return set_kernels.exact_distances(bags, inducing, self.likeness_, self._tile_budget)

    def _minimax(self, extremes: Tensor) -> Tensor:
        if torch.compiler.is_compiling():  # ONNX has no such distance
            return (extremes[:, None] - self.extremes_).abs().sum(2)[None]
        return torch.cdist(extremes, self.extremes_, p=1)[None]

    def _kernel(self, between: Tensor, minimax: float, scene: Tensor | None) -> Tensor:
        """From three distances and the pictures' cosines. With a share of zero, the third may be absent."""
        kernels = (between / -self.scales_[: len(between), None, None]).exp_()
        kernel = torch.lerp(kernels[:2].mean(0), kernels[-1], minimax).double()
        return kernel if scene is None else (kernel + (1.5 * (scene - 1)).exp()) / 2

    def holds_training_features(self) -> bool:
        return True

    def _build_children(self, state: dict[str, Tensor]) -> None:
        self.link_ = Calibrator(1, len(self.learned_), self.learned_.device)

    def _floats_per_instance(self) -> int:
        return 8 * len(self.weights_) + 8 * _LANDMARKS

    def _predict(self, bags: Bags) -> Tensor:
        between = self._distances(bags)
        if self.minimax_:
            between = torch.cat([between, self._minimax(set_kernels.extremes(bags))])
        latent = self._kernel(between, self.minimax_, self._scene_cosines(bags)) @ self.weights_ + self.mean_
        return self.task.activate(self.link_((latent - self.task.middle).float()[None]))


def _extremes(data: ScaledBags) -> Tensor:
    if not data.store.large:
        return data.per_bag(set_kernels.extremes, data.width)
    least, greatest = (data.scale(data.store.statistics[:, i]) for i in (2, 3))
    return torch.cat([greatest, -least], 1)


def _affordable(data: ScaledBags) -> int:
    """How many inducing bags the memory allows, for the kernel's float64 copies and for their instances."""
    return int(max(SOME, min(36e6 / len(data), 2**27 / (data.width * data.sizes.mean()))))
