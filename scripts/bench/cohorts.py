"""Rare terms, sets with a guarantee, and new patients."""

import re
from collections.abc import Sequence

import numpy as np

from bench import datasets
from bench.accuracy import DINO
from bench.datasets import Extractions
from bench.tables import heading, row
from torchmil import Annotator, Labels
from torchmil.evaluation import compare, summarize
from torchmil.extraction.segmentation.ncut import default_cut
from torchmil.inputs.opening import as_inputs
from torchmil.io import read_bags


def rare_terms(
    extractions: Extractions, repeats: int | None, features: Sequence[str] = ("classic", DINO)
) -> None:
    """Five words for each image of a held-out tenth of Corel-5k's training photographs."""
    heading("Corel-5k, a held-out tenth", "Features", "Terms scored", "MAP", "Precision", "Recall", "F1")
    for spec in features:
        shards = extractions.shards("corel5k", spec, default_cut())
        positions, labels, _ = as_inputs(shards).pair(datasets.labels("corel5k", "train"))
        bags, order = read_bags(shards)[0][positions], np.random.default_rng(0).permutation(len(labels))
        test, train = np.sort(order[: len(order) // 10]), np.sort(order[len(order) // 10 :])
        annotator = Annotator(top_k=5, device=extractions.device).fit(bags[train], labels.select(train))
        confidences = annotator.predict_proba(bags[test])
        scores = summarize(
            labels.matrix[test], confidences, labels.terms, annotator.decide(confidences), top_k=5
        )
        measures = ("map", "top_k_precision", "top_k_recall", "top_k_f1")
        row(spec, len(labels.terms) - len(scores["left_out"]), *(scores[key] for key in measures))


def sets(extractions: Extractions, repeats: int | None) -> None:
    """The share of the true terms that `predict_sets` holds, on the test splits."""
    levels = (0.8, 0.9, 0.95)
    heading("Coverage reached, and mean set size", "Data", *(f"Asked for {level}" for level in levels))
    for name in ("msrc", "corel1000"):
        (train, _), (test, truth) = extractions.splits(name, "classic", default_cut())
        annotator = Annotator(device=extractions.device).fit(train, datasets.labels(name, "train"))
        found = [
            np.array([np.isin(annotator.terms_, each) for each in annotator.predict_sets(test, level)])
            for level in levels
        ]
        row(name, *(f"{held[truth == 1].mean():.3f} ({held.sum(1).mean():.1f})" for held in found))


def specimens(labels: Labels) -> list[str]:
    """The UCSB images' names start with their microarray and its date."""
    return [re.match(r"[^_]+_[^_]+", name)[0] for name in labels.images]


def patients(extractions: Extractions, repeats: int | None) -> None:
    """Benign or malignant on the UCSB breast images, with each specimen on one side of the folds."""
    heading("UCSB breast, by specimen", "Learner", "ROC AUC", "Accuracy")
    labels = datasets.labels("ucsb_breast", "labels")
    groups = specimens(labels)
    shards = extractions.shards("ucsb_breast", "classic", default_cut())
    for found in compare(shards, labels, learners=["ensemble"], groups=groups, device=extractions.device):
        row(found["learner"], f"{found['roc_auc']:.3f} ± {found['roc_auc_std']:.3f}", found["accuracy"])
