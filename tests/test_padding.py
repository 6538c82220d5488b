"""Images of many shapes share batches and filter responses, and no answer shows it."""

from unittest import mock

import numpy as np
import pytest
import torch
from samples import PINK, PURPLE, iou, photos, section

from torchmil import Annotator, NCut, RegionFeatures
from torchmil.core.errors import reraise
from torchmil.core.padding import padded, padded_array, padded_shape
from torchmil.extraction import filters
from torchmil.extraction.extractor import Extractor
from torchmil.extraction.streaming import stream
from torchmil.extraction.views import Pictures
from torchmil.inputs.opening import as_inputs

SHAPES = [(66, 67), (80, 80), (71, 79), (80, 65), (77, 77), (9, 75)]


def extract(images, device, features="classic", segmenter=None):
    extractor = Extractor(segmenter or NCut(affinity="features"), features, 384).place(device, None)
    extractor.adapt_to_images()
    ((batch,),) = stream(extractor, images, [range(len(images))])
    return batch


def crops():
    return [photos()[i % 4, :, :height, :width] for i, (height, width) in enumerate(SHAPES)]


def test_tensors_and_arrays_are_padded_alike_at_any_size():
    for side in range(1, 140):
        planes = torch.rand(1, side, 141 - side)
        shape = padded_shape(planes.shape[1:])
        assert np.array_equal(padded(planes, shape), padded_array(planes.numpy(), shape))


def test_images_share_a_batch_unchanged_and_each_gets_the_bag_that_it_gets_alone(device):
    images = crops()
    with mock.patch.object(NCut, "forward", autospec=True, side_effect=NCut.forward) as spy:
        together = extract(images, device)
    assert [tuple(call.args[1].shape) for call in spy.call_args_list] == [(5, 3, 80, 80), (1, 3, 16, 80)]
    for image, bag, view in zip(images, together.bags, together.views):
        alone = extract([image], device)
        assert torch.equal(view.picture.pixels(), image)
        assert torch.equal(view.layout.ids, alone.views[0].layout.ids)
        torch.testing.assert_close(bag, alone.bags[0], atol=1e-4, rtol=1e-4)


def test_a_bag_describes_none_of_the_padding(device):
    sources = ["rgb_histogram", "color_moments", "size", "position", "inertia"]
    # So many regions that some lie in the padding alone.
    batch = extract(crops(), device, sources, NCut(60, affinity="features"))
    assert batch.bags.host_sizes[0] < batch.bags.host_sizes[1] - 5
    for i, (image, view) in enumerate(zip(crops(), batch.views)):
        expected = RegionFeatures(sources)(image[None], view.layout.ids[None])
        assert int(view.layout.ids.max()) + 1 == len(batch.bags[i])
        torch.testing.assert_close(batch.bags[i].cpu(), expected[0], atol=1e-3, rtol=1e-3)
        torch.testing.assert_close(batch.bags[i : i + 1].areas.cpu(), view.layout.areas())


def test_your_own_segmenter_sees_no_padding(device):
    shapes = []

    def whole(images):
        shapes.append(tuple(images.shape[2:]))
        return torch.zeros_like(images[:, 0])

    extract(crops(), device, "size", whole)
    assert shapes == SHAPES


def test_the_cut_gives_the_same_regions_with_the_extractors_filters_and_with_its_own(device):
    found = extract(list(photos()), device)
    assert torch.equal(
        torch.stack([view.layout.ids for view in found.views]).long(),
        NCut(affinity="features")(photos().to(device)).cpu(),
    )


@pytest.fixture(scope="module")
def lesions(device, good_maps):
    """A model that keeps its vote, of images that need padding."""
    images = [section(i, 0.2 * (i % 2), 98 if i < 20 else 150)[0] for i in range(30)]
    with mock.patch("torchmil.annotator.mask_fitting.adds_anything", return_value=True):
        return Annotator(features="color_moments", size=132, device=device).fit(images, [[], ["tumour"]] * 15)


def test_a_mask_lies_on_its_lesion_beside_the_padding(lesions, device):
    module = lesions.to_module()
    for height, width in ((97, 100), (150, 130)):  # the second is shrunk before it is padded
        y, x = np.mgrid[:height, :width]
        disc = np.hypot(y / height - 0.72, x / width - 0.72) < 0.2
        noise = np.random.default_rng(0).integers(-9, 10, (height, width, 3))
        image = (np.where(disc[..., None], PURPLE, PINK) + noise).astype(np.uint8)
        assert iou(lesions.annotate([image])[0].mask == 0, disc) > 0.85
        images = torch.from_numpy(image).permute(2, 0, 1)[None].to(device)
        confidences, maps = module(images)
        np.testing.assert_allclose(confidences.cpu(), lesions.predict_proba(images), atol=2e-3)
        torch.testing.assert_close(maps, lesions.predict_maps(images), atol=2e-3, rtol=0)


def test_the_padding_has_no_vote(lesions, device):
    pixels = padded(photos(98, 100), (112, 112)).to(device)
    _, counted = lesions.vote_.cells(Pictures(pixels, torch.tensor([[98, 100]] * 4, device=device), {}))
    assert counted.any(0).nonzero().amax(0).tolist() == [11, 11]


def test_one_run_of_the_filters_serves_the_cut_the_vote_and_the_masks(lesions):
    images = [section(99, 0.2, side)[0] for side in (98, 105)]
    with mock.patch.object(filters, "filter_pyramid", wraps=filters.filter_pyramid) as spy:
        assert [each.mask.max() for each in lesions.annotate(images)] == [0, 0]
    assert spy.call_count == 1
    (batch,) = as_inputs(images).through(lesions.extractor_, False).read(range(2), reraise)
    shared, anew = (lesions.vote_.of_batch(each)[0] for each in (batch, batch._replace(filters=())))
    torch.testing.assert_close(shared, anew)
