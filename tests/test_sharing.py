"""What leaves the hospital holds nothing of a single training input, patient or folder."""

import shutil
import warnings

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import torchmil
from torchmil import Annotator, Bags, CitationKNN, Labels
from torchmil.io import read_bags

WIDTH = 61


def likeness(rows, tensors):
    """For each row, as it is or standardised, its highest correlation with a stored one of its width."""
    width = rows.shape[1]
    stored = [
        tensor.detach().double().movedim(axis, -1).reshape(-1, width).numpy()
        for tensor in tensors
        for axis in np.flatnonzero(np.equal(tensor.shape, width)).tolist()
    ]
    forms = rows, (rows - rows.mean(0)) / (rows.std(0) + 1e-9)
    return np.max([np.abs(unit(form) @ unit(np.concatenate(stored)).T).max(1) for form in forms], 0)


def unit(rows):
    rows = rows - rows.mean(1, keepdims=True)
    return rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 1e-12)


@pytest.fixture(scope="module")
def training():
    """Two files for each of 16 patients."""
    bags = np.random.default_rng(0).normal(size=(32, 5, WIDTH)).astype(np.float32)
    bags[16:, 0, :4] += 3
    names = [f"slide-{i}" for i in range(32)]
    patients = [f"Smith-{i // 2}" for i in range(32)]
    labels = Labels(names, ["tumour"], np.arange(32)[:, None] // 16 * 1.0, columns={"patient": patients})
    return bags, labels


@pytest.fixture(scope="module")
def saved(training, device, tmp_path_factory):
    bags, labels = training
    path = tmp_path_factory.mktemp("shared") / "model.safetensors"
    model = Annotator(device=device).fit(Bags(list(bags), names=labels.images), labels)
    with warnings.catch_warnings(action="error"):
        model.save(path)
    return path


def test_the_default_model_and_its_export_hold_no_row_and_no_mean(training, saved, tmp_path):
    bags, _ = training
    torchmil.export(torchmil.load(saved, "cpu"), tmp_path / "model.pt2")
    exported = torch.export.load(tmp_path / "model.pt2")
    for tensors in (load_file(saved), {**exported.state_dict, **exported.constants}):
        for rows in (bags.reshape(-1, WIDTH), bags.mean(1), bags.reshape(16, -1, WIDTH).mean(1)):
            assert likeness(rows, tensors.values()).max() < 0.85


def test_a_learner_that_is_its_training_data_says_so(training, tmp_path):
    bags, labels = training
    learner = CitationKNN().fit(list(bags), labels.matrix)
    with pytest.warns(UserWarning, match="holds features of single training inputs"):
        learner.save(tmp_path / "knn")
    assert likeness(bags.reshape(-1, WIDTH), load_file(tmp_path / "knn").values()).min() > 0.99


def test_a_model_of_images_holds_no_region(cli, folder, tmp_path):
    cli("extract", folder / "images", "--features", "rgb_histogram+lbp", "--out", tmp_path / "bags")
    cli("fit", tmp_path / "bags", "--labels", folder / "labels.csv", "--out", tmp_path / "model")
    regions = read_bags(tmp_path / "bags")[0].instances
    model = torchmil.load(tmp_path / "model", "cpu")
    scaled = model.known_instances_.scaled(Bags([regions])).instances
    stored = [each for each in load_file(tmp_path / "model").values() if each.shape[-1:] == regions.shape[1:]]
    rows = torch.cat([each.reshape(-1, regions.shape[1]).float() for each in stored])
    assert torch.cdist(torch.cat([regions, scaled]), rows).min() > 0.05
    assert b"m07" not in (tmp_path / "model").read_bytes()


def test_only_the_private_file_knows_the_training_inputs(training, saved, tmp_path):
    bags, _ = training
    shutil.copy(saved, tmp_path / "alone")
    at_home, elsewhere = torchmil.load(saved), torchmil.load(tmp_path / "alone")
    assert at_home.patients_ is not None and elsewhere.patients_ is None
    here, there = (model.annotate(Bags(list(bags))) for model in (at_home, elsewhere))
    assert all(each.seen_in_training for each in here) and not any(each.seen_in_training for each in there)
    assert [each.scores for each in here] == [each.scores for each in there]
    assert b"smith" not in saved.read_bytes().lower() and b"slide-" not in saved.read_bytes()


def test_a_report_names_no_folder(cli, model, folder, tmp_path):
    inputs = (folder / "images/m00.png", folder / "images/m01.png")
    options = ("--labels", folder / "labels.csv", "--skip-missing", "--report", tmp_path / "report.html")
    assert cli("evaluate", model, *inputs, *options).status == 0
    page = (tmp_path / "report.html").read_text()
    assert "labels.csv" in page and "m01.png" in page and folder.name not in page
