"""From held-out scores to answers that mean what they say, alone or joined with covariates."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchmil.core.devices import TensorState, kept_while_frozen, to_numpy
from torchmil.core.errors import InputError
from torchmil.tasks import Scale, Task
from torchmil.tasks.conformal import conformal_record

# From held-out scores to probabilities that mean what they say.

_STEPS = 200


class Calibrator(nn.Module):
    """Scores ``(members, B, T)`` to logits ``(B, T)``, by a regression on the task's loss.

    The members' weights are positive, and the terms share them and one offset. That is all, unless it is
    ``by_term``. Then a prior lets each term depart a little from the rest:

    - A member's scores are measured from the term's usual score, and added to the term's base rate.
    - A term has a slope and an offset of its own, and a member's weight may rise or fall with its rarity.
    - A term is lowered by its strongest rival, and raised by the terms that it goes with.
    - A member that is no better than chance gets no weight.
    """

    spread: Tensor
    usual: Tensor
    base_rates: Tensor
    company: Tensor

    def __init__(self, members: int, terms: int, device: torch.device, by_term: bool = False) -> None:
        super().__init__()
        self.by_term = by_term
        self.register_buffer("spread", torch.ones(members, device=device, dtype=torch.float32))
        zeros = self.spread.new_zeros
        self.log_weights = nn.Parameter(zeros(members))
        self.offset = nn.Parameter(zeros(()))
        if by_term:
            self.register_buffer("usual", zeros(members, 1, terms))
            self.register_buffer("base_rates", zeros(terms))  # as logits
            self.register_buffer("company", zeros(terms, terms))
            self.rivalry = nn.Parameter(zeros(()))
            self.term_log_slopes = nn.Parameter(zeros(terms))
            self.term_offsets = nn.Parameter(zeros(terms))
            self.rarity_slopes = nn.Parameter(zeros(members, 1, 1))
            self.base_weight = nn.Parameter(self.spread.new_ones(()))
            self.company_weight = nn.Parameter(zeros(()))

    @property
    def shares(self) -> Tensor:
        """How much of the combined score comes from each member."""
        return self.log_weights.softmax(0)

    @kept_while_frozen
    def _line(self) -> tuple[Tensor, Tensor]:
        """The slopes for the members' scores, and the offset of their sum."""
        slopes = (self.log_weights.exp() / self.spread)[:, None, None]
        if not self.by_term:
            return slopes, self.offset
        rarity = self.base_rates.mean() - self.base_rates
        by_term = self.term_log_slopes.exp()
        slopes = slopes * (self.rarity_slopes * rarity).exp() * by_term
        return slopes, self.offset * by_term + self.term_offsets - (slopes * self.usual).sum(0)

    def forward(self, scores: Tensor) -> Tensor:
        slopes, offset = self._line()
        logits = (scores * slopes).sum(0) + offset
        if not self.by_term:
            return logits
        if logits.shape[1] > 1:
            first, second = logits.topk(2).values.split(1, 1)
            logits = logits - self.rivalry * torch.where(logits == first, second, first)
        logits = logits + self.base_weight * self.base_rates
        others = logits.detach().sigmoid()
        count = others.sum(1, keepdim=True).clamp_min(1)
        return logits + self.company_weight * (others @ self.company) / count

    def _prior(self, evenness: float, strength: float) -> Tensor:
        prior = strength * (self.log_weights.square().sum() / 8 + self.offset.square() / 200)
        prior = prior + evenness * (self.log_weights - self.log_weights.mean()).square().sum()
        if not self.by_term:
            return prior
        slopes = self.term_log_slopes.square().sum() + self.rarity_slopes.square().sum()
        shifts = self.term_offsets.square().sum() + (self.base_weight - 1).square()
        return prior + 20 * slopes + shifts + 10 * self.rivalry.square() + 20 * self.company_weight.square()

    def _measure_terms(self, scores: Tensor, y: Tensor) -> None:
        marks = y.nan_to_num()
        counts = marks.sum(0)
        rates = (counts + 0.5) / ((~y.isnan()).sum(0) + 1)
        self.usual.copy_(scores.mean(1, keepdim=True))
        self.base_rates.copy_(rates.logit())
        centred = scores - self.usual
        informative = (centred * (y - y.nanmean(0)).nan_to_num()).sum((1, 2)) > 1e-3
        self.spread.copy_(centred.flatten(1).std(1).clamp_min(0.1).where(informative, torch.inf))
        # How much likelier each term is beside another than anywhere. A pair seen once counts for nothing,
        # or a bag's own labels would vouch for each other.
        together = (marks.T @ marks - 1).clamp_min(0) + 5 * rates
        self.company.copy_((together / (counts[:, None] + 5) / rates).log().fill_diagonal_(0))

    def fit(
        self,
        scores: Tensor,
        y: Tensor,
        task: Task,
        weights: Tensor | float = 1.0,
        evenness: float = 0.0,
        strength: float = 1.0,
    ) -> Tensor:
        """Fit held-out scores, in which NaN is missing. Returns their probabilities.

        Args:
            weights: how much each label counts.
            evenness, strength: of the priors that hold the members' weights together, and near one.
        """
        known = ~(y.isnan() | scores.isnan().any(0))
        scores = torch.where(scores.isnan(), scores.nanmean((1, 2), keepdim=True).nan_to_num(), scores)
        if self.by_term:
            self._measure_terms(scores, y)
        else:
            self.spread.copy_(scores.flatten(1).std(1).clamp_min(1e-3))
        targets = task.softened(y).where(known, torch.nan)
        optimizer = torch.optim.Adam(self.parameters(), lr=0.1, betas=(0.8, 0.95), fused=True)
        for step in range(_STEPS):
            optimizer.param_groups[0]["lr"] = 0.2 * (1 - step / _STEPS)
            with torch.enable_grad():
                optimizer.zero_grad()
                loss = task.loss(self(scores), targets, weights) * len(y)
                (loss + self._prior(evenness, strength)).backward()
            optimizer.step()
        self.zero_grad()
        return task.activate(self(scores))


# Calibrate a learner's held-out scores, and join them with covariates such as age and stage.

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


# The last stage of a learner that has covariates or an outcome: from its scores to its answers.


def as_covariates(covariates: object, count: int, width: int | None = None) -> np.ndarray:
    """Checked ``(count, C)`` float64. ``width`` is that of a fitted model's, which may be 0."""
    if covariates is None:
        if width:
            raise InputError(
                f"this model was fitted with {width} covariates, so it needs them too; pass covariates=, "
                "with NaN where one is unknown"
            )
        return np.zeros((count, 0))
    if width == 0:
        raise InputError("this model was fitted without covariates, so it cannot use them; leave them out")
    try:
        matrix = to_numpy(covariates).astype(np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"covariates must be numbers, with NaN for unknown; {error}") from error
    matrix = matrix[:, None] if matrix.ndim == 1 else matrix
    if matrix.ndim != 2 or len(matrix) != count or width not in (None, matrix.shape[1]):
        raise InputError(f"covariates must have the shape ({count}, {width or 'C'}), got {matrix.shape}")
    if np.isinf(matrix).any():
        raise InputError("covariates must be finite; write NaN where one is unknown")
    return matrix


def fuse_terms(task: Task, held_out: Tensor, y: Tensor, weights: Tensor, covariates: np.ndarray) -> Fusion:
    """Join the held-out ``(B, T)`` probabilities of terms or classes with the covariates."""
    rows = (~y.isnan()).any(1).cpu()
    labels = y.cpu()[rows].double()
    scores = task.to_logits(held_out.cpu()[rows])
    known = torch.from_numpy(covariates)[rows]
    counts = weights.cpu()[rows]
    return fit_fusion(scores, known, lambda logits: task.loss(logits, labels, counts) * len(labels))


def fuse_outcome(
    scale: Scale, held_out: Tensor, y: np.ndarray, covariates: np.ndarray, groups: np.ndarray | None
) -> tuple[Fusion, Tensor | None]:
    """Calibrate held-out scores and their ``scale``. Also returns the record that intervals need."""
    rows = ~np.isnan(y).any(1)
    labels = torch.from_numpy(y[rows]).double()
    scores = held_out.cpu()[torch.from_numpy(rows)]
    known = torch.from_numpy(covariates[rows])
    fusion = fit_fusion(scores, known, lambda logits: scale.loss(logits, labels), scale.free())
    calibrated = fusion(scores, known)
    scale.settle(calibrated, labels)
    plausibility = scale.plausibility(scale(calibrated), labels)
    if plausibility is None:
        return fusion, None
    units = None if groups is None else groups[rows]
    return fusion, conformal_record(plausibility, torch.ones_like(plausibility), units)[:, :2]
