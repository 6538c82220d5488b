"""How well confidences match the true terms."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.metrics import average_precision_score, roc_auc_score

from torchmil.errors import InputError

AVERAGED = ("roc_auc", "precision", "recall", "f1")
_BINS = 10


def reliability(truth: np.ndarray, confidence: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each tenth of the confidence scale that is used: the mean confidence, the true share, the count."""
    bins = np.minimum((confidence * _BINS).astype(int), _BINS - 1)
    count, stated, true = (np.bincount(bins, weights, _BINS) for weights in (None, confidence, truth))
    used = count > 0
    return stated[used] / count[used], true[used] / count[used], count[used]


def _errors(truth: np.ndarray, confidence: np.ndarray, predicted: np.ndarray) -> dict[str, float | None]:
    if not len(truth):
        return dict.fromkeys(("hamming_loss", "calibration_error", "brier"))
    stated, true, count = reliability(truth, confidence)
    return {
        "hamming_loss": float(np.mean(predicted != truth)),
        "calibration_error": float(np.abs(stated - true) @ count / count.sum()),
        "brier": float(np.mean((confidence - truth) ** 2)),
    }


def _term(truth: np.ndarray, confidence: np.ndarray, predicted: np.ndarray) -> dict[str, Any]:
    positives, claimed, hits = int(truth.sum()), int(predicted.sum()), float(truth @ predicted)
    ranked = 0 < positives < len(truth)
    return {
        "positives": positives,
        "average_precision": float(average_precision_score(truth, confidence)) if ranked else None,
        "roc_auc": float(roc_auc_score(truth, confidence)) if ranked else None,
        "precision": hits / max(claimed, 1) if positives or claimed else None,
        "recall": hits / positives if positives else None,
        "f1": 2 * hits / (positives + claimed) if positives or claimed else None,
        **_errors(truth, confidence, predicted),
    }


def score_terms(truth: Any, confidence: Any, terms: Sequence[str], thresholds: Any = 0.5) -> dict[str, Any]:
    """Score ``(images, terms)`` confidences against a matrix of 1, 0 and NaN for unknown.

    "map", "roc_auc", "precision", "recall" and "f1" are means over the terms that have both a
    positive and a negative image; "left_out" names the others. "hamming_loss", "brier" and
    "calibration_error" (ten even bins) pool all known labels. "per_term" has each term's own.

    >>> scores = score_terms([[1], [0], [1]], [[0.9], [0.8], [0.7]], ["cow"])
    >>> round(scores["map"], 3), scores["roc_auc"], scores["f1"]
    (0.833, 0.5, 0.8)
    """
    truth, confidence = np.asarray(truth, dtype=np.float64), np.asarray(confidence, dtype=np.float64)
    if truth.shape != confidence.shape or truth.shape[1:] != (len(terms),):
        raise InputError(
            f"need two (images, {len(terms)}) matrices, got {truth.shape} and {confidence.shape}"
        )
    known, predicted = ~np.isnan(truth), confidence >= thresholds
    per_term = {
        term: _term(truth[known[:, t], t], confidence[known[:, t], t], predicted[known[:, t], t])
        for t, term in enumerate(terms)
    }
    scored = [row for row in per_term.values() if row["roc_auc"] is not None]

    def mean(key: str) -> float | None:
        return float(np.mean([row[key] for row in scored])) if scored else None

    return {
        "images": len(truth),
        "map": mean("average_precision"),
        **{key: mean(key) for key in AVERAGED},
        **_errors(truth[known], confidence[known], predicted[known]),
        "left_out": [term for term, row in per_term.items() if row["roc_auc"] is None],
        "per_term": per_term,
    }
