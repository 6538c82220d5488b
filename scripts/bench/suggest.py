"""How many labels ``torchmil suggest`` saves."""

import numpy as np

from bench import datasets
from bench.tables import heading, row, spread
from torchmil import Annotator, Bags, Labels, SetKernelGP
from torchmil.evaluation import suggest as choose

_SIZES = (30, 60, 90, 135, 180)


def _curves(train: tuple[Bags, np.ndarray], test: tuple[Bags, np.ndarray], seed: int) -> list[list[float]]:
    """The test MAP at each size, with labels chosen at random and as suggested, from the same first ones."""
    (bags, y), order = train, np.random.default_rng(seed).permutation(len(train[1]))
    terms, names = [str(term) for term in range(y.shape[1])], bags.names or []

    def fit(rows: list[int]) -> Annotator:
        rows = sorted(rows)
        labels = Labels([names[i] for i in rows], terms, y[rows])
        return Annotator(learner=SetKernelGP(seed=seed), task="terms", device=bags.device).fit(
            bags[rows], labels
        )

    rows = order[: _SIZES[0]].tolist()
    suggested = [fit(rows)]
    for size in _SIZES[1:]:
        rows += [each.position for each in choose(suggested[-1], bags, size - len(rows), labelled=rows)]
        suggested.append(fit(rows))
    random = [suggested[0], *(fit(order[:size].tolist()) for size in _SIZES[1:])]
    return [[model.learner_.score(*test) for model in models] for models in (random, suggested)]


def suggest(extractions: datasets.Extractions, repeats: int | None) -> None:
    """MAP on msrc against the number of labels, as suggested and at random, with SetKernelGP."""
    train, test = extractions.splits("msrc", "classic")
    found = np.array([_curves(train, test, seed) for seed in range(repeats or 5)])
    heading(
        "Labels on msrc", "Labelled images", "MAP, random", "MAP, suggested", "Random labels for that MAP"
    )
    means = found.mean(0)
    for i, size in enumerate(_SIZES):
        needed = np.interp(means[1, i], np.maximum.accumulate(means[0]), _SIZES, right=np.inf)
        cell = f"{needed:.0f}" if needed < np.inf else f"over {_SIZES[-1]}"
        row(str(size), spread(found[:, 0, i].tolist()), spread(found[:, 1, i].tolist()), cell)
