import numpy as np
import pytest
import torch
from samples import planted, quick
from sklearn import metrics

from torchmil import Annotation, Annotator, Bags, CitationKNN, Labels, LinearProbe, NCut
from torchmil.core.layouts import RegionMap
from torchmil.evaluation import MaskScorer, compare, score_terms
from torchmil.extraction.features.backbones import Backbone
from torchmil.io import find_images


def test_scores_equal_scikit_learns():
    rng = np.random.default_rng(0)
    confidence, thresholds = rng.random((80, 3)), np.array([0.3, 0.5, 0.6])
    truth, predicted = rng.random((80, 3)) < confidence, confidence >= thresholds
    precision, recall, f1, _ = metrics.precision_recall_fscore_support(truth, predicted, average="macro")
    expected = {
        "map": metrics.average_precision_score(truth, confidence),
        "roc_auc": metrics.roc_auc_score(truth, confidence),
        "precision": precision,
        "recall": recall,
        "f1": f1,
        "hamming_loss": metrics.hamming_loss(truth, predicted),
        "brier": metrics.brier_score_loss(truth.ravel(), confidence.ravel()),
    }
    scores = score_terms(truth, confidence, "abc", thresholds)
    assert {key: scores[key] for key in expected} == pytest.approx(expected)


def test_unknown_labels_count_for_nothing_and_left_out_terms_are_named():
    scores = score_terms(
        [[1, 0], [0, 0], [np.nan, np.nan]], [[0.85, 0.05], [0.85, 0.05], [0.99, 0.99]], ["a", "b"]
    )
    assert (scores["left_out"], scores["map"], scores["hamming_loss"]) == (["b"], 0.5, 0.25)
    assert scores["calibration_error"] == pytest.approx((0.35 + 0.05) / 2)


def test_purity_and_pixel_accuracy_by_hand():
    cut = RegionMap(torch.tensor([[0, 0, 0, 0, 1, 1]]), (1, 6))
    annotation = Annotation("x", ["a", "b"], {"a": 1, "b": 1}, np.array([[0.9, 0.2], [0.1, 0.3]]), None, cut)
    scorer = MaskScorer(["a", "b"], {0: "unlabelled", 1: "a", 2: "B", 3: "other"})
    scorer.add(annotation, np.array([[1, 1, 1, 0, 2, 3]]), np.array([1, 1]))
    assert scorer.result() == {
        "top_region_purity": 0.625,
        "pixel_accuracy": 0.8,
        "per_term": {"a": 0.75, "b": 0.5},
    }


def test_compare_cuts_each_image_once(folder, mosaics, monkeypatch, device):
    cut, forward = [], NCut.forward
    monkeypatch.setattr(
        NCut, "forward", lambda self, images, **maps: cut.append(len(images)) or forward(self, images, **maps)
    )
    features, learners = ["size", "dwt+hsv_histogram"], ["citation-knn", quick("MIBoosting")]
    rows = compare(
        folder / "images", mosaics.terms, features=features, learners=learners, folds=3, device=device
    )
    assert sum(cut) == 30 and [row["features"] for row in rows] == [features[1]] * 3 + ["size"] * 3
    assert [row["features"] for row in rows if row["learner"] == "linear-probe"] == features[::-1]


def test_groups_stop_a_patient_from_sitting_on_both_sides(device):
    bags = Bags([bag for bag in planted(20)[0] for _ in range(5)])
    groups = np.repeat(np.arange(20), 5)
    terms = [["a"] * (group % 2) for group in groups]
    leaky, honest = (
        row
        for g in (None, groups)
        for row in compare(bags, terms, learners=[CitationKNN(1, 1)], groups=g, device=device)
        if row["learner"] != "linear-probe"
    )
    assert leaky["roc_auc"] > 0.99 and honest["roc_auc"] < 0.8


def test_each_row_is_what_fit_and_predict_give(folder, mosaics, monkeypatch, device):
    """A network changes the cut, an unfamiliar image gets no call, and groups steer the inner folds."""
    network = Backbone(torch.nn.AvgPool2d(8), {"name": "timm:pool"})
    monkeypatch.setattr(Backbone, "fetch", lambda spec: network)
    monkeypatch.setattr(Backbone, "forward", lambda self, images: self.network(images))
    images = [*find_images(folder / "images")[:23], np.full((72, 96, 3), (0, 255, 0), np.uint8)]
    terms, groups = mosaics.terms[:24], np.array([f"p{i // 2}" for i in range(24)])
    specs = ["dwt", "timm:pool", "size+timm:pool"]
    rows = compare(images, terms, features=specs, learners=["linear-probe"], folds=2, groups=groups, size=48)
    held = rows.folds == rows.folds[-1]
    train, test = ([images[i] for i in np.flatnonzero(side)] for side in (~held, held))
    labels = Labels.from_terms(terms).select(np.flatnonzero(~held))
    for row, confidences, predicted in zip(rows, rows.confidences, rows.predicted):
        model = Annotator(features=row["features"], learner=LinearProbe(), size=48, device=device)
        model.fit(
            train,
            Labels([str(i) for i in range(len(train))], labels.terms, labels.matrix),
            groups=groups[~held],
        )
        expected = model.predict_proba(test)
        np.testing.assert_allclose(confidences[held], expected, atol=1e-3)
        assert (predicted[held] == model.decide(expected)).all()
    assert any(np.isnan(confidences[-1]).all() for confidences in rows.confidences), (
        "no row met an unfamiliar image"
    )
