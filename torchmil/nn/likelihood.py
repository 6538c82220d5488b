"""The likelihood of a bag's terms given its instances' latent values, and the ELBO over bags."""

from typing import Any

import torch
import torch.nn.functional as F
from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import Likelihood
from gpytorch.mlls import VariationalELBO
from torch import Tensor
from torch.distributions import Bernoulli

from torchmil.bags.segments import bag_logsumexp
from torchmil.errors import InputError, check_count, check_positive
from torchmil.runtime import full_precision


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

    def forward(self, function_samples: Tensor, sizes: Tensor, **kwargs: Any) -> Bernoulli:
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
