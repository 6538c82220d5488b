"""What a report says in words and numbers of one input: the model's answer, and the truth."""

from typing import Any

import numpy as np

from torchmil.annotation import Annotation
from torchmil.annotator.model import Model
from torchmil.drawing.captions import answer_text
from torchmil.errors import InputError
from torchmil.measures.weighted import true_classes

Entry = dict[str, Any]

_MAPPED = 3  # terms that get a heat map even if they are neither given nor true
_FEW_TERMS = 6  # which all get one


def truth_row(truth: Any, model: Model) -> np.ndarray:
    """A row of 1, 0 and NaN for the terms; or an outcome's number, position, or time and event."""
    if model.kind.is_outcome:
        return np.atleast_1d(np.asarray(truth, dtype=float))
    named = all(isinstance(term, str) for term in truth)
    row = np.isin(model.terms_, list(truth)).astype(float) if named else np.asarray(truth, dtype=float)
    if row.shape != (len(model.terms_),):
        raise InputError(f"truth must be a list of terms, or a row of {len(model.terms_)} marks")
    return row


def entry_of(annotation: Annotation, truth: np.ndarray | None, model: Model) -> Entry:
    """Its "cell" is the row and the column that it has in the confusion matrix."""
    confidence = np.array(list(annotation.scores.values()))
    entry: Entry = {
        "name": annotation.name,
        "noCall": annotation.unfamiliar,
        "scores": [] if annotation.unfamiliar else [float(f"{value:.5g}") for value in confidence],
        "terms": [model.terms_.index(term) for term in annotation.terms],
        "warnings": _warnings(annotation),
        "trainedOn": annotation.seen_in_training,
    }
    if annotation.answer:
        entry["answer"] = answer_text(annotation.answer)
        is_known = truth is not None and not np.isnan(truth).any()
        return entry | (_outcome_truth(annotation.answer, truth, model) if is_known else {})
    if truth is not None:
        entry["truth"] = "".join("?" if np.isnan(value) else str(int(value)) for value in truth)
    if truth is not None and not annotation.unfamiliar:
        entry["cell"] = [int(true_classes(truth[None])[0]), int(confidence.argmax())]
    return entry


def _warnings(annotation: Annotation) -> list[str]:
    if annotation.unfamiliar:
        return ["It is blank or unlike the training data, so the model makes no call."]
    return [f"{term} is called, but not outlined." for term in annotation.not_outlined]


def _outcome_truth(answer: dict[str, Any], truth: Any, model: Model) -> Entry:
    if len(truth) == 2:
        return {"trueAnswer": f"{'an event' if truth[1] else 'censored'} at {truth[0]:g}"}
    given = next(iter(answer.values()))
    if model.kind.classes is None:
        return {"trueAnswer": f"{truth[0]:g}", "error": given if given is None else abs(given - truth[0])}
    grades = model.kind.classes.tolist()
    if given is None:
        return {"trueAnswer": str(grades[int(truth[0])])}
    true, predicted = int(truth[0]), grades.index(given)
    return {"trueAnswer": str(grades[true]), "error": abs(predicted - true), "cell": [true, predicted]}


def mapped_terms(entry: Entry) -> list[int]:
    """The columns that get a heat map: the given terms, the true ones, and the most confident."""
    if len(entry["scores"]) <= _FEW_TERMS:
        return list(range(len(entry["scores"])))
    true = [column for column, mark in enumerate(entry.get("truth", "")) if mark == "1"]
    likeliest = np.argsort(entry["scores"])[-_MAPPED:].tolist()
    return sorted({*entry["terms"], *true, *likeliest})
