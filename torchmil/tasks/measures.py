"""How well answers match the truth: for many weightings of the images at once, and as plain scores."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from torchmil.core.errors import InputError
from torchmil.core.types import Record

# Every overall measure, for many weightings of the images at once.
# A bootstrap resample is a row of counts, so a thousand resamples cost a few matrix products. Throughout,
# ``weights`` is ``(images, resamples)``, each measure is ``(resamples,)``, and NaN means undefined.

Measures = dict[str, np.ndarray]
BINS = 10


class Answers(NamedTuple):
    """``(images, terms)`` matrices: the truth as 1, 0 and NaN, the confidences, and boolean decisions.

    An image that got no call has NaN as its confidences. It is a miss for the measures of decisions, and is
    left out of those of confidences and of outcomes.
    """

    truth: np.ndarray
    confidence: np.ndarray
    predicted: np.ndarray

    def select(self, rows: np.ndarray) -> "Answers":
        return Answers(*(matrix[rows] for matrix in self))

    @property
    def comparable(self) -> np.ndarray:
        """``(images,)`` booleans: those that have a whole label and a call."""
        return ~np.isnan(self.truth).any(1) & is_called(self.confidence)


def is_called(confidence: np.ndarray) -> np.ndarray:
    """``(images,)`` booleans: the rows that are not wholly NaN, which stands for no call."""
    return ~np.asarray(np.isnan(confidence).all(1))


def ratio(above: np.ndarray, below: np.ndarray, otherwise: float = np.nan) -> np.ndarray:
    """``above / below``, with ``otherwise`` where ``below`` is zero."""
    return np.divide(above, below, out=np.full(np.shape(above), otherwise, np.float64), where=below > 0)


def mean_where(values: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """The mean down the first axis of the values that are kept."""
    return ratio(np.where(kept, values, 0).sum(0), kept.sum(0))


def confidence_bins(confidence: np.ndarray) -> np.ndarray:
    """The tenth of the scale that each confidence lies in."""
    return np.clip((confidence * BINS).astype(int), 0, BINS - 1)


def true_classes(truth: np.ndarray) -> np.ndarray:
    """Each image's one true column, or -1 if it has none or several."""
    return np.where((truth == 1).sum(1) == 1, (truth == 1).argmax(1), -1)


def totals(rows: np.ndarray, images: np.ndarray, count: int, weights: np.ndarray) -> np.ndarray:
    """``(count, resamples)``: each of the images adds its weight to its row."""
    return sparse.csr_array((np.ones(len(rows)), (rows, images)), (count, len(weights))) @ weights


def _ranking(truth: np.ndarray, confidence: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One term's average precision and ROC AUC.

    Both change only at the confidences of the positive images, so the negative ones are summed between those.
    """
    positive = np.flatnonzero((truth == 1) & ~np.isnan(confidence))
    negative = np.flatnonzero((truth == 0) & ~np.isnan(confidence))
    rank = -confidence
    steps, step_of = np.unique(rank[positive], return_inverse=True)
    hits = totals(step_of, positive, len(steps), weights)
    # Row 2i has the negatives just ahead of step i, and row 2i + 1 those that tie with it.
    place = np.searchsorted(steps, rank[negative], "left") + np.searchsorted(steps, rank[negative], "right")
    misses = totals(place, negative, 2 * len(steps) + 1, weights)
    found = hits.cumsum(0)
    false = misses.cumsum(0)[1::2]
    tied = misses[1::2]
    positives = hits.sum(0)
    negatives = misses.sum(0)
    return (
        ratio((hits * ratio(found, found + false, 0)).sum(0), positives),
        ratio((hits * (negatives - false + tied / 2)).sum(0), positives * negatives),
    )


def _counts(answers: Answers, weights: np.ndarray) -> list[np.ndarray]:
    """``(terms, resamples)`` each: the positives, the known images that were given the term, and the hits."""
    true = answers.truth == 1
    claimed = answers.predicted & ~np.isnan(answers.truth + answers.confidence)
    return [marks.T.astype(np.float64) @ weights for marks in (true, claimed, true & claimed)]


def per_term_measures(answers: Answers, weights: np.ndarray) -> Measures:
    """``(terms, resamples)`` each. The two that rank need a positive and a negative image."""
    ranking = np.array([_ranking(*each, weights) for each in zip(answers.truth.T, answers.confidence.T)])
    positives, claimed, hits = _counts(answers, weights)
    return {
        "positives": positives,
        "average_precision": np.where(np.isnan(ranking[:, 1]), np.nan, ranking[:, 0]),
        "roc_auc": ranking[:, 1],
        "precision": np.where(positives + claimed > 0, ratio(hits, claimed, 0), np.nan),
        "recall": ratio(hits, positives),
        "f1": ratio(2 * hits, positives + claimed),
    }


def term_means(per_term: Measures) -> Measures:
    """The means of `per_term_measures` over the terms that have a positive and a negative image."""
    scored = ~np.isnan(per_term["roc_auc"])
    means = {name: mean_where(per_term[name], scored) for name in ("roc_auc", "precision", "recall", "f1")}
    return {"map": mean_where(per_term["average_precision"], scored)} | means


def error_measures(answers: Answers, weights: np.ndarray) -> Measures:
    """The measures that pool all known labels."""
    truth, confidence, predicted = answers
    labelled = ~np.isnan(truth)
    known = labelled & ~np.isnan(confidence)
    labels = known.sum(1) @ weights
    wrong = labelled & ~(known & (predicted == truth))
    gap = np.where(known, confidence - truth, 0)
    by_bin = np.zeros((len(truth), BINS))
    np.add.at(by_bin, (np.arange(len(truth))[:, None], confidence_bins(np.where(known, confidence, 0))), gap)
    return {
        "hamming_loss": ratio(wrong.sum(1) @ weights, labelled.sum(1) @ weights),
        "calibration_error": ratio(np.abs(by_bin.T @ weights).sum(0), labels),
        "brier": ratio((gap**2).sum(1) @ weights, labels),
    }


def term_measures(answers: Answers, weights: np.ndarray) -> Measures:
    """The overall measures of `score_terms`."""
    return term_means(per_term_measures(answers, weights)) | error_measures(answers, weights)


def class_measures(truth: np.ndarray, confidence: np.ndarray, weights: np.ndarray) -> Measures:
    """The accuracy and the balanced accuracy of the most confident class."""
    true = true_classes(truth)
    having = np.flatnonzero(true >= 0)
    right = np.flatnonzero((true == confidence.argmax(1)) & is_called(confidence))
    images, hits = (totals(true[rows], rows, truth.shape[1], weights) for rows in (having, right))
    return {
        "accuracy": ratio(hits.sum(0), images.sum(0)),
        "balanced_accuracy": mean_where(ratio(hits, images), images > 0),
    }


def top_k_measures(answers: Answers, weights: np.ndarray) -> Measures:
    """Precision and recall averaged over the terms that have a positive, and the F1 of those two means."""
    positives, claimed, hits = _counts(answers, weights)
    precision, recall = (mean_where(ratio(hits, total, 0), positives > 0) for total in (claimed, positives))
    f1 = np.where(np.isnan(recall), np.nan, ratio(2 * precision * recall, precision + recall, 0))
    return {"top_k_precision": precision, "top_k_recall": recall, "top_k_f1": f1}


def set_measures(truth: np.ndarray, sets: np.ndarray, weights: np.ndarray) -> Measures:
    """The share of an image's true terms that its set holds, and the set's size, averaged over the images."""
    true = truth == 1
    held = ratio((true & sets).sum(1), true.sum(1), 0)
    return {
        "coverage": ratio(held @ weights, true.any(1) @ weights),
        "mean_set_size": ratio(sets.sum(1) @ weights, weights.sum(0)),
    }


# How near some numbers or grades are to the true ones. Shapes are as in `weighted`.


def weighted_mean(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Of ``(images,)`` or ``(images, resamples)`` values."""
    return ratio((values.reshape(len(weights), -1 if len(weights) else 1) * weights).sum(0), weights.sum(0))


def _centred(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return (values[:, None] if values.ndim == 1 else values) - weighted_mean(values, weights)


def _ranks(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """``(images, resamples)``: each value's rank in each resample. Ties share their middle rank."""
    levels, level_of = np.unique(values, return_inverse=True)
    counts = totals(level_of, np.arange(len(values)), len(levels), weights)
    return (counts.cumsum(0) - counts / 2)[level_of]


def spearman(truth: np.ndarray, found: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The correlation of the ranks."""
    first, second = (_centred(_ranks(values, weights), weights) for values in (truth, found))
    variances = weighted_mean(first**2, weights) * weighted_mean(second**2, weights)
    return ratio(weighted_mean(first * second, weights), np.sqrt(variances))


def error_sizes(truth: np.ndarray, found: np.ndarray, weights: np.ndarray) -> Measures:
    """The mean absolute error, the root mean squared error, and the share of the variance explained."""
    squared = weighted_mean((found - truth) ** 2, weights)
    return {
        "mae": weighted_mean(np.abs(found - truth), weights),
        "rmse": np.sqrt(squared),
        "r2": 1 - ratio(squared, weighted_mean(_centred(truth, weights) ** 2, weights)),
    }


def weighted_kappa(truth: np.ndarray, found: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Cohen's kappa with quadratic weights, of grades that are numbered in order."""
    variances = sum(weighted_mean(_centred(grades, weights) ** 2, weights) for grades in (truth, found))
    by_chance = variances + weighted_mean(found - truth, weights) ** 2
    return 1 - ratio(weighted_mean((found - truth) ** 2, weights), by_chance)


def interval_measures(truth: np.ndarray, ends: np.ndarray, weights: np.ndarray) -> Measures:
    """How often the ``(images, 2)`` intervals hold the truth, and how wide they are."""
    low, high = ends.T
    coverage = weighted_mean((low <= truth) & (truth <= high), weights)
    if not np.isfinite(ends).all():
        return {"coverage": coverage}
    return {"coverage": coverage, "interval_width": weighted_mean(high - low, weights)}


# How well confidences match the true terms.


def as_scores(measures: Measures) -> dict[str, float | None]:
    """The measures of a single weighting as plain numbers, with None where they are undefined."""
    return {name: None if np.isnan(value) else float(value) for name, (value,) in measures.items()}


def as_matrices(
    truth: ArrayLike, confidence: ArrayLike, terms: Sequence[str]
) -> tuple[np.ndarray, np.ndarray]:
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


def as_decisions(
    predicted: ArrayLike | None, confidence: np.ndarray, thresholds: ArrayLike = 0.5
) -> np.ndarray:
    """The given decisions as booleans, or else those that the thresholds make."""
    predicted = confidence >= thresholds if predicted is None else np.asarray(predicted)
    if predicted.shape != confidence.shape or not np.isin(predicted[is_called(confidence)], (0, 1)).all():
        raise InputError(f"predicted must be a {confidence.shape} matrix of 0 and 1")
    return (predicted == 1) & is_called(confidence)[:, None]


def score_terms(
    truth: ArrayLike,
    confidence: ArrayLike,
    terms: Sequence[str],
    thresholds: ArrayLike = 0.5,
    *,
    predicted: ArrayLike | None = None,
) -> Record:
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
    by_term = per_term_measures(answers, once)
    per_term = {}
    for t, term in enumerate(terms):
        row = {name: values[t] for name, values in by_term.items()}
        errors = error_measures(Answers(*(matrix[:, [t]] for matrix in answers)), once)
        per_term[term] = as_scores(row | errors) | {"positives": int(row["positives"][0])}
    return {
        "images": len(truth),
        "no_call": int((~is_called(confidence)).sum()),
        **as_scores(term_means(by_term) | error_measures(answers, once)),
        "left_out": [term for term, row in per_term.items() if row["roc_auc"] is None],
        "per_term": per_term,
    }


def score_classes(truth: ArrayLike, confidence: ArrayLike, classes: Sequence[str]) -> Record:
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
    true = true_classes(truth)
    confusion = np.zeros((len(classes), len(classes)), dtype=np.int64)
    counted = (true >= 0) & is_called(confidence)
    np.add.at(confusion, (true[counted], confidence.argmax(1)[counted]), 1)
    measures = class_measures(truth, confidence, np.ones((len(truth), 1)))
    return {
        **as_scores(measures),
        "classes": list(classes),
        "confusion_matrix": confusion.tolist(),
        "without_one_class": int((true < 0).sum()),
    }
