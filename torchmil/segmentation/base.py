"""What the segmenters share: input checks, chunks of images, and the way back to full size."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchmil.functional.color import check_images, rgb_to_luv, unit_rgb
from torchmil.runtime import chunk_budget, full_precision


class Segmenter(nn.Module):
    """``(B, 3, H, W)``, uint8 or float in 0..1, to ``(B, H, W)`` int64 regions numbered from 0."""

    memory_budget: int | None

    def settings(self) -> dict[str, Any]:
        """Every constructor argument that shapes the result."""
        raise NotImplementedError

    def _bytes_per_image(self, height: int, width: int) -> int:
        raise NotImplementedError

    def _segment(self, images: Tensor) -> Tensor:
        """Regions at any size up to the images' own."""
        raise NotImplementedError

    @full_precision
    @torch.no_grad()
    def forward(self, images: Tensor) -> Tensor:
        check_images(images)
        height, width = images.shape[-2:]
        step = chunk_budget(self.memory_budget, images.device) // self._bytes_per_image(height, width)
        regions = torch.cat([self._segment(part) for part in images.split(max(1, step))])
        return enlarge(regions, height, width)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.settings().items())


def bounded_size(height: int, width: int, pixels: int) -> tuple[int, int]:
    """The same shape with at most about ``pixels`` pixels, and never larger."""
    scale = min(1.0, math.sqrt(pixels / (height * width)))
    return min(pixels, max(1, round(height * scale))), min(pixels, max(1, round(width * scale)))


def shrink_to_luv(images: Tensor, height: int, width: int) -> Tensor:
    """Resample and convert to float32 LUV. 8-bit and float copies of an image give the same result."""
    if images.dtype != torch.uint8:
        images = unit_rgb(images).mul(255).round_()
    if images.shape[-2:] == (2 * height, 2 * width):  # the usual case, where a plain mean is far quicker
        rows = images[..., 0::2, :].to(torch.int16) + images[..., 1::2, :].to(torch.int16)
        images = (rows[..., 0::2] + rows[..., 1::2]).float().div_(4).round_()
    elif images.shape[-2:] != (height, width):
        images = F.interpolate(images.float(), (height, width), mode="bilinear", antialias=True).round_()
    return rgb_to_luv(images.to(torch.uint8))


def enlarge(regions: Tensor, height: int, width: int) -> Tensor:
    """Nearest-neighbour resampling of ``(..., h, w)`` labels. Enlarging keeps regions connected."""
    for dim, size in ((-1, width), (-2, height)):
        if regions.shape[dim] != size:
            centres = 2 * torch.arange(size, device=regions.device) + 1
            index = centres * regions.shape[dim] // (2 * size)
            if dim == -1:
                regions = regions.gather(-1, index.expand(*regions.shape[:-1], -1))
            else:
                regions = regions.index_select(-2, index)
    return regions
