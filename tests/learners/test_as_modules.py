"""Learners inside other PyTorch code: as plain modules, as exported files, and around a user's network."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from samples import LEARNER_NAMES, planted, quick, ragged, section
from sklearn.linear_model import LogisticRegression
from torch import nn

import torchmil
from torchmil import Annotator, Bags, InputError, LinearProbe, NetworkLearner
from torchmil import nn as layers

TRAIN, Y = planted(40)
NEW = ragged([1, 2, 150], 4, seed=3)
FREE = {0: torch.export.Dim.DYNAMIC}


def assert_answers(function, learner, bags=NEW):
    for bag, confidences, scores in zip(bags, learner.predict_proba(bags), learner.instance_scores(bags)):
        found = function(torch.from_numpy(bag))
        np.testing.assert_allclose(found[0], confidences, atol=1e-4)
        np.testing.assert_allclose(found[1], scores, atol=1e-4)


@pytest.mark.parametrize(
    "name", sorted(set(LEARNER_NAMES) - {"GPMIL", "SetKernelGP"})
)  # the ensemble's members
def test_a_learner_is_a_plain_module_for_any_size_of_bag(name):
    learner = quick(name).fit(TRAIN, Y)
    module = learner.to_module()
    assert_answers(module, learner)
    assert module.to("meta")(torch.zeros(3, 4, device="meta"))[1].shape == (3, 2)


def test_the_module_has_the_outcome_the_covariates_and_the_areas():
    rng = np.random.default_rng(0)
    bags = Bags(TRAIN, areas=[rng.uniform(size=(len(bag), 3)) for bag in TRAIN])
    ages = np.where(rng.uniform(size=(40, 1)) < 0.2, np.nan, rng.normal(size=(40, 1)))
    learner = LinearProbe().fit(bags, Y.sum(1), task="ordinal", covariates=ages)
    module = torch.compile(learner.to_module(areas=True), fullgraph=True, backend="aot_eager", dynamic=True)
    found = [module(*each)[0] for each in zip(bags, bags.split(bags.areas), torch.tensor(ages).float())]
    torch.testing.assert_close(torch.stack(found), learner.predict_proba(bags, covariates=ages))


ELSEWHERE = """
import json, sys
sys.modules["torchmil"] = None
import numpy as np, onnxruntime, torch
extra = {"torchmil.json": ""}
module = torch.export.load("m.pt2", extra_files=extra).module()
session = onnxruntime.InferenceSession("m.onnx")
bags = np.load("bags.npz").values()
ways = lambda x: module(torch.from_numpy(x)), lambda x: session.run(None, {"features": x})
answers = [[way(x)[0].tolist() for way in ways] for x in bags]
print(json.dumps([answers, extra["torchmil.json"], session.get_modelmeta().custom_metadata_map["torchmil"]]))
"""


def test_exported_files_run_without_torchmil(cli, tmp_path):
    learner = quick("Ensemble").fit(TRAIN, Y, terms=["a", "b"])
    learner.save(tmp_path / "m")
    for name in ("m.pt2", "m.onnx"):
        assert "is made of its training" in cli("export", tmp_path / "m", "--out", tmp_path / name).err
    np.savez(tmp_path / "bags.npz", *NEW)
    printed = subprocess.check_output([sys.executable, "-c", ELSEWHERE], cwd=tmp_path)
    answers, first, second = json.loads(printed)
    np.testing.assert_allclose(answers, learner.predict_proba(NEW)[:, None].repeat(2, 1), atol=1e-4)
    record = json.loads(first)
    assert first == second and (record["terms"], record["thresholds"]) == (
        ["a", "b"],
        learner.thresholds_.tolist(),
    )
    assert "--tiles needs" in cli("export", tmp_path / "m", "--out", tmp_path / "t.pt2", "--tiles").err


@pytest.mark.parametrize(
    "layer",
    [
        layers.BagPool("max"),
        layers.PrototypeMap(torch.eye(4)),
        layers.CLAMNetwork(4, 2, 8),
        layers.TransMILNetwork(4, 2, 8, heads=2),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_layers_export_and_compile_with_bags(layer):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        for parameter in layer.eval().parameters():
            parameter.data.normal_(0, 0.3)
    seen, unseen = (Bags(bags, coords=[bag[:, :2] for bag in bags]) for bags in (TRAIN[:4], NEW))
    exported = torch.export.export(layer, (seen,), dynamic_shapes=([FREE] * 3,)).module()
    for function in (exported, torch.compile(layer, fullgraph=True, backend="eager")):
        torch.testing.assert_close(function(unseen), layer(unseen))


class GaussianProcessHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.gp = layers.InstanceGP(torch.eye(4), 2)
        self.likelihood = layers.SoftmaxBagLikelihood()

    def forward(self, bags):
        mean, variance = self.gp.moments(self.gp.project(bags.instances, self.gp.whitening()))
        return self.likelihood.logits((mean + variance).T, bags.sizes)


def test_the_gaussian_process_exports_through_its_moments():
    head, seen, unseen = GaussianProcessHead().eval(), Bags(TRAIN[:4]), Bags(NEW)
    head.gp.variational_strategy._variational_distribution.variational_mean.data.normal_()
    exported = torch.export.export(head, (seen,), dynamic_shapes=([FREE] * 2,)).module()
    for function in (exported, torch.compile(head, fullgraph=True, backend="eager")):
        torch.testing.assert_close(function(unseen), head(unseen))


class MaxNetwork(nn.Module):
    """As people write them: one bag with a batch axis, and a tuple."""

    def __init__(self, width, outputs):
        super().__init__()
        self.linear = nn.Linear(width, outputs)

    def forward(self, x):
        assert x.ndim == 3
        return self.linear(x).amax(1), None


def test_a_trained_network_keeps_its_answers():
    network = MaxNetwork(4, 2)
    learner = NetworkLearner(network, trained=True).fit(TRAIN, Y[:, 0])
    expected = torch.cat([network(torch.from_numpy(bag)[None])[0] for bag in NEW]).softmax(1).detach()
    np.testing.assert_allclose(learner.predict_proba(NEW), expected, atol=1e-6)
    assert_answers(learner.to_module(), learner)
    with pytest.raises(InputError, match="not 2 logits for each bag"):
        NetworkLearner(nn.Linear(4, 2)).fit(TRAIN, Y)


def test_an_own_network_is_trained_and_gets_masks_and_a_file(tmp_path, device):
    images = [section(seed, 0.25 * (seed % 2))[0] for seed in range(12)]
    learner = NetworkLearner(MaxNetwork(9, 1), learning_rate=0.02)
    before = learner.network.linear.weight.clone()
    annotator = Annotator(torchmil.NCut(3), "color_moments", learner, mask_steps=0, device=device)
    annotator.fit(images, [["disc"] * (seed % 2) for seed in range(12)]).save(tmp_path / "m")
    image, disc = section(99, 0.25)
    (result,) = torchmil.load(tmp_path / "m", device, learner=NetworkLearner(MaxNetwork(9, 1))).annotate(
        [image]
    )
    assert result.terms == ["disc"] and ((result.mask == 0) == disc).mean() > 0.9
    assert torch.equal(learner.network.linear.weight, before)


@pytest.mark.parametrize("class_weight", ["balanced", {2: 5.0}])
@pytest.mark.parametrize("classes", [2, 3])
def test_the_probes_weights_are_scikit_learns(class_weight, classes):
    y = Y.sum(1).clip(3 - classes, 2)
    counts = np.random.default_rng(0).integers(0, 4, 40)
    means = np.stack([bag.mean(0) for bag in TRAIN])
    x = (means - means.mean(0)) / means.std(0)
    counts = None if class_weight == "balanced" else counts
    theirs = LogisticRegression(C=0.1, class_weight=class_weight).fit(x, y, sample_weight=counts)
    ours = LinearProbe(0.1, class_weight=class_weight).fit(TRAIN, y, sample_weight=counts)
    np.testing.assert_allclose(ours.predict_proba(TRAIN), theirs.predict_proba(x), atol=0.01)


@pytest.mark.parametrize("name", ["GPMIL", "CLAM", "DiverseDensity", "Ensemble"])
def test_a_heavier_class_gets_higher_confidences(name):
    noise, y = ragged([3] * 40, 4), Y[:, 0]
    light, heavy = (quick(name, class_weight={1: weight}).fit(noise, y) for weight in (0.1, 10))
    assert light.predict_proba(noise)[:, 1].mean() + 0.1 < heavy.predict_proba(noise)[:, 1].mean()
    with pytest.raises(InputError, match="sample_weight does not apply to EBMIL"):
        quick("EBMIL").fit(noise, y, sample_weight=y + 1)
