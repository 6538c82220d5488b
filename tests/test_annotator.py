import io
import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from samples import planted, quick
from sklearn.exceptions import NotFittedError
from torch import nn
from torch.utils.data import Dataset

import torchmil
from torchmil import Annotator, Bags, CitationKNN, InputError, NCut, RegionFeatures
from torchmil.core.layouts import tiles_of
from torchmil.demo import TERMS, make_mosaics
from torchmil.evaluation import MaskScorer, score_terms
from torchmil.io import find_images, read_labels
from torchmil.io.bags.shards import read_shard, write_shard
from torchmil.kernels import texture


def test_the_defaults_get_terms_and_regions_right(device):
    train, test = make_mosaics(50), make_mosaics(16, unseen=True)
    annotator = Annotator(device=device).fit(train.images, train.terms)
    truth, scorer = (
        torchmil.Labels.from_terms(test.terms).matrix_for(TERMS),
        MaskScorer(TERMS, dict(enumerate(TERMS))),
    )
    results = annotator.annotate(test.images)
    for result, mask, row in zip(results, test.masks, truth):
        scorer.add(result, mask, row)
        assert [result.scores[term] for term in result.terms] == sorted(
            map(result.scores.get, result.terms), reverse=True
        )
    assert annotator.terms_ == TERMS and scorer.result()["top_region_purity"] > 0.8
    assert score_terms(truth, annotator.predict_proba(test.images), TERMS)["map"] > 0.85
    assert [set(np.array(TERMS)[row == 1]) for row in annotator.predict(test.images)] == [
        set(r.terms) for r in results
    ]


def test_every_form_and_size_of_image_keeps_its_place(annotator, folder):
    path = folder / "images" / "m03.png"
    array = np.asarray(Image.open(path))
    large, others = (
        np.zeros((3000, 4000, 3), np.uint8),
        [array[:1, :1], array[:1, :3], array.transpose(1, 0, 2)],
    )
    results = annotator.annotate(
        [path, large, Image.open(path), *others, array, torch.tensor(array).permute(2, 0, 1) / 255]
    )
    assert [r.regions.shape for r in results[1:6]] == [(3000, 4000), (72, 96), (1, 1), (1, 3), (96, 72)]
    assert results[1].layout.ids.shape == (288, 384) and results[1].regions.dtype == np.int64
    for result in results:
        assert (
            result.region_scores.shape == (result.regions.max() + 1, 7)
            and (np.isfinite(result.region_scores) != result.unfamiliar).all()
        )
    for i in (2, 6, 7):
        assert results[i].scores == pytest.approx(results[0].scores, abs=1e-5)


def test_a_dataset_is_read_only_a_little_ahead(annotator):
    class Counting(Dataset):
        read = 0

        def __len__(self):
            return 100_000

        def __getitem__(self, index):
            self.read += 1
            return torch.rand(3, 8, 8), "a label"

    images = Counting()
    assert next(annotator.iter_annotate(images)).name == "0" and images.read <= 256


def test_labels_find_their_files_by_name(annotator, folder, device):
    paths, labels = find_images(folder / "images"), read_labels(folder / "labels.csv")
    shuffled = Annotator(features="dwt", learner=CitationKNN(), device=device).fit(paths[::-1], labels)
    np.testing.assert_allclose(shuffled.predict_proba(paths), annotator.predict_proba(paths), atol=1e-4)
    assert not hasattr(shuffled.learner, "classes_") and shuffled.learner_ is not shuffled.learner


def test_paths_and_labels_meet_by_name_in_any_container(annotator, folder, mosaics, device):
    paths = find_images(folder / "images")
    by_name = {path.name: ";".join(terms) for path, terms in zip(paths, mosaics.terms)}
    for images, terms in (
        (np.array([str(path) for path in paths[::-1]]), by_name),
        (torch.utils.data.Subset(paths, range(29, -1, -1)), folder / "labels.csv"),
    ):
        fitted = Annotator(features="dwt", learner=CitationKNN(), device=device).fit(images, terms)
        np.testing.assert_allclose(fitted.predict_proba(paths), annotator.predict_proba(paths), atol=1e-4)


def test_a_list_of_feature_files_stands_in_for_images(tmp_path, device):
    bags, y = planted(12)
    paths = [tmp_path / f"{i}.npy" for i in range(12)]
    for path, bag in zip(paths, bags):
        np.save(path, bag)
    annotator = Annotator(learner=CitationKNN(), device=device).fit(paths, [["a"] * row[0] for row in y])
    np.testing.assert_allclose(annotator.predict_proba(paths), annotator.predict_proba(Bags(bags)), atol=1e-5)


def test_thresholds_can_be_set_and_are_saved(model, mosaics, tmp_path, device):
    annotator = torchmil.load(model, device)
    annotator.thresholds_ = 0
    annotator.save(tmp_path / "m")
    assert len(torchmil.load(tmp_path / "m", device).annotate(mosaics.images[:1])[0].terms) == 7
    with pytest.raises(InputError, match="or 7 of them"):
        annotator.thresholds_ = [0.5, 0.5]


@pytest.mark.parametrize("name", ["Ensemble", "AttentionMIL"])
def test_a_default_dtype_of_float64_does_no_harm(name, mosaics, device):
    texture._descriptor.cache_clear()
    torch.set_default_dtype(torch.float64)
    try:
        annotator = Annotator(features="classic+sift_keypoints", learner=quick(name), size=64, device=device)
        found = annotator.fit(mosaics.images[:8], mosaics.terms[:8]).predict_proba(mosaics.images[:2])
    finally:
        torch.set_default_dtype(torch.float32)
    np.testing.assert_allclose(annotator.predict_proba(mosaics.images[:2]), found, atol=0.02)


def test_saving_and_pickling_keep_everything(annotator, model, mosaics, device):
    expected = annotator.annotate(mosaics.images[:3])
    for copy in (torchmil.load(model, device), pickle.loads(pickle.dumps(annotator))):
        for found, result in zip(copy.annotate(mosaics.images[:3]), expected):
            assert found.terms == result.terms and (found.regions == result.regions).all()
            np.testing.assert_allclose(found.region_scores, result.region_scores, atol=1e-5)


class Stripes(nn.Module):
    def forward(self, images):
        return 5 + 2 * (torch.arange(images.shape[-1], device=images.device) // 64).expand_as(images[:, 0])


class MeanColour(nn.Module):
    def forward(self, images, regions):
        return RegionFeatures("color_moments")(images, regions)


class MyLearner(CitationKNN):
    pass


@pytest.mark.parametrize("make_features", [lambda: ["size", nn.Conv2d(3, 4, 3)], MeanColour])
def test_your_own_stages_are_passed_to_load_again(make_features, mosaics, tmp_path, device):
    def stages():
        return {
            "segmenter": Stripes(),
            "features": make_features(),
            "learner": torchmil.Ensemble([MyLearner()]),
        }

    annotator = Annotator(**stages(), device=device).fit(mosaics.images, mosaics.terms)
    annotator.save(tmp_path / "m")
    with pytest.raises(InputError, match="your own"):
        torchmil.load(tmp_path / "m")
    loaded = torchmil.load(tmp_path / "m", device, **stages())
    np.testing.assert_allclose(
        loaded.predict_proba(mosaics.images), annotator.predict_proba(mosaics.images), atol=1e-5
    )
    assert np.unique(loaded.annotate(mosaics.images[:1])[0].regions).tolist() == [0, 1, 2]


def test_the_batch_shrinks_when_memory_runs_out(annotator, model, mosaics, monkeypatch, device):
    expected, forward = annotator.predict_proba(mosaics.images[:9]), NCut.forward

    def cramped(self, images, **maps):
        if len(images) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return forward(self, images, **maps)

    monkeypatch.setattr(NCut, "forward", cramped)
    np.testing.assert_allclose(
        torchmil.load(model, device).predict_proba(mosaics.images[:9]), expected, atol=1e-4
    )


def test_a_bad_image_is_named_or_left_out(annotator, mosaics):
    images, failed = [mosaics.images[0], np.zeros((4, 4, 7)), mosaics.images[1]], []
    with pytest.raises(InputError, match=r"image 1: .*7 channels"):
        annotator.annotate(images)
    results = annotator.annotate(images, on_error=lambda position, error: failed.append(position))
    assert ([result.name for result in results], failed) == (["0", "2"], [1])


def test_mistakes_are_explained(annotator, mosaics):
    with pytest.raises(NotFittedError):
        Annotator().annotate(mosaics.images)
    with pytest.raises(InputError, match="30 images but terms for 1"):
        Annotator().fit(mosaics.images, [["a"]])
    for stage in ({"learner": CitationKNN}, {"segmenter": NCut}):
        with pytest.raises(InputError, match="such as"):
            Annotator(**stage).fit(mosaics.images, mosaics.terms)
    with pytest.raises(InputError, match=r"pass \[image\]"):
        annotator.annotate(mosaics.images[0])


def test_bags_can_stand_in_for_images(device):
    bags, y = planted(30)
    annotator = Annotator(learner=quick("EBMIL"), device=device).fit(
        Bags(bags), [["a"] * row[0] for row in y]
    )
    result = annotator.annotate(Bags(bags))[int(y[:, 0].argmax())]
    assert (result.terms, result.regions, result._repr_png_()) == (["a"], None, None)
    with pytest.raises(InputError, match="fitted on bags"):
        annotator.annotate([np.zeros((4, 4))])


def test_results_and_models_display_in_a_notebook(mosaics):
    annotator = Annotator(NCut(2), "dwt", CitationKNN()).fit(mosaics.images[:2], ["<b>$x$", "y"])
    page = annotator._repr_mimebundle_()["text/html"]
    assert "&lt;b&gt;$x$" in page and "CitationKNN" in page
    assert Image.open(io.BytesIO(annotator.annotate(mosaics.images[:1])[0]._repr_png_())).size == (420, 315)


class Means(torch.nn.Module):
    @torch.no_grad()
    def forward(self, images, regions):
        means = RegionFeatures("dwt")(images, regions)
        return Bags(list(means), coords=[torch.arange(2 * len(bag)).view(-1, 2) for bag in means])


def test_a_stage_of_your_own_may_have_a_decorated_forward(mosaics):
    annotator = Annotator(NCut(3), Means(), CitationKNN()).fit(mosaics.images[:4], ["a", "b"] * 2)
    assert annotator.annotate(mosaics.images[:1])[0].coords.tolist() == [[0, 1], [2, 3], [4, 5]]


def test_coordinates_survive_in_a_shard(tmp_path):
    bags = Bags([torch.ones(2, 3)], names=["slide"], coords=[[[0, 224], [448, 0]]])
    write_shard(tmp_path / "shard", bags, tiles_of(bags), "fingerprint")
    stored, (layout,) = read_shard(tmp_path / "shard", "fingerprint")
    assert stored.coords.tolist() == layout.coords.tolist() == [[0, 224], [448, 0]]


def test_labels_show_as_one_line():
    labels = torchmil.Labels.from_terms([list("abcdef")] * 1000)
    assert repr(labels) == "Labels(1000 images, 6 terms: 'a', 'b', 'c', 'd' and 2 more)"
