"""How well confidences match the true terms."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from torchmil.errors import InputError
from torchmil.measures import weighted
from torchmil.measures.weighted import Answers, Measures, is_called


def as_scores(measures: Measures) -> dict[str, float | None]:
    """The measures of a single weighting as plain numbers, with None where they are undefined."""
    return {name: None if np.isnan(value) else float(value) for name, (value,) in measures.items()}


def as_matrices(truth: Any, confidence: Any, terms: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Both as float64, checked to be ``(images, terms)``."""
    truth = np.asarray(truth, dtype=np.float64)
    confidence = np.asarray(confidence, dtype=np.float64)
    if truth.shape != confidence.shape or truth.shape[1:] != (len(terms),):
        raise InputError(
            f"need two (images, {len(terms)}) matrices, got {truth.shape} and {confidence.shape}"
        )
    if not np.isin(truth[~np.isnan(truth)], (0, 1)).all():
        raise InputError("the truth must hold only 1, 0 and NaN for unknown")
    if not np.isfinite(confidence[~np.isnan(truth) & is_called(confidence)[:, None]]).all():
        raise InputError("the confidences must be finite, or NaN in a whole row for no call")
    return truth, confidence


def as_decisions(predicted: Any, confidence: np.ndarray, thresholds: Any = 0.5) -> np.ndarray:
    """The given decisions as booleans, or else those that the thresholds make."""
    predicted = confidence >= thresholds if predicted is None else np.asarray(predicted)
    if predicted.shape != confidence.shape or not np.isin(predicted[is_called(confidence)], (0, 1)).all():
        raise InputError(f"predicted must be a {confidence.shape} matrix of 0 and 1")
    return (predicted == 1) & is_called(confidence)[:, None]


def score_terms(
    truth: Any, confidence: Any, terms: Sequence[str], thresholds: Any = 0.5, *, predicted: Any = None
) -> dict[str, Any]:
    """Score confidences against the true terms.

    Args:
        truth: ``(images, terms)`` of 1, 0 and NaN for unknown.
        confidence: ``(images, terms)`` in 0..1. A row of NaN is an image that got no call.
        terms: the names of the columns.
        thresholds: the confidence that a term needs, as one number or as ``(terms,)``.
        predicted: ``(images, terms)`` decisions to score in place of those that the thresholds make.

    Returns:
        A dict in which "map", "roc_auc", "precision", "recall" and "f1" are means over the terms that have
        both a positive and a negative image; "left_out" names the others. "hamming_loss", "brier" and
        "calibration_error" (ten even bins) pool all known labels. "per_term" has each term's own. "no_call"
        counts the images without a call. They are misses for the recall, F1 and the Hamming loss, and are
        left out of the measures of confidences.

    >>> scores = score_terms([[1], [0], [1]], [[0.9], [0.8], [0.7]], ["cow"])
    >>> round(scores["map"], 3), scores["roc_auc"], scores["f1"]
    (0.833, 0.5, 0.8)
    """
    truth, confidence = as_matrices(truth, confidence, terms)
    answers = Answers(truth, confidence, as_decisions(predicted, confidence, thresholds))
    once = np.ones((len(truth), 1))
    by_term = weighted.per_term_measures(answers, once)
    per_term = {}
    for t, term in enumerate(terms):
        row = {name: values[t] for name, values in by_term.items()}
        errors = weighted.error_measures(Answers(*(matrix[:, [t]] for matrix in answers)), once)
        per_term[term] = as_scores(row | errors) | {"positives": int(row["positives"][0])}
    return {
        "images": len(truth),
        "no_call": int((~is_called(confidence)).sum()),
        **as_scores(weighted.term_means(by_term) | weighted.error_measures(answers, once)),
        "left_out": [term for term, row in per_term.items() if row["roc_auc"] is None],
        "per_term": per_term,
    }


def score_classes(truth: Any, confidence: Any, classes: Sequence[str]) -> dict[str, Any]:
    """Score each image's most confident class against its one true class.

    Args:
        truth: ``(images, classes)`` with a 1 for each image's class, or one class name per image.
        confidence: ``(images, classes)``.
        classes: the names of the columns.

    Returns:
        A dict of "accuracy", "balanced_accuracy" (the mean recall of the classes that have an image),
        "classes", and "confusion_matrix", which has a row per true class and a column per predicted one.
        "without_one_class" counts the images that are left out for having none of the classes, or several.
        An image with no call, whose confidences are NaN, counts as wrong, and is not in the matrix.

    >>> scores = score_classes(["a", "a", "b"], [[0.9, 0.1], [0.4, 0.6], [0.2, 0.8]], ["a", "b"])
    >>> scores["balanced_accuracy"], scores["confusion_matrix"]
    (0.75, [[1, 1], [0, 1]])
    """
    if np.ndim(truth) == 1:
        truth = np.asarray(truth).astype(str)[:, None] == np.asarray(list(classes)).astype(str)
    truth, confidence = as_matrices(truth, confidence, classes)
    true = weighted.true_classes(truth)
    confusion = np.zeros((len(classes), len(classes)), dtype=np.int64)
    counted = (true >= 0) & is_called(confidence)
    np.add.at(confusion, (true[counted], confidence.argmax(1)[counted]), 1)
    measures = weighted.class_measures(truth, confidence, np.ones((len(truth), 1)))
    return {
        **as_scores(measures),
        "classes": list(classes),
        "confusion_matrix": confusion.tolist(),
        "without_one_class": int((true < 0).sum()),
    }
