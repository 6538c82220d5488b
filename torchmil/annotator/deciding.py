"""From a model's confidences to its answers: by thresholds, as the top few, or as sets."""

from typing import Any

import numpy as np
import torch

from torchmil.annotator.model import Model
from torchmil.decisions.sets import conformal_cut
from torchmil.errors import InputError, check_count
from torchmil.runtime.arrays import to_numpy
from torchmil.tasks import TASKS, Terms


def thresholds(model: Model) -> np.ndarray:
    """The confidence that each term needs. A learner of the user's own may have none, and gets 0.5."""
    found = getattr(model.learner, "thresholds_", np.full(len(model.terms), 0.5))
    return to_numpy(found).astype(np.float32)


def decide(model: Model, confidences: Any) -> np.ndarray:
    """``(B, T)`` booleans: which terms the confidences earn."""
    check_count("top_k", model.top_k, optional=True)
    task = TASKS[model.task]()
    scores = torch.from_numpy(np.array(confidences, dtype=np.float32))
    if model.top_k is not None:
        frequencies = getattr(model.learner, "frequencies_of_terms_", None)
        return task.best(scores, None if frequencies is None else frequencies.cpu(), model.top_k).numpy()
    rule = Terms() if model.by_threshold else task
    return rule.decide(scores, torch.from_numpy(thresholds(model))).numpy()


def sets(model: Model, confidences: Any, coverage: float) -> list[list[str]]:
    """For each bag, the terms that hold the truth at that rate, by conformal prediction."""
    if (record := getattr(model.learner, "conformal_", None)) is None:
        raise InputError(
            "sets need held-out scores, which this model lacks: it comes from an older torchmil, or its "
            "learner makes none. Fit it again with the default learner, or with Ensemble([your learner])"
        )
    scores = np.asarray(confidences, dtype=np.float32).reshape(-1, len(model.terms))
    chosen = TASKS[model.task]().sets(scores, conformal_cut(to_numpy(record), coverage))
    return ranked(model, scores, chosen)


def ranked(model: Model, confidences: np.ndarray, chosen: np.ndarray) -> list[list[str]]:
    """Each bag's chosen terms, most confident first."""
    orders = np.argsort(-confidences, axis=1, kind="stable")
    return [[model.terms[t] for t in order[marks[order]]] for order, marks in zip(orders, chosen)]
