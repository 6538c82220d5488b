"""Every compiled version against its reference. Without a GPU, Triton's run in its interpreter."""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from bench.counters import watch
from bench.references import covering
from samples import numpy, photos, ragged

from torchmil import Bags, InputError, NCut, RegionFeatures
from torchmil.extraction.features.region_features import SOURCES
from torchmil.functional import average_hausdorff
from torchmil.kernels import dispatch, distances, probes
from torchmil.kernels.texture import haar

needs_triton = pytest.mark.skipif(find_spec("triton") is None, reason="Triton is not installed")
CPU = torch.device("cpu")
NAMES = sorted(dispatch.REFERENCES)
WITHOUT_TRITON = {"inverse_iteration", "resample", "dilated", "walk"}
SHAPES = {
    "odd": {"height": 19, "width": 35, "count": 5},
    "one region": {"height": 3, "width": 1, "count": 1},
    "hundreds": {"height": 21, "width": 18, "count": 210},
}


@pytest.fixture(autouse=True)
def _two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def test_only_library_calls_lack_a_version():
    assert [name for name in NAMES if not dispatch.compiled_version(name, "cpu")] == [
        "nearest_rotation",
        "rayleigh_ritz",
    ]


@pytest.mark.parametrize(
    "shape", [*SHAPES.values(), {"height": 150, "width": 203, "count": 40}], ids=[*SHAPES, "threads"]
)
@pytest.mark.parametrize("name", [name for name in NAMES if dispatch.compiled_version(name, "cpu")])
def test_numba_equals_the_reference(name, shape):
    probes.check(name, dispatch.REFERENCES[name], dispatch.compiled_version(name, "cpu"), CPU, **shape)


@needs_triton
@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize("name", sorted(set(NAMES) - WITHOUT_TRITON))
def test_triton_equals_the_reference(name, shape, device):
    if device.type == "cpu" and name in ("nearest_rotation", "rayleigh_ritz"):
        shape = shape | {"count": min(shape["count"], 6)}  # the interpreter is slow
    probes.check(name, dispatch.REFERENCES[name], dispatch.compiled_version(name, "gpu"), device, **shape)


@needs_triton
def test_triton_compiles_for_an_h100_and_no_size_compiles_more():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script = Path(__file__).parents[2] / "scripts" / "compile_kernels.py"
    done = subprocess.run([sys.executable, script, "90"], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    summary, *binaries = done.stdout.splitlines()
    probed, used = map(int, re.findall(r"\d+", summary))
    assert 20 <= used <= probed <= 39
    assert len(binaries) == probed


@needs_triton
@pytest.mark.parametrize(("size", "width", "product"), [(16, 64, False), (17, 64, True), (17, 9, False)])
def test_a_gpu_leaves_larger_wide_bags_to_a_matrix_product(size, width, product, device):
    bags = Bags(ragged([size], width)).to(device)
    assert (dispatch.compiled_version("bag_distances", "gpu")(bags, bags) is NotImplemented) == product


def test_large_bags_span_several_strips(device):
    a, b = (
        Bags([bag / 20 for bag in ragged(sizes, 300)]).to(device) for sizes in ([700, 1, 30], [3, 450, 260])
    )
    for left, right in ((a, b), (a, a), (a[:1], b)):
        expected = dispatch.REFERENCES["bag_distances"](left, right, True)
        torch.testing.assert_close(distances.bag_distances(left, right, True), expected, atol=2e-5, rtol=1e-4)


def test_the_reference_repeats_only_the_suspect_pairs_in_float64(monkeypatch, device):
    monkeypatch.setenv("TORCHMIL_KERNELS", "reference")
    pairs, paired = [], distances._paired
    monkeypatch.setattr(distances, "_paired", lambda *given: pairs.extend(zip(*given[2:4])) or paired(*given))
    bags = Bags(ragged([10] * 40, 64)).to(device)
    found = average_hausdorff(bags, bags[[3, 17]])
    assert pairs == [(3, 0), (17, 1)] and found[3, 0] == found[17, 1] == 0


def test_the_stages_agree_with_their_references(monkeypatch, device):
    images, describe = (
        photos(128, 192).to(device),
        RegionFeatures([name for name in SOURCES if name != "sift_keypoints"]),
    )
    regions = NCut()(images)
    found = describe(images, regions)
    monkeypatch.setenv("TORCHMIL_KERNELS", "reference")
    torch.testing.assert_close(found.instances, describe(images, regions).instances, atol=0.02, rtol=1e-3)
    assert np.median([covering(*pair) for pair in zip(numpy(regions), numpy(NCut()(images)))]) > 0.995


@needs_triton
def test_the_cut_on_triton_reads_and_uploads_nothing(monkeypatch, device):
    images, cut = photos(24, 32)[1:2].to(device), NCut(2, superpixels=12)
    expected = cut(images)
    monkeypatch.setenv("TORCHMIL_KERNELS", "triton")
    assert torch.equal(cut(images), expected)
    seen = watch(lambda: cut(images))
    assert (seen.reads, seen.uploads) == ([], [])


def test_the_cut_is_captured_as_a_cuda_graph(device):
    if device.type != "cuda":
        pytest.skip("needs a GPU")
    images, cut, graph = photos(128, 192).to(device), NCut(), torch.cuda.CUDAGraph()
    expected = cut(images.flip(0))
    with torch.cuda.graph(graph):
        regions = cut(images)
    images.copy_(images.flip(0))
    graph.replay()
    assert torch.equal(regions, expected)


def test_the_order_of_scattered_sums_does_not_change_the_reference_cut(monkeypatch, device):
    monkeypatch.setenv("TORCHMIL_KERNELS", "reference")
    images, scatter = photos(64, 96).to(device), torch.Tensor.scatter_add_
    regions = NCut()(images)
    expected = RegionFeatures("pool")(images, regions).instances

    def shuffled(self, dim, index, values):
        order = torch.randperm(index.shape[dim], device=device)
        return scatter(self, dim, index.index_select(dim, order), values.index_select(dim, order))

    monkeypatch.setattr(torch.Tensor, "scatter_add_", shuffled)
    assert torch.equal(NCut()(images), regions)
    assert torch.equal(RegionFeatures("pool")(images, regions).instances, expected)


@needs_triton
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda *given: 1 / 0, "division by zero"),
        (lambda *given: dispatch.REFERENCES["haar"](*given) + 1, "differs"),
    ],
)
def test_a_faulty_kernel_warns_once_and_the_reference_takes_over(monkeypatch, device, fault, cause):
    monkeypatch.setenv("TORCHMIL_KERNELS", "triton")
    monkeypatch.setattr(dispatch, "_versions", {})
    monkeypatch.setattr("torchmil.kernels.gpu.texture.haar", fault)
    with pytest.warns(RuntimeWarning, match=f"haar kernel.*{cause}") as caught:
        results = [haar(torch.ones(1, 1, 2, 2, device=device), (0,)).flatten().tolist() for _ in range(2)]
    assert results == [[2, 0, 0, 0]] * 2 and len(caught) == 1


def test_gradients_and_the_switch_choose_the_reference(monkeypatch):
    monkeypatch.setattr(dispatch, "_versions", {("haar", "cpu", CPU): lambda *given: "compiled"})
    x = torch.ones(1, 1, 2, 2)
    assert haar(x, (0,)) == "compiled"
    assert haar(x.clone().requires_grad_(), (0,)).requires_grad
    assert torch.vmap(lambda one: haar(one, (0,)))(x[None]).sum() == 2
    monkeypatch.setenv("TORCHMIL_KERNELS", "reference")
    assert haar(x, (0,)).sum() == 2
    monkeypatch.setenv("TORCHMIL_KERNELS", "refrence")
    with pytest.raises(InputError, match="TORCHMIL_KERNELS must be one of"):
        haar(x, (0,))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_kernels_run_in_forked_workers_and_in_threads():
    from concurrent.futures import ThreadPoolExecutor

    images = photos(128, 192)
    expected = NCut()(images)
    loader = torch.utils.data.DataLoader(
        [images],
        batch_size=None,
        collate_fn=NCut(),
        num_workers=1,
        timeout=60,
        multiprocessing_context="fork",
    )
    with ThreadPoolExecutor(2) as pool:
        found = [*loader, *pool.map(NCut(), [images] * 2)]
    assert all(covering(a, b) > 0.97 for regions in found for a, b in zip(numpy(regions), numpy(expected)))


def test_threads_without_openmp_give_the_same(monkeypatch):
    planes = torch.rand(4, 3, 200, 200)
    expected = haar(planes, (0, 1))
    monkeypatch.setattr("torchmil.kernels.cpu.compiling._openmp", lambda: None)
    assert torch.equal(haar(planes, (0, 1)), expected)


def test_loops_compile_where_no_cache_can_be_written(monkeypatch):
    from numba.core.caching import CacheImpl

    from torchmil.kernels.cpu.compiling import exact

    monkeypatch.setattr(CacheImpl, "_locator_classes", [])
    assert exact(lambda start, stop: stop - start)(1, 3) == 2
