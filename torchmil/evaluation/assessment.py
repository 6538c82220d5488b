"""Score a fitted Annotator on labelled inputs, in one streamed pass."""

import warnings
from collections.abc import Callable
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from torchmil.annotator import Annotator
from torchmil.annotator.deciding import sets, thresholds, verdicts
from torchmil.annotator.estimator import prepare_labelled
from torchmil.annotator.predicting import warn_of_unfamiliar
from torchmil.decisions.folds import encode_groups
from torchmil.errors import InputError, OnError, listing, reraise
from torchmil.evaluation.masks import MaskScorer
from torchmil.evaluation.subgroups import subgroup_by_image
from torchmil.evaluation.summary import summarize
from torchmil.evaluation.true_masks import TrueMasks
from torchmil.io.labels import Labels
from torchmil.io.labels.marks import term_key
from torchmil.sources import Labelled
from torchmil.tasks.outcome import COVERAGE


def assess(
    annotator: Annotator,
    images: Any,
    labels: Labels,
    masks: tuple[Path, Path | None] | None,
    on_error: OnError | None,
    observe: Callable[..., None] | None = None,
    *,
    groups: Any = None,
    coverage: float | None = None,
    seed: int = 0,
    by: str | None = None,
    observes_masks: bool = False,
) -> dict[str, Any]:
    """What `summarize` gives, and `MaskScorer` too if ``masks`` has a folder and its table of values.

    ``observe`` sees each annotation with its true labels; with ``observes_masks`` also its true mask, as
    `Report.add` takes it. ``groups`` has one name per row of ``labels``.
    With ``coverage``, the sets that promise it are scored too. ``by`` is a column of the labels.
    """
    source, predictor, labelled = prepare_labelled(annotator, images, labels, groups)
    predictor.ask_for(coverage)
    task = predictor.task
    terms = annotator.terms_
    unknown = [] if task.is_outcome else _not_in_model(labels, terms, source.where)
    truth = dict(zip(labelled.positions, task.truth(labelled.labels, terms)))
    subgroup_of = subgroup_by_image(by, labels)
    if masks and task.is_outcome:
        raise InputError(f"--masks scores where terms are, and does not apply to {task.name}; leave it out")
    if masks:
        if not source.has_places():
            raise InputError(f"{source.where}: bags without coordinates have no masks; leave out --masks")
        true_masks = TrueMasks(*masks, [name for i in truth for name in source.part_names(i)], terms)
        scorer = MaskScorer(terms, true_masks.values)
    confidences = {}
    seen = []
    unfamiliar = []
    batches = source.stream(labelled.positions, on_error or reraise, "annotating")
    for position, annotation in predictor.annotate(source, batches):
        confidences[position] = list(annotation.scores.values())
        seen.append(annotation.seen_in_training)
        if annotation.unfamiliar:
            unfamiliar.append(annotation.name)
        outlined = []
        for part in (annotation.parts or [annotation]) if masks else ():
            values = true_masks.read(part)
            scorer.add(part, values, None if annotation.parts else truth[position])
            outlined.append(np.where(np.isin(values, range(len(terms))), values, -1))
        if observe is not None and observes_masks and outlined:
            observe(annotation, truth[position], outlined if annotation.parts else outlined[0])
        elif observe is not None:
            observe(annotation, truth[position])
    read = labelled.only(list(confidences))
    warn_of_unfamiliar(unfamiliar, len(confidences))
    confidence = np.array(list(confidences.values()), dtype=np.float32)
    scores = summarize(
        read.labels if task.is_outcome else [truth[position] for position in confidences],
        confidence,
        terms,
        verdicts(predictor.model, confidence, coverage),
        task=task,
        top_k=annotator.top_k,
        sets=None if coverage is None or task.is_outcome else sets(predictor.model, confidence, coverage),
        groups=encode_groups(read.groups, len(confidence)),
        seed=seed,
        by=subgroup_of and [subgroup_of[image] for image in read.labels.images],
    )
    if annotator.sensitivity is not None:
        for term, threshold in zip(terms, thresholds(predictor.model).tolist()):
            scores["per_term"][term]["threshold"] = threshold
    unusable = len(labelled.positions) - len(confidences)
    scores |= {"not_in_model": unknown, "unusable": unusable, **_count_leaks(annotator, read, np.array(seen))}
    if "coverage" in scores:
        scores["coverage_asked"] = coverage or COVERAGE
    if masks:
        overlaps = scorer.overlaps()
        purities = scorer.result()
        for term, row in overlaps.pop("per_term").items():
            scores["per_term"][term] |= row
        for term, purity in purities.pop("per_term").items():
            scores["per_term"][term]["top_region_purity"] = purity
        scores |= overlaps | purities
    return scores


def _not_in_model(labels: Labels, terms: list[str], inputs: object) -> list[str]:
    """The labels' terms that the model does not know. That must not be all of them."""
    learned = set(map(term_key, terms))
    unknown = [term for term in labels.terms if term_key(term) not in learned]
    if unknown and len(unknown) == len(labels.terms):
        where = labels.path or inputs
        raise InputError(f"{where}: has the terms {listing(unknown)}; the model knows {listing(terms)}")
    return unknown


def _count_leaks(annotator: Annotator, scored: Labelled, seen: np.ndarray) -> dict[str, int]:
    """Warn of the inputs that the model was trained on, and of other inputs of its training patients."""
    if seen.any():
        names = listing(compress(scored.labels.images, seen), 3)
        warnings.warn(
            f"the model was trained on {seen.sum()} of these {len(seen)} images ({names}), so the scores "
            "overstate how it does on new ones; evaluate on other images, or use compare",
            stacklevel=3,
        )
    related = 0
    if annotator.patients_ is not None:
        related, whose = annotator.patients_.among(scored.select(np.flatnonzero(~seen)))
    if related:
        warnings.warn(
            f"{related} of these {len(seen)} images come from {whose}, so the scores overstate how the model "
            "does on new patients; evaluate on other patients, or use compare with --groups",
            stacklevel=3,
        )
    return {"seen_in_training": int(seen.sum()), "of_training_patients": related}
