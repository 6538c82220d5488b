"""Tables on stdout, and messages on stderr."""

import json
import sys
from collections.abc import Sequence
from typing import Any

from torchmil.errors import listing

_HEADINGS = {
    "positives": "true",
    "average_precision": "AP",
    "map": "MAP",
    "roc_auc": "ROC AUC",
    "precision": "precision",
    "recall": "recall",
    "f1": "F1",
    "hamming_loss": "Hamming loss",
    "calibration_error": "calibration error",
    "brier": "Brier score",
    "top_region_purity": "top-region purity",
    "pixel_accuracy": "pixel accuracy",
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


def print_scores(scores: dict[str, Any]) -> None:
    """Each term's scores, then the overall ones."""
    keys = [key for key in _HEADINGS if key != "brier" and key in next(iter(scores["per_term"].values()))]
    rows = [[term, *(row[key] for key in keys)] for term, row in scores["per_term"].items()]
    print_table([["term", *(_HEADINGS[key] for key in keys)], *rows])
    print(f"\nOverall, on {scores['images']} images:")
    print_table([[heading, scores[key]] for key, heading in _HEADINGS.items() if key in scores])
    _print_left_out("the means", scores["left_out"])
    if scores["not_in_model"]:
        print(f"Left out, since the model does not know them: {listing(scores['not_in_model'], 1000)}")


def print_comparison(rows: list[dict[str, Any]]) -> None:
    """Means and deviations over the folds."""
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
    for row in rows:
        if "error" in row:
            say(f"warning: skipped {row['learner']} on {row['features']}: {row['error']}")
