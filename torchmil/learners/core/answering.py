"""What a fitted learner says of new bags."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from sklearn.utils import RegressorTags, Tags
from torch import Tensor, nn

from torchmil.bags import Bags, BagStore
from torchmil.bags.disk import DiskBags
from torchmil.decisions.familiarity import is_among, signatures
from torchmil.decisions.fusion import Fusion
from torchmil.errors import InputError
from torchmil.io.labels import Labels
from torchmil.learners.core.arguments import BagsLike, as_store, outcome_truth
from torchmil.learners.core.reading import Reading
from torchmil.learners.core.readout import as_covariates
from torchmil.learners.core.scaling import ScaledBags
from torchmil.learners.core.single_bag import single_bag_module
from torchmil.learners.core.survey import check_finite
from torchmil.learners.core.term_model import TermModel
from torchmil.runtime import upload
from torchmil.runtime.arrays import readable, to_numpy
from torchmil.tasks import Outcome, Scale
from torchmil.tasks.outcome import COVERAGE
from torchmil.tasks.targets import indicator_matrix, label_rows


class Answering(TermModel):
    """The predictions of a `Learner`. One that was fitted with ``covariates`` needs them here too.

    Attributes:
        fusion_: with covariates or an outcome, the linear model that gives the answer from the scores.
        scale_: for an outcome, what its scores stand for.
        instance_spread_: for an outcome, the deviation of the training instances' scores.
    """

    fusion_: Fusion
    scale_: Scale
    instance_spread_: Tensor

    def __sklearn_tags__(self) -> Tags:
        """Once it is fitted on numbers or on survival, scikit-learn's scorers must take it as a regressor."""
        tags = super().__sklearn_tags__()
        if self.__sklearn_is_fitted__() and self.task.is_outcome and self.task.classes is None:
            tags.estimator_type = "regressor"
            tags.classifier_tags = None
            tags.regressor_tags = RegressorTags()
        return tags

    def __dir__(self) -> list[str]:
        """Notebooks read every attribute that is listed, and only a model of an outcome has a `reading`."""
        return [name for name in nn.Module.__dir__(self) if name != "reading" or "scale_" in self._modules]

    def _build_own_children(self, state: dict[str, dict[str, Tensor]]) -> None:
        if "fusion_" in state:
            self.fusion_ = Fusion(_blank(state.pop("fusion_")))
        if isinstance(task := self.task, Outcome) and "scale_" in state:
            saved = state.pop("scale_")
            # Format 3 does not record how long patients were followed, so it ends at their last event.
            follow_up = {"follow_up": saved["times"][-1].clone()} if "times" in saved else {}
            self.scale_ = task.scale(follow_up | _blank(saved))

    @property
    def n_covariates(self) -> int:
        """How many covariates it was fitted with."""
        return len(self.fusion_.centre) if "fusion_" in self._modules else 0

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

    def read_out(self, per_term: Tensor, covariates: Any = None) -> Tensor:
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

    def _values(self, bags: BagsLike, covariates: Any) -> tuple[Tensor, Callable[[Tensor], Any]]:
        packed, give = self._accept(bags)
        as_covariates(covariates, len(packed), self.n_covariates)  # before the long work
        return self.read_out(self.predict_terms(packed), covariates), give

    @property
    def reading(self) -> Reading:
        """What turns an outcome's `predict_values` into its answers."""
        self._check_fitted()
        if not isinstance(task := self.task, Outcome):
            raise InputError(
                'intervals and survival curves are for a model of an outcome, such as task="regression"; '
                "this one was fitted on terms or classes"
            )
        return Reading(task, self.scale_, self._buffers.get("conformal_"))

    def _read(self, bags: BagsLike, covariates: Any, reading: Callable[[Tensor], np.ndarray]) -> Any:
        """An outcome's answers, in the form that the bags came in. Text stays NumPy."""
        values, give = self._values(bags, covariates)
        found = reading(values)
        return give(upload(found, values.device)) if found.dtype.kind in "biuf" else found

    def predict_values(self, bags: BagsLike, *, covariates: Any = None) -> Any:
        """`predict_proba` for terms and classes. For an outcome, ``(B, 1)``: the number, or else the score.

        The score of survival is the risk. That of grades is finer than the grade, and rises with it.
        """
        values, give = self._values(bags, covariates)
        return give(values)

    def predict_proba(self, bags: BagsLike, *, covariates: Any = None) -> Any:
        """``(B, T)`` probabilities; or ``(B, classes)`` after a 1-D ``y``, and so for grades."""
        self._check_fitted()
        if self.task.is_outcome:
            return self._read(bags, covariates, self.reading.probabilities)
        return self.predict_values(bags, covariates=covariates)

    def forward(self, bags: BagsLike, *, covariates: Any = None) -> Any:
        """The same as `predict_values`."""
        return self.predict_values(bags, covariates=covariates)

    def predict(self, bags: BagsLike, *, covariates: Any = None) -> Any:
        """``(B, T)`` of 0 and 1 by ``thresholds_``, or the likeliest class after a 1-D ``y``.

        For an outcome it is ``(B,)``: the number, the median grade, or a risk that is higher for an earlier
        event. The risk is the logarithm of the hazard, relative to the average training bag's.
        """
        self._check_fitted()
        if self.task.is_outcome:
            return self._read(bags, covariates, self.reading.answers)
        probabilities, give = self._values(bags, covariates)
        chosen = self.task.decide(probabilities, self.thresholds_).long()
        if self.task.classes is None:
            return give(chosen)
        best = give(chosen.argmax(1))
        if isinstance(best, Tensor) and self.classes_.dtype.kind in "biuf":
            return give(upload(self.classes_, best.device)[best])
        return self.classes_[to_numpy(best)]

    def predict_interval(self, bags: BagsLike, coverage: float = COVERAGE, *, covariates: Any = None) -> Any:
        """``(B, 2)``: the lowest and the highest number or grade, with the truth between them that often.

        The width comes from the errors on held-out training bags, so new bags must be drawn like those.
        """
        return self._read(bags, covariates, partial(self.reading.intervals, coverage=coverage))

    def predict_survival(self, bags: BagsLike, times: Any, *, covariates: Any = None) -> Any:
        """``(B, len(times))``: the probability that there has been no event by each time.

        A time past the longest follow-up in training gets NaN.
        """
        return self._read(bags, covariates, partial(self.reading.survival, times=times))

    def shown(self, per_term: Tensor) -> Tensor:
        """The instances' scores as the user gets them."""
        if not self.task.is_outcome:
            return self.task.columns(per_term)
        deviations = (per_term - self.fusion_.usual.float()) / self.instance_spread_
        return 0.5 + deviations / (2 * (1 + deviations.square()).sqrt())

    def instance_scores(self, bags: BagsLike) -> list[Any]:
        """For each bag, ``(instances, columns of predict_values)`` in 0..1; higher means more likely.

        For an outcome, an instance above 0.5 raises the answer, and one below lowers it.
        """
        packed, give = self._accept(bags)
        scores = give(self.shown(self.score_instances_by_term(packed)))
        return [
            scores[start : start + size]
            for start, size in zip(packed.host_sizes.cumsum() - packed.host_sizes, packed.host_sizes)
        ]

    def predict_with_instances(self, bags: BagsLike, *, covariates: Any = None) -> tuple[Any, Any]:
        """`predict_values` and `instance_scores` in one pass, the second as one ``(instances, T)`` matrix."""
        packed, give = self._accept(bags)
        per_term, scores = self.predict_terms_and_instances(packed)
        return give(self.read_out(per_term, covariates)), give(self.shown(scores))

    def score(self, bags: BagsLike, y: Any, *, covariates: Any = None) -> float:
        """Accuracy for classes, and the mean average precision of the terms that ``y`` has.

        It is R² for numbers, the quadratic weighted kappa for grades, and the C-index for survival.
        """
        self._check_fitted()
        task = self.task
        if isinstance(task, Outcome):
            store = self._accept(bags)[0]
            chosen = self.reading.chosen(self._values(store, covariates)[0])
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


def _blank(state: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: torch.empty_like(values) for name, values in state.items()}
