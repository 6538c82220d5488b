"""A learner's inner side: the hooks that it fills in, and running them on checked bags within a budget."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from sklearn.base import clone
from torch import Tensor

from torchmil.bags import Bags, BagStore
from torchmil.decisions.folds import hidden
from torchmil.errors import InputError
from torchmil.identity import Origin
from torchmil.learners.core.checkpoints import run_origin
from torchmil.learners.core.monitor import Monitor, Training
from torchmil.learners.core.relevance import source_weights
from torchmil.learners.core.scaling import ScaledBags, UnscaledBags, fit_scaling
from torchmil.learners.core.state import EstimatorModule
from torchmil.learners.core.survey import surveyed
from torchmil.released import task_of_format_1
from torchmil.runtime import MIB, Device, chunk_budget, full_precision, resolve_device, shrinking, upload
from torchmil.runtime.ahead import read_ahead
from torchmil.tasks import TASKS, Task, Terms

R = TypeVar("R")

_HELD_OUT_INSTANCES = 8192  # of a slide, for the predictions that only calibrate
_CPU_REACH = 1e14  # arithmetic operations: a quarter of an hour on two cores


@dataclass(eq=False, repr=False, init=False, kw_only=True)
class TermModel(EstimatorModule):
    """Maps stores of bags to ``(B, T)`` probabilities of terms. `Learner` adds what users call.

    Attributes:
        centre_, factor_: the scaling of the columns.
        learned_: the terms that the task found learnable.
        fallback_: the answer for the others.
    """

    models_instances = False  # if not, an instance scores as a bag of one
    learns_outcomes = False  # if so, `_predict` and `_score_instances` give signed scores for those tasks
    takes_raw_features = False  # if so, its hooks get the bags unscaled
    weigh_sources = False  # whether to learn how much each feature source counts
    _training = Training()  # set during a fit
    _shrunk_budget = None  # set once memory has run out

    standardize: bool = True
    seed: int = 0
    device: Device = None
    memory_budget: int | None = None

    def __init__(self, standardize: bool, seed: int, device: Device, memory_budget: int | None) -> None:
        """For a learner that writes a constructor of its own, instead of being a dataclass."""
        self.standardize = standardize
        self.seed = seed
        self.device = device
        self.memory_budget = memory_budget
        self.__post_init__()

    def __post_init__(self) -> None:
        torch.nn.Module.__init__(self)

    @property
    def task(self) -> Task:
        """What kind of answer the fitted learner gives."""
        return TASKS[self.task_name_](self.classes_ if self.classes_.ndim == 1 else None)

    def training_options(self) -> frozenset[str]:
        """Which fields of `Training` the learner acts on."""
        return frozenset()

    def holds_training_features(self) -> bool:
        """Whether predictions need features of single training bags, which an export then holds too."""
        return False

    def uses_coords(self) -> bool:
        """Whether the fitted learner reads the bags' coordinates."""
        return False

    def _upgrade(self) -> None:
        if "history_" not in vars(self) and self.training_options():
            self.history_ = []
        if "task_name_" not in vars(self):
            self.task_name_ = task_of_format_1(self.classes_)
        if "conformal_columns_" in self._buffers and "conformal_shares_" not in self._buffers:
            self.conformal_shares_ = torch.ones_like(self.get_buffer("conformal_")[:, 0])

    def _fit(self, data: ScaledBags, y: Tensor, groups: np.ndarray | None) -> Tensor | None:
        """Learn ``y (B, T)``. Return held-out probabilities for the training bags if they come cheaply."""
        raise NotImplementedError

    def _source_weights(self, data: ScaledBags, y: Tensor, groups: np.ndarray | None) -> dict[str, float]:
        if self.weigh_sources and self.standardize:
            return source_weights(data, self.task.ridge_targets(y), groups, self.seed)
        return dict.fromkeys(data.sources, 1.0)

    def _weigh(self, bags: BagStore, weights: dict[str, float]) -> None:
        self.source_weights_ = weights
        for name, run in bags.sources.items():
            self.factor_[run.start : run.stop] *= weights[name] ** 0.5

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
        survey = surveyed(bags)
        device = bags.device if self.device is None else resolve_device(self.device)
        survey.check_finite()
        learnable = task.learnable(y)

        def attempt() -> Tensor | None:
            self._forget()
            self.n_features_in_ = bags.width
            self.task_name_ = task.name
            self.classes_ = np.tile([0, 1], (y.shape[1], 1)) if task.classes is None else task.classes
            self.terms_ = [str(term) for term in range(y.shape[1])]
            self.learned_ = torch.as_tensor(np.flatnonzero(learnable), device=device)
            self.fallback_ = torch.as_tensor(task.fallback(y), device=device, dtype=torch.float32)
            self.centre_, self.factor_ = fit_scaling(survey, self.standardize, device, self._budget(device))
            held_out = None
            if self.training_options():
                self.history_ = []
            if len(self.learned_):
                targets = torch.as_tensor(y[:, learnable], device=device)
                self._weigh(bags, weights or self._source_weights(self._scaled(survey), targets, groups))
                held_out = self._fit(self._scaled(survey), targets, groups)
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

    def _label_weights(self, y: Tensor) -> Tensor:
        """During a fit, how much each of its labels counts."""
        weights = self._training.weights
        return torch.ones_like(y) if weights is None else upload(weights, y.device)

    def _monitor(self, data: ScaledBags, y: Tensor, prepare: Callable[[], None] = lambda: None) -> Monitor:
        """The `Monitor` for a `_fit` that iterates. ``prepare`` is called before each validation."""
        training = self._training
        validation = training.validation and surveyed(training.validation[0])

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

    def cross_predict_terms(
        self,
        bags: BagStore,
        y: np.ndarray,
        groups: np.ndarray | None,
        folds: np.ndarray,
        task: Task | None = None,
        weights: dict[str, float] | None = None,
        training: Training | None = None,
    ) -> Tensor:
        """Probabilities from clones that never saw the bag's fold; NaN where one could not learn a term."""
        result = None
        bags = surveyed(bags)
        for fold in np.unique(folds):
            rows = np.flatnonzero(folds == fold)
            inner = clone(self)
            inner.fit_terms(bags, hidden(y, rows), groups, task, weights, training)
            inner.fallback_ = torch.full_like(inner.fallback_, torch.nan)
            if result is None:
                result = inner.fallback_.new_empty(y.shape)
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
        assert result is not None
        return result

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

    def _refuse_if_too_slow(self, data: ScaledBags, operations: float) -> None:
        """Say at once that a fit would take hours."""
        if operations > _CPU_REACH * (1 if data.device.type == "cpu" else 100):
            raise InputError(
                f"{type(self).__name__} would need about {operations:.0e} operations for {data.total:,} "
                f"instances of {data.width} features, which is out of reach; "
                "GPMIL, AttentionMIL and Ensemble fit bags this large"
            )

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

    def predict_terms(self, bags: BagStore, only: np.ndarray | None = None) -> Tensor:
        """``(B, T)`` probabilities for checked bags, or for ``only`` some, before the task's link."""
        return self._by_chunks(lambda chunk: [self._predict(chunk)], bags, False, only=only)[0]

    def score_instances_by_term(self, bags: BagStore) -> Tensor:
        """``(total, T)`` scores for checked bags."""
        return self._by_chunks(lambda chunk: [self._score_instances(chunk)], bags, True)[0]

    def predict_terms_and_instances(self, bags: BagStore) -> list[Tensor]:
        """`predict_terms` and `score_instances_by_term`, in one pass."""
        return self._by_chunks(self._predict_and_score, bags, False, True)
