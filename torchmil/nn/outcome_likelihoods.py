"""The likelihood of a bag's number, grade or survival, given its instances' latent values."""

import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import GaussianLikelihood, Likelihood
from torch import Tensor
from torch.distributions import Distribution, Normal, Poisson

from torchmil.nn.likelihood import SoftmaxBagLikelihood


class OutcomeBagLikelihood(SoftmaxBagLikelihood):
    """Pools the latent values as for terms."""

    def marginal(self, function_dist: MultivariateNormal, sizes: Tensor) -> Distribution:
        """As in gpytorch, a distribution for each draw from the posterior: ``(samples, bags, 1)``."""
        return self._given(self._sample_logits(function_dist, sizes))


class NumberBagLikelihood(OutcomeBagLikelihood):
    """A bag's target is its pooled latent value, plus gpytorch's Gaussian noise of a learned variance."""

    def __init__(self, alpha: float = 1.0, *, size_correction: bool = False, samples: int = 4) -> None:
        super().__init__(alpha, size_correction=size_correction, samples=samples)
        self.gaussian: Likelihood = GaussianLikelihood()

    def _given(self, pooled: Tensor) -> Distribution:
        return Normal(pooled, self.gaussian.noise.sqrt(), validate_args=False)

    def _log_likelihood(self, pooled: Tensor, y: Tensor) -> Tensor:
        return self._given(pooled).log_prob(y)


class HazardBagLikelihood(OutcomeBagLikelihood):
    """A bag's pooled latent value is its log hazard, so its events follow a Poisson process.

    A target is the baseline's cumulative hazard up to the bag's time, negated if it was censored.
    """

    def _given(self, pooled: Tensor) -> Distribution:
        return Poisson(pooled.exp(), validate_args=False)

    def _log_likelihood(self, pooled: Tensor, y: Tensor) -> Tensor:
        """Up to a constant."""
        return (y > 0) * pooled - y.abs() * torch.exp(pooled.clamp_max(15))
