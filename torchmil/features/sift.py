"""SIFT descriptors from kornia, pooled per region."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchmil.features.maps import RegionMaps
from torchmil.kernels.texture import dense_sift
from torchmil.runtime import seeded

_KEYPOINTS = 256
_SMALLEST_FOR_KEYPOINTS = 48


@cache
def _detector(device: torch.device) -> nn.Module:
    """kornia's module holds constants as parameters, so it is frozen and kept out of model files."""
    from kornia.feature import SIFTFeatureScaleSpace

    with seeded(0), torch.inference_mode(False):  # its layers draw weights that are then overwritten
        module = SIFTFeatureScaleSpace(_KEYPOINTS, descriptor_backend="pyramid")
        return module.requires_grad_(False).eval().to(device, torch.float32)


def sift(maps: RegionMaps) -> Tensor:
    """128: the mean of upright RootSIFT descriptors 32 pixels wide, on a grid of 8 pixels."""
    return maps.mean(dense_sift(maps.first_level, 200.0), 8)  # white has an LL of 200


def sift_keypoints(maps: RegionMaps) -> Tensor:
    """128: the mean descriptor of the oriented keypoints in each region; `sift` where there are none."""
    dense, regions = sift(maps), maps.regions
    if min(regions.height, regions.width) < _SMALLEST_FOR_KEYPOINTS:
        return dense
    frames, responses, descriptors = _detector(dense.device)(maps.luv[:, :1] / 100)
    x, y = frames[..., 2].round().long().unbind(-1)
    pixel = y.clamp(0, regions.height - 1) * regions.width + x.clamp(0, regions.width - 1)
    found = responses.abs() > 1e-3  # kornia fills its quota with blanks, and with noise on flat ground
    member = F.one_hot(regions.ids.flatten(1).gather(1, pixel), regions.count).mT * found[:, None]
    count = member.sum(-1, keepdim=True)
    return torch.where(count > 0, member.float() @ descriptors.nan_to_num() / count.clamp_min(1), dense)
