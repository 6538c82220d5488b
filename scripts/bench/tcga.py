"""Real cohorts: TCGA's slides as HIPT's features, with their subtypes, survival, purity and grade."""

import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy.optimize import minimize
from sklearn.model_selection import StratifiedKFold

from bench import datasets
from bench.datasets import Extractions
from bench.tables import duration, heading, row
from torchmil import Bags, Ensemble, Labels
from torchmil.core.errors import reraise
from torchmil.evaluation import Comparison, compare
from torchmil.inputs import bag_by
from torchmil.inputs.opening import as_inputs
from torchmil.io import read_labels
from torchmil.tasks.survival import concordance

_ORGANS = {"lung": ("LUAD", "LUSC"), "kidney": ("KIRC", "KIRP", "KICH")}
_CANCERS = ("KIRC", "KIRP", "LUAD", "BLCA", "LIHC")
_PENALTIES = (30, 100, 300, 1000, 3000, 10_000)


def _labels(cancers: Sequence[str], **columns: Any) -> Labels:
    """The slides of some cancers that have a label."""
    labels = read_labels(datasets.folder("tcga") / "slides.csv", **columns)
    wanted = np.isin(labels.column("cancer"), cancers) & ~np.isnan(labels.matrix).any(1)
    return labels.select(np.flatnonzero(wanted))


def _in_memory(source: Any, labels: Labels) -> tuple[Bags, Labels]:
    positions, labels, _ = as_inputs(source).pair(labels)
    stored = as_inputs(source).gather(positions, reraise).bags.read_bags(slice(None))
    return Bags([bag.float() for bag in stored], names=labels.images), labels


def subtype_cohort(organ: str) -> tuple[Bags, Labels]:
    """The slides of "lung" or "kidney", with their subtypes."""
    labels = _labels(_ORGANS[organ], columns="subtype")
    labels.terms = [term for term, column in zip(labels.terms, labels.matrix.T) if column.any()]
    labels.matrix = labels.matrix[:, labels.matrix.any(0)]
    return _in_memory(datasets.folder("tcga") / "features", labels)


def _patients(cancer: str, **columns: Any) -> tuple[Bags, Labels]:
    return _in_memory(*bag_by(datasets.folder("tcga") / "features", _labels([cancer], **columns), "patient"))


def _follow_up(cancer: str, kind: str) -> tuple[Bags, Labels]:
    return _patients(cancer, time_column=f"{kind}_days", event_column=f"{kind}_event")


def _compare(work: Extractions, cohort: tuple[Bags, Labels], **options: Any) -> Comparison:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "--splits (names|leaves|has)")
        return compare(*cohort, device=work.device, progress=False, **options)


def _row(rows: Comparison, learner: str, inputs: str = "slides") -> dict[str, Any]:
    return next(each for each in rows if (each["learner"], each["inputs"]) == (learner, inputs))


def _figure(found: dict[str, Any], measure: str) -> str:
    return "{:.3f} [{:.3f}, {:.3f}]".format(found[measure], *found["intervals"][measure])


def _subtype_table(work: Extractions, learners: list[str]) -> None:
    heading("Subtypes, ROC AUC", "Organ", "Learner", "Published folds", "Folds by hospital", "A fit")
    for organ in _ORGANS:
        cohort = subtype_cohort(organ)
        splits = datasets.folder("tcga") / "splits" / f"subtype_{organ}"
        published = _compare(
            work, cohort, learners=learners, splits=splits, groups=cohort[1].column("patient")
        )
        by_site = _compare(work, cohort, learners=learners, groups=cohort[1].column("site"))
        for learner in (each["learner"] for each in published):
            found = [_row(rows, learner) for rows in (published, by_site)]
            row(
                organ,
                learner,
                *(_figure(each, "roc_auc") for each in found),
                duration(found[0]["fit_seconds"]),
            )


def subtypes(work: Extractions, repeats: int | None) -> None:
    """TCGA's lung and kidney subtypes, on the published folds and on folds by hospital."""
    _subtype_table(work, ["ensemble"])


def neural_subtypes(work: Extractions, repeats: int | None) -> None:
    """The same with the neural learners."""
    _subtype_table(work, ["attention-mil", "clam", "transmil"])


def _fit_cox(x: np.ndarray, y: np.ndarray, penalty: float) -> np.ndarray:
    """The weights that minimise Breslow's partial likelihood and ``penalty`` times half their squares."""
    at_risk = (y[:, 0] >= y[y[:, 1] == 1, :1]).astype(float)

    def objective(weights: np.ndarray) -> tuple[float, np.ndarray]:
        hazards = np.exp(x @ weights)
        totals = at_risk @ hazards
        loss = np.log(totals).sum() - y[:, 1] @ x @ weights + penalty / 2 * weights @ weights
        return loss, x.T @ (hazards * (at_risk.T @ (1 / totals)) - y[:, 1]) + penalty * weights

    return minimize(objective, np.zeros(x.shape[1]), jac=True, method="L-BFGS-B").x


def _ridge_cox(x: np.ndarray, y: np.ndarray, train: np.ndarray, test: np.ndarray) -> float:
    """The C-index of ridge Cox regression on standardised columns, whose penalty is cross-validated."""
    x = (x - x[train].mean(0)) / x[train].std(0)

    def c_index(fitted: np.ndarray, scored: np.ndarray, penalty: float) -> float:
        risk = x[scored] @ _fit_cox(x[fitted], y[fitted], penalty)
        return float(concordance(y[scored, 0], y[scored, 1], risk, np.ones((len(scored), 1)))[0])

    inner = list(StratifiedKFold(3, shuffle=True, random_state=0).split(train, y[train, 1]))
    best = max(_PENALTIES, key=lambda penalty: sum(c_index(train[a], train[b], penalty) for a, b in inner))
    return c_index(train, test, best)


def _baseline(cohort: tuple[Bags, Labels], rows: Comparison) -> float:
    """`_ridge_cox` on the bags' means, in the folds of a comparison."""
    x = np.stack([bag.mean(0).double().numpy() for bag in cohort[0]])
    y = cohort[1].matrix.astype(float)
    scored = np.flatnonzero(rows.folds >= 0)
    return float(np.mean([_ridge_cox(x, y, np.setdiff1d(scored, test), test) for test in rows.tests]))


def survival(work: Extractions, repeats: int | None) -> None:
    """TCGA's survival, on the published folds, and on random ones beside the clinic."""
    heading(
        "Overall survival on the published folds, C-index", "Cancer", "Ensemble", "LinearProbe", "Ridge Cox"
    )
    for cancer in _CANCERS[:3]:
        cohort = _follow_up(cancer, "os")
        rows = _compare(
            work, cohort, splits=datasets.folder("tcga") / "splits" / f"survival_{cancer.lower()}"
        )
        found = (_figure(_row(rows, learner), "c_index") for learner in ("ensemble", "linear-probe"))
        row(cancer, *found, _baseline(cohort, rows))
    columns = ("Ridge Cox", "LinearProbe", "Slides alone", "Clinic alone", "Both")
    heading("Disease-specific survival in five random folds, C-index", "Cancer", *columns)
    kinds = (("linear-probe", "slides"), ("ensemble", "slides"), ("linear", "clinic"), ("ensemble", "both"))
    table = []
    for cancer in _CANCERS:
        cohort = _follow_up(cancer, "dss")
        rows = _compare(work, cohort, covariates=["age", "stage"])
        table.append([_baseline(cohort, rows), *(_row(rows, *kind)["c_index"] for kind in kinds)])
        row(cancer, *table[-1])
    row("Mean", *np.mean(table, 0).tolist())


def numbers(work: Extractions, repeats: int | None) -> None:
    """TCGA's tumour purity and grade."""
    heading(
        "Purity and grade in five random folds", "Cancer", "Outcome", "Spearman", "MAE or kappa", "Coverage"
    )
    runs = [(cancer, "purity", "regression", "mae") for cancer in _CANCERS]
    runs += [(cancer, "grade", "ordinal", "weighted_kappa") for cancer in ("KIRC", "LIHC")]
    for cancer, column, task, measure in runs:
        found = _row(_compare(work, _patients(cancer, columns=column, task=task)), "ensemble")
        row(cancer, column, _figure(found, "spearman"), found[measure], found["coverage"])


def survival_cost(work: Extractions, repeats: int | None) -> None:
    """How long the default learner takes to fit survival, and to fit classes on the same bags."""
    bags, labels = _follow_up("KIRC", "dss")

    def seconds(fit: Callable[[], object]) -> float:
        start = time.perf_counter()
        fit()
        return time.perf_counter() - start

    model = Ensemble(device=work.device)
    fits = (lambda: model.fit(bags, labels.matrix[:, 1]), lambda: model.fit(bags, labels))
    classes, risks = np.min([list(map(seconds, fits)) for _ in range(repeats or 3)], 0)
    heading("A fit of KIRC's patients", "Classes", "Survival", "Ratio")
    row(duration(classes), duration(risks), f"{risks / classes:.2f}")
