"""Cross-validate features x learners on one extraction."""

import time
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from sklearn.base import clone

from torchmil.bags import Bags
from torchmil.decisions.folds import assign_folds
from torchmil.errors import InputError, OnError, check_count
from torchmil.evaluation.metrics import score_terms
from torchmil.extraction import Extractor
from torchmil.features.region_features import RegionFeatures, expand
from torchmil.inputs import Inputs, as_inputs
from torchmil.io.labels import Labels
from torchmil.learners import learner_named
from torchmil.runtime import Device, resolve_device
from torchmil.runtime.arrays import to_numpy
from torchmil.runtime.progress import Progress, progress_bar
from torchmil.segmentation.ncut import NCut

MEASURES = ("map", "roc_auc", "f1", "calibration_error")
_LEARNERS = ("citation-knn", "gpmil", "ebmil", "ensemble")


def compare(
    images: Any,
    terms: Any,
    *,
    features: Sequence[str] | None = None,
    learners: Sequence[Any] | None = None,
    groups: Any = None,
    folds: int = 5,
    segmenter: Any = None,
    size: int = 384,
    device: Device = "auto",
    seed: int = 0,
    on_error: OnError | None = None,
    progress: Progress = None,
) -> list[dict[str, Any]]:
    """Cross-validate every pair of features and learner, on the same folds and one extraction.

    Args:
        images, terms, groups, on_error: as in ``Annotator.fit``. No group sits on both sides of a fold.
        features: specs, with "+" joining sources; by default "dwt" and "classic". For bags, they select
            among the bags' own sources, by default all.
        learners: learners or their names; by default Citation-kNN, GPMIL, EBMIL and the ensemble.

    Returns:
        One row per pair, best MAP first. It has "features", "learner", "fit_seconds", "left_out" (the
        terms that some fold could not score), and each measure's mean and "_std" over the folds.
        A learner that refuses the data has its message under "error".
    """
    check_count("folds", folds, 2)
    inputs, resolved = as_inputs(images), resolve_device(device)
    labelled = inputs.pair(terms, groups)
    models = [
        (model, learner_named(model).set_params(seed=seed))
        if isinstance(model, str)
        else (repr(model), model)
        for model in learners or _LEARNERS
    ]
    if len(labelled.positions) < 2 or (labelled.groups is not None and labelled.groups.max() == 0):
        raise InputError("cross-validation needs at least two images, in at least two groups")
    specs, extractor = _resolve(inputs, features, NCut(seed=seed) if segmenter is None else segmenter, size)
    batch = inputs.load(extractor and extractor.place(resolved, None), labelled.positions, on_error, progress)
    _, labels, groups = labelled.only(batch.positions)
    fold_of, rows = assign_folds(labels.matrix, groups, folds, seed), []
    with progress_bar(len(specs) * len(models), "comparing", progress, unit="pair") as bar:
        for spec, sources in specs.items():
            bags = batch.bags if sources is None else select_sources(batch.bags, sources)
            for name, model in models:
                placed = clone(model).set_params(device=model.device or str(resolved))
                rows.append(
                    {
                        "features": spec,
                        "learner": name,
                        **_cross_validate(placed, bags, labels, groups, fold_of),
                    }
                )
                bar.update()
    if all("error" in row for row in rows):
        raise InputError(rows[0]["error"])
    return sorted(rows, key=lambda row: -(row["map"] or 0))


def _resolve(
    inputs: Inputs, features: Sequence[str] | None, segmenter: Any, size: int
) -> tuple[dict[str, list[str] | None], Extractor | None]:
    """Each spec's source names, and for images one extractor of them all."""
    features = [features] if isinstance(features, str) else features
    if not inputs.has_pixels:
        if not features:
            return {"all": None}, None
        return {spec: expand(spec) for spec in features}, None
    features = features or ("dwt", "classic")
    parts = {
        part: RegionFeatures(part) for part in dict.fromkeys(p for spec in features for p in expand(spec))
    }
    extractor = Extractor(segmenter, [source for part in parts.values() for source in part.sources], size)
    return {
        spec: [name for part in expand(spec) for name in parts[part].names] for spec in features
    }, extractor


def select_sources(bags: Bags, names: Sequence[str]) -> Bags:
    """The same bags with only some of their sources."""
    names = list(dict.fromkeys(names))
    if missing := [name for name in names if name not in bags.sources]:
        raise InputError(f"the bags have no source {missing[0]!r}; they have {', '.join(bags.sources)}")
    runs = [bags.sources[name] for name in names]
    edges = np.cumsum([0, *map(len, runs)]).tolist()
    return Bags.from_packed(
        torch.cat([bags.instances[:, run.start : run.stop] for run in runs], 1),
        bags.host_sizes,
        sources={name: range(edges[i], edges[i + 1]) for i, name in enumerate(names)},
        shared_units=bags.shared_units,
    )


def _cross_validate(
    model: Any, bags: Bags, labels: Labels, groups: np.ndarray | None, fold_of: np.ndarray
) -> dict[str, Any]:
    scores, seconds = [], []
    for fold in np.unique(fold_of):
        test, start = fold_of == fold, time.perf_counter()
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "no (positive|negative) example")  # "left_out" names these
                model.fit(bags[~test], labels.matrix[~test], groups=None if groups is None else groups[~test])
        except InputError as error:
            return {**dict.fromkeys(MEASURES), "error": str(error)}
        seconds.append(time.perf_counter() - start)
        confidence = to_numpy(model.predict_proba(bags[test]))
        scores.append(score_terms(labels.matrix[test], confidence, labels.terms, to_numpy(model.thresholds_)))
    row: dict[str, Any] = {}
    for measure in MEASURES:
        values = [score[measure] for score in scores if score[measure] is not None]
        row[measure], row[f"{measure}_std"] = (
            (float(np.mean(values)), float(np.std(values))) if values else (None, None)
        )
    left_out = sorted({term for score in scores for term in score["left_out"]})
    return {**row, "fit_seconds": float(np.mean(seconds)), "folds": len(scores), "left_out": left_out}
