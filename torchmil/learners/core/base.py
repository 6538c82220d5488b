"""The contract that every learner keeps. A learner itself only maps scaled bags to terms."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import clone
from torch import Tensor

from torchmil.bags import Bags, BagStore
from torchmil.bags.disk import DiskBags
from torchmil.decisions.familiarity import is_among, signatures
from torchmil.decisions.sets import conformal_record
from torchmil.errors import InputError, check_count
from torchmil.io.atomic import PathLike
from torchmil.io.labels import Labels
from torchmil.learners.core.arguments import BagsLike, as_store, hold_out, pose, pose_validation
from torchmil.learners.core.checkpoints import Checkpoint
from torchmil.learners.core.files import write_learner
from torchmil.learners.core.monitor import Callback, Training
from torchmil.learners.core.scaling import ScaledBags
from torchmil.learners.core.survey import check_finite, surveyed
from torchmil.learners.core.term_model import TermModel
from torchmil.runtime import resolve_device, upload
from torchmil.runtime.arrays import readable, to_numpy
from torchmil.runtime.ranks import present_ranks
from torchmil.tasks.targets import indicator_matrix, label_rows


class Learner(TermModel):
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
    """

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
    ) -> Self:
        """Fit all terms together.

        Args:
            bags: `Bags`, a list of ``(instances, D)`` matrices, or what `io.open_bags` gives.
            y: one class per bag, a ``(B, T)`` matrix, or `Labels`. Those are matched to named bags by name.
            groups: one name per row of ``y``, such as a patient. Inner folds never split a group.
            terms: names for the columns of a matrix, used in warnings and reports.
            task: for a matrix or `Labels`: "terms", "classes" for exactly one term per bag, or "auto".
            validation: ``(bags, y)`` that are not trained on, or the share of the bags to hold out, by
                groups. The model ends as it was at their least loss.
            patience: with ``validation``, stop after this many entries of ``history_`` without a new least
                loss. With None, train to the end.
            callback: called with each new entry of ``history_``, a dict of numbers. Return True to stop.
            checkpoint: a file that keeps the state of training. The same call goes on from it after a kill,
                and removes it at the end.
            distributed: share each step among the ranks of ``torch.distributed``, which all make this call.

        The last five are for the learners that iterate; see docs/training.md.
        """
        check_count("seed", self.seed, 0)
        check_count("patience", patience, optional=True)
        self.check_training(
            validation=validation is not None,
            callback=callback is not None,
            checkpoint=checkpoint is not None,
            distributed=distributed,
        )
        if callback is not None and not callable(callback):
            raise InputError(f"callback must be a function of one entry of history_, got {callback!r}")
        problem = pose(bags, y, groups, terms, task)
        held = None
        if isinstance(validation, float):
            problem, held = hold_out(validation, problem)
        elif validation is not None:
            held = pose_validation(validation, problem)
        bags = surveyed(problem.bags)
        matrix = problem.y
        names = problem.terms
        chosen = problem.task
        device = bags.device if self.device is None else resolve_device(self.device)
        training = Training(
            held,
            patience,
            callback,
            checkpoint if isinstance(checkpoint, Checkpoint | None) else Checkpoint(checkpoint),
            present_ranks(device) if distributed else None,
        )
        # Fitted aside, so that a failure leaves an earlier fit as it was.
        fresh = clone(self)
        held_out = fresh.fit_terms(bags, matrix, problem.groups, chosen, training=training)
        truth = upload(matrix, fresh.centre_.device)
        fresh.terms_ = names
        fresh.frequencies_of_terms_ = truth.nanmean(0).nan_to_num(1).where((truth == 1).any(0), 1)
        scaled = ScaledBags(bags, fresh.centre_, fresh.factor_, self._budget(device))
        fresh.signatures_ = signatures(Bags.from_packed(scaled.means(), np.ones(len(bags), dtype=np.int64)))
        if held_out is not None:
            fresh.conformal_ = conformal_record(chosen.link(held_out), chosen.columns(truth), problem.groups)
        thresholds = chosen.thresholds(
            lambda: fresh.predict_terms(bags) if held_out is None else held_out, truth
        )
        if thresholds is not None:
            fresh.thresholds_ = thresholds
        self._adopt(fresh)
        # A caller that made the checkpoint removes it, once it has saved the model.
        if training.checkpoint is not checkpoint and training.checkpoint is not None:
            training.checkpoint.remove()
        return self

    def check_training(self, **asked: bool) -> None:
        """Refuse the options of `fit` that would do nothing for this learner."""
        for name, given in asked.items():
            if given and name.replace("distributed", "ranks") not in self.training_options():
                able = {"distributed": "", "checkpoint": "Ensemble, GPMIL, DiverseDensity, "}.get(
                    name, "Ensemble, GPMIL, DiverseDensity, EBMIL, MIBoosting, "
                )
                raise InputError(
                    f"{name} does not apply to this {type(self).__name__}; "
                    f"it is for {able}AttentionMIL, CLAM and TransMIL"
                )

    def _accept(self, bags: BagsLike) -> tuple[BagStore, Callable[[Tensor], Any]]:
        """Checked bags, and the function that hands a result back in the form that they came in."""
        self._check_fitted()
        as_tensors = not isinstance(bags, DiskBags)
        if not isinstance(bags, Bags | BagStore):
            bags = list(bags)
            as_tensors = any(isinstance(bag, Tensor) for bag in bags)
            for i, bag in enumerate(bags):
                if len(getattr(bag, "shape", ())) == 2 and bag.shape[1] != self.n_features_in_:
                    raise InputError(
                        f"bag {i} has {bag.shape[1]} columns, but {self.n_features_in_} were fitted"
                    )
        packed = as_store(bags)
        if len(packed):
            if packed.width != self.n_features_in_:
                raise InputError(
                    f"{packed.label(0)} has {packed.width} columns, but {self.n_features_in_} were fitted"
                )
            check_finite(packed)
        if as_tensors:
            return packed, lambda out: readable(out.to(packed.device))
        return packed, lambda out: out.cpu().numpy()

    def predict_proba(self, bags: BagsLike) -> Any:
        """``(B, T)`` probabilities, or ``(B, classes)`` after a 1-D ``y``."""
        packed, give = self._accept(bags)
        return give(self.task.link(self.predict_terms(packed)))

    def forward(self, bags: BagsLike) -> Any:
        """The same as `predict_proba`."""
        return self.predict_proba(bags)

    def predict(self, bags: BagsLike) -> Any:
        """``(B, T)`` of 0 and 1 by ``thresholds_``, or the likeliest class after a 1-D ``y``."""
        packed, give = self._accept(bags)
        probabilities = self.task.link(self.predict_terms(packed))
        chosen = self.task.decide(probabilities, self.thresholds_).long()
        if self.task.classes is None:
            return give(chosen)
        best = give(chosen.argmax(1))
        if isinstance(best, Tensor) and self.classes_.dtype.kind in "biuf":
            return give(upload(self.classes_, best.device)[best])
        return self.classes_[to_numpy(best)]

    def instance_scores(self, bags: BagsLike) -> list[Any]:
        """For each bag, ``(instances, columns of predict_proba)`` in 0..1; higher means more likely."""
        packed, give = self._accept(bags)
        scores = give(self.task.columns(self.score_instances_by_term(packed)))
        return [
            scores[start : start + size]
            for start, size in zip(packed.host_sizes.cumsum() - packed.host_sizes, packed.host_sizes)
        ]

    def predict_with_instances(self, bags: BagsLike) -> tuple[Any, Any]:
        """`predict_proba` and `instance_scores` in one pass, the second as one ``(instances, T)`` matrix."""
        packed, give = self._accept(bags)
        per_term, scores = self.predict_terms_and_instances(packed)
        return give(self.task.link(per_term)), give(self.task.columns(scores))

    def score(self, bags: BagsLike, y: Any) -> float:
        """Accuracy for classes; otherwise the mean average precision of the terms that ``y`` has."""
        self._check_fitted()
        if isinstance(y, Labels):
            bags = as_store(bags)
            y = y.matrix_for(self.terms_)[label_rows(y, getattr(bags, "names", None), len(bags))]
        truth = to_numpy(y)
        found = to_numpy(self.predict(bags) if self.task.classes is not None else self.predict_proba(bags))
        if truth.shape != found.shape:
            raise InputError(f"y must have the shape {found.shape}, got {truth.shape}")
        if self.task.classes is not None:
            return float(np.mean((found == truth)[truth == truth]))
        return self.task.score(indicator_matrix(truth), found)

    def recognizes(self, bags: Bags) -> np.ndarray:
        """``(B,)`` booleans: whether it was fitted on each bag. Always false for format 1 files."""
        if "signatures_" not in self._buffers:
            return np.zeros(len(bags), dtype=bool)
        scaled = ScaledBags(bags, self.centre_, self.factor_, self._budget(self.centre_.device))
        return np.concatenate(
            [is_among(signatures(chunk), self.get_buffer("signatures_")) for chunk in scaled.chunks()]
        )

    def describe(self, bags: Bags) -> Tensor:
        """``(B, D)``: each bag's mean instance, by area, on the scale on which the learner compares bags."""
        store = self._accept(bags)[0]
        return ScaledBags(store, self.centre_, self.factor_, self._budget(self.centre_.device)).area_means()

    def save(self, path: PathLike) -> None:
        """Write one safetensors file, atomically, for ``torchmil.load``."""
        self._check_fitted()
        write_learner(path, self)
