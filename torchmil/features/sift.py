"""SIFT descriptors from kornia, pooled per region."""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchmil.features.maps import RegionMaps
from torchmil.functional.wavelets import pad_to_multiple
from torchmil.runtime import seeded

_KEYPOINTS = 256
_SMALLEST_FOR_KEYPOINTS = 48


@cache
def _build(dense: bool, device: torch.device) -> nn.Module:
    """kornia's modules hold constants as parameters, so they are frozen and kept out of model files."""
    from kornia.feature import DenseSIFTDescriptor, SIFTFeatureScaleSpace

    with seeded(0), torch.inference_mode(False):  # their layers draw weights that are then overwritten
        if dense:
            module = DenseSIFTDescriptor()
        else:
            module = SIFTFeatureScaleSpace(_KEYPOINTS, descriptor_backend="pyramid")
        return module.requires_grad_(False).eval().to(device, torch.float32)


def sift(maps: RegionMaps) -> Tensor:
    """128: the mean of upright RootSIFT descriptors 32 pixels wide, on a grid of 8 pixels."""
    half_size = pad_to_multiple(maps.first_level[:, :1] / 200, 4)
    dense: Any = _build(True, half_size.device)
    # kornia's forward pools at every pixel, one orientation at a time; the grid needs a sixteenth of that.
    kernel = dense.bin_pooling_kernel.weight.expand(8, -1, -1, -1)
    cells = F.conv2d(dense.get_gradient_histograms(half_size), kernel, stride=4, padding=2, groups=8)
    # This padding centres descriptor (i, j) on the 4x4 cell (i, j), in line with the mask.
    windows = F.pad(cells, (1, 1, 1, 1)).unfold(2, 4, 1).unfold(3, 4, 1)
    descriptors = windows.permute(0, 1, 4, 5, 2, 3).flatten(1, 3)
    length = descriptors.square().sum(1, keepdim=True).sqrt().clamp_min(1e-12)
    clipped = (descriptors / length).clamp_max(dense.clipval)
    return maps.pool((clipped / clipped.sum(1, keepdim=True).clamp_min(1e-12) + dense.eps).sqrt(), 8)


def sift_keypoints(maps: RegionMaps) -> Tensor:
    """128: the mean descriptor of the oriented keypoints in each region; `sift` where there are none."""
    dense = sift(maps)
    if min(maps.height, maps.width) < _SMALLEST_FOR_KEYPOINTS:
        return dense
    frames, responses, descriptors = _build(False, dense.device)(maps.luv[:, :1] / 100)
    x, y = frames[..., 2].round().long().unbind(-1)
    pixel = y.clamp(0, maps.height - 1) * maps.width + x.clamp(0, maps.width - 1)
    found = responses.abs() > 1e-3  # kornia fills its quota with blanks, and with noise on flat ground
    member = F.one_hot(maps.regions.flatten(1).gather(1, pixel), maps.count).mT * found[:, None]
    count = member.sum(-1, keepdim=True)
    return torch.where(count > 0, member.float() @ descriptors.nan_to_num() / count.clamp_min(1), dense)
