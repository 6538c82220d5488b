"""The scores of each hospital, or of each value of any other column."""

from typing import Any

import numpy as np

from torchmil.errors import InputError
from torchmil.io.labels import Labels, term_key
from torchmil.io.missing import missing_cells
from torchmil.measures.bootstrap import FEWEST_UNITS, Bootstrap
from torchmil.measures.scores import as_scores
from torchmil.measures.weighted import Answers, Measures, is_called
from torchmil.runtime.arrays import to_numpy
from torchmil.tasks import Task


def subgroup_values(by: Any, count: int) -> np.ndarray:
    """One name for each of ``count`` rows, in one spelling, and "unknown" for a gap."""
    values = to_numpy(by).astype(str)
    if values.shape != (count,):
        raise InputError(f"by must have one entry for each of the {count} images, got shape {values.shape}")
    missing = missing_cells(values.tolist())
    spellings = {term_key(value): "unknown" if value in missing else value for value in values[::-1].tolist()}
    return np.array([spellings[term_key(value)] for value in values.tolist()])


def subgroup_by_image(by: Any, labels: Labels) -> dict[str, str] | None:
    """Each image's subgroup. ``by`` is a column's header, or a value for each row of the labels, or None."""
    if by is None:
        return None
    values = labels.column(by, blanks=True) if isinstance(by, str) else by
    return dict(zip(labels.images, subgroup_values(values, len(labels)).tolist()))


def score_subgroups(task: Task, answers: Answers, by: np.ndarray, whole: Bootstrap) -> dict[str, Any]:
    """For each value, the largest first: its "images", the overall measures, and their "intervals".

    A subgroup of too few images or groups gets no intervals.
    """
    names, counts = np.unique(by, return_counts=True)
    found = {}
    for name in names[np.argsort(-counts, kind="stable")].tolist():
        rows = np.flatnonzero(by == name)
        part = answers.select(rows)

        def measure(weights: np.ndarray, part: Answers = part) -> Measures:
            return task.measures(part, weights) | task.pooled_measures(part, weights)

        scores = as_scores(measure(np.ones((len(rows), 1))))
        bootstrap = Bootstrap(len(rows), whole.unit_of[rows], whole.resamples, whole.seed)
        intervals = bootstrap.intervals(measure) if bootstrap.units >= FEWEST_UNITS else dict.fromkeys(scores)
        found[name] = {"images": int((~np.isnan(part.truth)).any(1).sum()), **scores, "intervals": intervals}
        found[name]["no_call"] = int((~is_called(part.confidence)).sum())
    return found
