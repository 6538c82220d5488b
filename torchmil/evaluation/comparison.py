"""Cross-validate features x learners."""

import warnings
from collections import ChainMap
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby, product
from typing import Any

import numpy as np

from torchmil.annotator.fitting import task_for
from torchmil.errors import InputError, MissingExtraError, OnError, check_count, reraise
from torchmil.evaluation.trials import Fold, Trial
from torchmil.extraction import Stages
from torchmil.features.region_features import SOURCES, RegionFeatures, expand
from torchmil.learners import LEARNERS, learner_named
from torchmil.runtime import Device, resolve_device
from torchmil.runtime.progress import Progress, progress_bar
from torchmil.runtime.ranks import Ranks, present_ranks
from torchmil.slides.tiling import Tiling
from torchmil.sources import Source, as_source

_FEATURES = ("dwt", "classic")
_LEARNERS = ("citation-knn", "gpmil", "ebmil", "ensemble")
_BASELINE = "linear-probe"

_Specs = dict[str, list[str] | None]  # the feature sources of each spec, or None for all


class Comparison(list[dict[str, Any]]):
    """The rows that `compare` gives, as a list, with the folds and the predictions behind them.

    Attributes:
        images: the names of the images that were used.
        terms: the names of the columns.
        truth: ``(images, terms)`` of 1, 0 and NaN.
        folds: ``(images,)``, the fold, from 0, in which each image was held out.
        groups: each image's group, or None.
        confidences: for each row, the ``(images, terms)`` out-of-fold confidences; None if it has an "error".
        predicted: the same for the boolean decisions.

    Example::

        rows = compare("images", "labels.csv", learners=["gpmil"])
        first_fold = rows.confidences[0][rows.folds == 0]  # of the best row
        torchmil.report.write_folds(rows, "folds.csv")
    """

    images: list[str]
    terms: list[str]
    truth: np.ndarray
    folds: np.ndarray
    groups: list[str] | None
    confidences: list[np.ndarray | None]
    predicted: list[np.ndarray | None]


def compare(
    images: Any,
    terms: Any,
    *,
    features: Sequence[str] | None = None,
    learners: Sequence[Any] | None = None,
    groups: Any = None,
    folds: int = 5,
    task: str = "auto",
    segmenter: Any = None,
    size: int = 384,
    tiling: Tiling | None = None,
    stain: bool = False,
    batch_size: int | None = None,
    device: Device = "auto",
    seed: int = 0,
    on_error: OnError | None = None,
    progress: Progress = None,
    distributed: bool = False,
) -> Comparison:
    """Cross-validate every pair of features and learner, on the same folds.

    Each fold gives what ``Annotator.fit`` and ``predict_proba`` would. Features that lead to the same cut
    share one extraction.

    Args:
        images, terms, groups, on_error: as in ``Annotator.fit``. No group sits on both sides of a fold.
        features: specs, with "+" joining sources; by default "dwt" and "classic". For bags, they select
            among the bags' own sources, by default all.
        learners: learners or their names; by default Citation-kNN, GPMIL, EBMIL and the ensemble. The
            linear probe is always among them, as the baseline.
        folds: how many folds. With fewer groups than that, each group is a fold.
        task: "auto", "terms" or "classes", as in `Annotator`.
        segmenter, size, tiling, stain, batch_size, device, progress: as in `Annotator`.
        seed: for the cut, the folds, the learners given by name, and the resamples.
        distributed: share the folds among the ranks of ``torch.distributed``. All make this call, and all
            get the result.

    Returns:
        One row per pair, best MAP first. It has "features", "learner", "task", "fit_seconds", "left_out"
        (the terms that some fold could not score), and each measure's mean and "_std" over the folds.
        Classes add what `score_classes` gives for all the out-of-fold predictions together. "intervals" and
        "bootstrap" are as in `summarize`. A learner that refuses the data has its message under "error".

    Example::

        rows = compare("images", "labels.csv", features=["dwt"], learners=["gpmil"], groups=patients)
        rows[0]["learner"], rows[0]["roc_auc"], rows[0]["intervals"]["roc_auc"]
    """
    check_count("folds", folds, 2)
    source = as_source(images).tiled(tiling)
    if tiling is not None and not source.has_pixels:
        raise InputError(f"{source.where}: already holds bags, so a tiling does not apply")
    ranks = present_ranks(resolve_device(device)) if distributed else Ranks(resolve_device(device))
    labelled = source.pair(terms, groups, task)
    models = _models(learners or _LEARNERS, seed)
    asked = [name for name, _ in models]
    if _BASELINE not in map(LEARNERS.find, asked):
        models += _models([_BASELINE], seed)
    if len(labelled.positions) < 2 or (labelled.groups is not None and len(set(labelled.groups)) < 2):
        raise InputError("cross-validation needs at least two images, in at least two groups")
    chosen = task_for(task, labelled.labels)
    stages = Stages(
        segmenter,
        size=size,
        tiling=tiling,
        stain=stain,
        seed=seed,
        device=ranks.device,
        batch_size=batch_size,
    )
    source.common_origin(labelled.positions)
    results = []
    for extractor, specs in _extractions(
        source, [features] if isinstance(features, str) else features, stages
    ):
        positions, bags = source.through(extractor, progress).gather(labelled.positions, on_error or reraise)
        labelled = labelled.only(positions)
        on_error = reraise  # all rows must have the same inputs
        trial = Trial(labelled, chosen, folds, seed, ranks.device)
        done = _run_folds(trial, bags, specs, [model for _, model in models], ranks, progress)
        for spec, (i, (name, _)) in product(specs, enumerate(models)):
            row, outcomes = trial.join([done[spec, i, fold] for fold in range(len(trial.tests))])
            results.append(({"features": spec, "learner": name, **row}, outcomes))
    if all("error" in row for row, _ in results if row["learner"] in asked):
        raise InputError(results[0][0]["error"])
    results.sort(key=lambda result: -(result[0][chosen.compared[0]] or 0))
    rows = Comparison(row for row, _ in results)
    rows.images = [source.names[i] for i in labelled.positions]
    rows.terms = list(labelled.labels.terms)
    rows.truth = labelled.labels.matrix
    rows.folds = trial.fold_of
    rows.groups = None if labelled.groups is None else labelled.groups.tolist()
    rows.confidences = [None if outcomes is None else outcomes.confidence for _, outcomes in results]
    rows.predicted = [None if outcomes is None else outcomes.predicted for _, outcomes in results]
    return rows


def _run_folds(
    trial: Trial, bags: Any, specs: _Specs, learners: list[Any], ranks: Ranks, progress: Progress
) -> ChainMap[tuple[str, int, int], Fold | str]:
    """Every fold of every spec and learner. The ranks take them in turn."""
    mine = list(product(specs, range(len(learners)), range(len(trial.tests))))[ranks.rank :: ranks.world]

    def run() -> dict[tuple[str, int, int], Fold | str]:
        done = {}
        with progress_bar(len(mine), "comparing", progress if ranks.rank == 0 else False, "fold") as bar:
            for spec, jobs in groupby(mine, key=lambda job: job[0]):
                selected = bags if specs[spec] is None else bags.select(specs[spec])
                for _, learner, fold in jobs:
                    done[spec, learner, fold] = trial.run(learners[learner], selected, fold)
                    bar.update()
        return done

    return ChainMap(*ranks.everyone(run))


def _models(learners: Sequence[Any], seed: int) -> list[tuple[str, Any]]:
    return [
        (model, learner_named(model).set_params(seed=seed))
        if isinstance(model, str)
        else (repr(model), model)
        for model in ([learners] if isinstance(learners, str) else learners)
    ]


def _extractions(source: Source, features: Sequence[str] | None, stages: Stages) -> list[tuple[Any, _Specs]]:
    """The extractors that the specs need, each with the specs that it serves. Bags need none."""
    if not source.has_pixels:
        for spec in features or ():
            with suppress(MissingExtraError):  # the bags can be compared without their backbone's library
                _warn_of_another_cut(source, spec)
        return [(None, {spec: expand(spec) for spec in features or ()} or {"all": None})]
    features = features or _FEATURES
    parts = {part: RegionFeatures(part) for part in {part for spec in features for part in expand(spec)}}
    # A cut on features reads the first network's map, so it differs between specs.
    reads_features = stages.segmenter is None or getattr(stages.segmenter, "reads_features", False)
    by_cut: dict[str | None, list[str]] = {}
    for spec in dict.fromkeys(features):
        network = _first_network(expand(spec)) if reads_features and stages.tiling is None else None
        by_cut.setdefault(network, []).append(spec)
    extractions = []
    for specs in by_cut.values():
        wanted = dict.fromkeys(part for spec in specs for part in expand(spec))
        extractor = stages._replace(features=[parts[part].sources[0] for part in wanted]).build()
        name_of = dict(zip(wanted, extractor.feature_names))
        extractions.append((extractor, {spec: [name_of[part] for part in expand(spec)] for spec in specs}))
    return extractions  # type: ignore[return-value]


def _first_network(sources: Sequence[str]) -> str | None:
    return next((name for name in sources if name not in SOURCES), None)


def _warn_of_another_cut(source: Source, spec: str) -> None:
    stored = source.extractor
    network = _first_network(stored.feature_names) if stored is not None and stored.shares_networks else None
    if network not in (None, _first_network(expand(spec))):
        warnings.warn(
            f"{source.where}: was cut on the map of {network}, so the rows of --features {spec} are not what "
            "fit gives on the images; to compare those, give the images themselves",
            stacklevel=4,
        )
