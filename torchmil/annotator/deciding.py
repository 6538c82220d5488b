"""The part of an Annotator that turns confidences into answers."""

from typing import Any

import numpy as np
import torch
from sklearn.exceptions import NotFittedError

from torchmil.decisions.sets import conformal_cut
from torchmil.decisions.tasks import TASKS
from torchmil.decisions.thresholds import top_terms
from torchmil.errors import InputError, check_count
from torchmil.runtime.arrays import to_numpy


class Deciding:
    """Thresholds, top-k and sets, for a fitted learner."""

    task_ = "terms"
    _by_threshold = False  # whether the user has assigned thresholds
    terms_: list[str]
    learner_: Any
    top_k: int | None

    def _check_fitted(self) -> None:
        if not hasattr(self, "learner_"):
            raise NotFittedError("this Annotator is not fitted yet: call fit first")

    @property
    def thresholds_(self) -> np.ndarray:
        self._check_fitted()
        found = getattr(self.learner_, "thresholds_", np.full(len(self.terms_), 0.5))
        return to_numpy(found).astype(np.float32)

    @thresholds_.setter
    def thresholds_(self, values: Any) -> None:
        given, count = np.asarray(values, dtype=np.float32), len(self.thresholds_)
        if given.shape not in ((), (count,)) or not ((given >= 0) & (given <= 1)).all():
            raise InputError(f"thresholds must be one number in 0..1, or {count} of them; got {values!r}")
        device = getattr(getattr(self.learner_, "thresholds_", None), "device", "cpu")
        self.learner_.thresholds_, self._by_threshold = (
            torch.tensor(np.resize(given, count), device=device),
            True,
        )

    def decide(self, confidences: Any) -> np.ndarray:
        """Which terms the confidences earn: the ``top_k``, the best class, or those over their thresholds."""
        check_count("top_k", self.top_k, optional=True)
        thresholds, scores = (
            torch.from_numpy(self.thresholds_),
            torch.from_numpy(np.array(confidences, dtype=np.float32)),
        )
        if self.top_k is not None:
            frequencies = (
                getattr(self.learner_, "frequencies_of_terms_", None) if self.task_ == "terms" else None
            )
            return top_terms(scores, None if frequencies is None else frequencies.cpu(), self.top_k).numpy()
        return TASKS["terms" if self._by_threshold else self.task_]().decide(scores, thresholds).numpy()

    def sets_from(self, confidences: Any, coverage: float) -> list[list[str]]:
        """`predict_sets`, for ``(images, terms)`` confidences that you already have."""
        self._check_fitted()
        if (record := getattr(self.learner_, "conformal_", None)) is None:
            raise InputError(
                "sets need held-out scores, which this model lacks: it comes from an older torchmil, or its "
                "learner makes none. Fit it again with the default learner, or with Ensemble([your learner])"
            )
        scores = np.asarray(confidences, dtype=np.float32).reshape(-1, len(self.terms_))
        cut = np.float32(conformal_cut(to_numpy(record), coverage))
        # An image has some class, so an empty set could only be wrong.
        return self._ranked(
            scores,
            scores >= (np.minimum(cut, scores.max(1, keepdims=True)) if self.task_ == "classes" else cut),
        )

    def _ranked(self, confidences: np.ndarray, chosen: np.ndarray) -> list[list[str]]:
        orders = np.argsort(-confidences, axis=1, kind="stable")
        return [[self.terms_[t] for t in order[marks[order]]] for order, marks in zip(orders, chosen)]
