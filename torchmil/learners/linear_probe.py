"""A linear model of each bag's mean."""

from dataclasses import KW_ONLY, dataclass

import numpy as np
import torch
from torch import Tensor

from torchmil.bags import Bags
from torchmil.errors import check_count, check_positive
from torchmil.learners.core.base import Learner
from torchmil.learners.core.linear_models import fit_linear
from torchmil.learners.core.scaling import ScaledBags, area_means
from torchmil.learners.core.weighting import ClassWeight
from torchmil.runtime import upload
from torchmil.runtime.folds import assign_folds

_CS = (0.001, 0.01, 0.1, 1.0, 10.0)
# For an outcome, C is the prior variance of the score, shared among the columns.
_VARIANCES = (0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 100.0)
_FAINT_VARIANCES = (1.0,)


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
            if not self.task.is_outcome:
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
        variances = _FAINT_VARIANCES if self.task.faint else _VARIANCES
        return tuple(variance / width for variance in variances) if self.task.is_outcome else _CS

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
