"""Every overall measure, for many weightings of the images at once.

A bootstrap resample is a row of counts, so a thousand resamples cost a few matrix products. Throughout,
``weights`` is ``(images, resamples)``, each measure is ``(resamples,)``, and NaN means undefined.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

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
