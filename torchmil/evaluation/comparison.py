"""Cross-validate features x learners."""

import warnings
from collections import ChainMap
from collections.abc import Sequence
from itertools import groupby, product
from typing import Any, NamedTuple

import numpy as np

from torchmil.annotator.covariates import with_covariates
from torchmil.annotator.fitting import new_learner, task_for
from torchmil.errors import InputError, OnError, check_count, reraise
from torchmil.evaluation.clinic import Clinic, blank_bags
from torchmil.evaluation.extractions import Specs, plan_extractions
from torchmil.evaluation.ranking import Comparison, rank_rows
from torchmil.evaluation.splits import make_splits
from torchmil.evaluation.subgroups import subgroup_by_image
from torchmil.evaluation.trials import Fold, Result, Trial
from torchmil.extraction import Stages
from torchmil.learners import LEARNERS, learner_named
from torchmil.learners.core.base import Learner
from torchmil.runtime import Device, resolve_device
from torchmil.runtime.progress import Progress, progress_bar
from torchmil.runtime.ranks import Ranks, present_ranks
from torchmil.slides.tiling import Tiling
from torchmil.sources import as_inputs
from torchmil.sources.labelled import as_labels

_BASELINE = "linear-probe"


class _Entry(NamedTuple):
    """What one row fits. ``inputs`` is "slides", "both", or "clinic" for the covariates alone."""

    features: str
    name: str
    learner: Learner
    inputs: str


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
    bits: int | None = None,
    tiling: Tiling | None = None,
    stain: bool = False,
    batch_size: int | None = None,
    device: Device = "auto",
    seed: int = 0,
    on_error: OnError | None = None,
    progress: Progress = None,
    distributed: bool = False,
    covariates: Any = None,
    grades: Sequence[Any] | None = None,
    splits: Any = None,
    by: Any = None,
    sensitivity: float | None = None,
) -> Comparison:
    """Cross-validate every pair of features and learner, on the same folds.

    Each fold gives what ``Annotator.fit`` and ``predict_proba`` would. Features that lead to the same cut
    share one extraction.

    Args:
        images, terms, groups, grades, on_error: as in ``Annotator.fit``. No fold splits a group or a patient.
        features: specs, with "+" joining sources; by default "classic". For bags, they select
            among the bags' own sources, by default all.
        learners: learners or their names; by default Citation-kNN, GPMIL, EBMIL and the ensemble, or for
            an outcome the ensemble alone. The linear probe is always among them, as the baseline.
        folds: how many folds. With fewer groups than that, each group is a fold.
        task, sensitivity, segmenter, size, bits, tiling, stain, batch_size, device, progress: as in
            `Annotator`.
        seed: for the cut, the folds, the learners given by name, and the resamples.
        distributed: share the folds among the ranks of ``torch.distributed``. All make this call, and all
            get the result.
        covariates: as in ``Annotator.fit``. Each pair then has a row whose "inputs" are the "slides" alone
            and one for "both", and one more row is for the "clinic" alone.
        splits: given folds: a table or a folder of them, or pairs of the names to train on and to score.
        by: a column of the labels, or a name for each of their rows, such as the hospital. It adds "by".

    Returns:
        One row per pair, the best first. It has "features", "learner", "task", "fit_seconds", "left_out"
        (the terms that some fold could not score), and each measure's mean and "_std" over the folds.
        "difference" and "difference_intervals" set it against the best row, on the same resamples.
        Confusion matrices, sensitivities and risk groups are those of all the out-of-fold predictions
        together. "intervals" and "bootstrap" are as in `summarize`. A learner that refuses the data has its
        message under "error".

    Example::

        rows = compare("images", "labels.csv", features=["dwt"], learners=["gpmil"], groups=patients)
        rows[0]["learner"], rows[0]["roc_auc"], rows[0]["intervals"]["roc_auc"]
    """
    check_count("folds", folds, 2)
    inputs = as_inputs(images).tiled(tiling)
    if tiling is not None and not inputs.has_pixels:
        raise InputError(f"{inputs.where}: already holds bags, so a tiling does not apply")
    ranks = present_ranks(resolve_device(device)) if distributed else Ranks(resolve_device(device))
    labels, _ = with_covariates(as_labels(terms, task, grades), covariates)
    subgroup_of = subgroup_by_image(by, labels)
    labelled = inputs.pair(labels, groups)
    if len(labelled.positions) < 2 or (labelled.groups is not None and len(set(labelled.groups)) < 2):
        raise InputError("cross-validation needs at least two images, in at least two groups")
    chosen = task_for(task, labelled.labels)
    models = _models(learners or chosen.usual_learners, seed)
    if len(models) == 1:  # among several, one that refuses only loses its row
        new_learner(models[0][1], seed, ranks.device).check_task(chosen)
    asked = [name for name, _ in models]
    if _BASELINE not in map(LEARNERS.find, asked):
        models += _models([_BASELINE], seed)
    make_splits(inputs, labelled, chosen, folds, splits, seed)  # so that a fault shows before the long work
    stages = Stages(
        segmenter,
        size=size,
        bits=bits,
        tiling=tiling,
        stain=stain,
        seed=seed,
        device=ranks.device,
        batch_size=batch_size,
    )
    inputs.common_origin(labelled.positions)
    kinds = ("slides",) if labels.covariates is None else ("slides", "both")
    results = []
    for extractor, specs in plan_extractions(
        inputs, [features] if isinstance(features, str) else features, stages, labelled.positions
    ):
        positions, bags = inputs.through(extractor, progress).gather(labelled.positions, on_error or reraise)
        labelled = labelled.only(positions)
        on_error = reraise  # all rows must have the same inputs
        with warnings.catch_warnings(action="ignore"):  # they were given above
            parts = make_splits(inputs, labelled, chosen, folds, splits, seed)
        subgroups = (
            None if subgroup_of is None else np.array([subgroup_of[i] for i in labelled.labels.images])
        )
        trial = Trial(labelled, chosen, parts, seed, ranks.device, subgroups, sensitivity)
        entries = [
            _Entry(spec, name, model, kind) for spec, (name, model), kind in product(specs, models, kinds)
        ]
        results += _run(trial, bags, specs, entries, ranks, progress)
    if all("error" in result.row for result in results if result.row["learner"] in asked):
        raise InputError(results[0].row["error"])
    if labels.covariates is not None:
        clinic = _Entry("none", "linear", Clinic(seed=seed), "clinic")
        results += _run(trial, blank_bags(len(positions)), {"none": None}, [clinic], ranks, False)
    trial.bootstrap.warn_if_few()
    for result in results:
        result.row["unusable"] = len(labels) - len(labelled.positions)
    return rank_rows(results, trial, [inputs.names[i] for i in labelled.positions])


def _run(
    trial: Trial, bags: Any, specs: Specs, entries: list[_Entry], ranks: Ranks, progress: Progress
) -> list[Result]:
    """Every fold of every entry. The ranks take them in turn."""
    folds = range(len(trial.splits))
    mine = list(product(range(len(entries)), folds))[ranks.rank :: ranks.world]

    def run() -> dict[tuple[int, int], Fold | str]:
        done = {}
        with progress_bar(len(mine), "comparing", progress if ranks.rank == 0 else False, "fold") as bar:
            for spec, jobs in groupby(mine, key=lambda job: entries[job[0]].features):
                selected = bags if specs[spec] is None else bags.select(specs[spec])
                for i, fold in jobs:
                    done[i, fold] = trial.run(
                        entries[i].learner, selected, fold, entries[i].inputs != "slides"
                    )
                    bar.update()
        return done

    done = ChainMap(*ranks.everyone(run))
    results = []
    for i, entry in enumerate(entries):
        result = trial.join([done[i, fold] for fold in folds])
        names = {"features": entry.features, "learner": entry.name, "inputs": entry.inputs}
        results.append(result._replace(row=names | result.row))
    return results


def _models(learners: Sequence[Any], seed: int) -> list[tuple[str, Any]]:
    return [
        (model, learner_named(model).set_params(seed=seed))
        if isinstance(model, str)
        else (repr(model), model)
        for model in ([learners] if isinstance(learners, str) else learners)
    ]
