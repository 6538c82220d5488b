"""Cross-validate features x learners."""

import warnings
from collections import ChainMap
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby, product
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from torchmil.annotator.covariates import CovariatesLike, with_covariates
from torchmil.annotator.fitting import new_learner, task_for
from torchmil.core.bags import Bags
from torchmil.core.devices import Device, resolve_device
from torchmil.core.errors import InputError, MissingExtraError, OnError, check_count, reraise
from torchmil.core.progress import Progress, progress_bar
from torchmil.core.ranks import Ranks, present_ranks
from torchmil.core.types import Grade
from torchmil.evaluation.splits import make_splits
from torchmil.evaluation.summary import subgroup_by_image
from torchmil.evaluation.trials import Comparison, Fold, Result, Trial, rank_rows
from torchmil.extraction.extractor import Cut
from torchmil.extraction.features.region_features import SOURCES, RegionFeatures, expand
from torchmil.extraction.stages import Stages
from torchmil.inputs.base import Inputs, LabelsLike, as_labels
from torchmil.inputs.opening import InputsLike, as_inputs
from torchmil.io.slides.tiling import Tiling
from torchmil.learners import LEARNERS, learner_named
from torchmil.learners.common.base import Learner
from torchmil.learners.common.scaling import ScaledBags

# The row of a comparison that has the covariates alone.


@dataclass(eq=False, repr=False, kw_only=True)
class Clinic(Learner):
    """Gives every bag the same score, which leaves every learner's linear model of the covariates."""

    learns_outcomes = True

    def _fit(self, data: ScaledBags, y: Tensor, groups: np.ndarray | None) -> Tensor:
        return self.task.activate(torch.zeros_like(y))

    def _predict(self, bags: Bags) -> Tensor:
        return self.task.activate(bags.instances.new_zeros(len(bags), len(self.learned_)))

    def _floats_per_instance(self) -> int:
        return 1


def blank_bags(count: int) -> Bags:
    """What stands in for the slides."""
    return Bags.from_packed(torch.zeros(count, 1, device="cpu"), np.ones(count, dtype=np.int64))


# The fewest extractions that serve all the features of a comparison.

_FEATURES = ("classic",)

Specs = dict[str, list[str] | None]  # the feature sources of each spec, or None for all


def plan_extractions(
    inputs: Inputs, features: Sequence[str] | None, stages: Stages, positions: Sequence[int]
) -> list[tuple[Any, Specs]]:
    """The extractors that the specs need, each with the specs that it serves. Bags need none."""
    if not inputs.has_pixels:
        for spec in features or ():
            with suppress(MissingExtraError):  # the bags can be compared without their backbone's library
                _warn_of_another_cut(inputs, spec)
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
        own = stages._replace(features=[parts[part].sources[0] for part in wanted])
        extractor = inputs.new_extractor(own, positions)
        assert extractor is not None
        name_of = dict(zip(wanted, extractor.feature_names))
        extractions.append((extractor, {spec: [name_of[part] for part in expand(spec)] for spec in specs}))
    return extractions  # type: ignore[return-value]


def _first_network(sources: Sequence[str]) -> str | None:
    return next((name for name in sources if name not in SOURCES), None)


def _warn_of_another_cut(inputs: Inputs, spec: str) -> None:
    stored = inputs.extractor
    network = _first_network(stored.feature_names) if stored is not None and stored.shares_networks else None
    if network not in (None, _first_network(expand(spec))):
        warnings.warn(
            f"{inputs.where}: was cut on the map of {network}, so the rows of {spec!r} are not what "
            "fit gives on the images; to compare those, give the images themselves",
            stacklevel=4,
        )


# The comparison.

_BASELINE = "linear-probe"


class _Entry(NamedTuple):
    """What one row fits. ``inputs`` is "slides", "both", or "clinic" for the covariates alone."""

    features: str
    name: str
    learner: Learner
    inputs: str


def compare(
    images: InputsLike,
    terms: LabelsLike,
    *,
    features: Sequence[str] | None = None,
    learners: Sequence[Any] | None = None,
    groups: ArrayLike | None = None,
    folds: int = 5,
    task: str = "auto",
    segmenter: Cut | None = None,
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
    covariates: CovariatesLike | None = None,
    grades: Sequence[Grade] | None = None,
    splits: Any = None,
    by: ArrayLike | None = None,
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
