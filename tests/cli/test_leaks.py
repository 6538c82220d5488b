"""Patients on both sides of a split, and ids that are missing or written in several ways."""

import json
from pathlib import Path

import numpy as np
import pytest
from samples import planted

import torchmil
from torchmil.core.folds import held_out_share

FIT = ("fit", "bags", "--labels", "train.csv", "--learner", "linear-probe")


@pytest.fixture(autouse=True)
def bags(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("bags").mkdir()
    for i, bag in enumerate(planted(24, terms=1)[0]):
        np.save(f"bags/s{i}.npy", bag + 5 * (i % 2))


def write(name, rows, ids, header="patient"):
    lines = [f"s{i},{'tumour' * (i % 2)},{who}\n" for i, who in zip(rows, ids, strict=True)]
    Path(name).write_text(f"image,terms,{header}\n" + "".join(lines))


def split(header="patient"):
    """Of eight other images, three come from two of the training patients."""
    write("train.csv", range(16), [f"Smith-{i % 8}" for i in range(16)], header)
    write("other.csv", range(16, 24), ["SMITH-0", "Smith-1", "Smith-0", *"abcde"], header)


@pytest.mark.parametrize(
    ("header", "options"),
    [("patient", ()), ("patient", ("--groups", "patient")), ("ward", ("--groups", "ward"))],
)
def test_evaluate_counts_the_other_images_of_training_patients(cli, header, options):
    split(header)
    cli(*FIT, *options)
    result = cli("evaluate", "model.safetensors", "bags", "--labels", "other.csv", "--json")
    assert "3 of these 8 images come from 2 of the training patients" in result.err
    assert json.loads(result.out)["of_training_patients"] == 3
    write("new.csv", range(16, 24), "abcdefgh", header)
    assert "warning" not in cli("evaluate", "model.safetensors", "bags", "--labels", "new.csv").err


@pytest.mark.parametrize("header", ["patient", "ward"])
def test_validation_on_training_patients_is_refused(cli, header):
    split(header)
    result = cli(*FIT, "--learner", "mi-boosting", "--groups", header, "--validation", "other.csv")
    assert "3 of the 8 validation bags come from 2 of the training patients" in result.err
    assert result.status == 2 and not Path("model.safetensors").exists()


@pytest.mark.parametrize("option", ["--groups", "--bag-by"])
def test_no_id_can_be_read_in_the_model_file(cli, option):
    split("who")
    assert cli(*FIT, "--learner", "ebmil", option, "who").status == 0
    assert b"smith" not in Path("model.safetensors").read_bytes().lower()
    assert torchmil.load("model.safetensors").exemplars_
    assert "3 of these 8" in cli("evaluate", "model.safetensors", "bags", "--labels", "other.csv").err


@pytest.mark.parametrize("missing", ["NA", "[Not Available]", "n/a", "unknown"])
def test_a_missing_id_is_not_one_patient(cli, missing):
    write("train.csv", range(16), [f"p{i}" for i in range(8)] + [missing] * 8)
    result = cli(*FIT, "--bag-by", "patient")
    assert result.status == 2 and f"8 files have no id but '{missing}'" in result.err
    assert f"8 rows have no id but '{missing}'" in cli(*FIT, "--groups", "patient").err


@pytest.mark.parametrize("spellings", [("p3", "P3"), ("007", "7"), ("3", "3.0")])
def test_two_spellings_of_an_id_never_sit_on_both_sides(cli, spellings):
    write("train.csv", range(16), [*spellings, *(f"q{i}" for i in range(14))])
    result = cli("compare", *FIT[1:], "--groups", "patient", "--json")
    assert json.loads(result.out)[0]["bootstrap"]["units"] == 15
    merged = cli(*FIT, "--bag-by", "patient")
    assert merged.status == 2 and all(repr(spelling) in merged.err for spelling in spellings)


def test_a_patient_with_a_training_file_counts_as_seen(cli):
    Path("train.csv").write_text("image,terms\n" + "".join(f"s{i},{'tumour' * (i % 2)}\n" for i in range(16)))
    cli(*FIT)
    write("other.csv", [15, 17, 16, 18, 19, 21], "aabbcc")
    options = "model.safetensors", "bags", "--bag-by", "patient"
    assert "trained on 1 of these 3 images ('a')" in cli("evaluate", *options, "--labels", "other.csv").err
    suggested = cli("suggest", *options, "--slides", "other.csv").out.splitlines()[1:]
    assert sorted(line[0] for line in suggested) == ["b", "c"]


def test_a_patient_column_keeps_noise_from_scoring(cli):
    """Each patient's files are near copies, and the labels mean nothing."""
    rng = np.random.default_rng(0)
    for patient in range(40):
        own = rng.normal(size=16)
        for file in range(4):
            np.save(f"bags/s{4 * patient + file}.npy", own + 0.05 * rng.normal(size=(3, 16)))
    scores = {}
    for header in ("Patient ID", "note"):
        rows = [f"s{i},{'tumour' * (i // 4 % 2)},p{i // 4}\n" for i in range(160)]
        Path("train.csv").write_text(f"image,terms,{header}\n" + "".join(rows))
        result = cli("compare", *FIT[1:4], "--learner", "set-kernel-gp", "--folds", 3, "--json")
        scores[header] = max(row["roc_auc"] for row in json.loads(result.out))
    assert scores["note"] > 0.95 and scores["Patient ID"] < 0.7


def test_a_patient_of_many_files_counts_once_for_a_sensitivity():
    write("train.csv", range(24), [f"p{i // 4}" for i in range(24)])
    model = torchmil.Annotator(learner=torchmil.LinearProbe()).fit("bags", "train.csv")
    with pytest.warns(UserWarning, match="needs 9 positive images or patients"):
        assert model.set_params(sensitivity=0.9).thresholds_.shape == (1,)


@pytest.mark.parametrize("share", [0.1, 0.3, 0.4])
def test_validation_holds_out_the_share_that_was_asked_for_by_the_seed(share):
    y = np.arange(200)[:, None] % 2.0
    groups = np.arange(200) // 2
    first, second = (held_out_share(y, groups, share, seed) for seed in (0, 1))
    assert first.mean() == pytest.approx(share, abs=0.011) and (first != second).any()
    assert not set(groups[first]) & set(groups[~first])


def test_evaluate_scores_the_column_that_was_learned(cli):
    rows = [f"s{i},{'ab'[i // 12]},{('MSS', 'MSI')[i % 2]}\n" for i in range(24)]
    Path("train.csv").write_text("image,label,status\n" + "".join(rows))
    cli(*FIT, "--label-column", "status")
    result = cli("evaluate", "model.safetensors", *FIT[1:4], "--json")
    assert json.loads(result.out)["accuracy"] == 1
