"""Gaussian process multiple-instance learning."""

import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from gpytorch.likelihoods import GaussianLikelihood
from torch import Tensor

from torchmil.core.bags import Bags
from torchmil.core.devices import Array, Draws, is_accelerator, kept_while_frozen, seeded
from torchmil.core.errors import check_count, check_positive
from torchmil.core.memory import spans
from torchmil.learners.common.arguments import BagsLike, ClassWeight
from torchmil.learners.common.base import Learner
from torchmil.learners.common.descent import EvenMinibatches, Minibatches, descend
from torchmil.learners.common.scaling import ScaledBags
from torchmil.nn.gp import (
    BagELBO,
    HazardLikelihood,
    InstanceGP,
    MeanBagLikelihood,
    SoftmaxBagLikelihood,
    median_distance,
)

_DRAWS = 32  # posterior functions that predictions average over
_WAVES = 256  # random Fourier features behind each
# The starting length scale, in median distances, and the starting variance. An outcome is smoother. In
# large bags, a wider kernel finds a rare kind of instance sooner, and needs fewer inducing points.
_START, _LARGE_START, _NOISY_START = (0.5, 10.0), (1.0, 10.0), (1.5, 4.0)
_INDUCING = 256
_SMALL_BAG = 32  # instances on average
_NOISY_CAUTION = 5  # an outcome is noisier than a term, so its prior counts this many times more
_LIKELIHOODS = {"regression": GaussianLikelihood, "ordinal": GaussianLikelihood, "survival": HazardLikelihood}


@dataclass(eq=False, repr=False, kw_only=True)
class GPMIL(Learner):
    """A Gaussian process (GP) over instances, pooled over each bag by a soft maximum, after Zhang et al.

    Each term has a latent function f, and P(term | bag) = sigmoid(logsumexp(alpha f) / alpha). All terms
    form one sparse variational GP, trained on the evidence lower bound (ELBO) with minibatches of bags.
    Predictions average over fixed functions drawn from the posterior, so they need no training bags, and
    do not depend on the call, the batch or the order of the instances.

    For an outcome, f is pooled by its plain mean, and the likelihood is Gaussian, or for survival Poisson.

    Args:
        inducing: the number of inducing points. They start as cluster centres that each average several
            patients' instances, so there is at most one for four instances. By default 256. Bags of over
            32 instances take 96 for one term, and 48 more for each further one.
        alpha: the sharpness of the pooling. The larger it is, the closer the pooling is to a maximum.
        size_correction: whether to pool by the mean of exp(alpha f) instead of the sum, so that a bag
            does not score higher merely for being large.
        latents: if given, the terms are correlated: each is a mixture of this many shared functions.
        kl_weight: the weight in the ELBO of the divergence from the prior. For an outcome it counts
            five times.
        learn_inducing: whether the inducing points move in training.
        batch_size: the number of bags per step.
        learning_rate: Adam's rate for the posterior. The kernel and the inducing points move more slowly.
        max_steps: the largest number of training steps.
        tolerance: training stops early once the loss falls by less than this fraction from one window
            of 25 to 100 steps to the next.
        class_weight, standardize, seed, device, memory_budget: as for every `Learner`.

    Attributes:
        gp_, likelihood_: the fitted `torchmil.nn.InstanceGP` and `torchmil.nn.SoftmaxBagLikelihood`.
        steps_: the number of steps that training took.
        history_: the loss as training went, as a list of dicts.

    In this example, a bag is positive if it holds an instance near 5.

    >>> bags = [np.array([[0.1 * i], [5.0 * (i % 2)]]) for i in range(8)]
    >>> model = GPMIL(inducing=4, max_steps=25).fit(bags, [0, 1] * 4)
    >>> model.predict([np.array([[0.2], [4.9]]), np.array([[0.2], [0.1]])]).tolist()
    [1, 0]
    """

    models_instances = True
    learns_outcomes = True

    inducing: int | None = None
    alpha: float = 0.25
    size_correction: bool = True
    latents: int | None = None
    kl_weight: float = 0.1
    learn_inducing: bool = True
    batch_size: int = 64
    learning_rate: float = 0.1
    max_steps: int = 1000
    tolerance: float = 0.02
    class_weight: ClassWeight = None

    def training_options(self) -> frozenset[str]:
        return frozenset({"validation", "callback", "checkpoint"})

    def _fit(self, data: ScaledBags, y: Tensor, groups: np.ndarray | None) -> None:
        check_count("inducing", self.inducing, optional=True)
        for name in ("batch_size", "max_steps"):
            check_count(name, getattr(self, name))
        for name in ("kl_weight", "learning_rate", "tolerance"):
            check_positive(name, getattr(self, name))
        rng = np.random.default_rng(self.seed)
        large = data.total > _SMALL_BAG * len(data)
        inducing = self.inducing or (min(_INDUCING, 48 * (y.shape[1] + 1)) if large else _INDUCING)
        rows = data.sample(max(4096, 4 * inducing), rng)
        points = data.centres(inducing, rows, groups, self.seed)
        self.pooling_ = {"alpha": self.alpha, "size_correction": self.size_correction}
        self.likelihood_ = self._likelihood(samples=2).to(data.device)
        task = self.task.by_column()
        noisy = task.noise != "low"
        reach, variance = _NOISY_START if noisy else _LARGE_START if large else _START
        self.gp_ = gp = InstanceGP(
            points,
            y.shape[1],
            latents=self.latents,
            lengthscale=reach * median_distance(data.rows(rows[:: 1 + len(rows) // 256]), points),
            outputscale=variance,
            learn_inducing=self.learn_inducing,
            seed=self.seed,
        )
        gp.centred = self.centred_ = True
        gp.mean_module.constant.copy_(task.starting_bias(y))
        if gp.mixing is not None:
            gp.mixing.copy_(_mixing_from_labels(y, gp.mixing))
        draws = Draws(self.seed, data.device)
        # On slides, the waves would be most of the cost of a prediction, and their errors average out.
        waves = min(_WAVES, max(_WAVES // 4, len(points))) if data.store.large else _WAVES
        self.frequencies_ = draws.normal(data.width, waves)
        self.phases_ = draws.uniform(waves) * 2 * math.pi
        self.wave_noise_, self.inducing_noise_ = (_antithetic(draws, n) for n in (waves, len(points)))
        kind = EvenMinibatches if is_accelerator(data.device) else Minibatches
        batches = kind(data, y, self.batch_size, rng, weights=self._label_weights(y))
        monitor = self._monitor(data, y)
        count = len(batches.labelled)
        elbo = BagELBO(self.likelihood_, gp, count, self.kl_weight * (_NOISY_CAUTION if noisy else 1))

        def loss(bags: Bags, labels: Tensor, weights: Tensor) -> Tensor:
            posterior = gp(bags.instances)
            posterior.lazy_covariance_matrix.padding = batches.padding
            return -elbo(posterior, labels, sizes=bags.sizes, weights=weights)

        with seeded(self.seed):
            self.steps_ = descend(
                loss,
                batches,
                self._optimizer(data.width),
                self.max_steps,
                monitor,
                tolerance=self.tolerance,
                window=min(100, max(25, count // self.batch_size)),
                generator=torch.default_generator,
            )
        self.history_ = monitor.history

    def _likelihood(self, samples: int = 4) -> SoftmaxBagLikelihood | MeanBagLikelihood:
        if self.task_name_ in _LIKELIHOODS:
            return MeanBagLikelihood(_LIKELIHOODS[self.task_name_]())
        return SoftmaxBagLikelihood(**self.pooling_, samples=samples)  # type: ignore[arg-type]

    def _optimizer(self, width: int) -> torch.optim.Optimizer:
        # Adam moves every coordinate alike, and scaled columns have a deviation of 1 / sqrt(width).
        slower = {"inducing_points": 0.5 / math.sqrt(width), "covar_module": 0.3, "mixing": 0.3}
        groups = [
            {
                "params": [p],
                "lr": self.learning_rate * next((f for key, f in slower.items() if key in name), 1),
            }
            for name, p in (*self.gp_.named_parameters(), *self.likelihood_.named_parameters())
        ]
        return torch.optim.Adam(groups, fused=True)

    def _build_children(self, state: dict[str, Tensor]) -> None:
        mixing = state.get("gp_.mixing")
        points = state["gp_.variational_strategy.inducing_points"]
        self.likelihood_ = self._likelihood()
        self.gp_ = InstanceGP(
            points, len(self.learned_), latents=None if mixing is None else mixing.shape[1], lengthscale=1.0
        )
        self.gp_.centred = self.centred_

    def _floats_per_instance(self) -> int:
        return 4 * len(self.inducing_noise_) + 2 * _WAVES + 4 * len(self.learned_) + 8 * _DRAWS

    def _prior_draws(self, x: Tensor) -> Tensor:
        """``(n, draws)`` functions from the prior at unit variance (Rahimi and Recht's features)."""
        waves = torch.addmm(self.phases_, x, self.frequencies_ / self.gp_.lengthscale).cos_()
        return waves @ self.wave_noise_ * math.sqrt(2 / len(self.phases_))

    def _project(self, bags: Bags) -> Tensor:
        return self.gp_.project(bags.instances, self.gp_.whitening())

    @kept_while_frozen
    def _inducing_draws(self) -> tuple[Tensor, Tensor, Tensor]:
        """Whitened: ``(M, draws)`` of the prior and ``(M, draws, T)`` of the posterior. Then the gains."""
        gp = self.gp_
        prior = torch.linalg.solve_triangular(
            gp.whitening(), self._prior_draws(gp.inducing_points), upper=False
        )
        mean, scale, gain = gp.inducing_posterior()
        return prior, mean.T[:, None] + self.inducing_noise_[..., None] * scale.T[:, None], gain[:, 0]

    def _bag_draws(self, bags: Bags, projection: Tensor) -> Tensor:
        """``(draws, B, T)`` values. Matheron's rule turns prior functions into posterior ones."""
        prior, values, gain = self._inducing_draws()
        residual = torch.addmm(self._prior_draws(bags.instances), projection, prior, alpha=-1)
        parts = []
        step = (
            len(gain)
            if torch.compiler.is_compiling()
            else self._budget(bags.device) // (24 * residual.numel())
        )
        for terms in spans(len(gain), step):
            latent = (projection @ values[..., terms].flatten(1)).view(*residual.shape, -1)
            latent.addcmul_(residual[..., None], gain[terms]).add_(self.gp_.mean_module.constant[terms])
            parts.append(self.likelihood_.logits(latent.permute(1, 2, 0), bags.sizes))
        return self.task.by_column().activate(torch.cat(parts, -1))

    def _predict(self, bags: Bags) -> Tensor:
        return self._bag_draws(bags, self._project(bags)).mean(0)

    def _score_instances(self, bags: Bags) -> Tensor:
        return self._expected(self._project(bags))

    def _predict_and_score(self, bags: Bags) -> tuple[Tensor, Tensor]:
        projection = self._project(bags)
        return self._bag_draws(bags, projection).mean(0), self._expected(projection)

    def _expected(self, projection: Tensor) -> Tensor:
        return self.task.expected(*self.gp_.moments(projection))

    def instance_posterior(self, bags: BagsLike) -> tuple[Array, Array]:
        """The posterior mean and standard deviation of f at the instances, each ``(instances, T)``."""
        packed, give = self._accept(bags)
        mean, variance = self._by_chunks(
            lambda chunk: self.gp_.moments(self._project(chunk)), packed, True, True
        )
        return give(mean), give(variance.sqrt())

    def predict_uncertainty(self, bags: BagsLike) -> Array:
        """Return the posterior standard deviation of each probability, in the shape of `predict_proba`.

        With more than two classes, it is that of each class against the rest. For an outcome it is
        ``(B, 1)``, for the score before calibration. Covariates play no part in it.

        Args:
            bags: `Bags`, or a list of ``(instances, D)`` matrices.
        """
        packed, give = self._accept(bags)
        found = self._by_chunks(
            lambda chunk: [self._bag_draws(chunk, self._project(chunk)).std(0)], packed, False
        )[0]
        deviation = torch.zeros_like(found).index_copy_(1, self.learned_, found[:, self.learned_])
        return give(self.task.column_deviations(deviation))


def _mixing_from_labels(y: Tensor, noise: Tensor) -> Tensor:
    """Start from the labels' principal components: from a wrong sign, a rare term would not recover."""
    labels = F.normalize((y - y.nanmean(0)).nan_to_num().double(), dim=0)
    values, vectors = torch.linalg.eigh(labels.T @ labels)
    components = (vectors * values.clamp_min(0).sqrt()).flip(1)[:, : noise.shape[1]]
    components = components * components.gather(0, components.abs().argmax(0, keepdim=True)).sign()
    return F.normalize(F.pad(components, (0, noise.shape[1] - components.shape[1])) + 0.1 * noise, dim=1)


def _antithetic(draws: Draws, rows: int) -> Tensor:
    """Each draw beside its negative, which cancels the sampling error of the mean."""
    half = draws.normal(rows, _DRAWS // 2)
    return torch.cat([half, -half], 1)
