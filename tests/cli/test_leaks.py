"""Patients on both sides of a split, and ids that are missing or written in several ways."""

import json
from pathlib import Path

import numpy as np
import pytest
from samples import planted

import torchmil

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
def test_validation_on_training_patients_gets_a_warning(cli, header):
    split(header)
    result = cli(*FIT, "--learner", "mi-boosting", "--groups", header, "--validation", "other.csv")
    assert "3 of the 8 validation bags come from 2 of the training patients" in result.err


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
