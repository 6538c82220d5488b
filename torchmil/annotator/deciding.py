"""From a model's confidences to its answers: by thresholds, as the top few, or as sets."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from torchmil.annotator.model import Model
from torchmil.decisions.sets import conformal_cut, sensitive_thresholds
from torchmil.errors import InputError, check_count
from torchmil.measures.weighted import is_called
from torchmil.runtime.arrays import to_numpy
from torchmil.tasks import Terms

_HELD_OUT = (
    "held-out scores, which this model lacks: it comes from an older torchmil, or its learner makes none. "
    "Fit it again with the default learner, or with Ensemble([your learner])"
)


def thresholds(model: Model) -> np.ndarray:
    """The confidence that each term needs. A learner of the user's own may have none, and gets 0.5."""
    if model.sensitivity is not None:
        return _for_sensitivity(model, model.sensitivity)
    found = getattr(model.decider, "thresholds_", np.full(len(model.terms), 0.5))
    return np.resize(to_numpy(found).astype(np.float32), len(model.terms))


def _for_sensitivity(model: Model, sensitivity: float) -> np.ndarray:
    if model.kind.is_outcome:
        raise InputError(f"--sensitivity is for terms and classes, and not for {model.task}; leave it out")
    if model.top_k is not None:
        raise InputError("--sensitivity and --top-k each choose the terms; give only one of them")
    decider = model.decider
    if not hasattr(decider, "conformal_columns_"):
        raise InputError(f"--sensitivity needs {_HELD_OUT}")
    scores = np.stack([to_numpy(decider.conformal_)[:, 0], to_numpy(decider.conformal_shares_)], 1)
    columns = to_numpy(decider.conformal_columns_)
    positives = {term: scores[columns == column] for column, term in enumerate(model.terms)}
    return sensitive_thresholds(positives, sensitivity)


def decide(model: Model, confidences: Any) -> np.ndarray:
    """``(B, T)`` booleans: which terms the confidences earn. A bag with no call earns none."""
    check_count("top_k", model.top_k, optional=True)
    task = model.kind
    given = np.array(confidences, dtype=np.float32)
    scores = torch.from_numpy(given).nan_to_num()
    if model.top_k is not None:
        frequencies = getattr(model.learner, "frequencies_of_terms_", None)
        chosen = task.best(scores, None if frequencies is None else frequencies.cpu(), model.top_k)
    else:
        rule = Terms() if model.by_threshold or model.sensitivity is not None else task
        chosen = rule.decide(scores, torch.from_numpy(thresholds(model)))
    return chosen.numpy() & ~np.isnan(given)


def sets(model: Model, confidences: Any, coverage: float) -> list[list[str] | None]:
    """For each bag, the terms that hold the truth at that rate, by conformal prediction; None for no call."""
    record = getattr(model.decider, "conformal_", None)
    if record is None and not model.kind.is_outcome:
        raise InputError(f"sets need {_HELD_OUT}")
    scores = np.asarray(confidences, dtype=np.float32).reshape(-1, len(model.terms))
    chosen = model.kind.sets(scores, 0 if record is None else conformal_cut(to_numpy(record), coverage))
    return [
        terms if called else None for terms, called in zip(ranked(model, scores, chosen), is_called(scores))
    ]


def verdicts(model: Model, confidences: Any, coverage: float | None = None) -> np.ndarray:
    """What the measures take as ``predicted``: the terms; or the grades, intervals or risk groups."""
    decided = decide(model, confidences)
    return model.learner.reading.verdicts(confidences, coverage) if model.kind.is_outcome else decided


def answer_columns(
    model: Model, values: Any, coverage: float | None, times: Sequence[float]
) -> dict[str, Any]:
    """An outcome's answers as the columns of a table. The first has the outcome's own name."""
    columns = model.learner.reading.columns(values, coverage, times)
    first, *others = columns
    name = first if model.terms[0] in others else model.terms[0]
    return {name: columns.pop(first)} | columns


def ranked(model: Model, confidences: np.ndarray, chosen: np.ndarray) -> list[list[str]]:
    """Each bag's chosen terms, most confident first."""
    orders = np.argsort(-confidences, axis=1, kind="stable")
    return [[model.terms[t] for t in order[marks[order]]] for order, marks in zip(orders, chosen)]
