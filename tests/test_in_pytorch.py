"""A whole Annotator as a module, as an exported file, in fine-tuning, and in scikit-learn's tools."""

import copy

import numpy as np
import pytest
import torch
from samples import quick, section
from sklearn.metrics import f1_score, get_scorer, roc_auc_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import FunctionTransformer, MultiLabelBinarizer

import torchmil
from torchmil import Annotator, FineTuning, InputError, Labels, LinearProbe, NCut, Tiling
from torchmil.nn import PlainSequential

SECTIONS = [section(i, 0.25 * (i % 2))[0] for i in range(12)]
TERMS = [[], ["tumour"]] * 6


def batch(images, device="cpu"):
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2).to(device) / 255


def assert_answers(function, model, images):
    confidences, maps = function(images)
    expected = model.predict_values(images)
    np.testing.assert_allclose(confidences.detach().cpu(), expected, atol=2e-3)
    torch.testing.assert_close(maps.detach(), model.predict_maps(images), atol=2e-3, rtol=0, equal_nan=True)


@pytest.fixture(scope="module")
def lesions(device):
    encoder = PlainSequential(torch.nn.Conv2d(3, 6, 4, 4), torch.nn.GELU())
    model = Annotator(
        features=["color_moments", encoder], learner=quick("LinearProbe"), size=48, device=device
    )
    return model.fit(SECTIONS, TERMS)


@pytest.mark.filterwarnings("ignore:no call")
def test_the_module_gives_the_annotators_answers_in_every_form(lesions, device, cli, tmp_path):
    images = torch.cat([batch(SECTIONS[:3]), torch.zeros(1, 3, 64, 64)]).to(device)
    assert np.isnan(lesions.predict_proba(images)[:, 0]).tolist() == [False, False, False, True]
    module = lesions.to_module()
    assert_answers(module, lesions, images)
    assert_answers(copy.deepcopy(module), lesions, images[1:2, :, :50])
    assert_answers(torch.compile(module, fullgraph=True, backend="eager"), lesions, images)
    lesions.save(tmp_path / "model")
    images = images[..., :44]  # which need padding
    done = cli("export", tmp_path / "model", "--images", 64, 44, "--out", tmp_path / "m.pt2")
    assert "images (N, 3, 64, 44)" in done.out
    loaded = torch.export.load(tmp_path / "m.pt2").module().to(device)
    for some in (images, images[1:2], (255 * images).round().byte()):
        assert_answers(loaded, lesions, some)
    with pytest.raises(InputError, match=r"0\.\.1"):
        loaded(255 * images)
    assert loaded.to("meta")(images.to("meta"))[1].device.type == "meta"
    with pytest.raises(InputError, match="needs the cut"):
        torchmil.export(lesions, tmp_path / "m.onnx", images=(64, 64))


def test_the_module_of_an_outcome_and_of_an_own_segmenter(device):
    def halves(images):
        return (torch.arange(64, device=images.device) // 32).expand(len(images), 64, 64)

    model = Annotator(halves, "dwt", LinearProbe(), task="regression", stain=True, device=device)
    model.fit(SECTIONS, np.arange(12) % 2 + np.arange(12) / 100)
    assert_answers(model.to_module(), model, batch(SECTIONS[:3], device))


def test_gradients_reach_the_network_and_the_pixels_from_both_outputs(lesions, device):
    module = lesions.to_module().requires_grad_()
    weight = next(module.extractor.parameters())
    images = batch(SECTIONS[1:2], device).requires_grad_()
    for output in module(images):
        for gradient in torch.autograd.grad(output.sum(), [weight, images], retain_graph=True):
            assert gradient.isfinite().all() and gradient.any()
    assert not any(each.requires_grad for each in lesions.mask_model_.parameters())


def test_fine_tuning_lowers_its_loss_and_its_head_goes_into_the_model(folder, device):
    labels = torchmil.io.read_labels(folder / "labels.csv")
    tuned_on, held_out = labels.hold_out(0.3)
    assert not set(tuned_on.column("patient")) & set(held_out.column("patient")) and len(held_out) == 9
    encoder = PlainSequential(torch.nn.Conv2d(3, 6, 4, 4), torch.nn.GELU())
    start = Annotator(features=encoder, learner=LinearProbe(), device=device).fit(folder / "images", tuned_on)
    tuning = FineTuning(start)
    images = torch.stack(list(map(torchmil.io.read_image, tuned_on.paths_in(folder / "images")[:6]))).to(
        device
    )
    optimizer = torch.optim.Adam(tuning.parameters(), 3e-3)
    losses = []
    for _ in range(6):
        optimizer.zero_grad()
        losses.append(tuning(images, torch.from_numpy(tuned_on.matrix[:6]).to(device)))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0]
    model = tuning.finish(folder / "images", tuned_on, held_out)
    assert torch.equal(model.vote_.head.hidden, tuning.head.hidden) and model.mask_model_.head is not None
    weights = [next(each.parameters()) for each in (model.extractor_, tuning.features, start.extractor_)]
    assert torch.equal(weights[0], weights[1]) and not torch.equal(weights[0], weights[2])
    assert_answers(model.to_module(), model, images / 255)
    with pytest.raises(InputError, match="flatter"):
        tuning.finish(folder / "images", tuned_on, labels)


def test_a_search_reaches_nested_settings_with_a_stock_scorer_on_several_terms(mosaics, device):
    images = [image[::3, ::3] for image in mosaics.images]
    y = MultiLabelBinarizer().fit_transform(mosaics.terms)
    model = Annotator(features="dwt", learner=LinearProbe(), mask_steps=0, device=device)
    pipeline = Pipeline([("same", FunctionTransformer()), ("model", model)])
    search = GridSearchCV(
        pipeline, {"model__segmenter__regions": [3, 6]}, scoring="f1_micro", cv=2, error_score="raise"
    )
    best = search.fit(images, y).best_estimator_
    assert best[-1].extractor_.segmenter.regions == search.best_params_["model__segmenter__regions"]
    assert len(set(search.cv_results_["mean_test_score"])) == 2 and model.segmenter is None
    assert get_scorer("roc_auc")(best, images, y) == roc_auc_score(y, best.predict_proba(images)) > 0.9
    assert get_scorer("f1_macro")(best, images, y) == f1_score(y, best.predict(images), average="macro")


def test_nested_settings_change_a_copy_of_a_stage():
    cut = NCut(5, seed=3)
    model = Annotator(cut, tiling=Tiling(0.5)).set_params(
        segmenter__nodes="pixels", tiling__size=64, learner__folds=2
    )
    assert model.segmenter.settings() == NCut(5, "pixels", seed=3).settings() and cut.nodes == "superpixels"
    found = model.get_params()
    assert (found["segmenter__regions"], found["tiling__size"], found["learner__folds"]) == (5, 64, 2)
    assert Labels.from_matrix(np.eye(2)).terms == ["0", "1"]
