"""Cross-validate features x learners on one extraction."""

import time
import warnings
from collections import ChainMap
from collections.abc import Sequence
from itertools import groupby, product
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone

from torchmil.bags import Bags
from torchmil.bags.disk import DiskBags
from torchmil.decisions.folds import assign_folds
from torchmil.decisions.tasks import choose_task, complete_classes
from torchmil.errors import InputError, OnError, check_count
from torchmil.evaluation.bootstrap import Bootstrap
from torchmil.evaluation.metrics import score_classes, score_terms
from torchmil.evaluation.weighted import Measures, Outcomes, class_measures, mean_where, term_measures
from torchmil.extraction import Extractor
from torchmil.features.region_features import RegionFeatures, expand
from torchmil.inputs import Inputs, as_inputs
from torchmil.inputs.stores import open_store
from torchmil.io.labels import Labels
from torchmil.learners import LEARNERS, learner_named
from torchmil.learners.core.base import Learner
from torchmil.runtime import Device, resolve_device
from torchmil.runtime.arrays import to_numpy
from torchmil.runtime.progress import Progress, progress_bar
from torchmil.runtime.ranks import Ranks, present_ranks
from torchmil.segmentation.ncut import default_cut

MEASURES = ("map", "roc_auc", "f1", "calibration_error")
_LEARNERS = ("citation-knn", "gpmil", "ebmil", "ensemble")
_BASELINE = "linear-probe"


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
    device: Device = "auto",
    seed: int = 0,
    on_error: OnError | None = None,
    progress: Progress = None,
    distributed: bool = False,
) -> Comparison:
    """Cross-validate every pair of features and learner, on the same folds and one extraction.

    Args:
        images, terms, groups, on_error: as in ``Annotator.fit``. No group sits on both sides of a fold.
        features: specs, with "+" joining sources; by default "dwt" and "classic". For bags, they select
            among the bags' own sources, by default all.
        learners: learners or their names; by default Citation-kNN, GPMIL, EBMIL and the ensemble. The
            linear probe is always among them, as the baseline.
        folds: how many folds. With fewer groups than that, each group is a fold.
        task: "auto", "terms" or "classes", as in `Annotator`.
        segmenter, size, device, progress: as in `Annotator`.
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
    inputs, resolved = as_inputs(images), resolve_device(device)
    labelled, models = inputs.pair(terms, groups), _models(learners or _LEARNERS, seed)
    asked = [name for name, _ in models]
    if _BASELINE not in map(LEARNERS.find, asked):
        models += _models([_BASELINE], seed)
    if len(labelled.positions) < 2 or (labelled.groups is not None and labelled.groups.max() == 0):
        raise InputError("cross-validation needs at least two images, in at least two groups")
    task = (
        "classes" if choose_task(task, labelled.labels.matrix, labelled.labels.images).exclusive else "terms"
    )
    specs, extractor = _resolve(inputs, features, default_cut(seed) if segmenter is None else segmenter, size)
    batch = open_store(
        inputs, extractor and extractor.place(resolved, None), labelled.positions, on_error, progress
    )
    _, labels, numbers = labelled.only(batch.positions)
    trial = _Trial(labels, numbers, assign_folds(labels.matrix, numbers, folds, seed), task, seed)
    ranks, count = present_ranks(resolved) if distributed else Ranks(resolved), len(np.unique(trial.fold_of))
    jobs = list(product(specs, range(len(models)), range(count)))

    def my_folds() -> dict[tuple[str, int, int], _Fold | str]:
        done, mine = {}, jobs[ranks.rank :: ranks.world]
        with progress_bar(len(mine), "comparing", progress if ranks.rank == 0 else False, "fold") as bar:
            for spec, run in groupby(mine, key=lambda job: job[0]):
                bags = batch.bags if (sources := specs[spec]) is None else batch.bags.select(sources)
                for _, i, fold in run:
                    model = clone(models[i][1])
                    done[spec, i, fold] = trial.run(
                        model.set_params(device=model.device or str(resolved)), bags, fold
                    )
                    bar.update()
        return done

    done, results = ChainMap(*ranks.everyone(my_folds)), []
    for spec, (i, (name, _)) in product(specs, enumerate(models)):
        row, outcomes = trial.join([done[spec, i, fold] for fold in range(count)])
        results.append(({"features": spec, "learner": name, **row}, outcomes))
    if all("error" in row for row, _ in results if row["learner"] in asked):
        raise InputError(results[0][0]["error"])
    results.sort(key=lambda result: -(result[0]["map"] or 0))
    rows = Comparison(row for row, _ in results)
    rows.images, rows.terms = [inputs.names[i] for i in batch.positions], list(labels.terms)
    rows.truth, rows.folds = labels.matrix, trial.fold_of
    rows.groups = None if numbers is None else np.unique(to_numpy(groups).astype(str))[numbers].tolist()
    rows.confidences = [None if outcomes is None else outcomes.confidence for _, outcomes in results]
    rows.predicted = [None if outcomes is None else outcomes.predicted for _, outcomes in results]
    return rows


def _models(learners: Sequence[Any], seed: int) -> list[tuple[str, Any]]:
    return [
        (model, learner_named(model).set_params(seed=seed))
        if isinstance(model, str)
        else (repr(model), model)
        for model in ([learners] if isinstance(learners, str) else learners)
    ]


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
    return bags.select(names)


class _Fold(NamedTuple):
    confidence: np.ndarray
    predicted: np.ndarray
    seconds: float


class _Trial(NamedTuple):
    """What all the pairs share, so that they meet the same folds and the same resamples."""

    labels: Labels
    groups: np.ndarray | None
    fold_of: np.ndarray
    task: str
    seed: int

    @property
    def truth(self) -> np.ndarray:
        return complete_classes(self.labels.matrix) if self.task == "classes" else self.labels.matrix

    def run(self, model: Any, bags: Bags | DiskBags, fold: int) -> _Fold | str:
        """One fold's predictions, or the learner's reason for refusing it."""
        ours, test = isinstance(model, Learner), self._tests()[fold]
        options = {"terms": self.labels.terms, "task": self.task} if ours else {}
        bags = bags if ours or isinstance(bags, Bags) else bags.read_bags(slice(None))
        start, groups = time.perf_counter(), None if self.groups is None else self.groups[~test]
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "no (positive|negative) example")  # see "left_out"
                model.fit(bags[~test], self.truth[~test], groups=groups, **options)
        except InputError as error:
            return str(error)
        seconds, confidence = time.perf_counter() - start, to_numpy(model.predict_proba(bags[test]))
        if self.task == "classes":
            return _Fold(confidence, confidence.argmax(1)[:, None] == np.arange(confidence.shape[1]), seconds)
        return _Fold(confidence, confidence >= to_numpy(model.thresholds_), seconds)

    def join(self, folds: list[_Fold | str]) -> tuple[dict[str, Any], Outcomes | None]:
        """One pair's row, and its out-of-fold predictions."""
        truth, seconds = self.truth, []
        outcomes = Outcomes(truth.astype(np.float64), np.zeros(truth.shape), np.zeros(truth.shape, bool))
        for test, fold in zip(self._tests(), folds):
            if isinstance(fold, str):
                return {**dict.fromkeys(MEASURES), "error": fold}, None
            outcomes.confidence[test], outcomes.predicted[test] = fold.confidence, fold.predicted
            seconds.append(fold.seconds)
        return {**self._score(outcomes), "fit_seconds": float(np.mean(seconds))}, outcomes

    def _tests(self) -> list[np.ndarray]:
        return [self.fold_of == fold for fold in np.unique(self.fold_of)]

    def _score(self, outcomes: Outcomes) -> dict[str, Any]:
        terms, tests, classes = self.labels.terms, self._tests(), self.task == "classes"
        parts = [outcomes.select(test) for test in tests]
        scores = [
            score_terms(truth, confidence, terms, predicted=predicted)
            | (score_classes(truth, confidence, terms) if classes else {})
            for truth, confidence, predicted in parts
        ]
        row: dict[str, Any] = {"task": self.task}
        for name in MEASURES + ("accuracy", "balanced_accuracy") * classes:
            values = [score[name] for score in scores if score[name] is not None]
            row[name], row[f"{name}_std"] = (
                (float(np.mean(values)), float(np.std(values))) if values else (None, None)
            )
        if classes:  # A fold of a few patients may lack a class, so these two are pooled, not averaged.
            row |= score_classes(outcomes.truth, outcomes.confidence, terms)

        def measure(weights: np.ndarray) -> Measures:
            by_fold = [term_measures(part, weights[test]) for part, test in zip(parts, tests)]
            stacked = {name: np.stack([fold[name] for fold in by_fold]) for name in MEASURES}
            means = {name: mean_where(values, ~np.isnan(values)) for name, values in stacked.items()}
            return means | (class_measures(outcomes.truth, outcomes.confidence, weights) if classes else {})

        bootstrap = Bootstrap(len(self.fold_of), self.groups, seed=self.seed)
        return row | {
            "intervals": bootstrap.intervals(measure),
            "bootstrap": bootstrap.describe(),
            "folds": len(scores),
            "left_out": sorted({term for score in scores for term in score["left_out"]}),
        }
