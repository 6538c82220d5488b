"""A sparse variational Gaussian process over instances, the likelihoods of a bag, and their ELBO."""

from typing import Any

import torch
import torch.nn.functional as F
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import RBFKernel, ScaleKernel
from gpytorch.likelihoods import Likelihood
from gpytorch.means import ConstantMean
from gpytorch.mlls import VariationalELBO
from gpytorch.models import ApproximateGP
from gpytorch.variational import MeanFieldVariationalDistribution, VariationalStrategy
from linear_operator import LinearOperator
from linear_operator.operators import DiagLinearOperator
from torch import Tensor, nn
from torch.distributions import Bernoulli, Poisson

from torchmil.core.bags import bag_logsumexp, bag_mean
from torchmil.core.devices import Draws, at_least_float32, full_precision, kept_while_frozen, upload
from torchmil.core.errors import InputError, check_count, check_positive
from torchmil.kernels.distances import squared_distance

# A sparse variational GP over instances, with one latent function per term.

_JITTER = 1e-3  # of the unit-variance kernel; it also bounds the growth of rounding errors


class InducedCovariance(LinearOperator):
    """For each term t, A diag(scale[t]^2) A^T + diag(gain[t]^2 residual), never formed.

    ``A (n, M)`` is shared by the terms. A sample draws the M inducing values and projects them, so the
    instances of a bag are correlated, at a cost that is linear in n.

    Attributes:
        padding: how many of the last instances only fill up a batch. They use up no random numbers, so that
            the others' draws do not depend on them.
    """

    padding = 0

    def __init__(self, projection: Tensor, scale: Tensor, residual: Tensor, gain: Tensor) -> None:
        super().__init__(projection, scale, residual, gain)
        self.projection, self.scale, self.residual, self.gain = projection, scale, residual, gain

    def _size(self) -> torch.Size:
        return torch.Size([len(self.scale), len(self.projection), len(self.projection)])

    def _transpose_nonbatch(self) -> "InducedCovariance":
        return self

    def _matmul(self, rhs: Tensor) -> Tensor:
        induced = self.projection @ (self.scale.square()[..., None] * (self.projection.T @ rhs))
        return induced + (self.gain.square() * self.residual)[..., None] * rhs

    def _diagonal(self) -> Tensor:
        return self.scale.square() @ self.projection.square().T + self.gain.square() * self.residual

    def variance_of_means(self, sizes: Tensor) -> Tensor:
        """``(terms, bags)``: that of the mean over each bag's instances."""
        induced = self.scale.square() @ bag_mean(self.projection, sizes).square().T
        return induced + self.gain.square() * (bag_mean(self.residual[:, None], sizes)[:, 0] / sizes)

    def _getitem(self, row_index: Any, col_index: Any, *batch_indices: Any) -> LinearOperator:
        from linear_operator import to_linear_operator

        return to_linear_operator(self.to_dense()[(*batch_indices, row_index, col_index)])

    def zero_mean_mvn_samples(self, num_samples: int) -> Tensor:
        (count, inducing), terms = self.projection.shape, len(self.scale)
        # Terms share their noise. The likelihood treats each term alone, so no expectation changes.
        noise = torch.randn(inducing + count - self.padding, num_samples, 1, device="cpu")
        noise = upload(F.pad(noise, (0, 0, 0, 0, 0, self.padding)), self.projection.device)
        noise = noise.to(self.projection.dtype)
        values = (noise[:inducing] * self.scale.T[:, None]).flatten(1)
        draws = (self.projection @ values).view(count, num_samples, terms)
        draws = torch.addcmul(draws, noise[inducing:] * self.residual.sqrt()[:, None, None], self.gain[:, 0])
        return draws.permute(1, 2, 0)


class _SharedStrategy(VariationalStrategy):
    """Whitened inference with one kernel matrix for all terms, and no cache to go stale after ``.to()``."""

    @property
    def variational_distribution(self) -> MultivariateNormal:
        return self._variational_distribution()

    @property
    def prior_distribution(self) -> MultivariateNormal:
        zeros = torch.zeros_like(self._variational_distribution.variational_mean)
        return MultivariateNormal(zeros, DiagLinearOperator(torch.ones_like(zeros)))

    def kl_divergence(self) -> Tensor:
        """The closed form for two diagonal Gaussians, which is far quicker than the general one."""
        posterior = self._variational_distribution
        variance = posterior.variational_stddev.square()
        return (variance + posterior.variational_mean.square() - variance.log() - 1).sum(-1) / 2

    @full_precision
    def __call__(self, x: Tensor, prior: bool = False, **kwargs: object) -> MultivariateNormal:
        x = x.to(self.inducing_points.dtype)
        if prior:
            return self.model.forward(x)
        return self.model.posterior(self.model.project(x, self.model.whitening()))


class _UnbatchedScale(ScaleKernel):
    """Working out the shape of a batch would import sympy, which takes a tenth of a short command's time."""

    batch_shape = torch.Size()


class InstanceGP(ApproximateGP):
    """A sparse variational Gaussian process over instances, with one latent function per term.

    Call it on ``(n, D)`` instances. It returns the posterior, a gpytorch ``MultivariateNormal`` whose mean
    is ``(terms, n)``. Gradients reach the instances, so an encoder before it can be trained too.

    The terms share an RBF kernel and the inducing points. Each has a constant mean, and a mean-field
    posterior over its whitened inducing values. Train it with `SoftmaxBagLikelihood` and `BagELBO`.

    Args:
        inducing_points: ``(M, D)`` points, such as k-means centres of the instances.
        terms: the number of terms.
        latents: if given, the terms are correlated: each is a mixture of this many shared functions.
        lengthscale: the kernel's starting length scale; by default the median distance between the
            inducing points.
        outputscale: the starting prior variance.
        learn_inducing: whether the inducing points are trained.
        seed: the seed for the starting mixture weights, which only ``latents`` uses.

    Before training, the posterior has the prior's variance:

    >>> posterior = InstanceGP(torch.eye(4), terms=2, outputscale=7.0)(torch.zeros(5, 4))
    >>> tuple(posterior.mean.shape), round(posterior.variance.mean().item(), 2)
    ((2, 5), 7.0)
    """

    centred = False  # a promise that the instances lie around the origin, which saves copying them

    def __init__(
        self,
        inducing_points: Tensor,
        terms: int,
        *,
        latents: int | None = None,
        lengthscale: float | Tensor | None = None,
        outputscale: float = 7.0,
        learn_inducing: bool = True,
        seed: int = 0,
    ) -> None:
        check_count("terms", terms)
        check_count("latents", latents, optional=True)
        check_positive("outputscale", outputscale)
        if inducing_points.ndim != 2:
            raise InputError(f"inducing_points must be (M, D), got {tuple(inducing_points.shape)}")
        points = at_least_float32(inducing_points.detach())
        posterior = MeanFieldVariationalDistribution(len(points), torch.Size([latents or terms]))
        super().__init__(_SharedStrategy(self, points, posterior, learn_inducing_locations=learn_inducing))
        self.mean_module = ConstantMean(batch_shape=torch.Size([terms]))
        self.covar_module = _UnbatchedScale(RBFKernel())
        self.mixing = None
        if latents is not None:
            start = Draws(seed, points.device).normal(terms, latents)
            self.mixing = nn.Parameter(start / start.norm(dim=1, keepdim=True))
        self.to(points.device, points.dtype)
        if lengthscale is None:
            lengthscale = median_distance(points, points)
        self.covar_module.base_kernel.lengthscale = torch.as_tensor(lengthscale, device=points.device)
        self.covar_module.outputscale = points.new_tensor(outputscale)

    @property
    def inducing_points(self) -> Tensor:
        return self.variational_strategy.inducing_points

    @property
    def lengthscale(self) -> Tensor:
        return self.covar_module.base_kernel.lengthscale[0, 0]

    def forward(self, x: Tensor) -> MultivariateNormal:
        """The prior."""
        terms = len(self.mean_module.constant)
        gain = 1.0 if self.mixing is None else self.mixing.square().sum(1)[:, None, None]
        return MultivariateNormal(self.mean_module(x), self.covar_module(x).expand(terms, -1, -1) * gain)

    @kept_while_frozen
    def _kernel_terms(self) -> tuple[Tensor | None, Tensor, Tensor, Tensor]:
        """The kernel's exponent is offsets + x @ slopes - rate |x|^2, for x measured from the origin."""
        origin = None if self.centred else self.inducing_points.detach().mean(0)
        points = self.inducing_points if origin is None else self.inducing_points - origin
        rate = self.lengthscale.pow(-2) / 2
        return origin, rate, (2 * rate * points).T, -rate * points.square().sum(1)

    def _correlation(self, x: Tensor) -> Tensor:
        """The kernel at unit variance between ``x`` and the inducing points, ``(n, M)``."""
        origin, rate, slopes, offsets = self._kernel_terms()
        x = x if origin is None else x - origin
        exponent = torch.addmm(offsets, x, slopes)
        exponent -= rate * torch.linalg.vector_norm(x, dim=1, keepdim=True).square()
        exponent.detach().clamp_(-30, 0)  # against rounding and denormal numbers, so it needs no gradient
        return exponent.exp_()

    @kept_while_frozen
    def whitening(self) -> Tensor:
        """L, the Cholesky factor of the inducing points' correlation."""
        matrix = self._correlation(self.inducing_points)
        eye = torch.eye(len(matrix), device=matrix.device, dtype=torch.float64)
        return torch.linalg.cholesky_ex(matrix.double() + _JITTER * eye).L.to(matrix.dtype)

    def project(self, x: Tensor, whitening: Tensor) -> Tensor:
        """A = k(x, Z) L^-T, ``(n, M)``: how the whitened inducing values bear on each instance."""
        # A product is several times as fast as a solve for each instance, and ONNX has it.
        return self._correlation(x) @ _inverse_factor(whitening).T

    def moments(self, projection: Tensor) -> tuple[Tensor, Tensor]:
        """The `posterior`'s mean and variance as plain tensors, each ``(n, terms)``."""
        mean, scale, gain = self.inducing_posterior()
        squares = projection.square()
        residual = (1 - squares.sum(1, keepdim=True)).clamp_min(_JITTER)
        return (
            projection @ mean.T + self.mean_module.constant,
            squares @ scale.square().T + residual * gain.square().T,
        )

    def posterior(self, projection: Tensor) -> MultivariateNormal:
        """The posterior over the instances that `project` gave ``(n, M)`` for."""
        mean, scale, gain = self.inducing_posterior()
        residual = (1 - projection.square().sum(1)).clamp_min(_JITTER)
        return MultivariateNormal(
            (projection @ mean.T + self.mean_module.constant).T,
            InducedCovariance(projection, scale, residual, gain),
        )

    def inducing_posterior(self) -> tuple[Tensor, Tensor, Tensor]:
        """Each term's mean and deviation of the inducing values ``(T, M)``, and prior deviation ``(T, 1)``.

        A mixture of independent mean-field functions is mean-field again, so correlated terms need
        none of the (terms x instances)^2 covariance that gpytorch's LMC strategy builds.
        """
        posterior, amplitude = (
            self.variational_strategy._variational_distribution,
            self.covar_module.outputscale.sqrt(),
        )
        mean, scale = posterior.variational_mean, posterior.variational_stddev
        gain = torch.ones_like(mean[:, :1])
        if self.mixing is not None:
            mean, scale = self.mixing @ mean, (self.mixing.square() @ scale.square()).sqrt()
            gain = self.mixing.norm(dim=1, keepdim=True)
        return mean * amplitude, scale * amplitude, gain * amplitude


def _inverse_factor(lower: Tensor) -> Tensor:
    """The inverse of a lower triangular matrix, by way of float64."""
    eye = torch.eye(len(lower), device=lower.device, dtype=torch.float64)
    return torch.linalg.solve_triangular(lower.double(), eye, upper=False).to(lower.dtype)


def median_distance(a: Tensor, b: Tensor) -> Tensor:
    """The median of the distances above zero between two sets of rows, or 1 if there are none."""
    squared = squared_distance(a, b).flatten()
    zeros = (squared <= 1e-10 * squared.max()).sum()
    middle = ((zeros + len(squared)) // 2).clamp_max(len(squared) - 1)
    median = squared.sort().values.gather(0, middle[None])[0].sqrt()
    return torch.where(median > 0, median, 1.0)


# The likelihood of a bag's terms given its instances' latent values, and the ELBO over bags.


class SoftmaxBagLikelihood(Likelihood):
    """The likelihood P(term | bag) = sigmoid(logsumexp(alpha f) / alpha) of its instances' latent values f.

    Call it on latent values ``(..., terms, instances)``, packed one bag after another as in `Bags`, with
    the ``(B,)`` bag sizes as ``sizes``. It returns a ``Bernoulli`` of shape ``(..., B, terms)``. Called on
    the posterior of an `InstanceGP`, it averages over draws from that and gives ``(B, terms)``.

    Args:
        alpha: the sharpness of the pooling. The larger it is, the closer the pooling is to a maximum.
        size_correction: whether to subtract ln(n) / alpha from the logit of a bag of n instances, so that
            a bag does not score higher merely for being large.
        samples: the number of Monte Carlo draws per expectation. They use torch's global CPU generator.

    Three instances with f = 0 give sigmoid(ln 3), or one half with the correction:

    >>> f, sizes = torch.zeros(1, 3), torch.tensor([3])
    >>> SoftmaxBagLikelihood()(f, sizes=sizes).probs
    tensor([[0.7500]])
    >>> SoftmaxBagLikelihood(size_correction=True)(f, sizes=sizes).probs
    tensor([[0.5000]])
    """

    def __init__(self, alpha: float = 1.0, *, size_correction: bool = False, samples: int = 4) -> None:
        super().__init__()
        check_positive("alpha", alpha)
        check_count("samples", samples)
        self.alpha, self.size_correction, self.samples = alpha, size_correction, samples

    def logits(self, function_samples: Tensor, sizes: Tensor) -> Tensor:
        """Pool latent values ``(..., terms, instances)`` into logits ``(..., bags, terms)``."""
        values = self.alpha * function_samples.movedim(-1, 0)
        return (bag_logsumexp(values, sizes, mean=self.size_correction) / self.alpha).movedim(0, -2)

    def forward(self, function_samples: Tensor, sizes: Tensor, **kwargs: object) -> Bernoulli:
        return Bernoulli(logits=self.logits(function_samples, sizes), validate_args=False)

    @full_precision
    def _sample_logits(self, function_dist: MultivariateNormal, sizes: Tensor) -> Tensor:
        # gpytorch's own sampler drops the covariance between instances while training.
        return self.logits(function_dist.rsample(torch.Size([self.samples])), sizes)

    def _log_probs(self, observations: Tensor, function_dist: MultivariateNormal, sizes: Tensor) -> Tensor:
        logits = self._sample_logits(function_dist, sizes)
        if observations.shape != logits.shape[1:]:
            raise InputError(
                f"targets must be (bags, terms) = {tuple(logits.shape[1:])}, got {tuple(observations.shape)}"
            )
        y = observations.to(logits.dtype)
        return F.logsigmoid(logits * (2 * y.nan_to_num() - 1)) * ~y.isnan()

    def expected_log_prob(
        self, observations: Tensor, function_dist: MultivariateNormal, sizes: Tensor
    ) -> Tensor:
        """E[log P(y | f)] for ``(bags, terms)`` labels of 0 and 1. NaN is unknown, and gives zero."""
        return self._log_probs(observations, function_dist, sizes).mean(0)

    def log_marginal(self, observations: Tensor, function_dist: MultivariateNormal, sizes: Tensor) -> Tensor:
        """log E[P(y | f)], shaped as in `expected_log_prob`."""
        log_probs = self._log_probs(observations, function_dist, sizes)
        return log_probs.logsumexp(0) - log_probs.new_tensor(len(log_probs)).log()

    def marginal(self, function_dist: MultivariateNormal, sizes: Tensor) -> Bernoulli:
        """P(term | bag), ``(bags, terms)``, averaged over the posterior."""
        return Bernoulli(self._sample_logits(function_dist, sizes).sigmoid().mean(0), validate_args=False)


class BagELBO(VariationalELBO):
    """The evidence lower bound (ELBO) per training bag, summed over the terms. Minimise its negative.

    Call it as ``elbo(gp(bags.instances), y, sizes=bags.sizes)``, where ``y`` is ``(B, terms)`` with 1, 0,
    or NaN for unknown. ``weights`` in that shape say how much each label counts. It returns a scalar.
    gpytorch's own ELBO divides by the number of instances, but this likelihood has one factor per bag.

    Do not register it as a submodule: it holds the model, whose state would then be saved twice.

    Args:
        likelihood: a `SoftmaxBagLikelihood`.
        model: an `InstanceGP`.
        num_bags: the number of bags in the whole training set, not in one batch.
        beta: the weight of the Kullback-Leibler divergence from the prior.

    If f is nearly 0 everywhere, a bag of three is positive with probability 0.75, and ln 0.75 is -0.29:

    >>> from torchmil.nn import InstanceGP
    >>> gp = InstanceGP(torch.eye(4), terms=1, outputscale=1e-8)
    >>> elbo = BagELBO(SoftmaxBagLikelihood(), gp, num_bags=1)
    >>> round(elbo(gp(torch.zeros(3, 4)), torch.ones(1, 1), sizes=torch.tensor([3])).item(), 2)
    -0.29
    """

    def __init__(self, likelihood: Likelihood, model: Any, num_bags: int, beta: float = 1.0) -> None:
        super().__init__(likelihood, model, num_data=num_bags, beta=beta)

    @full_precision
    def forward(
        self,
        approximate_dist_f: MultivariateNormal,
        target: Tensor,
        sizes: Tensor,
        weights: Tensor | float = 1.0,
    ) -> Tensor:
        fit = (self.likelihood.expected_log_prob(target, approximate_dist_f, sizes) * weights).sum() / len(
            sizes
        )
        return fit - self.model.variational_strategy.kl_divergence().sum() * self.beta / self.num_data


# The likelihood of a bag's number, grade or survival, given its instances' latent values.

_HIGHEST_LOG_RATE = 15.0


class HazardLikelihood(Likelihood):
    """The latent value is a log hazard, so that events follow a Poisson process.

    An observation is the baseline's cumulative hazard up to the bag's time, negated if it was censored.
    """

    def forward(self, function_samples: Tensor, **kwargs: object) -> Poisson:
        return Poisson(function_samples.exp(), validate_args=False)

    def expected_log_prob(self, observations: Tensor, function_dist: MultivariateNormal) -> Tensor:
        """In closed form, up to a constant."""
        log_rate = function_dist.mean + function_dist.lazy_covariance_matrix.diagonal() / 2
        expected = observations.abs() * log_rate.clamp_max(_HIGHEST_LOG_RATE).exp()
        return (observations > 0) * function_dist.mean - expected


class MeanBagLikelihood(Likelihood):
    """Any gpytorch likelihood of one value, applied to the mean of each bag's latent values.

    Unlike a soft maximum, a mean lets an instance lower the answer as well as raise it. It is Gaussian too,
    so its expectations need no samples.
    """

    def __init__(self, of_mean: Likelihood) -> None:
        super().__init__()
        self.of_mean = of_mean

    def logits(self, function_samples: Tensor, sizes: Tensor) -> Tensor:
        """Pool latent values ``(..., 1, instances)`` into ``(..., bags, 1)``."""
        return bag_mean(function_samples.movedim(-1, 0), sizes).movedim(0, -2)

    def forward(self, function_samples: Tensor, sizes: Tensor, **kwargs: Any) -> Any:
        return self.of_mean.forward(self.logits(function_samples, sizes)[..., 0])

    def expected_log_prob(
        self, observations: Tensor, function_dist: MultivariateNormal, sizes: Tensor
    ) -> Tensor:
        """For ``(bags, 1)`` targets and the posterior of an `InstanceGP`. NaN is unknown, and gives zero."""
        variance = function_dist.lazy_covariance_matrix.variance_of_means(sizes)[0]
        means = MultivariateNormal(self.logits(function_dist.mean, sizes)[:, 0], DiagLinearOperator(variance))
        return (
            self.of_mean.expected_log_prob(observations[:, 0].nan_to_num(), means)[:, None]
            * ~observations.isnan()
        )
