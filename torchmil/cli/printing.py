"""Messages on stderr, and the tables that the commands print."""

import json
import re
import sys
from collections.abc import Sequence

from torchmil.core.errors import listing
from torchmil.core.style import HEADINGS
from torchmil.core.types import Record

NOTES: list[str] = []
"""The warnings and errors that the running command has said, for its report."""

# An argument in backticks, with or without a value. Or else a user's text, which is in quotes and stays.
_ARGUMENT = re.compile(r"`(?P<name>(Tiling\.)?[a-z_]+)(=(?P<value>[^`]+))?`|(?<!\w)'[^']*'(?!\w)")
_PLAIN_WORD = re.compile(r"^'([\w.+:=-]+)'$")
_FLAGS = {
    "columns": "--label-column",
    "covariates": "--labels",
    "Tiling.size": "--tile",
    "fit_masks": "torchmil fit-masks",
}


def plain(text: str) -> str:
    """One line, in which no character of a user's can steer the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def with_flags(message: str) -> str:
    """A message of the library, with its arguments spelt as the command line takes them.

    >>> with_flags("give `Tiling.size`, `top_k=2` or `task='ordinal'`; 'a `size`' is the user's own text")
    "give --tile, --top-k 2 or --task ordinal; 'a `size`' is the user's own text"
    """
    return _ARGUMENT.sub(_flag, message)


def _flag(found: re.Match[str]) -> str:
    name, value = found["name"], found["value"]
    if name is None:
        return found[0]
    flag = _FLAGS.get(name) or "--" + name.removeprefix("Tiling.").replace("_", "-")
    if value == "False":
        return flag.replace("--", "--no-")
    return flag if value in (None, "True") else flag + " " + _PLAIN_WORD.sub(r"\1", value)


def say(message: str) -> None:
    message = with_flags(message)
    if message.startswith(("warning: ", "error: ")):
        NOTES.append(plain(message.removeprefix("warning: ")))
    print(plain(message), file=sys.stderr)


def cell_text(value: object) -> str:
    return "-" if value is None else f"{value:.3f}" if isinstance(value, float) else plain(str(value))


def print_table(rows: Sequence[Sequence[object]], text_columns: int = 1) -> None:
    """Aligned columns: text to the left, then numbers to the right."""
    cells = [[cell_text(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    for row in cells:
        padded = (
            cell.ljust(w) if i < text_columns else cell.rjust(w)
            for i, (cell, w) in enumerate(zip(row, widths))
        )
        print("  ".join(padded).rstrip())


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


# The tables that ``evaluate`` and ``compare`` print.


_INPUTS = {"clinic": "clinic alone", "slides": "slides alone", "both": "both"}
_BY_SUBGROUP = ("c_index", "weighted_kappa", "spearman", "mae", "accuracy", "map", "roc_auc", "coverage")


def _interval(intervals: Record, key: str) -> str:
    ends = intervals.get(key)
    return "" if ends is None else "[{:.3f}, {:.3f}]".format(*ends)


def _with_interval(values: Record, intervals: Record, key: str) -> str:
    return f"{cell_text(values.get(key))} {_interval(intervals, key)}".strip()


def _resampling(scores: Record) -> str:
    bootstrap = scores["bootstrap"]
    if bootstrap["units"] < 2:
        return "no intervals, since they need at least two {by}".format(**bootstrap)
    return "{level:.0%} intervals from {resamples} resamples of the {units} {by}".format(**bootstrap)


def _print_left_out(of: str, terms: list[str]) -> None:
    if terms:
        print(f"Left out of {of}, for lack of a positive or a negative image: {listing(terms, 1000)}")


def _print_sensitivities(scores: Record, of: str) -> None:
    if not scores["per_term"]:
        return
    first = next(iter(scores["per_term"].values()))
    keys = [key for key in ("threshold", "sensitivity", "specificity") if key in first]
    print(f"\nSensitivity and specificity{of}:")
    rows = [
        [term, *(_with_interval(row, row["intervals"], key) for key in keys)]
        for term, row in scores["per_term"].items()
    ]
    print_table([["term", *keys], *rows])


def _print_confusion(scores: Record, of: str) -> None:
    if "confusion_matrix" not in scores:
        return
    print(f"\nConfusion matrix{of}:")
    classes = list(map(str, scores["classes"]))
    rows = [[name, *counts] for name, counts in zip(classes, scores["confusion_matrix"])]
    print_table([["true \\ predicted", *classes], *rows])
    if left_out := scores.get("without_one_class"):
        print(f"Left out of this and the accuracy, for not having exactly one of these classes: {left_out}")


def _print_risk_groups(scores: Record, of: str) -> None:
    if "risk_groups" not in scores:
        return
    print(f"\nRisk groups{of}, parted at the median risk in training:")
    rows = []
    for name, group in scores["risk_groups"].items():
        median = group["median_survival"]
        rows.append(
            [name, group["images"], group["events"], "not reached" if median is None else f"{median:g}"]
        )
    print_table([["risk", "images", "events", "median survival"], *rows])
    if scores["log_rank_p"] is not None:
        print(f"Log-rank test: p = {scores['log_rank_p']:.2g}")


def _print_subgroups(scores: Record, of: str) -> None:
    if "by" not in scores:
        return
    keys = [key for key in _BY_SUBGROUP if key in scores]
    print(f"\nEach subgroup{of}; small ones have no intervals:")
    rows = [
        [name, row["images"], *(_with_interval(row, row["intervals"], key) for key in keys)]
        for name, row in scores["by"].items()
    ]
    print_table([["value", "images", *map(HEADINGS.get, keys)], *rows])


def _print_uncalled(scores: Record, of: str) -> None:
    if scores["no_call"]:
        print(
            f"\nNo call{of} for {scores['no_call']}. They count as misses where a measure judges calls, and "
            "are left out where it judges numbers."
        )
    if scores.get("unusable"):
        print(f"\nLeft out of every measure, since their files could not be used: {scores['unusable']}")


def _print_details(scores: Record, of: str = "") -> None:
    for show in (
        _print_uncalled,
        _print_sensitivities,
        _print_risk_groups,
        _print_subgroups,
        _print_confusion,
    ):
        show(scores, of)


def print_scores(scores: Record) -> None:
    """Each term's scores, then the overall ones, then the details."""
    if scores["per_term"]:
        first = next(iter(scores["per_term"].values()))
        keys = [key for key in HEADINGS if key != "brier" and key in first]
        rows = [[term, *(row[key] for key in keys)] for term, row in scores["per_term"].items()]
        print_table([["term", *map(HEADINGS.get, keys)], *rows])
        print()
    print(f"Overall, on {scores['images']} images, with {_resampling(scores)}:")
    print_table(
        [
            [name, scores[key], _interval(scores["intervals"], key)]
            for key, name in HEADINGS.items()
            if key in scores
        ]
    )
    if (added := scores.get("added_value")) and added["gain_interval"]:
        low, high = added["gain_interval"]
        print(
            f"The clinic alone has a C-index of {added['clinic']:.3f}, and the slides "
            f"change it by {added['gain']:+.3f} ({low:+.3f} to {high:+.3f})."
        )
    _print_left_out("the means", scores["left_out"])
    if scores["not_in_model"]:
        print(f"Left out, since the model does not know them: {listing(scores['not_in_model'], 1000)}")
    _print_details(scores)


def print_comparison(rows: list[Record]) -> None:
    """Means and deviations over the folds, their intervals, their differences, and the best row's details."""
    done = [row for row in rows if "error" not in row]
    best = done[0]
    keys = [key for key in HEADINGS if key in best]
    with_covariates = any(row["inputs"] != "slides" for row in rows)
    headings = [*["inputs"] * with_covariates, "features", "learner"]

    def table(shown: list[Record], cells: list[list[object]], *more: str) -> None:
        names = [
            [*[_INPUTS[row["inputs"]]] * with_covariates, row["features"], row["learner"]] for row in shown
        ]
        lines = [name + line for name, line in zip(names, cells)]
        print_table([[*headings, *map(HEADINGS.get, keys), *more], *lines], len(headings))

    means = [[f"{cell_text(row[key])} +/- {cell_text(row[key + '_std'])}" for key in keys] for row in done]
    table(done, [[*line, f"{row['fit_seconds']:.1f}"] for line, row in zip(means, done)], "seconds per fit")
    _print_left_out("some folds", best["left_out"])
    print(f"\nThe {_resampling(best)}:")
    table(done, [[_interval(row["intervals"], key) or None for key in keys] for row in done])
    if others := done[1:]:
        print("\nThe paired difference from the first row:")
        table(
            others,
            [
                [_with_interval(row["difference"], row["difference_intervals"], key) for key in keys]
                for row in others
            ],
        )
    name = "the first row" if with_covariates else f"{best['learner']} on {best['features']}"
    _print_details(best, plain(f" of {name}, out of fold"))
    for row in rows:
        if "error" in row:
            say(f"warning: skipped {row['learner']} on {row['features']}: {row['error']}")
