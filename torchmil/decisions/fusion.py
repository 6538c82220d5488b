"""Calibrate a learner's held-out scores, and join them with covariates such as age and stage."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from torchmil.runtime.arrays import TensorState

_LEAST_SLOPE = 0.005  # per deviation of the scores, so that they keep their order
_SLOPE_PRECISION = 0.25
_SHRINKAGE = 0.5  # beside covariates, the slope gives up this many of its standard errors
_WEIGHT_PRECISION = 4.0  # of the prior on the weight of a standardised covariate
_GAP_SIZE = 0.3  # that a value is unknown counts as this much of a covariate


class Fusion(TensorState):
    """A linear model from ``(B, T)`` scores and ``(B, C)`` covariates to ``(B, T)`` logits, in float64.

    An unknown covariate counts as the usual one, and has a weight of its own for being unknown. The scores
    have one positive slope, which falls to nearly nothing if they add nothing to the covariates.

    Attributes:
        usual, spread: the mean of each column of scores, and their deviation.
        centre, factor: what standardises the covariates.
        gaps: the share of each covariate's values that was unknown in training.
    """

    usual: Tensor
    spread: Tensor
    centre: Tensor
    factor: Tensor
    gaps: Tensor
    slope: Tensor
    weights: Tensor
    bias: Tensor

    def standardised(self, scores: Tensor) -> Tensor:
        """Scores in deviations from the usual one. One that is missing is the usual one."""
        return ((scores.double() - self.usual) / self.spread).nan_to_num()

    def design(self, covariates: Tensor) -> Tensor:
        """``(B, 2 C)``: the standardised covariates, and which of them are unknown."""
        values = ((covariates - self.centre) * self.factor).nan_to_num()
        return torch.cat([values, covariates.isnan().double() - self.gaps], 1)

    def forward(self, scores: Tensor, covariates: Tensor) -> Tensor:
        return self.slope * self.standardised(scores) + self.design(covariates) @ self.weights + self.bias


def fit_fusion(
    scores: Tensor, covariates: Tensor, loss: Callable[[Tensor], Tensor], free: Sequence[Tensor] = ()
) -> Fusion:
    """Minimise a ``loss`` of the logits, which is a sum over the bags, and may depend on ``free`` too."""
    scores = scores.double()
    usual = scores.nanmean(0).nan_to_num()
    centre = covariates.nanmean(0).nan_to_num()
    deviation = (covariates - centre).square().nanmean(0).sqrt().nan_to_num()
    factor = torch.where(deviation > 1e-9 * centre.abs(), 1 / deviation, 0)
    spread = (scores - usual).square().nanmean().sqrt().nan_to_num().clamp_min(1e-6)
    gaps = covariates.isnan().double().mean(0)
    state = {"usual": usual, "spread": spread, "centre": centre, "factor": factor, "gaps": gaps}
    standardised = Fusion(state).standardised(scores)
    design = Fusion(state).design(covariates)
    precision = torch.cat([_precision(covariates, deviation), torch.full_like(gaps, _GAP_SIZE**-2)])
    raw_slope = scores.new_zeros(())
    weights = scores.new_zeros(design.shape[1], scores.shape[1])
    bias = torch.zeros_like(usual)

    shrinkage = 0.0

    def slope() -> Tensor:
        return F.softplus(raw_slope) + _LEAST_SLOPE

    def objective(slope: Tensor) -> Tensor:
        prior = _SLOPE_PRECISION * slope.square() + (precision @ weights.square()).sum()
        prior = prior + bias.square().sum() / 100
        return loss(slope * standardised + design @ weights + bias) + prior / 2 + shrinkage * slope

    _minimise(lambda: objective(slope()), [raw_slope, weights, bias, *free])
    if covariates.shape[1]:
        # Scores that say nothing would get a positive slope half of the time, and blur the covariates.
        shrinkage = _SHRINKAGE * float(
            torch.autograd.functional.hessian(objective, slope()).clamp_min(0).sqrt()
        )
        _minimise(lambda: objective(slope()), [raw_slope, weights, bias, *free])
    return Fusion(state | {"slope": slope(), "weights": weights, "bias": bias})


def _precision(covariates: Tensor, deviation: Tensor) -> Tensor:
    """Of each covariate's prior. That of a mark of 0 and 1 is on its step, so a rare one counts little."""
    is_mark = ((covariates == 0) | (covariates == 1) | covariates.isnan()).all(0)
    return torch.where(is_mark, 1 / deviation.square().clamp_min(1e-6), 1) * _WEIGHT_PRECISION


def _minimise(objective: Callable[[], Tensor], tensors: list[Tensor]) -> None:
    """Change the tensors in place."""
    tensors = [each.requires_grad_() for each in tensors if each.numel()]
    optimizer = torch.optim.LBFGS(tensors, max_iter=200, line_search_fn="strong_wolfe", tolerance_change=1e-7)

    def step() -> Tensor:
        optimizer.zero_grad()
        value = objective()
        value.backward()
        return value.detach()

    optimizer.step(step)
    for each in tensors:
        each.requires_grad_(False).grad = None
