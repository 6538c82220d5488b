"""What the segmenters share: input checks, chunks of images, and the way back to full size."""

import math
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchmil.core.devices import full_precision
from torchmil.core.layouts import enlarge
from torchmil.core.memory import images_per_chunk, spans
from torchmil.core.types import Record
from torchmil.functional import check_images
from torchmil.kernels.color import rgb_to_luv, unit_rgb
from torchmil.kernels.superpixels import Grid, components, join_strays

# Make regions connected, on any graph given as ``(B, N, K)`` lists of neighbours.


def pixel_neighbours(batch: int, height: int, width: int, device: torch.device) -> Tensor:
    """``(B, H W, 4)``; at the border a pixel stands in for the missing neighbour."""
    return Grid(height, width, 1).window(1, device)[0][:, 1::2].expand(batch, -1, -1).contiguous()


def keep_largest(labels: Tensor, neighbours: Tensor, contrast: Tensor, pixels: Tensor, count: int) -> Tensor:
    """Keep the ``count`` largest connected pieces, numbered by size, and join the rest to them.

    A stray piece goes whole to the kept region across its border of lowest ``contrast (B, N, K)``.
    ``pixels (B, N)`` are whole numbers, which add up alike in any order.
    """
    piece = components(labels, neighbours)
    count = min(count, labels.shape[1])
    sizes, roots = torch.zeros_like(pixels).scatter_add_(1, piece, pixels).sort(descending=True, stable=True)
    ranks = torch.where(sizes[:, :count] > 0, torch.arange(count, device=labels.device), -1)
    region = torch.full_like(piece, -1).scatter_(1, roots[:, :count], ranks).gather(1, piece)
    return join_strays(region, piece, neighbours, (contrast * 64).round(), count).clamp_min(0)


class Segmenter(nn.Module):
    """``(B, 3, H, W)``, uint8 or float in 0..1, to ``(B, H, W)`` int64 regions numbered from 0."""

    memory_budget: int | None
    revision = 2  # of the method. A model file records it, so that its regions never change

    @property
    def reads_features(self) -> bool:
        """Whether the cut can use a backbone's map."""
        return False

    def settings(self) -> Record:
        """Every constructor argument that shapes the result."""
        raise NotImplementedError

    def with_settings(self, **changes: object) -> Self:
        """A copy with some other arguments."""
        usual = type(self)().settings()  # a default may depend on what is changed
        own = {name: value for name, value in self.settings().items() if value != usual.get(name)}
        changed = type(self)(**{**own, "memory_budget": self.memory_budget, **changes})
        changed.revision = self.revision
        return changed

    def _bytes_per_image(self, height: int, width: int) -> int:
        raise NotImplementedError

    def _segment(self, images: Tensor, cells: Tensor | None, filters: Tensor | None) -> Tensor:
        """Regions at any size up to the images' own."""
        raise NotImplementedError

    @full_precision
    @torch.no_grad()
    def forward(self, images: Tensor, cells: Tensor | None = None, filters: Tensor | None = None) -> Tensor:
        """``cells`` is a ``(B, C, h, w)`` feature map of the images, for a cut that reads one.

        Without that, such a cut reads what `run_filters` gives. Pass that as ``filters`` if you have it.
        """
        check_images(images)
        height, width = images.shape[-2:]
        step = images_per_chunk(self.memory_budget, images.device, self._bytes_per_image(height, width))
        parts = []
        for span in spans(len(images), step):
            maps = (None if each is None else each[span] for each in (cells, filters))
            parts.append(self._segment(images[span], *maps))
        return enlarge(torch.cat(parts), height, width)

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
        return rgb_to_luv(images.to(torch.uint8), True)
    if images.shape[-2:] != (height, width):
        images = F.interpolate(images.float(), (height, width), mode="bilinear", antialias=True).round_()
    return rgb_to_luv(images.to(torch.uint8))
