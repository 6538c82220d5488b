"""Classes, top-k, sets, and what is learned about sources and areas."""

import numpy as np
import pytest
import torch
from samples import LEARNER_NAMES, numpy, planted, quick
from sklearn import config_context
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GroupKFold, cross_val_score

import torchmil
from torchmil import Annotator, Bags, InputError, Labels, LinearProbe, SetKernelGP
from torchmil.tasks.conformal import conformal_cut, conformal_record
from torchmil.tasks.terms import top_terms


def clouds(count, seed, classes=3):
    """Overlapping classes, so that any model is often unsure."""
    rng = np.random.default_rng(seed)
    y = rng.integers(classes, size=count)
    return Bags(
        rng.normal(size=(count, 2, 4)).astype(np.float32) + np.eye(4, dtype=np.float32)[y][:, None]
    ), y


def named(y):
    return ["abc"[label] for label in y]


@pytest.mark.parametrize("name", LEARNER_NAMES)
def test_classes_sum_to_one_and_each_bag_gets_one(name, tmp_path, device):
    bags, y = clouds(24, 0, classes=2)
    Annotator(learner=quick(name), device=device).fit(bags, named(y)).save(tmp_path / "model")
    annotator = torchmil.load(tmp_path / "model", device)
    assert annotator.task_ == "classes" and (annotator.predict(bags).sum(1) == 1).all()
    np.testing.assert_allclose(annotator.predict_proba(bags).sum(1), 1, atol=1e-5)
    assert annotator.score(bags, named(y)) == (annotator.predict(bags).argmax(1) == y).mean() > 0.6


def test_the_task_can_be_set_and_thresholds_still_work():
    bags, y = clouds(24, 0)
    assert Annotator(learner=LinearProbe(), task="terms").fit(bags, named(y)).task_ == "terms"
    with pytest.raises(InputError, match=r"exactly one term, but '0' has 2.*terms"):
        Annotator(task="classes").fit(bags, ["a;b", *named(y[1:])])
    annotator = Annotator(learner=LinearProbe()).fit(bags, named(y))
    annotator.thresholds_ = 0
    assert annotator.predict(bags).all()


def test_top_k_favours_the_rarer_of_two_close_terms():
    probabilities = torch.tensor([[0.9, 0.3, 0.2, 0.0]])
    assert top_terms(probabilities, None, 2).tolist() == [[True, True, False, False]]
    assert top_terms(probabilities, torch.tensor([0.5, 0.5, 0.01, 0.01]), 2).tolist() == [
        [True, False, True, False]
    ]


@pytest.mark.parametrize("task", ["classes", "terms"])
def test_sets_hold_the_truth_as_often_as_asked(task):
    (train, y), (test, truth) = clouds(500, 0), clouds(2000, 1)
    annotator = Annotator(learner=LinearProbe(), task=task).fit(train, named(y))
    for coverage in (0.8, 0.95):
        held = np.mean(
            [term in each for term, each in zip(named(truth), annotator.predict_sets(test, coverage))]
        )
        assert held == pytest.approx(coverage, abs=0.04)
    with pytest.raises(InputError, match="between 0 and 1"):
        annotator.predict_sets(test, 90)


@pytest.mark.parametrize("classes", [2, 3])
def test_the_probe_equals_scikit_learns(classes, device):
    bags, y = clouds(80, 0, classes)
    means = numpy(bags.padded()[0].mean(1))
    x = (means - means.mean(0)) / means.std(0)
    expected = LogisticRegression(C=0.5, tol=1e-8).fit(x, y).predict_proba(x)
    np.testing.assert_allclose(
        numpy(LinearProbe(0.5, device=device).fit(bags, y).predict_proba(bags)), expected, atol=2e-3
    )


def stained(patients, seed):
    """One source follows each patient's stain, and a fainter one the disease."""
    rng, groups = np.random.default_rng(seed), np.repeat(np.arange(patients), 8)
    x = rng.normal(size=(len(groups), 4, 24)).astype(np.float32)
    x[..., :16] += (
        3 * (rng.normal(size=(patients, 3)) @ np.random.default_rng(0).normal(size=(3, 16)))[groups, None]
    )
    x[..., 16:20] += 0.8 * (groups % 2)[:, None, None]
    return Bags(x, sources={"colour": range(16), "texture": range(16, 24)}), groups % 2, groups


def test_a_source_that_follows_the_patient_counts_for_little(device):
    """With under a fifth of the weight, the stain may do at most a fifth of the harm that it does unweighed.

    Among 12 patients, the stain can follow the disease by chance, so three cohorts are averaged.
    """
    test, truth, _ = stained(30, 0)
    areas = []
    for seed in (1, 2, 3):
        train, y, groups = stained(12, seed)
        weighed = SetKernelGP(weigh_sources=True, device=device).fit(train, y, groups=groups)
        equal = SetKernelGP(weigh_sources=False, device=device).fit(train, y, groups=groups)
        unstained = SetKernelGP(device=device).fit(train.select(["texture"]), y, groups=groups)
        assert weighed.source_weights_["colour"] < 0.2 * weighed.source_weights_["texture"]
        pairs = (weighed, test), (equal, test), (unstained, test.select(["texture"]))
        areas.append([roc_auc_score(truth, numpy(model.predict_proba(bags))[:, 1]) for model, bags in pairs])
    better, worse, best = np.mean(areas, 0)
    assert best - better < 0.2 * (best - worse)
    assert better > 0.93 and better > worse + 0.05


def test_groups_reach_the_inner_folds_of_cross_val_score(monkeypatch):
    bags, y, groups = stained(6, 0)
    seen, fit = [], LinearProbe._fit
    monkeypatch.setattr(
        LinearProbe,
        "_fit",
        lambda self, data, y, groups: seen.append(groups.max() + 1) or fit(self, data, y, groups),
    )
    with config_context(enable_metadata_routing=True):
        cross_val_score(
            LinearProbe().set_fit_request(groups=True), bags, y, cv=GroupKFold(3), params={"groups": groups}
        )
    assert seen == [4, 4, 4]


def test_areas_tell_apart_bags_of_the_same_instances(device):
    y = np.arange(30) % 2
    x = np.eye(2, dtype=np.float32) + 0.1 * np.random.default_rng(0).normal(size=(30, 2, 2)).astype(
        np.float32
    )
    bags = Bags(x, areas=[[0.9, 0.1] if label else [0.1, 0.9] for label in y])
    assert SetKernelGP(device=device).fit(bags[:20], y[:20]).score(bags[20:], y[20:]) == 1


def test_identical_bags_get_an_even_chance():
    same = [torch.ones(3, 2).cumsum(0)] * 20
    members = [quick("SetKernelGP"), quick("CitationKNN"), quick("GPMIL")]
    assert quick("Ensemble", members=members).fit(same, [0, 1] * 10).predict_proba(same[:1])[
        0, 1
    ] == pytest.approx(0.5, abs=0.03)


def test_diverse_density_finds_a_far_loose_cluster():
    x, y = np.random.default_rng(0).normal(size=(64, 8, 8)).astype(np.float32), np.arange(64) % 2
    x[1::2, 0, :2] += 10
    assert torchmil.DiverseDensity().fit(list(x[:32]), y[:32]).score(list(x[32:]), y[32:]) > 0.9


def test_learners_match_labels_to_bags_by_name():
    bags, y = planted(20)
    names = [f"{i}.png" for i in range(20)]
    labels, packed = Labels(names[::-1], ["a", "b"], y[::-1].copy()), Bags(bags, names=names)
    learner = SetKernelGP().fit(packed, labels)
    assert learner.terms_ == ["a", "b"] and learner.score(packed, labels) == learner.score(packed, y) == 1


def test_sets_count_patients_and_not_their_images():
    """Nine patients, the least confident of whom has a single image. At 90%, none of them may be missed."""
    groups = np.repeat(np.arange(9), [1] + [50] * 8)
    confidences = torch.from_numpy(0.1 + groups[:, None] / 10)
    record = conformal_record(confidences, torch.ones_like(confidences), groups).numpy()[:, :2]
    assert conformal_cut(record, 0.9) == pytest.approx(0.1)
    with pytest.warns(UserWarning, match="fitted on 9 images or patients, and `coverage=0.95` needs 19"):
        assert conformal_cut(record, 0.95) == 0


def test_a_misspelt_task_is_refused():
    with pytest.raises(InputError, match="regression"):
        torchmil.LinearProbe().fit([np.ones((1, 2))] * 4, [0, 1, 0, 1], task="regresion")


def test_refused_thresholds_change_nothing():
    bags, y = planted(40)
    model = Annotator(learner=torchmil.LinearProbe(), sensitivity=0.8)
    before = model.fit(Bags(bags), [["a"] * row[0] for row in y]).thresholds_
    with pytest.raises(InputError, match="thresholds"):
        model.thresholds_ = 2
    assert model.sensitivity == 0.8 and model.thresholds_ == before


def test_a_learner_that_was_saved_alone_keeps_its_task(cli, tmp_path):
    bags = [np.full((2, 1), value, np.float32) for value in range(12)]
    torchmil.LinearProbe().fit(bags, 10 * np.arange(12.0), task="regression").save(tmp_path / "learner")
    np.save(tmp_path / "new.npy", bags[4])
    row = cli("annotate", tmp_path / "learner", tmp_path / "new.npy").out.splitlines()[1]
    assert float(row.split(",")[1]) == pytest.approx(40, abs=2)
