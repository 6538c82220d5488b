"""The unlabelled images that are most worth labelling next."""

from collections.abc import Collection
from itertools import compress
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from torchmil.annotator.covariates import CovariatesLike
from torchmil.annotator.drawing import answer_text
from torchmil.annotator.estimator import Annotator
from torchmil.annotator.predicting import Predictor
from torchmil.annotator.preparing import prepare
from torchmil.core.errors import OnError, check_count, reraise
from torchmil.inputs.opening import InputsLike
from torchmil.io.labels.cells import NO_CALL
from torchmil.kernels.distances import squared_distance
from torchmil.tasks.measures import is_called

# Which bags are most worth labelling next.

_CANDIDATES = 4096


def most_useful(doubt: Tensor, looks: Tensor, count: int, labelled: Tensor | None = None) -> list[int]:
    """Choose up to ``count`` rows, best first, whose labels would remove the most uncertainty.

    A label is taken to settle the doubt about each bag as far as that looks like the labelled one. So the
    choice goes to doubtful bags with many doubtful likes, and to other kinds before a second of one.

    Args:
        doubt: ``(B,)`` from the task's ``uncertainty``.
        looks: ``(B, D)`` vectors that are close for bags that are alike.
        labelled: ``(L, D)``, the looks of bags that already have labels.
    """
    rows = doubt.argsort(descending=True, stable=True)[: max(_CANDIDATES, count)]
    centre = looks.mean(0)
    x = F.normalize(looks[rows] - centre, dim=1)
    weights = doubt[rows].square() + 1e-12
    squared = squared_distance(x, x)
    width = squared.mean().clamp_min(1e-12) / 2
    likeness = (squared / -width).exp_()
    settled = torch.zeros_like(weights)
    if labelled is not None and len(labelled):
        settled = (squared_distance(x, F.normalize(labelled - centre, dim=1)).amin(1) / -width).exp()
    free = torch.ones_like(weights, dtype=torch.bool)
    chosen = []
    for _ in range(min(count, len(rows))):
        gains = ((likeness - settled).clamp_min_(0) @ weights) * weights
        chosen.append(gains.where(free, -1).argmax()[None])
        settled = settled.maximum(likeness[chosen[-1]][0])
        free = free.index_fill(0, chosen[-1], False)
    return rows[torch.cat(chosen)].tolist() if chosen else []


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
    images: InputsLike,
    count: int = 20,
    *,
    labelled: Collection[int] = (),
    on_error: OnError | None = None,
    covariates: CovariatesLike | None = None,
) -> list[Suggestion]:
    """Choose images that the model is unsure of, and that differ from each other. The best comes first.

    Images that the model was fitted on are recognised by their content, and are never chosen. For an
    outcome all images count as equally doubtful, so the choice goes by their looks alone.

    Args:
        annotator: a fitted model.
        images: as in ``Annotator.annotate``. They are streamed, and one vector of each is kept.
        count: how many to choose, at most.
        labelled: the positions of other images that need no label.
        on_error, covariates: as in ``Annotator.annotate``.

    Example::

        for suggestion in suggest(annotator, "images", 20):
            print(suggestion.name, suggestion.uncertainty)
    """
    check_count("count", count)
    inputs, predictor = prepare(annotator, images, covariates)
    positions, parts, looks, seen = [], [], [], []
    for batch in inputs.stream(range(len(inputs)), on_error or reraise, "scoring"):
        predictor.check(inputs, batch)
        positions += batch.positions
        parts.append(predictor.confidences_of(batch))
        looks.append(predictor.looks(batch))
        seen += predictor.seen_in_training(batch).tolist()
    done = np.logical_or(seen, np.isin(positions, list(labelled)))
    if not len(free := np.flatnonzero(~done)):
        return []
    confidences = np.concatenate(parts)[free]
    vectors = torch.cat(looks)
    doubt = predictor.task.uncertainty(torch.from_numpy(confidences)).nan_to_num(1)  # no call
    rows = most_useful(doubt, vectors[free], count, vectors[np.flatnonzero(done)])
    return [
        Suggestion(positions[free[row]], inputs.names[positions[free[row]]], float(doubt[row]), terms)
        for row, terms in zip(rows, _as_words(predictor, confidences[rows]))
    ]


def _as_words(predictor: Predictor, confidences: np.ndarray) -> list[list[str]]:
    """Each image's terms, or its outcome as one phrase."""
    if columns := predictor.answer_columns(confidences):
        return [[answer_text(dict(zip(columns, row)))] for row in zip(*columns.values())]
    model = predictor.model
    terms = [list(compress(model.terms_, marks)) for marks in model.decide(confidences)]
    return [each if called else [NO_CALL] for each, called in zip(terms, is_called(confidences))]
