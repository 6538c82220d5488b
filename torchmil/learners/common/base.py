"""The base of every learner. A learner itself only maps scaled bags to terms, in `_fit` and `_predict`."""

from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.exceptions import NotFittedError
from sklearn.utils import RegressorTags, Tags
from torch import Tensor, nn

from torchmil.core.bags import Bags, BagStore
from torchmil.core.devices import Array, Device, full_precision, readable, resolve_device, to_numpy, upload
from torchmil.core.disk_bags import DiskBags
from torchmil.core.errors import InputError, check_count
from torchmil.core.folds import calibration_folds, hidden, split_rows
from torchmil.core.memory import MIB, chunk_budget, read_ahead, shrinking
from torchmil.core.origin import Origin
from torchmil.core.ranks import present_ranks
from torchmil.core.style import facts_table
from torchmil.core.types import Record
from torchmil.io.files import PathLike
from torchmil.io.labels import Labels
from torchmil.io.model_files import within
from torchmil.learners.common.arguments import (
    BagsLike,
    Problem,
    as_problem,
    as_store,
    as_validation,
    check_other_patients,
    hold_out,
    outcome_truth,
    weighted,
)
from torchmil.learners.common.calibration import Fusion, as_covariates, fuse_outcome, fuse_terms
from torchmil.learners.common.ridge import source_weights
from torchmil.learners.common.scaling import (
    CachedStore,
    ScaledBags,
    UnscaledBags,
    cached_store,
    check_finite,
    fit_scaling,
    is_among,
    signatures,
)
from torchmil.learners.common.state import (
    extra_state,
    fitted_state,
    replace_state,
    stored_state,
    write_learner,
)
from torchmil.learners.common.tracing import single_bag_module
from torchmil.learners.common.training import Callback, Checkpoint, Entry, Monitor, Training, run_origin
from torchmil.tasks import TASKS, Outcome, Task, Terms
from torchmil.tasks.base import indicator_matrix, label_rows
from torchmil.tasks.conformal import decision_state
from torchmil.tasks.decoding import Decoder, OutcomeDecoder
from torchmil.tasks.outcome import COVERAGE

R = TypeVar("R")

_HELD_OUT_INSTANCES = 8192  # of a slide, for the predictions that only calibrate
_SAMPLED_BAGS, _SAMPLED_INSTANCES = 32, 64


@dataclass(eq=False, repr=False, kw_only=True)
class Learner(ClassifierMixin, BaseEstimator, nn.Module):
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

    Attributes:
        history_: for a learner that iterates, its losses as training went.
        centre_, factor_: the scaling of the columns.
        learned_, fallback_: the terms that the task found learnable, and the answer for the others.
        fusion_: with covariates or an outcome, the linear model that gives the answer from the scores.
        clinic_weights_: for an outcome, the covariates' weights in such a model without the scores.
        scale_: for an outcome, what its scores stand for.
        instance_spread_: for an outcome, the deviation of the training instances' scores.
    """

    models_instances = False  # if not, an instance scores as a bag of one
    learns_outcomes = False  # if so, `_predict` and `_score_instances` give signed scores for those tasks
    takes_raw_features = False  # if so, its hooks get the bags unscaled
    weigh_sources = False  # whether to learn how much each feature source counts
    _training = Training()  # set during a fit
    held_out_confidences = None  # of the last fit's bags. No file keeps them
    _shrunk_budget = None  # set once memory has run out

    standardize: bool = True
    seed: int = 0
    device: Device = None
    memory_budget: int | None = None

    if TYPE_CHECKING:  # these are no settings, and so no fields of the dataclass
        centre_: Tensor = field(init=False)
        factor_: Tensor = field(init=False)
        learned_: Tensor = field(init=False)

        def __getattr__(self, name: str) -> Any: ...

    def __post_init__(self) -> None:
        nn.Module.__init__(self)

    # What a learner fills in. The first three are required.

    def _fit(self, data: ScaledBags, y: Tensor, groups: np.ndarray | None) -> Tensor | None:
        """Learn ``y (B, T)``. Return held-out probabilities for the training bags if they come cheaply."""
        raise NotImplementedError

    def _predict(self, bags: Bags) -> Tensor:
        """``(B, T)`` probabilities for a chunk of scaled bags."""
        raise NotImplementedError

    def _floats_per_instance(self) -> int:
        """The working memory of `_predict`, which sizes the chunks."""
        raise NotImplementedError

    def _score_instances(self, bags: Bags) -> Tensor:
        """``(total, T)`` scores in 0..1 for a chunk of scaled bags."""
        step = self._budget(bags.device) // (4 * self._floats_per_instance())
        return torch.cat([self._predict(run) for run in bags.singles().in_runs(step)])

    def _predict_and_score(self, bags: Bags) -> tuple[Tensor, Tensor]:
        """`_predict` and `_score_instances`, for learners to override where the two share work."""
        return self._predict(bags), self._score_instances(bags)

    def _build_children(self, state: dict[str, Tensor]) -> None:
        """Make the fitted submodules, shaped to take ``state``. All other state is already in place."""

    def training_options(self) -> frozenset[str]:
        """Which fields of `Training` the learner acts on."""
        return frozenset()

    def holds_training_features(self) -> bool:
        """Whether predictions need features of single training bags, which an export then holds too."""
        return False

    def uses_coords(self) -> bool:
        """Whether the fitted learner reads the bags' coordinates."""
        return False

    # Fitting

    def fit(
        self,
        bags: BagsLike,
        y: ArrayLike | Labels,
        *,
        groups: ArrayLike | None = None,
        terms: Sequence[str] | None = None,
        task: str = "terms",
        validation: tuple[BagsLike, ArrayLike | Labels] | float | None = None,
        patience: int | None = 10,
        callback: Callback | None = None,
        checkpoint: PathLike | Checkpoint | None = None,
        distributed: bool = False,
        covariates: ArrayLike | None = None,
        grades: Sequence[object] | None = None,
        sample_weight: ArrayLike | None = None,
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
        problem = as_problem(bags, y, groups, terms, task, covariates, grades)
        self.check_task(problem.task)
        problem = weighted(problem, y, getattr(self, "class_weight", None), sample_weight)
        held = None
        if isinstance(validation, float):
            problem, held = hold_out(validation, problem, self.seed)
        elif validation is not None:
            held = as_validation(validation, problem)
            check_other_patients(y, validation[1])
        bags = cached_store(problem.bags)
        device = self._device_for(bags)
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
        replace_state(self, fitted_state(fresh))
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
        self.name_terms(problem.terms)
        self.frequencies_of_terms_ = truth.nanmean(0).nan_to_num(1).where((truth == 1).any(0), 1)
        scaled = ScaledBags(bags, self.centre_, self.factor_, self._budget(device))
        self.signatures_ = signatures(Bags.from_packed(scaled.means(), np.ones(len(bags), dtype=np.int64)))
        if task.is_outcome or problem.covariates.shape[1]:
            if held_out is None:
                folds = calibration_folds(y, groups, self.seed)
                held_out = self.cross_predict_terms(
                    cached_store(bags), y, groups, folds, task, None, training
                )
            self._fit_readout(problem, held_out)
        if task.is_outcome:
            self.instance_spread_ = self._instance_spread(cached_store(bags))
        else:
            self._fit_decisions(problem, held_out)

    def name_terms(self, terms: list[str]) -> None:
        self.terms_ = terms

    def _instance_spread(self, bags: CachedStore) -> Tensor:
        """How far the scores of some training instances lie from the usual score."""
        rng = np.random.default_rng(self.seed)
        chosen = rng.permutation(len(bags))[:_SAMPLED_BAGS]
        samples = (bags.sample_of(bag, _SAMPLED_INSTANCES, rng) for bag in chosen)
        scores = torch.cat([self.score_instances_by_term(each) for each in samples])
        return (scores - self.fusion_.usual).square().mean().sqrt().clamp_min(1e-6).float()

    def _fit_decisions(self, problem: Problem, held_out: Tensor | None) -> None:
        """The thresholds of terms, and what sets and sensitivities need."""
        task = problem.task
        truth = upload(problem.y, self.centre_.device)
        if held_out is not None:
            confidences = self.read_out(held_out, problem.covariates if self.n_covariates else None)
            held_out = task.term_columns(confidences) if self.n_covariates else held_out
            self.held_out_confidences = confidences
            for name, values in decision_state(confidences, task.columns(truth), problem.groups).items():
                self.register_buffer(name, values)
        thresholds = task.thresholds(
            lambda: self.predict_terms(problem.bags) if held_out is None else held_out, truth
        )
        if thresholds is not None:
            self.thresholds_ = thresholds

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
                if problem.covariates.shape[1]:
                    alone = fuse_outcome(deepcopy(scale), 0 * held_out, labels, problem.covariates, None)[0]
                    self.clinic_weights_ = alone.weights.to(device)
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

    @full_precision
    def fit_terms(
        self,
        bags: BagStore,
        y: np.ndarray,
        groups: np.ndarray | None,
        task: Task | None = None,
        weights: dict[str, float] | None = None,
        training: Training | None = None,
    ) -> Tensor | None:
        """Fit a checked ``(B, T)`` matrix. Returns held-out probabilities, if they come cheaply.

        ``weights`` scale the variance of each feature source. By default, the learner decides them.
        """
        task = task or Terms()
        store = cached_store(bags)
        device = self._device_for(bags)
        store.check_finite()
        learnable = task.learnable(y)

        def attempt() -> Tensor | None:
            replace_state(self, {})
            self.n_features_in_ = bags.width
            self.task_name_ = task.name
            self.classes_ = np.tile([0, 1], (y.shape[1], 1)) if task.classes is None else task.classes
            self.terms_ = [str(term) for term in range(y.shape[1])]
            self.learned_ = torch.as_tensor(np.flatnonzero(learnable), device=device)
            self.fallback_ = torch.as_tensor(task.fallback(y), device=device, dtype=torch.float32)
            self.centre_, self.factor_ = fit_scaling(store, self.standardize, device, self._budget(device))
            held_out = None
            self.history_: list[Entry] = []
            if len(self.learned_):
                targets = torch.as_tensor(y[:, learnable], device=device)
                self._weigh(bags, weights or self._source_weights(self._scaled(store), targets, groups))
                held_out = self._fit(self._scaled(store), targets, groups)
            self.thresholds_ = torch.full_like(self.fallback_, 0.5)
            return None if held_out is None else self._all_terms(held_out)

        self._training = (training or Training()).only(self.training_options()).for_terms(learnable)
        try:
            with torch.inference_mode(False), torch.no_grad():
                held_out = self._within_memory(attempt, device)
        finally:
            del self._training
        self.requires_grad_(False).eval()
        return held_out

    def _device_for(self, bags: BagStore) -> torch.device:
        return bags.device if self.device is None else resolve_device(self.device)

    def _source_weights(self, data: ScaledBags, y: Tensor, groups: np.ndarray | None) -> dict[str, float]:
        if self.weigh_sources and self.standardize:
            return source_weights(data, self.task.ridge_targets(y), groups, self.seed)
        return dict.fromkeys(data.sources, 1.0)

    def _weigh(self, bags: BagStore, weights: dict[str, float]) -> None:
        self.source_weights_ = weights
        for name, run in bags.sources.items():
            self.factor_[run.start : run.stop] *= weights[name] ** 0.5

    def _label_weights(self, y: Tensor) -> Tensor:
        """During a fit, how much each of its labels counts."""
        weights = self._training.weights
        return torch.ones_like(y) if weights is None else upload(weights, y.device)

    def _monitor(self, data: ScaledBags, y: Tensor, prepare: Callable[[], None] = lambda: None) -> Monitor:
        """The `Monitor` for a `_fit` that iterates. ``prepare`` is called before each validation."""
        training = self._training
        validation = training.validation and cached_store(training.validation[0])

        def predict() -> Tensor:
            assert validation is not None
            prepare()
            found = self.eval().predict_terms(validation)[:, self.learned_]
            self.train()
            return found

        def origin() -> Origin:
            settings = [
                type(self).__name__,
                self.settings(),
                self.task_name_,
                training.patience,
                data.device.type,
            ]
            labels = y if training.weights is None else torch.cat([y, self._label_weights(y)], 1)
            return run_origin(repr(settings), data, labels, training.validation)

        return Monitor(training, self.task, predict, origin, data.device)

    def fit_folds(
        self,
        bags: CachedStore,
        y: np.ndarray,
        groups: np.ndarray | None,
        folds: np.ndarray,
        task: Task,
        weights: dict[str, float] | None,
        training: Training,
        patience: int | None = None,
    ) -> Iterator[tuple[np.ndarray, Self]]:
        """For each fold, its rows and a clone that never saw them. With ``patience``, it stops on them."""
        for _, rows in split_rows(folds):
            if patience is not None:
                training = replace(training, validation=(bags.select(rows), y[rows]), patience=patience)
            inner = clone(self)
            inner.fit_terms(bags, hidden(y, rows), groups, task, weights, replace(training, callback=None))
            inner.fallback_ = torch.full_like(inner.fallback_, torch.nan)
            yield rows, inner

    def cross_predict_terms(
        self,
        bags: CachedStore,
        y: np.ndarray,
        groups: np.ndarray | None,
        folds: np.ndarray,
        task: Task,
        weights: dict[str, float] | None,
        training: Training,
    ) -> Tensor:
        """Held-out probabilities; NaN where a fold could not learn a term."""
        result = torch.empty(y.shape, device=self._device_for(bags), dtype=torch.float32)
        for rows, inner in self.fit_folds(bags, y, groups, folds, task, weights, training):
            if bags.large:
                sample = partial(
                    bags.sample_of, count=_HELD_OUT_INSTANCES, rng=np.random.default_rng(self.seed)
                )
                samples = read_ahead(sample, rows.tolist(), int(bags.on_disk))
                # Filled in place, as in `_by_chunks`, or each slide's answer may pin that slide's memory.
                for row, each in zip(rows.tolist(), samples):
                    result[row] = inner.predict_terms(each)[0]
            else:
                result[rows] = inner.predict_terms(bags, rows)
        return result

    # Answers

    def _accept(self, bags: BagsLike) -> tuple[BagStore, Callable[[Tensor], Array]]:
        """Checked bags, and the function that hands a result back in the form that they came in."""
        self._check_fitted()
        as_tensors = not isinstance(bags, DiskBags)
        if not isinstance(bags, Bags | BagStore):
            bags = list(bags)
            as_tensors = any(isinstance(bag, Tensor) for bag in bags)
            for i, bag in enumerate(bags):
                shape: Sequence[int] = getattr(bag, "shape", ())
                if len(shape) == 2 and shape[1] != self.n_features_in_:
                    raise InputError(f"bag {i} has {shape[1]} columns, but {self.n_features_in_} were fitted")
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

    def read_out(self, per_term: Tensor, covariates: ArrayLike | None = None) -> Tensor:
        """`predict_values`, from the ``(B, T)`` that `predict_terms` gave."""
        known = as_covariates(covariates, len(per_term), self.n_covariates)
        return self.fuse(per_term, upload(known, per_term.device))

    def fuse(self, per_term: Tensor, covariates: Tensor) -> Tensor:
        """`read_out`, for checked ``(B, C)`` covariates."""
        task = self.task
        if "fusion_" not in self._modules:
            return task.link(per_term)
        logits = self.fusion_(task.to_logits(per_term[:, self.learned_]), covariates)
        if task.is_outcome:
            return self.scale_(logits).float()
        return task.link(self._all_terms(task.activate(logits)))

    def _values(
        self, bags: BagsLike, covariates: ArrayLike | None
    ) -> tuple[Tensor, Callable[[Tensor], Array]]:
        packed, give = self._accept(bags)
        as_covariates(covariates, len(packed), self.n_covariates)  # before the long work
        return self.read_out(self.predict_terms(packed), covariates), give

    def decoder(self) -> Decoder:
        """What turns `predict_values` into answers."""
        self._check_fitted()
        if isinstance(task := self.task, Outcome):
            return OutcomeDecoder(task, self.thresholds_, self.scale_, self._buffers.get("conformal_"))
        return Decoder(task, self.thresholds_)

    def _decode(
        self, bags: BagsLike, covariates: ArrayLike | None, decode: Callable[[Tensor], Array]
    ) -> Array:
        """Answers in the form that the bags came in. Text stays NumPy."""
        values, give = self._values(bags, covariates)
        found = decode(values)
        if isinstance(found, np.ndarray) and found.dtype.kind not in "biuf":
            return found
        return give(upload(found, values.device))

    def predict_values(self, bags: BagsLike, *, covariates: ArrayLike | None = None) -> Array:
        """`predict_proba` for terms and classes. For an outcome, ``(B, 1)``: the number, or else the score.

        The score of survival is the risk. That of grades is finer than the grade, and rises with it.
        """
        values, give = self._values(bags, covariates)
        return give(values)

    def predict_proba(self, bags: BagsLike, *, covariates: ArrayLike | None = None) -> Array:
        """``(B, T)`` probabilities; or ``(B, classes)`` after a 1-D ``y``, and so for grades."""
        return self._decode(bags, covariates, self.decoder().probabilities)

    def forward(self, bags: BagsLike, *, covariates: ArrayLike | None = None) -> Array:
        """The same as `predict_values`."""
        return self.predict_values(bags, covariates=covariates)

    def predict(self, bags: BagsLike, *, covariates: ArrayLike | None = None) -> Array:
        """``(B, T)`` of 0 and 1 by ``thresholds_``, or the likeliest class after a 1-D ``y``.

        For an outcome it is ``(B,)``: the number, the median grade, or a risk that is higher for an earlier
        event. The risk is the logarithm of the hazard, relative to the average training bag's.
        """
        return self._decode(bags, covariates, self.decoder().answers)

    def predict_interval(
        self, bags: BagsLike, coverage: float = COVERAGE, *, covariates: ArrayLike | None = None
    ) -> Array:
        """``(B, 2)``: the lowest and the highest number or grade, with the truth between them that often.

        The width comes from the errors on held-out training bags, so new bags must be drawn like those.
        """
        return self._decode(bags, covariates, partial(self.decoder().intervals, coverage=coverage))

    def predict_survival(
        self, bags: BagsLike, times: ArrayLike, *, covariates: ArrayLike | None = None
    ) -> Array:
        """``(B, len(times))``: the probability that there has been no event by each time.

        A time past the longest follow-up in training gets NaN.
        """
        return self._decode(bags, covariates, partial(self.decoder().survival, times=times))

    def shown(self, per_term: Tensor) -> Tensor:
        """The instances' scores as the user gets them."""
        if not self.task.signed:
            return self.task.columns(per_term)
        deviations = (per_term - self.fusion_.usual.float()) / self.instance_spread_
        return 0.5 + deviations / (2 * (1 + deviations.square()).sqrt())

    def instance_scores(self, bags: BagsLike) -> list[Array]:
        """For each bag, ``(instances, columns of predict_values)`` in 0..1; higher means more likely.

        For an outcome, an instance above 0.5 raises the answer, and one below lowers it.
        """
        packed, give = self._accept(bags)
        scores = give(self.shown(self.score_instances_by_term(packed)))
        return [
            scores[start : start + size]
            for start, size in zip(packed.host_sizes.cumsum() - packed.host_sizes, packed.host_sizes)
        ]

    def predict_with_instances(
        self, bags: BagsLike, *, covariates: ArrayLike | None = None
    ) -> tuple[Array, Array]:
        """`predict_values` and `instance_scores` in one pass, the second as one ``(instances, T)`` matrix."""
        packed, give = self._accept(bags)
        per_term, scores = self.predict_terms_and_instances(packed)
        return give(self.read_out(per_term, covariates)), give(self.shown(scores))

    def score(self, bags: BagsLike, y: ArrayLike | Labels, *, covariates: ArrayLike | None = None) -> float:
        """Accuracy for classes, and the mean average precision of the terms that ``y`` has.

        It is R² for numbers, the quadratic weighted kappa for grades, and the C-index for survival.
        """
        self._check_fitted()
        task = self.task
        if isinstance(task, Outcome):
            store = self._accept(bags)[0]
            chosen = self.decoder().chosen(to_numpy(self._values(store, covariates)[0]))
            return task.score(outcome_truth(task, y, store), chosen)
        if isinstance(y, Labels):
            bags = as_store(bags)
            y = y.matrix_for(self.terms_)[label_rows(y, getattr(bags, "names", None), len(bags))]
        truth = to_numpy(y)
        predict = self.predict_proba if task.classes is None else self.predict
        found = to_numpy(predict(bags) if covariates is None else predict(bags, covariates=covariates))
        if truth.shape != found.shape:
            raise InputError(f"y must have the shape {found.shape}, got {truth.shape}")
        if task.classes is not None:
            return float(np.mean((found == truth)[truth == truth]))
        return task.score(indicator_matrix(truth), found)

    def to_module(self, *, areas: bool = False, coords: bool = False) -> nn.Module:
        """A plain module from one bag's ``(N, D)`` float32 features to ``(confidences, instance_scores)``.

        They are one row of `predict_proba`, or for numbers and survival of `predict_values`, and
        ``(N, columns)``. The module holds only tensors, with the scaling and the calibration folded in. It
        passes ``torch.export`` with a free N, and ``torch.compile(fullgraph=True)``.

        Args:
            areas, coords: whether the module takes the bag's ``(N, 3)`` areas, or its ``(N, 2)`` coordinates,
                after the features. If there are covariates, their ``(C,)`` values come last.
        """
        self._check_fitted()
        if not len(self.learned_):
            raise InputError("this model could learn no term, so there is nothing to put into a module")
        return single_bag_module(self, areas=areas, coords=coords)

    def recognizes(self, bags: Bags) -> np.ndarray:
        """``(B,)`` booleans: whether it was fitted on each bag. A loaded model needs its private file."""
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

    # Running on checked bags, a chunk at a time

    def predict_terms(self, bags: BagStore, only: np.ndarray | None = None) -> Tensor:
        """``(B, T)`` probabilities for checked bags, or for ``only`` some, before the task's link."""
        return self._by_chunks(lambda chunk: [self._predict(chunk)], bags, False, only=only)[0]

    def score_instances_by_term(self, bags: BagStore) -> Tensor:
        """``(total, T)`` scores for checked bags."""
        return self._by_chunks(lambda chunk: [self._score_instances(chunk)], bags, True)[0]

    def predict_terms_and_instances(self, bags: BagStore) -> list[Tensor]:
        """`predict_terms` and `score_instances_by_term`, in one pass."""
        return self._by_chunks(self._predict_and_score, bags, False, True)

    @property
    def _tile_budget(self) -> int | None:
        """The memory budget for functions that split their own work, or None for their default."""
        return self._shrunk_budget or self.memory_budget

    def _budget(self, device: torch.device) -> int:
        return chunk_budget(self._tile_budget, device, cpu=256 * MIB)

    def _within_memory(self, work: Callable[[], R], device: torch.device) -> R:
        """Run again on smaller chunks for as long as the device runs out of memory."""
        usual = self._budget(device)

        def attempt(budget: int) -> R:
            if budget != usual:
                self._shrunk_budget = budget
            return work()

        return shrinking(attempt, usual, smallest=MIB)[0]

    def _scaled(self, bags: BagStore) -> ScaledBags:
        kind = UnscaledBags if self.takes_raw_features else ScaledBags
        return kind(bags, self.centre_, self.factor_, self._budget(self.centre_.device))

    def _scale(self, bags: Bags) -> Bags:
        """What `_scaled` does, all at once and in a form that can be traced."""
        if self.takes_raw_features:
            return bags
        return bags.with_instances((bags.instances - self.centre_.float()) * self.factor_.float())

    def _all_terms(self, learned: Tensor) -> Tensor:
        if len(self.learned_) == len(self.fallback_):
            return learned.float()
        return self.fallback_.repeat(learned.shape[0], 1).index_copy_(1, self.learned_, learned.float())

    @full_precision
    @torch.no_grad()
    def _by_chunks(
        self,
        function: Callable[[Bags], Sequence[Tensor]],
        bags: BagStore,
        *by_instance: bool,
        only: np.ndarray | None = None,
    ) -> list[Tensor]:
        """``(rows, all terms)`` matrices, from a function that answers for a scaled chunk's learned terms.

        ``by_instance`` says of each matrix whether it has a row for each instance, or else for each bag.
        """
        if torch.compiler.is_compiling():
            assert isinstance(bags, Bags)
            return list(map(self._all_terms, function(self._scale(bags))))
        sizes = bags.host_sizes if only is None else bags.host_sizes[only]
        rows = [int(sizes.sum()) if each else len(sizes) for each in by_instance]
        if not len(self.learned_) or not len(bags):
            return [self.fallback_.repeat(count, 1) for count in rows]

        def work() -> list[Tensor]:
            # Filled in place: small results kept between large temporaries would fragment the heap.
            results = [self.fallback_.new_empty(count, len(self.learned_)) for count in rows]
            done = [0] * len(rows)
            for parts in map(function, self._scaled(bags).chunks(self._floats_per_instance(), only=only)):
                for i, part in enumerate(parts):
                    results[i][done[i] : done[i] + len(part)] = part
                    done[i] += len(part)
            return results

        return list(map(self._all_terms, self._within_memory(work, self.centre_.device)))

    # State

    @property
    def task(self) -> Task:
        """What kind of answer the fitted learner gives."""
        return TASKS[self.task_name_](self.classes_ if self.classes_.ndim == 1 else None)

    @property
    def n_covariates(self) -> int:
        """How many covariates it was fitted with."""
        return len(self.fusion_.centre) if "fusion_" in self._modules else 0

    def settings(self) -> Record:
        """The arguments that a model file keeps. The device and the budget belong to the machine."""
        arguments = BaseEstimator.get_params(self, deep=False)
        return {name: value for name, value in arguments.items() if name not in ("device", "memory_budget")}

    def facts(self) -> dict[str, str]:
        """What a notebook shows of the fitted learner."""
        facts = {
            "learner": repr(self),
            "task": self.task.name,
            "terms": ", ".join(self.task.column_names(self.terms_)),
        }
        if len(self.learned_) and len(set(self.source_weights_.values())) > 1:
            weights = self.source_weights_.items()
            facts["weights of the sources"] = ", ".join(f"{name} {weight:.2f}" for name, weight in weights)
        return facts

    def _repr_mimebundle_(self, **kwargs: object) -> dict[str, str]:
        if not self.__sklearn_is_fitted__():
            return dict(super()._repr_mimebundle_(**kwargs))
        return {"text/plain": repr(self), "text/html": facts_table("Fitted learner", self.facts())}

    def save(self, path: PathLike) -> None:
        """Write one safetensors file, atomically, for ``torchmil.load``."""
        self._check_fitted()
        write_learner(path, self)

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Tensor) and name.endswith("_"):
            self.register_buffer(name, value.detach())
        elif name.endswith("_"):
            nn.Module.__setattr__(self, name, value)
        else:
            object.__setattr__(self, name, value)

    def __sklearn_is_fitted__(self) -> bool:
        return "thresholds_" in self._buffers

    def _check_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"this {type(self).__name__} is not fitted yet: call fit first")

    def __sklearn_tags__(self) -> Tags:
        """Once it is fitted on numbers or on survival, scikit-learn's scorers must take it as a regressor."""
        tags = super().__sklearn_tags__()
        if self.__sklearn_is_fitted__() and self.task.is_outcome and self.task.grades is None:
            tags.estimator_type = "regressor"
            tags.classifier_tags = None
            tags.regressor_tags = RegressorTags()
        return tags

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """``.to()`` moves the state and sets ``device``, which a clone then keeps. It never casts."""
        here = self.thresholds_.device if self.__sklearn_is_fitted__() else torch.device("cpu")
        target = fn(torch.zeros(0, device=here)).device
        self.device = str(target)
        return super()._apply(lambda tensor: tensor.to(target), recurse)

    def get_extra_state(self) -> Tensor:
        return extra_state(self)

    def set_extra_state(self, state: Tensor) -> None:
        """Do nothing, because `_load_from_state_dict` has already read the extra state."""

    def _load_from_state_dict(
        self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        """First make all the fitted state, which torch then fills in."""
        state = within(state_dict, prefix)
        if "_extra_state" in state:
            stored_on = state.get("thresholds_", state["_extra_state"]).device
            device = stored_on if self.device is None else resolve_device(self.device)
            replace_state(self, stored_state(state, device))
            if fusion := within(state, "fusion_."):
                self.fusion_ = Fusion(deepcopy(fusion))
            if isinstance(task := self.task, Outcome) and (scale := within(state, "scale_.")):
                self.scale_ = task.scale(deepcopy(scale))
            if {key.partition(".")[0] for key in state if "." in key} - {"fusion_", "scale_"}:
                self._build_children(state)
            for child in self.children():
                child.to(device).eval()
            self.requires_grad_(False)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
