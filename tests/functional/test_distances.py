import numpy as np
import pytest
import torch
from bench import references
from hypothesis import given
from hypothesis import strategies as st
from samples import numpy, ragged
from scipy.spatial.distance import cdist

from torchmil import Bags, InputError
from torchmil.functional import average_hausdorff, kmeans, prototype_distance, prototype_similarity

SIZES = st.lists(st.integers(1, 30), min_size=1, max_size=8)
BUDGETS = st.sampled_from([400, 5000, None])


@given(a=SIZES, b=SIZES, width=st.sampled_from([1, 9, 40]), budget=BUDGETS)
def test_hausdorff_equals_a_float64_loop_for_any_sizes_and_tiles(device, a, b, width, budget):
    a, b = ragged(a, width), ragged(b, width, seed=1)
    for left, right in ((a, b), (a, None)):
        found = average_hausdorff(
            Bags(left).to(device), right and Bags(right).to(device), memory_budget=budget
        )
        np.testing.assert_allclose(numpy(found), references.average_hausdorff(left, right or left), atol=2e-5)


@pytest.mark.parametrize("width", [9, 128])
@pytest.mark.parametrize("offset", [0, 1e4])
def test_near_duplicates_stay_accurate(device, width, offset):
    bags = [10 * bag + np.float32(offset) for bag in ragged([10] * 12, width)]
    noise = ragged([10] * 12, width, seed=1)
    bags += [
        bag + np.float32(10.0 ** -(i % 6)) * extra for i, (bag, extra) in enumerate(zip(bags, noise))
    ] + bags[:1]
    expected = references.average_hausdorff(bags, bags)
    packed = Bags(bags).to(device)
    for found in (average_hausdorff(packed), average_hausdorff(packed, packed[:], memory_budget=20_000)):
        assert np.abs(numpy(found) - expected).max() < 1e-4 * np.median(expected)
        assert not found.diagonal().any() and found[0, -1] == 0


@pytest.mark.parametrize("width", [3, 40])
def test_gradients_are_finite_between_equal_bags(device, width):
    x = torch.randn(4, width, device=device, requires_grad=True)
    (average_hausdorff([x, x, x + 1]).sum() + prototype_distance([x], x.detach()).sum()).backward()
    assert x.grad.isfinite().all()


def test_gradients_match_finite_differences(device):
    a, b, c = (torch.randn(n, 3, device=device, dtype=torch.float64, requires_grad=True) for n in (2, 4, 3))
    check = {"nondet_tol": 1e-9}
    assert torch.autograd.gradcheck(lambda *x: average_hausdorff(x, memory_budget=200), (a, b, c), **check)
    assert torch.autograd.gradcheck(lambda a, b, p: prototype_similarity([a, b], p, 2.0), (a, b, c), **check)


@given(sizes=SIZES, width=st.sampled_from([2, 40]), budget=BUDGETS)
def test_prototype_distance_is_to_the_nearest_instance(device, sizes, width, budget):
    bags = ragged(sizes, width)
    prototypes = np.concatenate([ragged([5], width, seed=2)[0], bags[0][:1]])
    expected = np.array([cdist(bag, prototypes).min(0) for bag in bags])
    arguments = Bags(bags).to(device), torch.tensor(prototypes, device=device)
    np.testing.assert_allclose(
        numpy(prototype_distance(*arguments, memory_budget=budget)), expected, atol=1e-4
    )
    np.testing.assert_allclose(
        numpy(prototype_similarity(*arguments, 7.0)), np.exp(-(expected**2) / 7), atol=1e-5
    )


def test_widths_must_agree():
    with pytest.raises(InputError, match="3 columns and b has 4"):
        average_hausdorff(ragged([2], 3), ragged([2], 4))


def test_kmeans_equals_scikit_learn_from_the_same_start(device):
    from sklearn.cluster import KMeans

    x = ragged([300], 5)[0]
    expected = KMeans(6, init=x[:6], n_init=1, max_iter=7, tol=0).fit(x).cluster_centers_
    points = torch.tensor(x, device=device)
    found = kmeans(points, 6, init=points[None, :6], iterations=7, memory_budget=1000)
    np.testing.assert_allclose(numpy(found), expected, atol=1e-4)


def test_each_kmeans_run_has_its_own_points_and_centres(device):
    points = torch.tensor([[0.0], [2.0], [10.0], [14.0]], device=device)
    weights = torch.tensor([[1.0, 1, 0, 0], [0, 0, 1, 1]], device=device)
    centres = kmeans(points, 2, weights=weights, active=torch.tensor([1, 2], device=device))
    assert centres[0, 0] == 1 and sorted(centres[1, :, 0].tolist()) == [10, 14]
