"""An input that a model cannot judge gets no call and no number, and the measures count it."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from torchmil import Annotator, Bags, LinearProbe
from torchmil.evaluation import score_classes, score_terms, summarize
from torchmil.io import read_labels

NAN = float("nan")
LEVELS = np.arange(24) % 3
TRUTHS = {
    "terms": [["tumour"] * min(level, 1) for level in LEVELS],
    "classes": [["benign", "atypical", "malignant"][level] for level in LEVELS],
    "regression": LEVELS + 0.1 * np.arange(24) % 1,
    "ordinal": [f"G{level}" for level in LEVELS],
    "survival": np.stack([700 - 200 * LEVELS - np.arange(24), np.arange(24) % 4 > 0], 1),
}


def bags_at(levels):
    rng = np.random.default_rng(0)
    return [(rng.normal(size=(10, 6)) + level).astype(np.float32) for level in levels]


def fitted(task, device):
    return Annotator(learner=LinearProbe(), task=task, device=device).fit(Bags(bags_at(LEVELS)), TRUTHS[task])


@pytest.mark.parametrize(
    ("task", "nothing"),
    [("terms", [-1]), ("classes", [-1] * 3), ("regression", NAN), ("ordinal", None), ("survival", NAN)],
)
def test_every_task_says_so_in_python(task, nothing, device):
    model = fitted(task, device)
    new = Bags(bags_at([2, 40]))
    with pytest.warns(UserWarning, match="no call for 1 of 2"):
        values = model.predict_values(new)
        answers = model.predict(new)
    assert np.isfinite(values[0]).all() and np.isnan(values[1]).all()
    np.testing.assert_equal(answers.tolist()[1], nothing)
    usual, odd = model.annotate(new)
    assert usual.terms and not usual.unfamiliar
    assert odd.unfamiliar and not odd.terms and np.isnan(odd.region_scores).all()
    assert not any((odd.answer or {}).values())


@pytest.mark.filterwarnings("ignore:no call")
def test_it_has_no_set_interval_or_curve(device):
    new = Bags(bags_at([2, 40]))
    usual, odd = fitted("classes", device).predict_sets(new, 0.8)
    assert usual[0] == "malignant" and odd is None
    assert np.isnan(fitted("regression", device).predict_interval(new, 0.8)).tolist() == [[0, 0], [1, 1]]
    assert np.isnan(fitted("survival", device).predict_survival(new, [400])).tolist() == [[0], [1]]


def test_survival_is_blank_past_the_follow_up(cli, device, tmp_path):
    model = fitted("survival", device)
    (curve,) = model.predict_survival(Bags(bags_at([1])), [400, 700, 701, 3650])
    assert np.isnan(curve).tolist() == [False, False, True, True]
    model.save(tmp_path / "model")
    np.save(tmp_path / "new.npy", bags_at([1])[0])
    result = cli("annotate", tmp_path / "model", tmp_path / "new.npy", "--times", "400,3650")
    (row,) = csv.DictReader(result.out.splitlines())
    assert row["survival:3650"] == "" and float(row["survival:400"]) == pytest.approx(curve[0], abs=1e-4)


def test_the_measures_count_it_as_a_miss():
    truth = [[1], [1], [0], [0]]
    confidence = [[0.9], [NAN], [0.1], [NAN]]
    scores = score_terms(truth, confidence, ["tumour"])
    assert (scores["no_call"], scores["recall"], scores["precision"]) == (2, 0.5, 1)
    assert (scores["hamming_loss"], scores["roc_auc"]) == (0.5, 1)
    tumour = summarize(truth, confidence, ["tumour"])["per_term"]["tumour"]
    assert (tumour["sensitivity"], tumour["specificity"]) == (0.5, 0.5)
    scores = score_classes(["a", "a", "b"], [[0.9, 0.1], [NAN, NAN], [0.2, 0.8]], ["a", "b"])
    assert scores["accuracy"] == pytest.approx(2 / 3) and scores["confusion_matrix"] == [[1, 0], [0, 1]]


def test_a_blank_image_has_no_call_in_any_file_and_comes_first(cli, visit, model, folder, tmp_path):
    Image.new("RGB", (96, 72), "white").save(tmp_path / "z.png")
    inputs = (model, folder / "images/m00.png", tmp_path / "z.png")
    cli("annotate", *inputs, "--out", tmp_path / "out.csv", "--areas")
    _, usual, blank = (tmp_path / "out.csv").read_text().splitlines()
    assert ",," not in usual and blank.rstrip(",").endswith("z.png,[no call]")
    assert np.isnan(read_labels(tmp_path / "out.csv").matrix[1]).all()

    cli("annotate", *inputs, "--out", tmp_path / "out.jsonl")
    record = json.loads((tmp_path / "out.jsonl").read_text().splitlines()[1])
    assert Path(record.pop("image")).name == "z.png" and record.pop("unfamiliar")
    assert set(record.values()) == {None}

    (tmp_path / "truth.csv").write_text("image,terms\nm00.png,\nz.png,cat\n")
    report = tmp_path / "report.html"
    result = cli("evaluate", *inputs, "--labels", tmp_path / "truth.csv", "--report", report)
    assert "No call for 1." in result.out
    page = visit(report)
    card = page.locator(".card").first.inner_text()
    assert "z.png" in card and "no call" in card and "0." not in card
    page.locator(".card a").first.click()
    assert page.locator("#terms").is_hidden()
