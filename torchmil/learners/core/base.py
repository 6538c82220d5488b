"""The contract that every learner keeps. A learner itself only maps scaled bags to terms."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self, TypeVar

import numpy as np
import torch
from sklearn.base import clone
from torch import Tensor

from torchmil.bags import Bags, BagStore, as_bags
from torchmil.decisions.familiarity import is_among, signatures
from torchmil.decisions.folds import encode_groups
from torchmil.decisions.sets import conformal_record
from torchmil.decisions.targets import encode_targets, indicator_matrix, label_rows
from torchmil.decisions.tasks import TASKS, Task, Terms, choose_task, complete_classes, task_for
from torchmil.decisions.thresholds import choose_thresholds
from torchmil.errors import InputError, check_count, listing
from torchmil.io.atomic import PathLike
from torchmil.io.labels import Labels
from torchmil.learners.core.files import write_learner
from torchmil.learners.core.relevance import source_weights
from torchmil.learners.core.scaling import ScaledBags, check_finite, fit_scaling
from torchmil.learners.core.state import EstimatorModule
from torchmil.runtime import (
    MIB,
    Device,
    chunk_budget,
    full_precision,
    resolve_device,
    shrinking,
    spans,
    upload,
)
from torchmil.runtime.arrays import readable, to_numpy

BagsLike = Bags | Iterable[Any]
R = TypeVar("R")

_CPU_REACH = 1e14  # arithmetic operations: a quarter of an hour on two cores


class Learner(EstimatorModule):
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

    models_instances = False  # if not, an instance scores as a bag of one
    weigh_sources = False  # whether to learn how much each feature source counts
    _shrunk_budget: int | None = None  # set once memory has run out

    classes_: np.ndarray
    centre_: Tensor
    factor_: Tensor
    learned_: Tensor  # the terms that had both kinds of example
    fallback_: Tensor  # the answer for the others

    def __init__(self, standardize: bool, seed: int, device: Device, memory_budget: int | None) -> None:
        torch.nn.Module.__init__(self)
        self.standardize, self.seed = standardize, seed
        self.device, self.memory_budget = device, memory_budget

    @property
    def task(self) -> Task:
        """What kind of answer the fitted learner gives."""
        return TASKS[self.task_name_](self.classes_ if self.classes_.ndim == 1 else None)

    def _upgrade(self) -> None:
        if "task_name_" not in vars(self):
            self.task_name_ = (
                "terms"
                if self.classes_.ndim == 2
                else "binary"
                if len(self.classes_) == 2
                else "one-versus-rest"
            )

    def _fit(self, data: ScaledBags, y: Tensor, groups: np.ndarray | None) -> Tensor | None:
        """Learn ``y (B, T)``. Return held-out probabilities for the training bags if they come cheaply."""
        raise NotImplementedError

    def _source_weights(self, data: ScaledBags, y: Tensor, groups: np.ndarray | None) -> dict[str, float]:
        if self.weigh_sources and self.standardize:
            return source_weights(data, y, groups, self.seed)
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
        singles = Bags.from_packed(bags.instances, np.ones(len(bags.instances), dtype=np.int64))
        if bags.areas is not None:
            singles.areas = torch.ones_like(bags.areas)  # as if it filled the picture
        step = self._budget(bags.device) // (4 * self._floats_per_instance())
        return torch.cat([self._predict(singles[span]) for span in spans(len(singles), step)])

    def _predict_and_score(self, bags: Bags) -> tuple[Tensor, Tensor]:
        """`_predict` and `_score_instances`, for learners to override where the two share work."""
        return self._predict(bags), self._score_instances(bags)

    def fit(
        self,
        bags: BagsLike | BagStore,
        y: Any,
        *,
        groups: Any = None,
        terms: Sequence[str] | None = None,
        task: str = "terms",
    ) -> Self:
        """Fit all terms together.

        Args:
            bags: `Bags`, or a list of ``(instances, D)`` matrices.
            y: one class per bag, a ``(B, T)`` matrix, or `Labels`. Those are matched to named bags by name.
            groups: one name per row of ``y``, such as a patient. Inner folds never split a group.
            terms: names for the columns of a matrix, used in warnings and reports.
            task: for a matrix or `Labels`: "terms", "classes" for exactly one term per bag, or "auto".
        """
        check_count("seed", self.seed, 0)
        bags = bags if isinstance(bags, BagStore) else as_bags(bags)
        if not len(bags):
            raise InputError("there are no bags to fit")
        if isinstance(y, Labels):
            rows = label_rows(y, getattr(bags, "names", None), len(bags))
            groups = None if groups is None else np.asarray(encode_groups(groups, len(y)))[rows]
            y, terms = y.matrix[rows], terms or y.terms
        matrix, classes = encode_targets(y, len(bags))
        chosen = choose_task(task, matrix) if classes is None else task_for(classes)
        if classes is not None:
            terms = classes[-matrix.shape[1] :].tolist()
        elif chosen.exclusive:
            matrix = complete_classes(matrix)
        names = [str(term) for term in (range(matrix.shape[1]) if terms is None else terms)]
        if len(names) != matrix.shape[1]:
            raise InputError(f"got {len(names)} terms for the {matrix.shape[1]} columns of y")
        for kind, value in (("positive", 1), ("negative", 0)):
            if lacking := [names[t] for t in np.flatnonzero(~(matrix == value).any(0))]:
                warnings.warn(
                    f"no {kind} example, so nothing to learn, for term {listing(lacking, 50)}", stacklevel=2
                )
        group_ids = encode_groups(groups, len(bags))
        # Fitted aside, so that a failure leaves an earlier fit as it was.
        fresh = clone(self)
        held_out = fresh.fit_terms(bags, matrix, group_ids, chosen)
        truth = upload(matrix, fresh.centre_.device)
        fresh.terms_, fresh.frequencies_of_terms_ = (
            names,
            truth.nanmean(0).nan_to_num(1).where((truth == 1).any(0), 1),
        )
        fresh.signatures_ = torch.cat(
            [
                signatures(chunk)
                for chunk in ScaledBags(
                    bags, fresh.centre_, fresh.factor_, self._budget(truth.device)
                ).chunks()
            ]
        )
        if held_out is not None:
            fresh.conformal_ = conformal_record(chosen.link(held_out), chosen.columns(truth))
        if not chosen.exclusive:
            fresh.thresholds_ = choose_thresholds(
                fresh.predict_terms(bags) if held_out is None else held_out, truth
            )
        self._adopt(fresh)
        return self

    @full_precision
    def fit_terms(
        self,
        bags: BagStore,
        y: np.ndarray,
        groups: np.ndarray | None,
        task: Task | None = None,
        weights: dict[str, float] | None = None,
    ) -> Tensor | None:
        """Fit a checked ``(B, T)`` matrix. Returns held-out probabilities, if they come cheaply.

        ``weights`` scale the variance of each feature source. By default, the learner decides them.
        """
        task = task or Terms()
        device = bags.device if self.device is None else resolve_device(self.device)
        check_finite(bags)
        positive, negative = (y == 1).any(0), (y == 0).any(0)

        def attempt() -> Tensor | None:
            self._forget()
            self.n_features_in_, self.task_name_ = bags.width, task.name
            self.classes_ = np.tile([0, 1], (y.shape[1], 1)) if task.classes is None else task.classes
            self.terms_ = [str(term) for term in range(y.shape[1])]
            self.learned_ = torch.as_tensor(np.flatnonzero(positive & negative), device=device)
            self.fallback_ = torch.as_tensor(positive, device=device, dtype=torch.float32)
            self.centre_, self.factor_ = fit_scaling(bags, self.standardize, device, self._budget(device))
            held_out = None
            if len(self.learned_):
                learnable = torch.as_tensor(y[:, positive & negative], device=device)
                self._weigh(bags, weights or self._source_weights(self._scaled(bags), learnable, groups))
                held_out = self._fit(self._scaled(bags), learnable, groups)
            self.thresholds_ = torch.full_like(self.fallback_, 0.5)
            return None if held_out is None else self._all_terms(held_out)

        with torch.inference_mode(False), torch.no_grad():
            held_out = self._within_memory(attempt, device)
        self.requires_grad_(False).eval()
        return held_out

    def cross_predict_terms(
        self,
        bags: BagStore,
        y: np.ndarray,
        groups: np.ndarray | None,
        folds: np.ndarray,
        task: Task | None = None,
        weights: dict[str, float] | None = None,
    ) -> Tensor:
        """Probabilities from clones that never saw the bag's fold; NaN where one could not learn a term."""
        result = None
        for fold in np.unique(folds):
            # Hiding the labels, rather than selecting bags, copies no instances.
            inner = clone(self)
            inner.fit_terms(
                bags, np.where((folds == fold)[:, None], np.float32("nan"), y), groups, task, weights
            )
            inner.fallback_ = torch.full_like(inner.fallback_, torch.nan)
            rows = np.flatnonzero(folds == fold)
            if result is None:
                result = inner.fallback_.new_empty(y.shape)
            for span in spans(
                len(rows), self._budget(result.device) // (4 * bags.width * int(bags.host_sizes.max()))
            ):
                result[rows[span]] = inner.predict_terms(bags.read_bags(rows[span]))
        assert result is not None
        return result

    @property
    def _tile_budget(self) -> int | None:
        """What to pass on to the functions that tile their own work."""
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
        return ScaledBags(bags, self.centre_, self.factor_, self._budget(self.centre_.device))

    def _all_terms(self, learned: Tensor) -> Tensor:
        return self.fallback_.repeat(len(learned), 1).index_copy_(1, self.learned_, learned.float())

    @full_precision
    @torch.no_grad()
    def _by_chunks(
        self, function: Callable[[Bags], Sequence[Tensor]], bags: BagStore, *rows: int
    ) -> list[Tensor]:
        """``(rows, all terms)`` matrices, from a function that answers for a scaled chunk's learned terms."""
        if not len(self.learned_) or not len(bags):
            return [self.fallback_.repeat(count, 1) for count in rows]

        def work() -> list[Tensor]:
            # Filled in place: small results kept between large temporaries would fragment the heap.
            results, done = (
                [self.fallback_.new_empty(count, len(self.learned_)) for count in rows],
                [0] * len(rows),
            )
            for parts in map(function, self._scaled(bags).chunks(self._floats_per_instance())):
                for i, part in enumerate(parts):
                    results[i][done[i] : done[i] + len(part)] = part
                    done[i] += len(part)
            return results

        return list(map(self._all_terms, self._within_memory(work, self.centre_.device)))

    def predict_terms(self, bags: BagStore) -> Tensor:
        """``(B, T)`` probabilities for checked bags, before the task's link."""
        return self._by_chunks(lambda chunk: [self._predict(chunk)], bags, len(bags))[0]

    def score_instances_by_term(self, bags: Bags) -> Tensor:
        """``(total, T)`` scores for checked bags."""
        return self._by_chunks(lambda chunk: [self._score_instances(chunk)], bags, len(bags.instances))[0]

    def predict_terms_and_instances(self, bags: Bags) -> list[Tensor]:
        """`predict_terms` and `score_instances_by_term`, in one pass."""
        return self._by_chunks(self._predict_and_score, bags, len(bags), len(bags.instances))

    def _accept(self, bags: BagsLike) -> tuple[Bags, Callable[[Tensor], Any]]:
        """Checked bags, and the function that hands a result back in the form that they came in."""
        self._check_fitted()
        bags = bags if isinstance(bags, Bags) else list(bags)
        as_tensors = isinstance(bags, Bags) or any(isinstance(bag, Tensor) for bag in bags)
        if not isinstance(bags, Bags):
            for i, bag in enumerate(bags):
                if len(getattr(bag, "shape", ())) == 2 and bag.shape[1] != self.n_features_in_:
                    raise InputError(
                        f"bag {i} has {bag.shape[1]} columns, but {self.n_features_in_} were fitted"
                    )
        packed = as_bags(bags)
        if len(packed):
            if packed.width != self.n_features_in_:
                raise InputError(
                    f"{packed.label(0)} has {packed.width} columns, but {self.n_features_in_} were fitted"
                )
            check_finite(packed)
        return packed, (lambda out: readable(out.to(packed.device))) if as_tensors else (
            lambda out: out.cpu().numpy()
        )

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
        return [scores[start : start + size] for start, size in zip(packed.host_starts, packed.host_sizes)]

    def predict_with_instances(self, bags: BagsLike) -> tuple[Any, Any]:
        """`predict_proba` and `instance_scores` in one pass, the second as one ``(instances, T)`` matrix."""
        packed, give = self._accept(bags)
        per_term, scores = self.predict_terms_and_instances(packed)
        return give(self.task.link(per_term)), give(self.task.columns(scores))

    def score(self, bags: BagsLike, y: Any) -> float:
        """Accuracy for classes; otherwise the mean average precision of the terms that ``y`` has."""
        self._check_fitted()
        if isinstance(y, Labels):
            bags = as_bags(bags)
            y = y.matrix_for(self.terms_)[label_rows(y, bags.names, len(bags))]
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
        return np.concatenate([is_among(signatures(chunk), self.signatures_) for chunk in scaled.chunks()])

    def save(self, path: PathLike) -> None:
        """Write one safetensors file, atomically, for ``torchmil.load``."""
        self._check_fitted()
        write_learner(path, self)
