"""The contract that every learner keeps. A learner itself only maps scaled bags to terms."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import clone
from torch import Tensor

from torchmil.bags import Bags
from torchmil.decisions.familiarity import signatures
from torchmil.decisions.folds import calibration_folds
from torchmil.decisions.sets import conformal_record
from torchmil.errors import InputError, check_count
from torchmil.io.atomic import PathLike
from torchmil.learners.core.answering import Answering
from torchmil.learners.core.arguments import (
    BagsLike,
    Problem,
    check_other_patients,
    hold_out,
    pose,
    pose_validation,
    weighted,
)
from torchmil.learners.core.checkpoints import Checkpoint
from torchmil.learners.core.files import write_learner
from torchmil.learners.core.monitor import Callback, Training
from torchmil.learners.core.readout import fuse_outcome, fuse_terms
from torchmil.learners.core.scaling import ScaledBags
from torchmil.learners.core.survey import Survey, surveyed
from torchmil.runtime import resolve_device, upload
from torchmil.runtime.ranks import present_ranks
from torchmil.tasks import Task

_SAMPLED_BAGS, _SAMPLED_INSTANCES = 32, 64


class Learner(Answering):
    """Learns from bags with bag-level labels.

    ``bags`` is a `Bags` or a list of 2-D arrays. NumPy in gives NumPy out; tensors and `Bags` give
    detached tensors on their own device. A ``y`` of shape ``(B, T)`` is multi-label, with NaN for
    unknown; a 1-D ``y`` holds classes, as in scikit-learn.

    Every learner takes these arguments:
        standardize: scale each column, and give each source the same variance. If false, one
            factor scales all columns.
        seed: the only source of randomness.
        device: where to compute. By default, where the training bags are.
        memory_budget: bytes of working memory per chunk. It changes results only by rounding.

    Those that train on a loss also take:
        class_weight: "balanced", or a weight for some of the classes, or for the positives of some terms.
    """

    held_out_confidences: Tensor | None = None  # of the last fit's bags. No file keeps them

    def fit(
        self,
        bags: BagsLike,
        y: Any,
        *,
        groups: Any = None,
        terms: Sequence[str] | None = None,
        task: str = "terms",
        validation: tuple[BagsLike, Any] | float | None = None,
        patience: int | None = 10,
        callback: Callback | None = None,
        checkpoint: PathLike | Checkpoint | None = None,
        distributed: bool = False,
        covariates: Any = None,
        grades: Sequence[Any] | None = None,
        sample_weight: Any = None,
    ) -> Self:
        """Fit all terms together.

        Args:
            bags: `Bags`, a list of ``(instances, D)`` matrices, or what `io.open_bags` gives.
            y: one class per bag, a ``(B, T)`` matrix, or `Labels`. Those are matched to named bags by name.
            groups: one name per row of ``y``, such as a patient. Inner folds never split a group, nor a
                patient that `Labels` name.
            terms: names for the columns of a matrix, used in warnings and reports.
            task: for a matrix or `Labels`: "terms", "classes" for exactly one term per bag, or "auto".
                For an outcome: "regression", where ``y`` is numbers; "ordinal", where it is grades; or
                "survival", where it is ``(B, 2)`` of a time, and 1 for an event or 0 for none yet.
            validation: ``(bags, y)`` that are not trained on, or the share of the bags to hold out, by
                groups. The model ends as it was at their least loss.
            patience: with ``validation``, stop after this many entries of ``history_`` without a new least
                loss. With None, train to the end.
            callback: called with each new entry of ``history_``, a dict of numbers. Return True to stop.
            checkpoint: a file that keeps the state of training. The same call goes on from it after a kill,
                and removes it at the end.
            distributed: share each step among the ranks of ``torch.distributed``, which all make this call.
            covariates: ``(B, C)`` numbers such as age and stage, a row per row of ``y``. NaN is unknown.
            grades: those of an ordinal ``y`` from the lowest to the highest, if their order is not evident.
            sample_weight: how much each row of ``y`` counts, for the learners that have ``class_weight``.

        ``validation`` and the four after it are for the learners that iterate.
        """
        check_count("seed", self.seed, 0)
        check_count("patience", patience, optional=True)
        self.check_training(
            validation=validation is not None,
            callback=callback is not None,
            checkpoint=checkpoint is not None,
            distributed=distributed,
            sample_weight=sample_weight is not None,
        )
        if callback is not None and not callable(callback):
            raise InputError(f"callback must be a function of one entry of history_, got {callback!r}")
        problem = pose(bags, y, groups, terms, task, covariates, grades)
        self.check_task(problem.task)
        problem = weighted(problem, y, getattr(self, "class_weight", None), sample_weight)
        held = None
        if isinstance(validation, float):
            problem, held = hold_out(validation, problem, self.seed)
        elif validation is not None:
            held = pose_validation(validation, problem)
            check_other_patients(y, validation[1])
        bags = surveyed(problem.bags)
        device = bags.device if self.device is None else resolve_device(self.device)
        training = Training(
            held,
            patience,
            callback,
            checkpoint if isinstance(checkpoint, Checkpoint | None) else Checkpoint(checkpoint),
            present_ranks(device) if distributed else None,
            problem.weights,
        )
        # Fitted aside, so that a failure leaves an earlier fit as it was.
        fresh = clone(self)
        Learner._fit_problem(fresh, problem._replace(bags=bags), training)
        self._adopt(fresh)
        self.held_out_confidences = fresh.held_out_confidences
        # A caller that made the checkpoint removes it, once it has saved the model.
        if training.checkpoint is not checkpoint and training.checkpoint is not None:
            training.checkpoint.remove()
        return self

    def _fit_problem(self, problem: Problem, training: Training) -> None:
        """Fit the bags, and then all that is learned from the held-out predictions."""
        bags, y, groups, task = problem.bags, problem.y, problem.groups, problem.task
        held_out = self.fit_terms(bags, y, groups, task, training=training)
        device = self.centre_.device
        truth = upload(y, device)
        self.terms_ = problem.terms
        self.frequencies_of_terms_ = truth.nanmean(0).nan_to_num(1).where((truth == 1).any(0), 1)
        scaled = ScaledBags(bags, self.centre_, self.factor_, self._budget(device))
        self.signatures_ = signatures(Bags.from_packed(scaled.means(), np.ones(len(bags), dtype=np.int64)))
        if task.is_outcome or problem.covariates.shape[1]:
            held_out = self._cross_predict(problem, training) if held_out is None else held_out
            self._fit_readout(problem, held_out)
        if task.is_outcome:
            self.instance_spread_ = self._instance_spread(surveyed(bags))
        else:
            self._fit_decisions(problem, held_out)

    def _instance_spread(self, bags: Survey) -> Tensor:
        """How far the scores of some training instances lie from the usual score."""
        rng = np.random.default_rng(self.seed)
        chosen = rng.permutation(len(bags))[:_SAMPLED_BAGS]
        samples = (bags.sample_of(bag, _SAMPLED_INSTANCES, rng) for bag in chosen)
        scores = torch.cat([self.score_instances_by_term(each) for each in samples])
        return (scores - self.fusion_.usual).square().mean().sqrt().clamp_min(1e-6).float()

    def _fit_decisions(self, problem: Problem, held_out: Tensor | None) -> None:
        """The thresholds of terms, and what sets and sensitivities need."""
        bags, groups, task = problem.bags, problem.groups, problem.task
        truth = upload(problem.y, self.centre_.device)
        if held_out is not None:
            confidences = self.read_out(held_out, problem.covariates if self.n_covariates else None)
            held_out = task.term_columns(confidences) if self.n_covariates else held_out
            self.held_out_confidences = confidences
            record = conformal_record(confidences, task.columns(truth), groups)
            self.conformal_ = record[:, :2].clone()
            self.conformal_columns_ = record[:, 2].long()
            self.conformal_shares_ = record[:, 3].clone()
        thresholds = task.thresholds(
            lambda: self.predict_terms(bags) if held_out is None else held_out, truth
        )
        if thresholds is not None:
            self.thresholds_ = thresholds

    def _cross_predict(self, problem: Problem, training: Training) -> Tensor:
        """Held-out predictions, for a learner whose fit gives none."""
        folds = calibration_folds(problem.y, problem.groups, self.seed)
        quiet = replace(training, callback=None)
        return self.cross_predict_terms(
            problem.bags, problem.y, problem.groups, folds, problem.task, None, quiet
        )

    def _fit_readout(self, problem: Problem, held_out: Tensor) -> None:
        device = held_out.device
        if not len(self.learned_):
            raise InputError("no term can be learned, so the covariates have nothing to add to")
        with torch.inference_mode(False), torch.device("cpu"):
            if problem.outcome is None:
                counts = np.ones_like(problem.y) if problem.weights is None else problem.weights
                truth, weights = (upload(each, device)[:, self.learned_] for each in (problem.y, counts))
                fusion = fuse_terms(
                    problem.task, held_out[:, self.learned_], truth, weights, problem.covariates
                )
            else:
                labels, scale = problem.outcome
                fusion, record = fuse_outcome(scale, held_out, labels, problem.covariates, problem.groups)
                self.scale_ = scale.to(device)
                if record is not None:
                    self.conformal_ = record.to(device)
        self.fusion_ = fusion.to(device)

    def check_training(self, **asked: bool) -> None:
        """Refuse the options of `fit` that would do nothing for this learner."""
        if asked.pop("sample_weight", False) and not hasattr(self, "class_weight"):
            raise InputError(
                f"sample_weight does not apply to {type(self).__name__}; it is for Ensemble, LinearProbe, "
                "GPMIL, DiverseDensity, AttentionMIL, CLAM and TransMIL"
            )
        for name, given in asked.items():
            if given and name.replace("distributed", "ranks") not in self.training_options():
                able = {"distributed": "", "checkpoint": "Ensemble, GPMIL, DiverseDensity, "}.get(
                    name, "Ensemble, GPMIL, DiverseDensity, EBMIL, MIBoosting, "
                )
                raise InputError(
                    f"{name} does not apply to this {type(self).__name__}; "
                    f"it is for {able}AttentionMIL, CLAM and TransMIL"
                )

    def check_task(self, task: Task) -> None:
        """Refuse a task that this learner cannot learn."""
        if task.is_outcome and not self.learns_outcomes:
            raise InputError(
                f"{type(self).__name__} learns terms and classes, and not {task.name}; use Ensemble, "
                "LinearProbe, SummaryRidge, SetKernelGP, GPMIL, AttentionMIL, CLAM or TransMIL"
            )

    def save(self, path: PathLike) -> None:
        """Write one safetensors file, atomically, for ``torchmil.load``."""
        self._check_fitted()
        write_learner(path, self)
