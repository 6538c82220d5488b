"""A few rows of one cancer among thousands of another's."""

import time

import numpy as np
from sklearn.metrics import roc_auc_score

from bench.datasets import Extractions
from bench.familiarity import tcga_slides
from bench.tables import duration, heading, row
from torchmil import Ensemble

_PAIRS = (("KIRC", "LUAD"), ("LIHC", "BLCA"), ("LUAD", "BLCA"))  # the few, and the many
_MARKED, _ROWS, _BAGS = 5, 2000, 80


def _compose(few: np.ndarray, many: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    """Every second bag is marked."""
    bags = [many[rng.choice(len(many), _ROWS)] for _ in range(_BAGS)]
    for bag in bags[1::2]:
        bag[:_MARKED] = few[rng.choice(len(few), _MARKED)]
    return bags


def witnesses(work: Extractions, repeats: int | None) -> None:
    """Five of one cancer's rows among 2,000 of another's. Training and test bags share no patient."""
    heading("A few rows in a large bag", "The few", "The many", "ROC AUC", "The fit")
    slides, table = tcga_slides()
    rng = np.random.default_rng(0)
    patients = np.unique([each["patient"] for each in table], return_inverse=True)[1]
    cancers = np.array([each["cancer"] for each in table])
    y = np.arange(_BAGS) % 2
    for pair in _PAIRS:
        train, test = (
            _compose(
                *(
                    slides[np.flatnonzero((cancers == name) & (patients % 2 == side))].instances.numpy()
                    for name in pair
                ),
                rng,
            )
            for side in (0, 1)
        )
        start = time.perf_counter()
        learner = Ensemble(device=work.device).fit(train, y)
        seconds = time.perf_counter() - start
        row(*pair, roc_auc_score(y, learner.predict_proba(test)[:, 1]), duration(seconds))
