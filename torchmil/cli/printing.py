"""Tables on stdout, and messages on stderr."""

import json
import sys
from collections.abc import Sequence
from typing import Any

from torchmil.errors import listing

_HEADINGS = {
    "positives": "true",
    "average_precision": "AP",
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "map": "MAP",
    "roc_auc": "ROC AUC",
    "precision": "precision",
    "recall": "recall",
    "f1": "F1",
    "top_k_precision": "top-k precision",
    "top_k_recall": "top-k recall",
    "top_k_f1": "top-k F1",
    "hamming_loss": "Hamming loss",
    "calibration_error": "calibration error",
    "brier": "Brier score",
    "coverage": "coverage",
    "mean_set_size": "mean set size",
    "top_region_purity": "top-region purity",
    "pixel_accuracy": "pixel accuracy",
    "iou": "IoU",
    "miou": "mIoU",
    "dice": "Dice",
}


def plain(text: str) -> str:
    """One line, in which no character of a user's can steer the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def say(message: str) -> None:
    print(plain(message), file=sys.stderr)


def _cell(value: Any) -> str:
    return "-" if value is None else f"{value:.3f}" if isinstance(value, float) else plain(str(value))


def print_table(rows: Sequence[Sequence[Any]], text_columns: int = 1) -> None:
    """Aligned columns: text to the left, then numbers to the right."""
    cells = [[_cell(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    for row in cells:
        padded = (
            cell.ljust(w) if i < text_columns else cell.rjust(w)
            for i, (cell, w) in enumerate(zip(row, widths))
        )
        print("  ".join(padded).rstrip())


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def _print_left_out(of: str, terms: list[str]) -> None:
    if terms:
        print(f"Left out of {of}, for lack of a positive or a negative image: {listing(terms, 1000)}")


def _interval(scores: dict[str, Any], key: str) -> str:
    ends = scores["intervals"].get(key)
    return "" if ends is None else "[{:.3f}, {:.3f}]".format(*ends)


def _resampling(scores: dict[str, Any]) -> str:
    if scores["bootstrap"]["units"] < 2:
        return "no intervals, since they need at least two {by}".format(**scores["bootstrap"])
    return "{level:.0%} intervals from {resamples} resamples of the {units} {by}".format(
        **scores["bootstrap"]
    )


def _print_confusion(scores: dict[str, Any], of: str = "") -> None:
    if "confusion_matrix" not in scores:
        return
    print(f"\nConfusion matrix{of}:")
    classes = scores["classes"]
    rows = [[name, *counts] for name, counts in zip(classes, scores["confusion_matrix"])]
    print_table([["true \\ predicted", *classes], *rows])
    if left_out := scores["without_one_class"]:
        print(f"Left out of this and the accuracy, for not having exactly one of these classes: {left_out}")


def print_scores(scores: dict[str, Any]) -> None:
    """Each term's scores, then the overall ones."""
    keys = [key for key in _HEADINGS if key != "brier" and key in next(iter(scores["per_term"].values()))]
    rows = [[term, *(row[key] for key in keys)] for term, row in scores["per_term"].items()]
    print_table([["term", *(_HEADINGS[key] for key in keys)], *rows])
    print(f"\nOverall, on {scores['images']} images, with {_resampling(scores)}:")
    print_table(
        [[name, scores[key], _interval(scores, key)] for key, name in _HEADINGS.items() if key in scores]
    )
    _print_left_out("the means", scores["left_out"])
    if scores["not_in_model"]:
        print(f"Left out, since the model does not know them: {listing(scores['not_in_model'], 1000)}")
    _print_confusion(scores)


def print_comparison(rows: list[dict[str, Any]]) -> None:
    """Means and deviations over the folds, then their intervals."""
    done = [row for row in rows if "error" not in row]
    keys = [key for key in _HEADINGS if key in done[0]]
    lines = [
        [
            row["features"],
            row["learner"],
            *(f"{_cell(row[key])} +/- {_cell(row[key + '_std'])}" for key in keys),
            f"{row['fit_seconds']:.1f}",
        ]
        for row in done
    ]
    print_table(
        [["features", "learner", *(_HEADINGS[key] for key in keys), "seconds per fit"], *lines],
        text_columns=2,
    )
    _print_left_out("some folds", done[0]["left_out"])
    print(f"\nThe {_resampling(done[0])}:")
    lines = [
        [row["features"], row["learner"], *(_interval(row, key) or None for key in keys)] for row in done
    ]
    print_table([["features", "learner", *(_HEADINGS[key] for key in keys)], *lines], text_columns=2)
    for row in done:
        _print_confusion(row, plain(f" of {row['learner']} on {row['features']}, out of fold"))
    for row in rows:
        if "error" in row:
            say(f"warning: skipped {row['learner']} on {row['features']}: {row['error']}")
