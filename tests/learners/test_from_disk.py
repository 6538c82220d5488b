"""Bags that stay in their files give what bags in memory do."""

import os
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from samples import numpy, quick

from torchmil import Annotator, Bags, InputError, Labels
from torchmil.core.disk_bags import DiskBags
from torchmil.core.errors import reraise
from torchmil.evaluation import compare
from torchmil.inputs import base
from torchmil.inputs.opening import as_inputs
from torchmil.inputs.patients import bag_by
from torchmil.io import open_bags, read_bags
from torchmil.learners.common import neural
from torchmil.learners.common.scaling import ScaledBags, fit_scaling

Y = np.arange(8) % 2


@pytest.fixture
def cohort(tmp_path, monkeypatch):
    monkeypatch.setattr(neural, "_FEWEST_STEPS", 1)
    monkeypatch.setattr("torchmil.learners.common.base._HELD_OUT_INSTANCES", 600)
    rng = np.random.default_rng(0)
    for i, size in enumerate([1100, 300, 40, 500, 260, 1, 700, 90]):
        with h5py.File(tmp_path / f"s{i}.h5", "w") as file:
            file["features"] = (rng.normal(size=(size, 6)) + Y[i]).astype(np.float16)
            file["coords"] = rng.integers(0, 9999, (size, 2))
    return tmp_path


def labels():
    names = [f"s{i}.h5" for i in range(8)]
    return Labels(names, ["tumour"], Y[:, None].astype(np.float32), columns={"patient": list("ababcdcd")})


def assert_same(found: Bags, expected: Bags):
    assert (found.names, found.sources, found.shared_units) == (
        expected.names,
        expected.sources,
        expected.shared_units,
    )
    for name in ("instances", "sizes", "coords", "areas"):
        torch.testing.assert_close(getattr(found, name), getattr(expected, name), atol=0, rtol=0)


@pytest.mark.parametrize("kind", ["files", "shards"])
def test_a_store_reads_what_read_bags_does(kind, cohort):
    path = cohort if kind == "files" else Path(__file__).parents[1] / "fixtures/format-1/every-source"
    store, bags = open_bags(path), read_bags(path)[0]
    assert_same(store.read_bags(slice(None)), bags)
    assert_same(store[::-1].read_bags(np.array([1, 0, 1])), bags[::-1][[1, 0, 1]])
    some = list(bags.sources)[::-2]
    assert_same(store.select(some).select(some[-2:]).read_bags(slice(None)), bags.select(some[-2:]))
    rows = np.random.default_rng(0).integers(0, len(bags.instances), 500)
    assert torch.equal(store.read_rows(rows), bags.instances[rows])


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Ensemble", {"members": [quick("SetKernelGP", summarize=True), quick("GPMIL", max_steps=4)]}),
        ("LinearProbe", {}),
        ("CLAM", {"epochs": 3}),
        ("TransMIL", {"epochs": 3}),
    ],
)
def test_the_model_does_not_depend_on_where_the_bags_live(name, settings, cohort, device):
    store, bags = open_bags(cohort), read_bags(cohort)[0]
    disk, memory = (quick(name, device=device, **settings).fit(each, Y) for each in (store, bags))
    tolerance = 1e-6 if device.type == "cpu" else 1e-3
    np.testing.assert_allclose(disk.predict_proba(store), numpy(memory.predict_proba(bags)), atol=tolerance)
    assert disk.recognizes(bags).all() and not disk.recognizes(bags.with_instances(bags.instances + 9)).any()


def test_one_pass_over_large_bags_gives_what_the_plain_passes_do(cohort, monkeypatch):
    bags, found = read_bags(cohort)[0].to(torch.float32), []
    bags.instances[:, 0], bags.instances[:, 1] = 0.1, bags.instances[:, 1] + 1000
    for large in (True, False):
        monkeypatch.setattr("torchmil.learners.common.scaling.are_large", lambda sizes, large=large: large)
        scaling = fit_scaling(bags, True, bags.device, 2**20)
        model = quick("SetKernelGP", summarize=True).fit(bags, Y)
        found.append((*scaling, ScaledBags(bags, *scaling, 2**20).means(), model.extremes_))
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)
    assert found[0][1][0] == 0


def test_patients_with_a_bad_file_are_left_out_as_in_memory(cohort, monkeypatch):
    with h5py.File(cohort / "s6.h5", "a") as file:
        file["features"][699, 0] = np.nan
    (inputs, _), results = bag_by(cohort, labels(), "patient"), []
    for limit in (2**30, 0):
        monkeypatch.setattr(base, "IN_MEMORY", limit)
        errors = {}
        results.append(inputs.gather(range(4), errors.__setitem__))
        assert list(errors) == [2] and "s6.h5" in str(errors[2]) and results[-1].positions == [0, 1, 3]
    assert isinstance(results[1].bags, DiskBags)
    assert_same(results[1].bags.read_bags(slice(None)), results[0].bags)


def test_fit_and_compare_hold_one_bag_at_a_time(cohort, monkeypatch):
    def run():
        learner = quick("GPMIL", max_steps=4, memory_budget=2000)
        model = Annotator(learner=learner).fit(cohort, labels())
        return model.predict_proba(cohort), compare(
            cohort, labels(), learners=[quick("LinearProbe")], folds=2
        )

    expected, most, read = run(), [], DiskBags.read_bags
    monkeypatch.setattr(base, "IN_MEMORY", 0)
    monkeypatch.setattr("torchmil.learners.common.base.MIB", 8)
    monkeypatch.setattr(DiskBags, "read_bags", lambda *given: most.append(len(bags := read(*given))) or bags)
    found = run()
    np.testing.assert_allclose(found[0], expected[0], atol=1e-4)
    np.testing.assert_allclose(found[1].confidences[0], expected[1].confidences[0], atol=1e-4)
    assert max(most) == 1


def test_extracted_bags_are_fitted_from_disk(monkeypatch):
    inputs = as_inputs(Path(__file__).parents[1] / "fixtures/format-1/bags")
    expected = inputs.gather([1, 2, 6], reraise)
    monkeypatch.setattr(base, "IN_MEMORY", 0)
    found = inputs.gather([1, 2, 6], reraise)
    assert isinstance(found.bags, DiskBags)
    assert_same(found.bags.read_bags(slice(None)), expected.bags)


def test_a_file_that_changes_or_goes_is_named(cohort):
    store = open_bags(cohort)
    os.utime(cohort / "s1.h5", (0, 0))
    (cohort / "s2.h5").unlink()
    with pytest.raises(InputError, match=r"s1\.h5: the file has changed"):
        store[1]
    with pytest.raises(InputError, match=r"s2\.h5"):
        quick("CLAM").fit(store[2:], Y[2:])
