"""Score a fitted Annotator on labelled inputs, in one streamed pass."""

import warnings
from collections.abc import Callable
from functools import partial
from itertools import compress
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from torchmil.annotator.estimator import Annotator
from torchmil.annotator.predicting import warn_of_unfamiliar
from torchmil.annotator.preparing import prepare_labelled
from torchmil.core.devices import to_numpy, upload
from torchmil.core.errors import InputError, OnError, listing, reraise
from torchmil.core.folds import encode_groups
from torchmil.core.types import Record
from torchmil.evaluation.masks import MaskScorer, TrueMasks
from torchmil.evaluation.summary import subgroup_by_image, summarize_answers
from torchmil.inputs.base import Labelled
from torchmil.inputs.opening import InputsLike
from torchmil.io.labels import Labels
from torchmil.io.tables import header_key
from torchmil.tasks.bootstrap import Bootstrap
from torchmil.tasks.measures import Answers
from torchmil.tasks.outcome import COVERAGE


def assess(
    annotator: Annotator,
    images: InputsLike,
    labels: Labels,
    masks: tuple[Path, Path | None] | None,
    on_error: OnError | None,
    observe: Callable[..., None] | None = None,
    *,
    groups: ArrayLike | None = None,
    coverage: float | None = None,
    seed: int = 0,
    by: str | None = None,
    observes_masks: bool = False,
) -> Record:
    """What `summarize` gives, and `MaskScorer` too if ``masks`` has a folder and its table of values.

    ``observe`` sees each annotation with its true labels; with ``observes_masks`` also its true mask and
    its details, as `Report.add` takes them. ``groups`` has one name per row of ``labels``.
    With ``coverage``, the sets that promise it are scored too. ``by`` is a column of the labels.
    """
    inputs, predictor, labelled = prepare_labelled(annotator, images, labels, groups)
    predictor.ask_for(coverage)
    task = predictor.task
    terms = annotator.terms_
    unknown = task.unknown_terms(labels, terms)
    if unknown and len(unknown) == len(labels.terms):
        where = labels.path or inputs.where
        raise InputError(f"{where}: has the terms {listing(unknown)}; the model knows {listing(terms)}")
    truth = dict(zip(labelled.positions, task.truth(labelled.labels, terms)))
    subgroup_of = subgroup_by_image(by, labels)
    if masks:
        task.require_terms("`masks`")
        if not inputs.has_places():
            raise InputError(f"{inputs.where}: bags without coordinates have no masks; leave out `masks`")
        true_masks = TrueMasks(*masks, [name for i in truth for name in inputs.part_names(i)], terms)
        scorer = MaskScorer(terms, true_masks.values)
    wanted = {header_key(name) for name in (by or "", *(each.name for each in annotator.covariates_))}
    shown = {name: cells for name, cells in labelled.labels.columns.items() if header_key(name) in wanted}
    row_of = {position: row for row, position in enumerate(labelled.positions)}
    confidences = {}
    seen = []
    unfamiliar = []
    batches = inputs.stream(labelled.positions, on_error or reraise, "annotating")
    for position, annotation in predictor.annotate(inputs, batches):
        confidences[position] = list(annotation.scores.values())
        seen.append(annotation.seen_in_training)
        if annotation.unfamiliar:
            unfamiliar.append(annotation.name)
        outlined = []
        for part in (annotation.parts or [annotation]) if masks else ():
            values = true_masks.read(part)
            scorer.add(part, values, None if annotation.parts else truth[position])
            outlined.append(np.where(np.isin(values, range(len(terms))), values, -1))
        if observe is not None and observes_masks:
            true_mask = None if not outlined else outlined if annotation.parts else outlined[0]
            details = {name: cells[row_of[position]] or "unknown" for name, cells in shown.items()}
            observe(annotation, truth[position], true_mask, details)
        elif observe is not None:
            observe(annotation, truth[position])
    read = labelled.only(list(confidences))
    warn_of_unfamiliar(unfamiliar, len(confidences))
    confidence = np.array(list(confidences.values()), dtype=np.float32)
    true = np.array([truth[position] for position in confidences], dtype=np.float64)
    has_sets = not predictor.answer_columns(confidence[:0])
    scores = summarize_answers(
        task,
        Answers(true, confidence.astype(np.float64), predictor.model.verdicts(confidence, coverage)),
        terms,
        top_k=annotator.top_k,
        sets=predictor.model.sets_from(confidence, coverage) if has_sets and coverage else None,
        groups=encode_groups(read.groups, len(confidence)),
        seed=seed,
        by=[subgroup_of[image] for image in read.labels.images] if subgroup_of else None,
    )
    if by is not None:
        scores["by_column"] = by
    if "c_index" in scores:
        scores["time_unit"] = annotator.time_unit
        if predictor.covariates is not None:
            bootstrap = Bootstrap(len(confidence), read.groups, seed=seed)
            scores["added_value"] = _added_value(
                annotator, true, confidence, predictor.covariates[read.positions], bootstrap
            )
    if annotator.sensitivity is not None:
        for term, threshold in zip(terms, predictor.model.thresholds_.tolist()):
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


def _added_value(
    model: Annotator, truth: np.ndarray, risks: np.ndarray, covariates: np.ndarray, bootstrap: Bootstrap
) -> Record | None:
    """The C-index of the clinic alone, the slides alone and both, and the slides' gain with its interval."""
    learner = model.learner_
    if not hasattr(learner, "clinic_weights_"):
        return None
    design = learner.fusion_.design(upload(covariates, learner.clinic_weights_.device))
    both = risks.astype(np.float64)
    scores = {
        "clinic": np.where(np.isnan(both), np.nan, to_numpy(design @ learner.clinic_weights_)),
        "slides": both - to_numpy(design @ learner.fusion_.weights),
        "both": both,
    }
    drawn = {
        name: bootstrap.draw(partial(model.kind.measures, Answers(truth, each, each)))["c_index"]
        for name, each in scores.items()
    }
    drawn["gain"] = drawn["both"].minus(drawn["clinic"])
    estimates = {
        name: None if np.isnan(each.estimate) else float(each.estimate) for name, each in drawn.items()
    }
    return estimates | {"gain_interval": drawn["gain"].interval(-1, 1)}


def _count_leaks(annotator: Annotator, scored: Labelled, seen: np.ndarray) -> dict[str, int]:
    """Warn of the inputs that the model was trained on, and of other inputs of its training patients."""
    unit = annotator.kind.unit
    if seen.any():
        names = listing(compress(scored.labels.images, seen), 3)
        warnings.warn(
            f"the model was trained on {seen.sum()} of these {len(seen)} {unit} ({names}), so the scores "
            "overstate how it does on new ones; evaluate on other images, or use compare",
            stacklevel=3,
        )
    related = 0
    if annotator.patients_ is not None:
        related, whose = annotator.patients_.among(scored.select(np.flatnonzero(~seen)))
    if related:
        warnings.warn(
            f"{related} of these {len(seen)} {unit} come from {whose}, so the scores overstate how the model "
            "does on new patients; evaluate on other patients, or use compare with `groups`",
            stacklevel=3,
        )
    return {"seen_in_training": int(seen.sum()), "of_training_patients": related}
