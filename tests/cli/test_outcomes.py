"""A cohort study from the command line."""

import csv
import json
import shlex
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from samples import section

import torchmil
from torchmil.demo import make_cohort

SURVIVAL = "--time-column days --event-column status"
CLINIC = "--covariate age --covariate stage"
QUICK = "--learner linear-probe"
TRAIN, TEST = (f"{name}/features --labels {name}/patients.csv" for name in ("train", "test"))


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    root = tmp_path_factory.mktemp("cohort")
    make_cohort(root / "train", 120)
    make_cohort(root / "test", 90, seed=1)
    return root


@pytest.fixture
def run(cli, study, monkeypatch):
    monkeypatch.chdir(study)
    return lambda line: cli(*shlex.split(line))


def rows_of(text):
    return list(csv.DictReader(text.splitlines()))


def test_a_survival_study_with_covariates(run):
    assert "events" in run(f"fit {TRAIN} {SURVIVAL} {CLINIC} {QUICK} --out s").err
    scores = json.loads(run(f"evaluate s {TEST} --by site --json --kaplan-meier km.png --report r.html").out)
    assert scores["c_index"] > 0.7 and scores["log_rank_p"] < 0.001 and Image.open("km.png").width > 500
    assert [row["images"] for row in scores["by"].values()] == [30, 30, 30]
    assert "C-index" in Path("r.html").read_text() and "median survival" in run(f"evaluate s {TEST}").out
    answers = rows_of(run(f"annotate s {TEST} --times 365,1000 --areas").out)
    run("annotate s test/features/patient007.pt --labels test/patients.csv --overlays o")
    assert [path.name for path in Path("o").rglob("*.png")] == ["patient007.png"]
    model = torchmil.load("s", "cpu")
    curves = model.predict_survival("test/features", [365, 1000], covariates="test/patients.csv")
    assert [float(row["survival:1000"]) for row in answers] == pytest.approx(curves[:, 1], abs=1e-5)
    shares = [float(row["share"]) for row in rows_of(Path("test/patients.csv").read_text())]
    assert np.corrcoef(shares, [float(row["area:risk"]) for row in answers])[0, 1] > 0.7
    assert rows_of(run("suggest s test/features --slides test/patients.csv").out)[0]["predicted"].startswith(
        "risk "
    )
    assert "needs the covariates 'age', 'stage'" in run("annotate s test/features").err
    text = Path("test/patients.csv").read_text()
    Path("other.csv").write_text(text.replace("stage", "t"))
    assert "lacks the covariate 'stage'" in run("annotate s test/features --labels other.csv").err
    Path("other.csv").write_text(text.replace(",III,", ",IV,"))
    assert "'IV', which training never saw" in run("annotate s test/features --labels other.csv").err


def test_covariates_follow_their_rows_whatever_the_order_of_the_files(study):
    labels = torchmil.io.read_labels(study / "train/patients.csv", columns="share", task="regression")
    labels = labels.select(np.random.default_rng(0).permutation(120))
    labels.matrix = np.array(labels.column("age"), np.float32)[:, None]
    model = torchmil.Annotator(learner=torchmil.LinearProbe())
    for covariates in (["age"], {"years": labels.column("age")}, labels.matrix):
        model.fit(study / "train/features", labels, covariates=covariates)
        given = None if isinstance(covariates, list) else covariates
        assert model.score(study / "train/features", labels, covariates=given) > 0.99


@pytest.mark.parametrize(
    ("column", "task", "measure"), [("share", "regression", "r2"), ("grade", "ordinal", "weighted_kappa")]
)
def test_numbers_and_grades_come_with_intervals(run, column, task, measure):
    run(f"fit {TRAIN} --label-column {column} --task {task} {QUICK} --out n")
    scores = json.loads(run(f"evaluate n {TEST} --json --report r.html").out)
    assert scores[measure] > 0.6 and scores["coverage"] > 0.8
    wide, narrow = (rows_of(run(f"annotate n test/features --coverage {p}").out) for p in (0.95, 0.5))
    key = float if task == "regression" else str
    assert all(key(row["low"]) <= key(row[column]) <= key(row["high"]) for row in wide)
    assert all(key(a["high"]) >= key(b["high"]) for a, b in zip(wide, narrow)) and wide != narrow


def test_compare_shows_the_clinic_the_slides_and_both_on_given_folds(run):
    Path("splits").mkdir()
    names = [f"patient{i:03}" for i in range(120)]
    for fold, start in enumerate((0, 30)):  # they overlap, and some are never held out
        test = names[start : start + 40]
        train = [name for name in [*names, "absent"] if name not in test]
        cells = zip(train, test + [""] * 41)
        Path(f"splits/splits_{fold}.csv").write_text("train,val\n" + "".join(f"{a},{b}\n" for a, b in cells))
    line = f"compare {TRAIN} {SURVIVAL} {CLINIC} {QUICK} --splits splits --by site"
    result = run(f"{line} --json --out folds.csv")
    rows = json.loads(result.out)
    assert (
        sorted(row["inputs"] for row in rows) == ["both", "clinic", "slides"] and "names 1 that" in result.err
    )
    low, high = rows[2]["difference_intervals"]["c_index"]
    assert low < rows[2]["difference"]["c_index"] == pytest.approx(rows[2]["c_index"] - rows[0]["c_index"])
    assert rows[0]["inputs"] == "both" and high < 0 and rows[0]["bootstrap"]["units"] == 70
    held = [
        row for row in rows_of(Path("folds.csv").read_text()) if (row["inputs"], row["fold"]) == ("both", "1")
    ]
    labels = torchmil.io.read_labels("train/patients.csv", time_column="days", event_column="status")
    model = torchmil.Annotator(learner=torchmil.LinearProbe())
    model.fit("train/features", labels.select([*range(30), *range(70, 120)]), covariates=["age", "stage"])
    risks = model.predict("train/features", covariates=labels)[30:70]
    assert [float(row["risk"]) for row in held] == pytest.approx(risks, abs=1e-3)
    assert "clinic alone" in run(line).out


def test_a_chosen_sensitivity_is_met_on_new_patients(run):
    run(f"fit {TRAIN} --label-column status {QUICK} --out c")
    usual, wanted = (
        json.loads(run(f"evaluate c {TEST} --label-column status --json {more}").out)["per_term"]["Alive"]
        for more in ("", "--sensitivity 0.95")
    )
    assert usual["sensitivity"] < 0.88 < wanted["sensitivity"] and 0 < wanted["threshold"] < 0.5
    assert wanted["specificity"] < usual["specificity"]
    printed = run(f"compare {TRAIN} --label-column status --learner citation-knn --folds 2 --groups site")
    assert printed.out.count("Confusion matrix") == 1 and "only 3 groups" in printed.err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"fit {TRAIN} {SURVIVAL} --learner ebmil", "EBMIL learns terms and classes, and not survival"),
        (f"fit {TRAIN} {SURVIVAL} --task classes", "mean the task survival"),
        (f"fit {TRAIN} {SURVIVAL} --covariate days", "is what is to be learned"),
        (f"fit {TRAIN} {SURVIVAL} --masks train", "do not apply to survival"),
        (f"fit {TRAIN} {SURVIVAL} --bag-by site", "differ in 'days', 'status'"),
        (f"fit {TRAIN} --task survival", "needs --time-column"),
        (f"fit {TRAIN} --task regression", "name it with --label-column"),
        (f"fit {TRAIN} --label-column days", "--task regression"),
        (f"compare {TRAIN} {SURVIVAL} --folds 100", "has no events"),
        (f"compare {TRAIN} --label-column grade --kaplan-meier k.png", "is for survival"),
    ],
)
def test_mistakes_are_named(run, line, message):
    result = run(line)
    assert result.status == 2 and message in result.err


def test_an_images_heat_map_shows_what_raises_its_number(device):
    radii = np.linspace(0.1, 0.35, 16)
    images = [section(seed, radius)[0] for seed, radius in enumerate(radii)]
    model = torchmil.Annotator(
        torchmil.NCut(3), "color_moments", torchmil.LinearProbe(), task="regression", device=device
    )
    image, disc = section(99, 0.25)
    (result,) = model.fit(images, radii**2).annotate([image])
    assert result.answer["low"] < result.answer["value"] == pytest.approx(0.25**2, abs=0.01)
    assert result.term_map("value")[disc].mean() > 0.5 > result.term_map("value")[~disc].mean()
    red, _, blue = np.asarray(torchmil.report.overlay(result, side=64))[disc].mean(0)
    assert red > blue + 50
