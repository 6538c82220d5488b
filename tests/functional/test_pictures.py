import kornia
import numpy as np
import pytest
import pywt
import torch
from samples import numpy, photos

from torchmil.functional import haar_dwt
from torchmil.kernels.color import rgb_to_hsv, rgb_to_luv


@pytest.mark.parametrize("shape", [(8, 6), (7, 5), (1, 1), (1, 4)])
def test_haar_equals_pywavelets(device, shape):
    x = torch.rand(2, 3, *shape, device=device)
    low, details = pywt.dwt2(numpy(x), "haar", mode="symmetric")
    np.testing.assert_allclose(numpy(haar_dwt(x)), np.stack([low, *details], 2), atol=1e-6)


def test_haar_equals_strided_kornia_filters_and_keeps_energy(device):
    x = torch.rand(1, 2, 6, 8, device=device, dtype=torch.float64, requires_grad=True)
    filters = (
        x.new_tensor([[1, 1, 1, 1], [1, 1, -1, -1], [1, -1, 1, -1], [1, -1, -1, 1]]).view(4, 1, 2, 2) / 2
    )
    bands = [kornia.filters.filter2d(x, kernel, padding="valid")[..., ::2, ::2] for kernel in filters]
    torch.testing.assert_close(haar_dwt(x), torch.stack(bands, 2))
    (gradient,) = torch.autograd.grad(haar_dwt(x).square().sum(), x)
    torch.testing.assert_close(gradient, 2 * x)


def test_colour_spaces_equal_kornias(device):
    images = photos().to(device)
    images[0, :, :2] = 0
    rgb = images / 255
    for given in (images, rgb):
        torch.testing.assert_close(rgb_to_luv(given), kornia.color.rgb_to_luv(rgb), atol=0.02, rtol=0)
    turns = rgb.new_tensor([2 * torch.pi, 1, 1])[:, None, None]
    torch.testing.assert_close(rgb_to_hsv(rgb), kornia.color.rgb_to_hsv(rgb) / turns, atol=1e-4, rtol=0)
