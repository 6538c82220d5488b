"""The experiments of Zhang et al. and of Yuan, Wang and Song, on the data that we have."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
import torch
from sklearn.decomposition import PCA
from sklearn.metrics import average_precision_score, roc_auc_score
from sklearn.model_selection import StratifiedShuffleSplit

from bench import datasets
from bench.datasets import Extractions
from bench.tables import heading, row, spread
from torchmil import EBMIL, GPMIL, JSEG, Bags, CitationKNN, DiverseDensity, MIBoosting, NCut, OneNormSVM
from torchmil.core.bags import bag_mean
from torchmil.io import read_bags
from torchmil.learners.common.scaling import ScaledBags, fit_scaling

# Yuan, Wang and Song's MAP on COREL's 20 categories.
TABLE_V = {
    "Diverse Density": 0.367,
    "1-norm SVM": 0.567,
    "MI-Boosting": 0.616,
    "EBMIL, the paper's rule": 0.699,
    "correlogram": None,
}
TABLE_VI = {
    "correlogram": 0.699,
    "color_moments": 0.351,
    "hsv_histogram": 0.573,
    "edge_histogram": 0.269,
    "PCA": 0.521,
    "late fusion": 0.653,
    "early fusion": 0.324,
    "per-source selection": 0.719,
}


def _principal_components(train: Bags, test: Bags) -> list[Bags]:
    """The components that hold 90% of the scaled training instances' variance."""
    scaling = fit_scaling(train, True, train.device, 2**28)
    scaled = [ScaledBags(bags, *scaling, 2**28).whole().instances.cpu().numpy() for bags in (train, test)]
    pca = PCA(0.9, svd_solver="covariance_eigh").fit(scaled[0])
    return [
        bags.with_instances(torch.tensor(pca.transform(x), device=bags.device))
        for bags, x in zip((train, test), scaled)
    ]


def _paper_2_split(train: Bags, y: np.ndarray, test: Bags) -> dict[str, torch.Tensor]:
    """Every scheme's confidences for one half split."""
    single = {name: [bags.select([name]) for bags in (train, test)] for name in train.sources}
    schemes = {
        "Diverse Density": (DiverseDensity(), single["correlogram"]),
        "1-norm SVM": (OneNormSVM(), single["correlogram"]),
        "MI-Boosting": (MIBoosting(), single["correlogram"]),
        "EBMIL, the paper's rule": (
            EBMIL("paper", criterion="error", shrinkage=1, sweeps=None, binning="width"),
            single["correlogram"],
        ),
        **{name: (EBMIL(), pair) for name, pair in single.items()},
        "PCA": (EBMIL(standardize=False), _principal_components(train, test)),
        "early fusion": (EBMIL(per_source=False), [train, test]),
        "per-source selection": (EBMIL(), [train, test]),
    }
    found = {
        name: model.fit(seen, y).predict_proba(unseen) for name, (model, (seen, unseen)) in schemes.items()
    }
    return found | {"late fusion": torch.stack([found[name] for name in single]).mean(0)}


def paper2(extractions: Extractions, repeats: int | None) -> None:
    """Tables V and VI on corel1000, over ten random half splits."""
    scores: dict[tuple[str, str], list[float]] = defaultdict(list)
    segmenters = {"JSEG": JSEG(), "NCut": NCut()}
    splits = StratifiedShuffleSplit(repeats or 10, test_size=0.5, random_state=0)
    for cut, segmenter in segmenters.items():
        parts, matrices = zip(*extractions.splits("corel1000", "pool", segmenter))
        bags, y = Bags.cat(parts), np.concatenate(matrices)
        for train, test in splits.split(y, y.argmax(1)):
            for name, confidence in _paper_2_split(bags[train], y[train], bags[test]).items():
                scores[name, cut].append(average_precision_score(y[test], confidence.cpu()))
    for title, table in (("Table V, on the correlogram", TABLE_V), ("Table VI, with EBMIL", TABLE_VI)):
        heading(
            f"Yuan, Wang and Song's {title}: MAP, {splits.n_splits} splits",
            "",
            "Published (20 categories)",
            *(f"{cut} (10)" for cut in segmenters),
        )
        for name, published in table.items():
            shown = name if published else "EBMIL, our defaults"
            row(shown, published or "", *(spread(scores[name, cut]) for cut in segmenters))


def _means(bags: Bags) -> Bags:
    return Bags.from_packed(bag_mean(bags.instances, bags.sizes), np.ones(len(bags), int))


def _without_balance(y_by_side: torch.Tensor, *_: object) -> torch.Tensor:
    return 2 * y_by_side / y_by_side.sum((1, 2), keepdim=True)


def table_v(extractions: Extractions, repeats: int | None) -> None:
    """Why EBMIL trails MI-Boosting: one change at a time, on the correlogram and on COREL's 20 categories."""
    parts, matrices = zip(*extractions.splits("corel1000", "correlogram", NCut()))
    sets = [
        (Bags.cat(parts), np.concatenate(matrices)),
        read_bags(datasets.folder("bags") / "corel2000.mat")[:2],
    ]
    splits = StratifiedShuffleSplit(repeats or 3, test_size=0.5, random_state=0)

    def report(name: str, model: Any, prepare: Callable[[Bags], Bags] = lambda bags: bags) -> None:
        cells = []
        for bags, y in ((prepare(bags), y) for bags, y in sets):
            halves = splits.split(y, y.argmax(1))
            cells.append(np.mean([model.fit(bags[a], y[a]).score(bags[b], y[b]) for a, b in halves]))
        row(name, *cells)

    def ebmil(**change: Any) -> EBMIL:
        rule = {"criterion": "error", "shrinkage": 1, "sweeps": None, "binning": "width", "delta2": 1.0}
        return EBMIL(**{"rounds": "paper", **rule, **change})

    heading("Table V, one change at a time: MAP", "Learner", "corel1000", "COREL 2000")
    report("EBMIL, the paper's rule", ebmil())
    changes = {"bins": (2, 8), "rounds": (400,), "delta2": (0.25, 4.0), "opposite": (False,)}
    for name, value in ((name, value) for name, values in changes.items() for value in values):
        report(f"with {name}={value}", ebmil(**{name: value}))
    with mock.patch("torchmil.learners.common.boosting.F", mock.Mock(normalize=_without_balance)):
        report("without balancing the weights", ebmil())
    report("on each bag's mean", ebmil(), _means)
    report("MI-Boosting", MIBoosting())
    report("with prototypes=0", MIBoosting(prototypes=0))
    report("on each bag's mean", MIBoosting(), _means)


def paper1(extractions: Extractions, repeats: int | None) -> None:
    """dwt and sift x Citation-kNN and GPMIL x the number of regions, over three seeds."""
    counts, seeds = (4, 7, 10, 16), range(repeats or 3)
    for name, measure, title in (
        ("msrc", average_precision_score, "MAP"),
        ("lung_he", roc_auc_score, "ROC AUC"),
    ):
        scores = defaultdict(list)
        for count, seed in ((count, seed) for count in counts for seed in seeds):
            (train, y), (test, truth) = extractions.splits(name, ["dwt", "sift"], NCut(count, seed=seed))
            for source, learner in ((s, m) for s in ("dwt", "sift") for m in (CitationKNN, GPMIL)):
                model = learner(seed=seed).fit(train.select([source]), y)
                confidence = model.predict_proba(test.select([source])).cpu()
                scores[source, learner.__name__, count].append(measure(truth, confidence))
        heading(
            f"Zhang et al.'s design on {name}: {title} on the test split, {len(seeds)} seeds",
            "Features",
            "Learner",
            *(f"{n} regions" for n in counts),
        )
        for pair in dict.fromkeys(key[:2] for key in scores):
            row(*pair, *(spread(scores[*pair, count]) for count in counts))
