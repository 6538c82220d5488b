"""Classes, intervals, sets and folds, from the command line."""

import csv
import json

import numpy as np
import pytest
from samples import planted
from sklearn import metrics

import torchmil
from torchmil.cli import main

CLASSES = ["benign", "in;situ", "malignant"]


def rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Feature files of three classes, two to a patient, with train.csv, test.csv and a fitted model."""
    root, rng = tmp_path_factory.mktemp("study"), np.random.default_rng(0)
    (root / "slides").mkdir()
    table = [(f"s{i:02}", f"p{i // 2}", CLASSES[i // 2 % 3]) for i in range(96)]
    for name, _, kind in table:
        bag = rng.normal(size=(4, 3)) + np.eye(3)[CLASSES.index(kind)]
        np.save(root / "slides" / f"{name}.npy", bag.astype(np.float32))
    for name, part in (("train", table[:60]), ("test", table[60:])):
        with (root / f"{name}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("slide", "patient", "label"), *((*r[:2], [r[2]]) for r in part)])
    options = ["--labels", root / "train.csv", "--out", root / "model", "--groups", "patient"]
    main(list(map(str, ["fit", root / "slides", *options, "--learner", "linear-probe", "--device", "cpu"])))
    return root


def test_evaluate_agrees_with_what_annotate_wrote(cli, study, tmp_path):
    common = (study / "model", study / "slides", "--coverage", 0.9)
    for name in ("p.csv", "p.jsonl"):
        assert cli("annotate", *common, "--out", tmp_path / name).status == 0
    records = [json.loads(line) for line in (tmp_path / "p.jsonl").read_text().splitlines()]
    sets = torchmil.load(study / "model").predict_sets(study / "slides", 0.9)
    assert [record["set"] for record in records] == sets
    cells = [row["set"] for row in rows(tmp_path / "p.csv")]
    assert [json.loads(cell) if "[" in cell else cell.split(";") for cell in cells] == sets

    true, given = [CLASSES[i // 2 % 3] for i in range(60, 96)], [r["terms"][0] for r in records[60:]]
    written = torchmil.io.read_labels(tmp_path / "p.csv").matrix_for(CLASSES)[60:]
    assert written.tolist() == [[name == term for name in CLASSES] for term in given]
    arguments = ("evaluate", *common, "--labels", study / "test.csv", "--groups", "patient")
    result = cli(*arguments, "--json")
    scores = json.loads(result.out)
    assert "warning" not in result.err and scores["bootstrap"]["units"] == 18
    assert scores["confusion_matrix"] == metrics.confusion_matrix(true, given, labels=CLASSES).tolist()
    assert scores["coverage"] == pytest.approx(np.mean([t in s for t, s in zip(true, sets[60:])]))
    assert scores["mean_set_size"] == pytest.approx(np.mean(list(map(len, sets[60:]))))
    lines = [" ".join(line.split()) for line in cli(*arguments).out.splitlines()]
    low, high = scores["intervals"]["accuracy"]
    assert f"accuracy {metrics.accuracy_score(true, given):.3f} [{low:.3f}, {high:.3f}]" in lines
    assert "malignant {} {} {}".format(*scores["confusion_matrix"][2]) in lines


def test_evaluate_warns_of_training_images(cli, study):
    result = cli("evaluate", study / "model", study / "slides", "--labels", study / "train.csv", "--json")
    assert "warning: the model was trained on 60 of these 60" in result.err
    assert (result.status, json.loads(result.out)["seen_in_training"]) == (0, 60)


def test_top_k(cli, folder, model, tmp_path):
    assert cli("annotate", model, folder / "images", "--top-k", 4, "--out", tmp_path / "p.csv").status == 0
    labels = torchmil.io.read_labels(folder / "labels.csv")
    predicted = torchmil.io.read_labels(tmp_path / "p.csv").matrix_for(labels.terms)
    result = cli(
        "evaluate", model, folder / "images", "--labels", folder / "labels.csv", "--top-k", 4, "--json"
    )
    precision, recall, *_ = metrics.precision_recall_fscore_support(labels.matrix, predicted, average="macro")
    assert (predicted.sum(1) == 4).all()
    assert json.loads(result.out)["top_k_f1"] == pytest.approx(2 * precision * recall / (precision + recall))


def test_compare_writes_the_predictions_that_it_scored(cli, study, tmp_path):
    options = ("--labels", study / "train.csv", "--learner", "citation-knn", "--folds", 3, "--json")
    result = cli("compare", study / "slides", *options, "--groups", "patient", "--out", tmp_path / "f.csv")
    found = json.loads(result.out)
    assert sorted(row["learner"] for row in found) == ["citation-knn", "linear-probe"]
    assert "--groups" not in result.err
    for row in found:
        part = [line for line in rows(tmp_path / "f.csv") if line["learner"] == row["learner"]]
        assert [line["group"] for line in part] == [f"p{i // 2}" for i in range(60)]
        assert len({(line["group"], line["fold"]) for line in part}) == 30
        assert row["accuracy"] == pytest.approx(
            np.mean([line["terms"] == line["true_terms"] for line in part])
        )
        fold, truth = np.array([int(line["fold"]) for line in part]), np.eye(3)[np.arange(60) // 2 % 3]
        confidence = np.array([[float(line[name]) for name in CLASSES] for line in part])
        areas = [metrics.roc_auc_score(truth[fold == f], confidence[fold == f]) for f in range(3)]
        low, high = row["intervals"]["roc_auc"]
        assert row["roc_auc"] == pytest.approx(np.mean(areas)) and low < row["roc_auc"] < high

    result = cli(
        "compare", study / "slides", *options[:2], "--learner", "linear-probe", "--task", "terms", "--json"
    )
    (row,) = json.loads(result.out)
    assert "accuracy" not in row and row["bootstrap"]["units"] == 30


def test_one_bag_per_patient(cli, study, tmp_path):
    table, bags = study / "test.csv", ("--bag-by", "patient")
    (tmp_path / "l.csv").write_text(table.read_text() + "gone,p99,benign\n")
    labels = ("--labels", tmp_path / "l.csv", "--label-column", "label", "--skip-missing", *bags, "--json")
    assert json.loads(cli("evaluate", study / "model", study / "slides", *labels).out)["images"] == 18
    cli("annotate", study / "model", study / "slides", "--slides", table, *bags, "--out", tmp_path / "p.csv")
    cli("compare", study / "slides", *labels, "--learner", "linear-probe", "--out", tmp_path / "f.csv")
    for name in ("p.csv", "f.csv"):
        assert sorted(row["image"] for row in rows(tmp_path / name)) == [f"p{i}" for i in range(30, 48)]


def test_an_overlay_that_cannot_be_written_costs_nothing_else(cli, folder, model, tmp_path):
    (tmp_path / "o" / "m01.png").mkdir(parents=True)
    images = [folder / "images" / f"m0{i}.png" for i in range(3)]
    result = cli("annotate", model, *images, "--overlays", tmp_path / "o", "--out", tmp_path / "p.csv")
    assert result.status == 2 and "1 of the files for 3 images are missing" in result.err
    assert len(rows(tmp_path / "p.csv")) == 3 and (tmp_path / "o" / "m02.png").is_file()


def test_the_baseline_does_not_hide_that_every_learner_asked_for_failed():
    bags, y = planted(12)
    terms = [[name for name, mark in zip("ab", row) if mark] for row in y]
    with pytest.raises(torchmil.InputError, match="rounds"):
        torchmil.evaluation.compare(torchmil.Bags(bags), terms, learners=[torchmil.EBMIL(rounds=0)], folds=2)
