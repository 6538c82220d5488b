"""The folds and the out-of-fold predictions of a comparison, as one table."""

from itertools import compress
from pathlib import Path

import numpy as np

from torchmil.evaluation.comparison import Comparison
from torchmil.io.atomic import PathLike
from torchmil.report.writers import ScoreTable, as_list, as_text, text_file


def write_folds(comparison: Comparison, path: PathLike) -> None:
    """Write a CSV, atomically, with a row for each image under each pair of features and learner.

    The columns are ``image``, ``group``, ``fold``, ``features``, ``learner``, the lists ``true_terms``,
    ``unknown_terms`` and ``terms`` (the predicted ones), and a column of confidences per term.

    Args:
        comparison: what ``evaluation.compare`` gave. Pairs that have an "error" are left out.
        path: the file to write.

    Example::

        write_folds(compare("images", "labels.csv"), "folds.csv")
    """
    terms = comparison.terms
    groups = comparison.groups or [""] * len(comparison.images)
    fixed = ["image", "group", "fold", "features", "learner", "true_terms", "unknown_terms", "terms"]
    with text_file(Path(path)) as file:
        table = ScoreTable(file, fixed, terms)
        for row, confidences, predicted in zip(comparison, comparison.confidences, comparison.predicted):
            if confidences is None or predicted is None:
                continue
            for i, (image, truth) in enumerate(zip(comparison.images, comparison.truth)):
                names = (image, groups[i], str(comparison.folds[i]), row["features"], row["learner"])
                lists = (
                    list(compress(terms, marks)) for marks in (truth == 1, np.isnan(truth), predicted[i])
                )
                table.add(
                    [
                        *map(as_text, names),
                        *map(as_list, lists),
                        *(f"{score:.9g}" for score in confidences[i]),
                    ]
                )
