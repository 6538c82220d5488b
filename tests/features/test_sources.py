import kornia
import numpy as np
import pytest
import torch
from bench.references import PerRegion
from samples import numpy, photos

from torchmil import InputError, NCut, RegionFeatures
from torchmil.extraction.features.region_features import PRESETS, SOURCES
from torchmil.kernels.color import rgb_to_luv


@pytest.fixture(scope="module")
def cut(device):
    images = photos(75, 101).to(device)
    regions = NCut(7)(images)
    regions[1] = regions[1].clamp_max(2)
    return images, regions


@pytest.mark.parametrize("source", [*PRESETS["pool"], "dwt", "lbp"])
def test_source_equals_the_plain_per_region_version(cut, source):
    for image, regions, bag in zip(*cut, RegionFeatures(source)(*cut)):
        found, expected = (
            numpy(bag),
            PerRegion(numpy(image).transpose(1, 2, 0)).describe(numpy(regions), [source]),
        )
        if SOURCES[source][1]:  # roots of shares, in which rounding may move a pixel or two between bins
            np.testing.assert_allclose(found**2, expected**2, atol=0.008)
        else:
            np.testing.assert_allclose(
                found, expected, rtol=2e-3, atol=0.06 if source == "color_moments" else 0.01
            )


def test_widths_are_the_papers(cut):
    pool = RegionFeatures("pool")(*cut)
    assert [len(columns) for columns in pool.sources.values()] == [64, 64, 64, 9, 144, 24, 104, 15, 3, 1, 2]
    assert [RegionFeatures(spec)(*cut).width for spec in ("dwt", "sift")] == [9, 128]
    assert pool.sizes.tolist() == [7, 3, 7, 7]


def test_a_disc_has_inertia_one_and_black_is_kept(device):
    y, x = np.mgrid[:101, :101] - 50
    disc = torch.tensor(x * x + y * y < 40**2, device=device).long()[None]
    dwt = RegionFeatures("dwt")(torch.zeros(1, 3, 101, 101, device=device), disc)[0]
    np.testing.assert_allclose(numpy(dwt[1]), [0] * 6 + [1] * 3, atol=2e-3)


def test_dense_sift_is_the_mean_of_kornias_descriptors_over_the_region(device):
    image = photos(64, 96)[:1].to(device)
    regions = (torch.arange(96, device=device) >= 40).long().expand(1, 64, 96)
    half = torch.nn.functional.avg_pool2d(rgb_to_luv(image)[:, :1] / 100, 2)
    # Unpadded and at every pixel, descriptor (i, j) is centred on (i + 5.5, j + 5.5).
    every = kornia.feature.DenseSIFTDescriptor(padding=0).to(device)(half)[0].detach()
    inner = torch.zeros_like(regions)
    inner[:, 8:56, 16:40] = 1
    found = RegionFeatures("sift")(image, inner)[0][1]
    torch.testing.assert_close(found, every[:, 0:24:4, 4:16:4].mean((1, 2)), atol=2e-3, rtol=0)


def test_keypoint_sift_falls_back_where_there_are_none_and_survives_a_quarter_turn(device):
    image = photos(128, 128)[:1].to(device)
    image[..., 80:] = 128
    regions = (torch.arange(128, device=device) >= 112).long().expand(1, 128, 128)
    both = RegionFeatures(["sift", "sift_keypoints"])
    upright, turned = both(image, regions)[0], both(image.rot90(1, (2, 3)), regions.rot90(1, (1, 2)))[0]
    assert torch.equal(upright[1, :128], upright[1, 128:])
    change = (upright[0] - turned[0]).view(2, 128).norm(dim=1)
    assert change[1] < 0.5 * change[0]


@pytest.mark.parametrize("shape", [(1, 1), (1, 3), (9, 5), (50, 50)])
def test_tiny_and_flat_images_give_finite_features(device, shape):
    images = torch.stack([torch.zeros(3, *shape), torch.rand(3, *shape)]).to(device)
    assert RegionFeatures(list(SOURCES))(images, NCut()(images)).instances.isfinite().all()


def test_chunks_do_not_change_features(cut):
    whole, singly = (RegionFeatures("classic", memory_budget=budget)(*cut) for budget in (2**30, 1))
    torch.testing.assert_close(singly.instances, whole.instances, atol=1e-3, rtol=1e-4)


def test_a_module_is_pooled_by_area_and_gets_gradients(device):
    encoder = torch.nn.Sequential(torch.nn.Conv2d(3, 2, 1), torch.nn.AvgPool2d(4)).to(device)
    image = torch.rand(1, 3, 8, 8, device=device)
    regions = (torch.arange(8, device=device) >= 3).long().expand(1, 8, 8)
    bag = RegionFeatures(encoder)(image, regions)[0]
    enlarged = encoder(image).repeat_interleave(4, 2).repeat_interleave(4, 3)[0]
    torch.testing.assert_close(bag[1], enlarged[..., 3:].mean((1, 2)))
    bag.sum().backward()
    assert encoder[0].weight.grad.abs().min() > 0


def test_mistakes_are_named(cut):
    with pytest.raises(InputError, match=r"unknown features 'dwtt'.*dwt"):
        RegionFeatures("dwtt")
    with pytest.raises(InputError, match="regions must be integers of shape"):
        RegionFeatures("dwt")(cut[0], cut[1][:1])
    with pytest.raises(InputError, match="feature map"):
        RegionFeatures(torch.nn.Flatten())(*cut)
