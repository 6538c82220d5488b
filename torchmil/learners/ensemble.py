"""Several learners, weighted and calibrated on held-out predictions."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np
import torch
from sklearn.base import clone
from torch import Tensor, nn

from torchmil.core.bags import Bags
from torchmil.core.errors import InputError, check_count
from torchmil.core.folds import calibration_folds
from torchmil.core.types import Record
from torchmil.learners import LEARNERS
from torchmil.learners.common.arguments import ClassWeight
from torchmil.learners.common.base import Learner
from torchmil.learners.common.calibration import Calibrator
from torchmil.learners.common.scaling import ScaledBags
from torchmil.learners.common.training import log_loss
from torchmil.tasks import Task, Terms

_GPMIL = {"inducing": 64, "alpha": 1.0, "kl_weight": 0.2, "tolerance": 0.05}
_ATTENTION = {"hidden": 64, "epochs": 5, "min_steps": 50, "dropout": 0.5}
_COHORT_BAGS, _COHORT_BAG_SIZE = 200, 32  # from here on, attention learns which instances to pass over
_LARGE_BAG = 128  # instances on average, from which the other members miss a few marked ones
_CLEARLY_BELOW = 0.8
_OUTCOME_EVENNESS = 0.3


@dataclass(eq=False, repr=False)
class Ensemble(Learner):
    """The default learner: `SummaryRidge` for the terms, `GPMIL` for the regions, and a `LinearProbe`.

    The members' logits are combined by a logistic regression on predictions for bags that they had
    not seen, so the probabilities are calibrated. ``Ensemble([EBMIL()])`` calibrates one learner.
    Instances are scored by the members that model them, if there are any.

    Args:
        members: unfitted learners. None of the three defaults keeps anything of a training bag. For terms
            and classes, a cohort of slides adds a small `AttentionMIL` to them, and large bags add a
            `WitnessProbe`.
        folds: for the members that have no leave-one-out prediction in closed form. By default three, or
            two for a cohort of slides.
        weigh_sources: whether to learn how much each feature source counts, with groups kept apart.
        class_weight: as for every `Learner`. It weighs the calibration, and the members that take weights.
        standardize, seed, device, memory_budget: as for every `Learner`.

    Attributes:
        members_: the members, fitted on all bags.
        history_: that of the first member that iterates, which is also the one that a callback follows.
        weights_: each member's share of the combined score. It is zero for one that has nothing to add.
        source_weights_: each feature source's share of the variance, as a multiple of an equal share.

    >>> bags = [np.full((2, 1), value) for value in (0.0, 0.5, 1.0, 8.0, 8.5, 9.0)]
    >>> Ensemble().fit(bags, [0, 0, 0, 1, 1, 1]).predict([np.full((3, 1), 8.2)]).tolist()
    [1]
    """

    learns_outcomes = True
    takes_raw_features = True  # the members scale them in their own ways

    members: Sequence[Learner] | None = None
    _: KW_ONLY
    folds: int | None = None
    weigh_sources: bool = True
    class_weight: ClassWeight = None

    def _unfitted_members(self, data: ScaledBags | None = None, task: Task | None = None) -> list[Any]:
        if self.members is None:
            shared = {"seed": self.seed, "standardize": self.standardize}
            return [LEARNERS[name](**own, **shared) for name, own in _default_members(data, task).items()]
        given = self.members if isinstance(self.members, Sequence) else ()
        if not given or not all(isinstance(member, Learner) for member in given):
            raise InputError(f"members must be a list of one or more torchmil learners, got {self.members!r}")
        return [clone(member) for member in self.members]

    def settings(self) -> Record:
        members = self.members_ if "members_" in self._modules else self._unfitted_members()
        return {**super().settings(), "members": [LEARNERS.describe(member) for member in members]}

    def check_task(self, task: Task) -> None:
        for member in self._unfitted_members():
            member.check_task(task)

    def training_options(self) -> frozenset[str]:
        members = self.members if isinstance(self.members, Sequence) else ()
        if self.members is None:
            members = self._unfitted_members()
        options = [member.training_options() for member in members if isinstance(member, Learner)]
        return frozenset().union(*options)

    def _fit(self, data: ScaledBags, y: Tensor, groups: np.ndarray | None) -> Tensor:
        check_count("folds", self.folds, 2, optional=True)
        labels = y.cpu().numpy()
        folds = calibration_folds(labels, groups, self.seed, self.folds or (2 if _is_cohort(data) else 3))
        task = self.task.for_members()
        members = self._unfitted_members(data, task)
        scores: list[Tensor] = []
        training = self._training
        quiet = replace(self._training, callback=None)
        for member in members:
            member.set_params(
                device=str(data.device), memory_budget=member.memory_budget or self._tile_budget
            )
            held_out = member.fit_terms(data.store, labels, groups, task, self.source_weights_, training)
            if member.training_options() and not self.history_:
                self.history_ = member.history_
                training = quiet
            if held_out is None and self._only_locates(member, data, y, scores):
                held_out = torch.full_like(y, 0.5)
            if held_out is None:
                held_out = member.cross_predict_terms(
                    data.store, labels, groups, folds, task, self.source_weights_, quiet
                )
            scores.append(held_out)
        self.members_ = nn.ModuleList(members)
        self.kinds_ = [LEARNERS.describe(member) for member in members]
        self.calibrator_ = self._new_calibrator()
        evenness, strength = _OUTCOME_EVENNESS, 1 / len(members)
        if self.calibrator_.by_term:  # a patient's bags are alike, and say less about the weights
            bags_per_group = 1.0 if groups is None else len(groups) / (groups.max() + 1)
            evenness, strength = (bags_per_group - 1) / 8, 1.0
        weights = self._label_weights(y)
        calibrated = self.calibrator_.fit(self._evidence(scores), y, self.task, weights, evenness, strength)
        heard = self.calibrator_.shares * self.calibrator_.spread.isfinite()
        self.weights_ = heard / heard.sum().clamp_min(1e-12)
        return calibrated

    def name_terms(self, terms: list[str]) -> None:
        super().name_terms(terms)
        for member in getattr(self, "members_", ()):
            member.name_terms([terms[term] for term in self.learned_.tolist()])

    def _only_locates(self, member: Learner, data: ScaledBags, y: Tensor, scores: list[Tensor]) -> bool:
        """Whether the default GPMIL has nothing to add to a cohort's terms, so that it needs no folds.

        It has not if even its training loss is hardly below `SummaryRidge`'s loss on unseen bags.
        """
        is_default_gpmil = self.members is None and type(member) is LEARNERS["gpmil"]
        if not is_default_gpmil or self.task.noise != "low" or not _is_cohort(data):
            return False
        return member.history_[-1]["loss"] > _CLEARLY_BELOW * float(log_loss(Terms(), scores[0], y))

    def _build_children(self, state: dict[str, Tensor]) -> None:
        given = list(self.members or ())
        members = [
            clone(given[i]) if "own" in kind and i < len(given) else LEARNERS.build(kind)
            for i, kind in enumerate(self.kinds_)
        ]
        for member in members:
            member.memory_budget = self.memory_budget
        self.members_ = nn.ModuleList(members)
        self.calibrator_ = self._new_calibrator()

    def _new_calibrator(self) -> Calibrator:
        by_term = not self.task.signed
        return Calibrator(len(self.members_), len(self.learned_), self.learned_.device, by_term)

    def facts(self) -> dict[str, str]:
        if not len(self.learned_):
            return super().facts()
        shares = zip(self._fitted_members(), self.weights_.tolist())
        members = ", ".join(f"{type(member).__name__} {share:.0%}" for member, share in shares)
        return super().facts() | {"members": members}

    def holds_training_features(self) -> bool:
        return any(member.holds_training_features() for member in self._fitted_members())

    def uses_coords(self) -> bool:
        return any(member.uses_coords() for member in self._fitted_members())

    def _floats_per_instance(self) -> int:
        return 0

    def _fitted_members(self) -> list[Any]:
        return list(self.members_)

    def _evidence(self, probabilities: list[Tensor]) -> Tensor:
        return self.task.to_logits(torch.stack(probabilities))

    def _combine(self, probabilities: list[Tensor]) -> Tensor:
        return self.task.activate(self.calibrator_(self._evidence(probabilities)))

    def _predict(self, bags: Bags) -> Tensor:
        return self._combine([member.predict_terms(bags) for member in self._fitted_members()])

    def _locators(self) -> list[int]:
        """The members that score the instances."""
        members = self._fitted_members()
        return [i for i, member in enumerate(members) if member.models_instances] or list(range(len(members)))

    def _blend(self, scores: dict[int, Tensor]) -> Tensor:
        shares = self.calibrator_.shares
        total = torch.stack([score * shares[i] for i, score in scores.items()]).sum(0)
        mean = total / torch.stack([shares[i] for i in scores]).sum()
        return mean if self.task.signed else mean.clamp_max(1)

    def _score_instances(self, bags: Bags) -> Tensor:
        return self._blend(
            {i: self._fitted_members()[i].score_instances_by_term(bags) for i in self._locators()}
        )

    def _predict_and_score(self, bags: Bags) -> tuple[Tensor, Tensor]:
        locators = self._locators()
        answers = [
            member.predict_terms_and_instances(bags) if i in locators else [member.predict_terms(bags)]
            for i, member in enumerate(self._fitted_members())
        ]
        probabilities = self._combine([answer[0] for answer in answers])
        return probabilities, self._blend({i: answers[i][1] for i in locators})


def _is_cohort(data: ScaledBags) -> bool:
    return len(data) >= _COHORT_BAGS and data.total > _COHORT_BAG_SIZE * len(data)


def _default_members(data: ScaledBags | None, task: Task | None) -> dict[str, Record]:
    """Each one's settings, by its name. The further ones pay only for the terms and classes of slides."""
    members: dict[str, Record] = {"summary-ridge": {}, "gpmil": _GPMIL, "linear-probe": {}}
    if data is None or task is None or task.noise != "low":
        return members
    if _is_cohort(data):
        members["attention-mil"] = _ATTENTION
    if data.total > _LARGE_BAG * len(data):
        members["witness-probe"] = {}
    return members
