import numpy as np
import pytest
import torch
from bench.references import covering, sparse_graph
from samples import numpy, photos
from scipy.sparse import diags
from scipy.sparse.linalg import eigsh
from skimage.measure import label

from torchmil import JSEG, InputError, NCut
from torchmil.extraction.segmentation.jseg import j_image
from torchmil.extraction.segmentation.ncut import dense_eigenvectors
from torchmil.kernels.color import rgb_to_luv
from torchmil.kernels.superpixels import Grid, slic


@pytest.fixture(params=["superpixels", "pixels", "jseg"])
def make(request):
    return lambda regions=10: JSEG(regions) if request.param == "jseg" else NCut(regions, request.param)


def assert_connected_without_gaps(regions):
    for image in numpy(regions):
        assert label(image + 1, connectivity=1).max() == image.max() + 1 == len(np.unique(image))


def test_planted_quarters_are_found(make, device):
    truth = np.add.outer(2 * (np.arange(64) >= 26), np.arange(80) >= 47)
    colours = torch.tensor([[0.8, 0.1, 0.1], [0.1, 0.7, 0.2], [0.1, 0.2, 0.8], [0.8, 0.8, 0.3]])
    image = colours[truth].permute(2, 0, 1) + 0.04 * torch.rand(3, 64, 80)
    assert covering(numpy(make(4)(image[None].to(device))[0]), truth) > 0.88


def test_regions_are_connected_even_in_noise(make, device):
    images = torch.cat([photos(61, 83), torch.randint(256, (1, 3, 61, 83), dtype=torch.uint8)]).to(device)
    regions = make()(images)
    assert (regions.shape, regions.dtype, regions.device) == ((5, 61, 83), torch.int64, device)
    assert regions.max() < 10
    assert_connected_without_gaps(regions)


def test_neither_batch_nor_dtype_matters(make, device):
    images = photos(48, 64).to(device)
    together = numpy(make(5)(images))
    for image, expected in zip(images, together):
        assert covering(numpy(make(5)(image[None] / 255)[0]), expected) > 0.97


@pytest.mark.parametrize("shape", [(1, 1), (1, 3), (2, 2), (5, 3), (1, 700), (40, 50)])
def test_tiny_and_flat_images_give_fewer_regions(make, device, shape):
    assert_connected_without_gaps(make()(torch.rand(2, 3, *shape, device=device)))
    for level in (0.0, 0.6):
        assert not make()(torch.full((1, 3, *shape), level, device=device)).any()


@pytest.mark.parametrize(
    ("images", "cause"),
    [
        (torch.full((1, 3, 4, 4), 200.0), "divide by 255"),
        (torch.full((1, 3, 4, 4), torch.nan), "NaN"),
        (torch.zeros(3, 4, 4), "shape"),
        (torch.zeros(1, 3, 4, 4, dtype=torch.int32), "uint8"),
    ],
)
def test_bad_images_are_refused(make, images, cause):
    with pytest.raises(InputError, match=cause):
        make()(images)


def test_every_superpixel_is_one_piece(device):
    noise = torch.rand(2, 3, 48, 64, device=device)
    superpixels = slic(rgb_to_luv(noise), Grid(6, 8, 8), compactness=5)
    assert superpixels.max() == 47
    assert_connected_without_gaps(superpixels)


def test_pixel_graph_eigenvalues_agree_with_eigsh(device):
    graph, values, _ = NCut(6, "pixels")._pixel_spectrum(rgb_to_luv(photos(60, 80)[1:2].to(device)))
    weights = sparse_graph(graph)
    scale = diags(np.asarray(weights.sum(1)).ravel() ** -0.5)
    expected = eigsh(scale @ weights @ scale, 6, sigma=1.001, return_eigenvectors=False)
    assert weights.shape == (4800, 4800)
    np.testing.assert_allclose(numpy(values[0]), np.sort(expected)[::-1], atol=1e-4)


def test_dense_solver_agrees_with_eigh(device):
    places = torch.rand(200, 2, device=device)
    weights = (-torch.cdist(places, places).square() / 0.01).exp()
    scale = weights.sum(1).rsqrt()
    expected = torch.linalg.eigvalsh(scale[:, None] * weights * scale).flip(0)[:5]
    torch.testing.assert_close(
        dense_eigenvectors(weights[None], 5, seed=0)[0][0], expected, atol=1e-3, rtol=0
    )


def test_j_equals_its_definition(device):
    classes = torch.randint(3, (1, 9, 9))
    places, window = np.argwhere(np.ones((5, 5))), numpy(classes)[0, 2:7, 1:6].ravel()
    total = ((places - places.mean(0)) ** 2).sum()
    within = sum(((places[window == c] - places[window == c].mean(0)) ** 2).sum() for c in range(3))
    assert j_image(classes.to(device), 3, 5)[0, 4, 3].item() == pytest.approx(
        (total - within) / within, rel=1e-4
    )


def test_the_default_cut_gives_the_same_regions_alone_and_in_a_batch(mosaics, device):
    images = torch.from_numpy(np.stack(mosaics.images[:16])).permute(0, 3, 1, 2).to(device)
    cut = NCut(16, affinity="features")
    assert torch.equal(cut(images), torch.cat([cut(image[None]) for image in images]))
