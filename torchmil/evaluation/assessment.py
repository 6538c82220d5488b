"""Score a fitted Annotator on labelled inputs, in one streamed pass."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from torchmil.annotation import Annotation
from torchmil.annotator import Annotator
from torchmil.errors import InputError, OnError, listing
from torchmil.evaluation.masks import MaskScorer
from torchmil.evaluation.metrics import score_terms
from torchmil.inputs import Inputs
from torchmil.io.folders import IMAGE_SUFFIXES, find_files, match_names
from torchmil.io.images.masks import read_mask, read_mask_values
from torchmil.io.labels import Labels
from torchmil.io.labels.layouts import term_key


def assess(
    annotator: Annotator,
    inputs: Inputs,
    labels: Labels,
    masks: tuple[Path, Path] | None,
    on_error: OnError | None,
    observe: Callable[[Annotation, np.ndarray], None] | None = None,
) -> dict[str, Any]:
    """What `score_terms` gives, and `MaskScorer` too if ``masks`` has a folder and its table of values.

    ``observe`` sees each annotation with its true labels.
    """
    labelled, terms = inputs.pair(labels), annotator.terms_
    learned = set(map(term_key, terms))
    unknown = [term for term in labels.terms if term_key(term) not in learned]
    if unknown and len(unknown) == len(labels.terms):
        where = labels.path or inputs.where
        raise InputError(f"{where}: has the terms {listing(unknown)}; the model knows {listing(terms)}")
    truth = dict(zip(labelled.positions, labelled.labels.matrix_for(terms)))
    scorer, mask_files = None, {}
    if masks is not None:
        scorer, files = MaskScorer(terms, read_mask_values(masks[1])), find_files(masks[0], IMAGE_SUFFIXES)
        found = match_names([inputs.names[i] for i in truth], files, masks[0], "the masks")
        mask_files = {position: masks[0] / files[i] for position, i in zip(truth, found)}
    confidences = {}
    for position, annotation in annotator.enumerate_annotations(
        inputs, labelled.positions, on_error=on_error
    ):
        confidences[position] = list(annotation.scores.values())
        if scorer is not None:
            scorer.add(annotation, read_mask(mask_files[position]), truth[position])
        if observe is not None:
            observe(annotation, truth[position])
    read = labelled.only(list(confidences)).labels.matrix_for(terms)
    scores = score_terms(read, list(confidences.values()), terms, annotator.thresholds_)
    scores["not_in_model"] = unknown
    if scorer is not None:
        located = scorer.result()
        for term, purity in located.pop("per_term").items():
            scores["per_term"][term]["top_region_purity"] = purity
        scores |= located
    return scores
