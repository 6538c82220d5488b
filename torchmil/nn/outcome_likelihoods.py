"""The likelihood of a bag's number, grade or survival, given its instances' latent values."""

from typing import Any

from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import Likelihood
from linear_operator.operators import DiagLinearOperator
from torch import Tensor
from torch.distributions import Poisson

from torchmil.bags.segments import bag_mean

_HIGHEST_LOG_RATE = 15.0


class HazardLikelihood(Likelihood):
    """The latent value is a log hazard, so that events follow a Poisson process.

    An observation is the baseline's cumulative hazard up to the bag's time, negated if it was censored.
    """

    def forward(self, function_samples: Tensor, **kwargs: Any) -> Poisson:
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
