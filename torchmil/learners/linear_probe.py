"""A linear model of each bag's mean."""

from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np
import torch
from torch import Tensor

from torchmil.core.bags import Bags
from torchmil.core.devices import upload
from torchmil.core.errors import check_count, check_positive
from torchmil.core.folds import assign_folds
from torchmil.learners.common.arguments import ClassWeight
from torchmil.learners.common.base import Learner
from torchmil.learners.common.scaling import ScaledBags, area_means
from torchmil.tasks import Task

# Many L2-penalised linear models at once, on any task's loss.

_STEPS = 25


def fit_linear(
    x: Tensor, y: Tensor, used: Tensor, penalties: Sequence[float], task: Task
) -> Iterator[tuple[Tensor, Tensor]]:
    """For each C in rising order, the weights ``(F, D, T)`` and the biases ``(F, 1, T)`` of F fits.

    Fit f minimises C x its loss on the centred ``x (B, D)``, plus half the squared weights. Each label counts
    as much as ``used (F, B, T)`` says. It takes conjugate gradient steps along the principal axes of x, where
    the curvature is nearly diagonal, and starts from the solution for the C before.
    """
    left, singular, axes = torch.linalg.svd(x, full_matrices=False)
    design = torch.cat([left * singular, torch.ones_like(x[:, :1])], 1)
    known = used * ~y.isnan()
    target = y.nan_to_num()
    rate = ((target * known).sum(1) + 0.5) / (known.sum(1) + 1)
    coupled = task.coupled
    theta = x.new_zeros(len(used), design.shape[1], y.shape[1])
    theta[:, -1] = task.to_logits(rate)
    logits = design @ theta
    lengths = design.square().sum(0)[:, None]

    def total(values: Tensor) -> Tensor:
        """Each term is a problem of its own, unless a softmax couples them."""
        return values.sum((1, 2) if coupled else 1, keepdim=True)

    for c in penalties:
        penalty = torch.cat([torch.full_like(singular, 1 / c), singular.new_full((1,), 1e-6)])[:, None]
        direction = torch.zeros_like(theta)
        before = torch.zeros_like(theta)
        progress = theta.new_ones(())
        for _ in range(_STEPS):
            slopes, curvature = (each * known for each in task.derivatives(logits, target))
            gradient = design.T @ slopes + penalty * theta
            scaled = gradient / (lengths * curvature.mean(1, keepdim=True) + penalty)
            direction = (total(scaled * (gradient - before)) / progress).clamp(0, 10) * direction - scaled
            before = gradient
            progress = total(scaled * gradient).clamp_min(1e-20)
            change = design @ direction
            bend = curvature * change.square()
            if coupled:
                p = task.activate(logits)
                bend = p * known * (change - (p * change).sum(2, keepdim=True)).square()
            step = -total(gradient * direction) / (
                total(bend) + total(penalty * direction.square())
            ).clamp_min(1e-20)
            # Newton's step overshoots where the curvature changes along it, so logits move by at most 4.
            limit = 4 / change.abs().amax((1, 2) if coupled else 1, keepdim=True).clamp_min(1e-10)
            step = step.clamp(-limit, limit)
            theta = theta + step * direction
            logits = logits + step * change
        yield axes.T @ theta[:, :-1], theta[:, -1:]


# The learner.

_CS = (0.001, 0.01, 0.1, 1.0, 10.0)
# For noisy labels, C is the prior variance of the score, shared among the columns.
_VARIANCES = {"high": (0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 100.0), "extreme": (1.0,)}


@dataclass(eq=False, repr=False)
class LinearProbe(Learner):
    """A logistic regression on the standardised mean of each bag's instances, weighted by their areas.

    It is the baseline that any multiple-instance learner should beat. An instance scores as a bag of one.
    For numbers and grades it is a ridge regression, and for survival a ridge Cox model in its Poisson form.

    Args:
        C: the inverse weight of the L2 penalty, as in scikit-learn. By default it is cross-validated.
        folds: for that choice, and for held-out predictions. They never split a group.
        class_weight, standardize, seed, device, memory_budget: as for every `Learner`.

    Attributes:
        C_: the value that was used.

    >>> bags = [np.full((2, 1), value) for value in (0.0, 1.0, 8.0, 9.0)]
    >>> LinearProbe().fit(bags, ["low", "low", "high", "high"]).predict(bags).tolist()
    ['low', 'low', 'high', 'high']
    """

    learns_outcomes = True

    C: float | None = None
    _: KW_ONLY
    folds: int = 3
    class_weight: ClassWeight = None

    def _fit(self, data: ScaledBags, y: Tensor, groups: np.ndarray | None) -> Tensor:
        check_positive("C", self.C, optional=True)
        check_count("folds", self.folds, 2)
        means = data.area_means()
        origin = means.mean(0)
        spread = means.std(0, correction=0)
        spread = spread if self.standardize else spread.square().mean().sqrt().expand_as(spread)
        scale = torch.where(spread > 1e-6 / data.width**0.5, 1 / spread, 0)
        for name, run in data.sources.items():  # standardising has undone an ensemble's weights
            scale[run] *= self.source_weights_[name] ** 0.5
        several = groups is not None and groups.max() > 0
        folds = upload(
            assign_folds(y.cpu().numpy(), groups if several else None, self.folds, self.seed), y.device
        )
        # One fit without each fold, and a last one on everything.
        counts = self._label_weights(y)
        used = (folds != torch.arange(self.folds + 1, device=y.device)[:, None])[..., None] * counts
        choices = self._choices(data.width)
        x = (means - origin) * scale
        fits = []
        for weights, bias in fit_linear(x, y, used, choices, self.task):
            logits = (x @ weights + bias).take_along_dim(folds[None, :, None], 0)[0]
            fault = self.task.loss(logits, y, counts) / y.shape[1]
            if not self.task.signed:
                fault = _misranking(logits, y, folds) + 1e-3 * fault
            fits.append((fault, weights[-1], bias[-1, 0], logits))
        best = int(torch.stack([fit[0] for fit in fits]).argmin())
        _, weights, bias, logits = fits[best]
        self.C_ = choices[best]
        self.weights_ = weights * scale[:, None]
        self.bias_ = bias - origin @ self.weights_
        return self.task.activate(logits)

    def _choices(self, width: int) -> tuple[float, ...]:
        if self.C is not None:
            return (self.C,)
        if self.task.noise == "low":
            return _CS
        return tuple(variance / width for variance in _VARIANCES[self.task.noise])

    def _floats_per_instance(self) -> int:
        return self.n_features_in_ + 2 * len(self.bias_)

    def _predict(self, bags: Bags) -> Tensor:
        return self.task.activate(area_means(bags) @ self.weights_ + self.bias_)


def _misranking(logits: Tensor, y: Tensor, folds: Tensor) -> Tensor:
    """1 - ROC AUC within the folds, averaged over the terms.

    On new patients a weak penalty often ranks best but is overconfident, so the loss would not choose it.
    """
    order = logits.argsort(dim=0, stable=True)
    ranked = y.gather(0, order)
    fold = folds[order]
    wrong = pairs = torch.zeros_like(logits[0])
    for number in range(int(folds.max()) + 1):
        positive, negative = ((ranked == value) & (fold == number) for value in (1, 0))
        wrong = wrong + (positive.cumsum(0) * negative).sum(0)
        pairs = pairs + positive.sum(0) * negative.sum(0)
    return (wrong / pairs).nanmean().nan_to_num()
