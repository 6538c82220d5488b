"""Score a fitted Annotator on labelled inputs, in one streamed pass."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from torchmil.annotation import Annotation
from torchmil.annotator import Annotator
from torchmil.errors import InputError, OnError, listing
from torchmil.evaluation.masks import MaskScorer
from torchmil.evaluation.summary import summarize
from torchmil.evaluation.true_masks import TrueMasks
from torchmil.inputs import Inputs
from torchmil.io.labels import Labels
from torchmil.io.labels.layouts import term_key


def check_decisions(annotator: Annotator, coverage: float | None) -> None:
    """Refuse a ``top_k`` or a coverage that the model cannot give, before any image is read."""
    nothing = np.zeros((0, len(annotator.terms_)), dtype=np.float32)
    annotator.decide(nothing)
    if coverage is not None:
        annotator.sets_from(nothing, coverage)


def assess(
    annotator: Annotator,
    inputs: Inputs,
    labels: Labels,
    masks: tuple[Path, Path | None] | None,
    on_error: OnError | None,
    observe: Callable[[Annotation, np.ndarray], None] | None = None,
    *,
    groups: Any = None,
    coverage: float | None = None,
    seed: int = 0,
) -> dict[str, Any]:
    """What `summarize` gives, and `MaskScorer` too if ``masks`` has a folder and its table of values.

    ``observe`` sees each annotation with its true labels. ``groups`` has one name per row of ``labels``.
    With ``coverage``, the sets that promise it are scored too.
    """
    labelled, terms = inputs.pair(labels, groups), annotator.terms_
    check_decisions(annotator, coverage)
    learned = set(map(term_key, terms))
    unknown = [term for term in labels.terms if term_key(term) not in learned]
    if unknown and len(unknown) == len(labels.terms):
        where = labels.path or inputs.where
        raise InputError(f"{where}: has the terms {listing(unknown)}; the model knows {listing(terms)}")
    truth = dict(zip(labelled.positions, labelled.labels.matrix_for(terms)))
    true_masks = TrueMasks(*masks, [inputs.names[i] for i in truth], terms) if masks else None
    scorer = MaskScorer(terms, true_masks.values) if true_masks else None
    confidences, seen = {}, []
    for position, annotation in annotator.enumerate_annotations(
        inputs, labelled.positions, on_error=on_error
    ):
        confidences[position] = list(annotation.scores.values())
        if annotation.seen_in_training:
            seen.append(annotation.name)
        if scorer and true_masks:
            true = true_masks.read(annotation.name, *annotation.localizer.layout.size)
            scorer.add(annotation, true, truth[position])
        if observe is not None:
            observe(annotation, truth[position])
    read = labelled.only(list(confidences))
    confidence = np.array(list(confidences.values()), dtype=np.float32)
    scores = summarize(
        read.labels.matrix_for(terms),
        confidence,
        terms,
        annotator.decide(confidence),
        task=annotator.task_,
        top_k=annotator.top_k,
        sets=None if coverage is None else annotator.sets_from(confidence, coverage),
        groups=read.groups,
        seed=seed,
    )
    scores |= {"not_in_model": unknown, "seen_in_training": len(seen)}
    if coverage is not None:
        scores["coverage_asked"] = coverage
    if seen:
        warnings.warn(
            f"the model was trained on {len(seen)} of these {len(confidences)} images ({listing(seen, 3)}), "
            "so the scores overstate how it does on new ones; evaluate on other images, or use compare",
            stacklevel=2,
        )
    if scorer is not None:
        located, overlaps = scorer.result(), scorer.overlaps()
        for term, row in overlaps.pop("per_term").items():
            scores["per_term"][term] |= row
        for term, purity in located.pop("per_term").items():
            scores["per_term"][term]["top_region_purity"] = purity
        scores |= located | overlaps
    return scores
