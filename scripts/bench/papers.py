"""The experiments of Zhang et al. and of Yuan, Wang and Song, on the data that we have."""

from collections import defaultdict

import numpy as np
import torch
from sklearn.decomposition import PCA
from sklearn.metrics import average_precision_score, roc_auc_score
from sklearn.model_selection import StratifiedShuffleSplit

from bench.datasets import Extractions
from bench.tables import heading, row, spread
from torchmil import EBMIL, GPMIL, JSEG, Bags, CitationKNN, DiverseDensity, MIBoosting, NCut, OneNormSVM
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
