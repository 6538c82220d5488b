"""The unlabelled images that are most worth labelling next."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import torch

from torchmil.annotator import Annotator
from torchmil.decisions.suggestion import most_useful, uncertainty
from torchmil.errors import InputError, OnError, check_count
from torchmil.inputs import as_inputs
from torchmil.learners.core.base import Learner
from torchmil.runtime.progress import progress_bar


class Suggestion(NamedTuple):
    """An image to label.

    Attributes:
        position: its place among the images.
        name: as outputs show it.
        uncertainty: the entropy of its confidences, from 0 for sure to 1 for no idea.
        terms: what the model would give it now.
    """

    position: int
    name: str
    uncertainty: float
    terms: list[str]


def suggest(
    annotator: Annotator,
    images: Any,
    count: int = 20,
    *,
    labelled: Collection[int] = (),
    on_error: OnError | None = None,
) -> list[Suggestion]:
    """Choose images that the model is unsure of, and that differ from each other. The best comes first.

    Images that the model was fitted on are recognised by their content, and are never chosen.

    Args:
        annotator: a fitted model.
        images: as in ``Annotator.annotate``. They are streamed, and one vector of each is kept.
        count: how many to choose, at most.
        labelled: the positions of other images that need no label.
        on_error: as in ``Annotator.fit``.

    Example::

        for suggestion in suggest(annotator, "images", 20):
            print(suggestion.name, suggestion.uncertainty)
    """
    check_count("count", count)
    terms = np.empty((0, len(annotator.thresholds_)))
    inputs, learner, labelled = as_inputs(images), annotator.learner_, set(labelled)
    if not isinstance(learner, Learner):
        raise InputError(f"suggestions need one of torchmil's learners, not a {type(learner).__name__}")
    positions, parts, looks, done = [], [terms], [], []
    with progress_bar(len(inputs), "scoring", annotator.progress) as bar:
        for batch in inputs.batches(annotator.extractor_, range(len(inputs)), on_error):
            parts.append(annotator.predict_proba(batch.bags))
            looks.append(learner.describe(batch.bags).cpu())
            done += [
                seen or i in labelled for i, seen in zip(batch.positions, learner.recognizes(batch.bags))
            ]
            positions += batch.positions
            bar.update(len(batch.positions))
    if not len(free := np.flatnonzero(np.logical_not(done))):
        return []
    confidences, vectors = np.concatenate(parts)[free], torch.cat(looks)
    doubt = uncertainty(torch.from_numpy(confidences).float(), annotator.task_ == "classes")
    rows = most_useful(doubt, vectors[free], count, vectors[np.flatnonzero(done)])
    return [
        Suggestion(
            positions[free[row]],
            inputs.names[positions[free[row]]],
            float(doubt[row]),
            [term for term, given in zip(annotator.terms_, marks) if given],
        )
        for row, marks in zip(rows, annotator.decide(confidences[rows]))
    ]
