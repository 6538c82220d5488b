"""The rules that make the CPU path a good GPU path, checked on any device."""

import pickle
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from bench.counters import Watch, count_ops, watch
from samples import LEARNER_NAMES, photos, planted, quick
from sklearn.metrics import get_scorer
from torch._subclasses.fake_tensor import FakeTensorMode

from torchmil import JSEG, Bags, NCut, RegionFeatures
from torchmil.core import devices
from torchmil.core.bags import bag_mean
from torchmil.core.devices import full_precision
from torchmil.core.ranks import Ranks
from torchmil.functional import average_hausdorff, haar_dwt, kmeans, prototype_distance
from torchmil.kernels.color import rgb_to_luv
from torchmil.learners.common.descent import EvenMinibatches, Minibatches

LARGE = 2**32


def stage(name, count, device, budget=LARGE):
    """A call of one stage on ``count`` images or bags."""
    if name in ("hausdorff", "prototypes", "kmeans"):
        x = torch.randn(count, 10, 32, generator=torch.Generator().manual_seed(0)).to(device)
        bags = Bags(x)
        return {
            "hausdorff": partial(average_hausdorff, bags, memory_budget=budget),
            "prototypes": partial(prototype_distance, bags, x[0] + 1, memory_budget=budget),
            "kmeans": partial(kmeans, x, 3, memory_budget=budget),
        }[name]
    images = photos().repeat(16, 1, 1, 1)[:count].to(device)
    if name in ("ncut", "pixels", "jseg"):
        segmenter = JSEG() if name == "jseg" else NCut(nodes="pixels" if name == "pixels" else "superpixels")
        segmenter.memory_budget = budget
        return partial(segmenter, images)
    return partial(RegionFeatures(name, memory_budget=budget), images, NCut()(images))


STAGES = ["ncut", "dwt", "pool", "classic", "hausdorff", "prototypes", "kmeans"]


@pytest.mark.parametrize("name", STAGES)
def test_ops_do_not_grow_with_the_batch(name, device):
    one, many = stage(name, 1, device), stage(name, 64, device)
    one()
    assert count_ops(many) == count_ops(one)


@pytest.mark.parametrize("name", ["ncut", "pool", "classic"])
def test_the_default_budget_holds_eight_small_images(name, device):
    default, large = stage(name, 8, device, None), stage(name, 8, device)
    large()
    assert count_ops(default) == count_ops(large)


def test_pixel_graph_ops_do_not_grow_with_copies_of_an_image(device):
    cut, image = NCut(4, "pixels", memory_budget=LARGE), photos(32, 32)[:1].to(device)
    cut(image)
    assert count_ops(lambda: cut(image.repeat(6, 1, 1, 1))) == count_ops(
        lambda: cut(image.repeat(2, 1, 1, 1))
    )


@pytest.mark.parametrize(
    ("name", "most"),
    [("ncut", 10), ("pool", 2), ("classic", 2), ("hausdorff", 1), ("prototypes", 0), ("kmeans", 0)],
)
def test_host_reads_are_few(name, most, device):
    assert len(watch(stage(name, 8, device)).reads) <= most


@pytest.mark.parametrize("name", [*STAGES, "pixels", "jseg", "sift_keypoints"])
def test_stages_name_a_device_for_every_tensor_and_leave_the_global_generator(name, device):
    work, before = stage(name, 2, device), torch.get_rng_state()
    assert watch(work).strays == []
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("name", LEARNER_NAMES)
def test_learners_name_a_device_for_every_tensor(name, device):
    bags, y = planted(20)
    packed = Bags(bags).to(device)
    assert watch(lambda: quick(name).fit(packed, y).instance_scores(packed)).strays == []


@pytest.mark.parametrize(
    ("name", "setting"),
    [("EBMIL", "rounds"), ("MIBoosting", "rounds"), ("GPMIL", "max_steps"), ("DiverseDensity", "steps")],
)
def test_no_host_read_or_blocking_upload_per_round_or_step(name, setting, device):
    bags, y = planted(20)
    few, many = (watch(partial(quick(name, device=device, **{setting: n}).fit, bags, y)) for n in (4, 20))
    assert (len(many.reads), len(many.uploads)) == (len(few.reads), len(few.uploads))


def test_a_gpus_batches_have_one_shape_and_the_same_loss():
    bags, y = planted(21)
    data = quick("GPMIL").fit(bags, y)._scaled(Bags(bags))
    plain, even = (
        list(
            kind(data, torch.from_numpy(y).float(), 8, np.random.default_rng(0)).stream(
                0, 6, Ranks(data.device)
            )
        )
        for kind in (Minibatches, EvenMinibatches)
    )

    def loss(batch):
        return (
            bag_mean(batch.bags.instances[:, :2], batch.bags.sizes) * batch.y * batch.weights
        ).nansum() / len(batch.y)

    shapes = [{(len(each.y), len(each.bags.instances)) for each in batches} for batches in (plain, even)]
    assert len(shapes[0]) > len(shapes[1]) == 1
    torch.testing.assert_close(list(map(loss, even)), list(map(loss, plain)))


def test_a_frozen_modules_derived_values_follow_its_weights():
    layer = torch.nn.Linear(1, 1).requires_grad_(False)
    doubled = devices.kept_while_frozen(lambda module: 2 * module.weight)
    assert doubled(layer) is doubled(layer)
    layer.load_state_dict({"weight": torch.ones(1, 1), "bias": torch.ones(1)})
    assert doubled(layer).item() == 2 and doubled(layer.requires_grad_()).requires_grad


def test_attention_takes_its_200_steps_without_the_host(device):
    seen = watch(partial(quick("AttentionMIL", device=device).fit, *planted(20)))
    assert len(seen.reads) + len(seen.uploads) < 20


def test_scikit_learns_scorers_read_results_that_numpy_could_not(monkeypatch, device):
    bags, y = planted(30)
    packed = Bags(bags).to(device)
    learner = quick("SetKernelGP").fit(packed, y[:, 0])
    if device.type == "cpu":  # as on a GPU
        monkeypatch.setattr(torch.Tensor, "__array__", lambda *given, **options: 1 / 0)
        monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    assert [get_scorer(name)(learner, packed, y[:, 0]) for name in ("roc_auc", "accuracy")] == [1, 1]
    found = learner.predict_proba(packed)
    assert (
        found.device == device and type(pickle.loads(pickle.dumps(found))) is type(found + 1) is torch.Tensor
    )


def test_full_precision_covers_convolutions_and_pins_nothing(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    switches = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul, torch.backends.cudnn.conv
    for switch in switches[:2]:
        switch.fp32_precision = "none"
    before = [switch.fp32_precision for switch in switches]
    assert full_precision(lambda: switches[2].fp32_precision)() == "ieee"
    torch.backends.fp32_precision = "tf32"
    try:
        assert full_precision(lambda: [switch.fp32_precision for switch in switches])() == ["ieee"] * 3
        assert [switch.fp32_precision for switch in switches] == ["tf32"] * 3
    finally:
        torch.backends.fp32_precision = "none"
    assert [switch.fp32_precision for switch in switches] == before


def test_a_rank_takes_its_own_gpu_before_it_touches_any(monkeypatch):
    calls = []
    monkeypatch.setenv("LOCAL_RANK", "2")
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 4)
    monkeypatch.setattr(torch.accelerator, "set_device_index", calls.append)
    monkeypatch.setattr(devices, "accelerator", lambda: "cuda")
    first = torch.zeros(1)
    monkeypatch.setattr(torch, "zeros", lambda *_, device, **__: calls.append(f"tensor on {device}") or first)
    for choose in (devices.local_device, devices.resolve_device):
        choose("auto")
    assert calls == [torch.device("cuda:2"), "tensor on cuda:2"] * 2


def test_the_watch_catches_planted_faults(device):
    x = torch.ones(3, device=device)
    with Watch(root=str(Path(__file__).parent)) as seen:
        torch.zeros(2), x.sum().item(), x[x > 0], bool(x[0]), x.unique(), x[[0]], x.new_tensor(1)
    assert (len(seen.strays), len(seen.reads), len(seen.uploads)) == (1, 4, 2)


@pytest.mark.parametrize("name", ["ncut", "classic", "hausdorff", "prototypes"])
def test_autocast_and_fast_matrix_products_change_nothing(name, device):
    work = stage(name, 4, device)
    expected = work()
    torch.set_float32_matmul_precision("medium")  # TF32 on a GPU, bfloat16 on a CPU that has it
    try:
        with torch.autocast(device.type, dtype=torch.bfloat16):
            found = work()
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    if isinstance(found, Bags):
        found, expected = found.instances, expected.instances
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


def test_fixed_shape_maths_traces_on_a_fake_gpu():
    with FakeTensorMode(allow_non_fake_inputs=True):
        images, x = torch.empty(2, 3, 8, 8, device="meta"), torch.empty(6, 32, device="meta")
        bags = Bags.from_packed(x, [2, 4])
        results = [haar_dwt(images), rgb_to_luv(images), average_hausdorff(bags), prototype_distance(bags, x)]
    assert [tuple(r.shape) for r in results] == [(2, 3, 4, 4, 4), (2, 3, 8, 8), (2, 2), (2, 6)]
    assert {r.device.type for r in results} == {"meta"}


def test_stateless_stages_trace_under_torch_compile(device):
    images = photos(32, 32).to(device)
    compiled = torch.compile(lambda x: haar_dwt(rgb_to_luv(x)), backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(images), haar_dwt(rgb_to_luv(images)), rtol=1e-4, atol=1e-4)
    describe, regions = RegionFeatures("dwt"), NCut(3)(images)
    found = torch.compile(describe, backend="aot_eager")(images, regions)
    torch.testing.assert_close(found.instances, describe(images, regions).instances, rtol=1e-4, atol=1e-4)
