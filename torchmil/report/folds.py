"""The folds and the out-of-fold predictions of a comparison, as one table."""

from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from torchmil.evaluation.ranking import Comparison
from torchmil.io.atomic import PathLike
from torchmil.io.missing import NO_CALL
from torchmil.report.writers import ScoreTable, as_cell, as_list, as_text, text_file


def write_folds(comparison: Comparison, path: PathLike) -> None:
    """Write a CSV, atomically, with a row for each image under each pair of features and learner.

    The columns are ``image``, ``group``, ``fold``, ``features``, ``learner``, the lists ``true_terms``,
    ``unknown_terms`` and ``terms`` (the predicted ones), and a column of confidences per term. An outcome has
    its truth and its answers there instead. With covariates, ``inputs`` follows ``learner``.

    Args:
        comparison: what ``evaluation.compare`` gave. Pairs that have an "error" are left out.
        path: the file to write.

    Example::

        write_folds(compare("images", "labels.csv"), "folds.csv")
    """
    groups = comparison.groups or [""] * len(comparison.images)
    done = [(row, folds) for row, folds in zip(comparison, comparison.answers) if folds is not None]
    keys = ["features", "learner", *["inputs"] * any(row["inputs"] != "slides" for row in comparison)]
    task = done[0][0]["task"]
    headings, cells = _OUTCOME_COLUMNS.get(task) or (["true_terms", "unknown_terms", "terms"], _term_cells)
    held_out = sorted(
        (i, fold, at) for fold, test in enumerate(comparison.tests) for at, i in enumerate(test)
    )
    with text_file(Path(path)) as file:
        table = ScoreTable(
            file,
            ["image", "group", "fold", *keys, *headings],
            [] if task in _OUTCOME_COLUMNS else comparison.terms,
        )
        for row, folds in done:
            for i, fold, at in held_out:
                names = (comparison.images[i], groups[i], str(fold), *(row[key] for key in keys))
                table.add([*map(as_text, names), *cells(comparison, *(matrix[at] for matrix in folds[fold]))])


def _numbers(*values: float) -> list[str]:
    return [as_cell(value, 9) for value in values]


def _term_cells(comparison: Comparison, truth: Any, confidence: Any, predicted: Any) -> list[str]:
    marks = (truth == 1, np.isnan(truth), predicted)
    true, unknown, given = (as_list(list(compress(comparison.terms, each))) for each in marks)
    return [true, unknown, NO_CALL if np.isnan(confidence).all() else given, *_numbers(*confidence)]


def _number_cells(comparison: Comparison, truth: Any, confidence: Any, predicted: Any) -> list[str]:
    return _numbers(*truth, *confidence, *predicted)


def _grade_cells(comparison: Comparison, truth: Any, confidence: Any, predicted: Any) -> list[str]:
    predicted = np.where(np.isnan(confidence), np.nan, predicted)
    grades = ["" if np.isnan(i) else as_cell(comparison.grades[int(i)]) for i in (*truth, *predicted)]
    return [*grades, *_numbers(*confidence)]


def _survival_cells(comparison: Comparison, truth: Any, confidence: Any, predicted: Any) -> list[str]:
    group = "" if np.isnan(confidence[0]) else "high" if predicted[0] else "low"
    return [*_numbers(*truth, *confidence), group]


_OUTCOME_COLUMNS = {
    "regression": (["true", "predicted", "low", "high"], _number_cells),
    "ordinal": (["true", "predicted", "low", "high", "score"], _grade_cells),
    "survival": (["time", "event", "risk", "risk_group"], _survival_cells),
}
