"""The steps from pixels to masks that no graph can hold, as ``torch.library`` operators.

An exported model of images calls them, so import this module before ``torch.export.load``.
"""

import json
from collections.abc import Sequence
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from torchmil.core.devices import constant, upload
from torchmil.core.padding import padded
from torchmil.extraction.features.region_features import RegionFeatures
from torchmil.extraction.segmentation import SEGMENTERS
from torchmil.extraction.segmentation.base import Segmenter
from torchmil.functional import check_images
from torchmil.io.images.reading import working_pixels
from torchmil.io.slides.stain import normalize_each
from torchmil.kernels.color import unit_rgb
from torchmil.kernels.regions import BANDS, without_gaps


@torch.library.custom_op("torchmil::as_pixels", mutates_args=())
def as_pixels(images: Tensor) -> Tensor:
    """uint8, from that or from floats in 0..1. A graph would assume its example's type, and check nothing."""
    check_images(images)
    if images.dtype == torch.uint8:
        return images.clone(memory_format=torch.contiguous_format)  # an operator may not return its input
    return (255 * unit_rgb(images)).round().to(torch.uint8)


@as_pixels.register_fake
def _shape_of_pixels(images: Tensor) -> Tensor:
    return images.new_empty(images.shape, dtype=torch.uint8)


@torch.library.custom_op("torchmil::cut", mutates_args=())
def cut(
    pixels: Tensor,
    cells: Tensor | None,
    extent: list[int],
    segmenter: str,
    sources: str,
    count: int,
    width: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """The ``(B, H, W)`` regions of ``(B, 3, H, W)`` uint8 images, and what `describe` says of them.

    Args:
        cells: a network's map, for a cut that reads one.
        extent: the images' own height and width. The rest is padding, in which the regions are mirrored too.
        segmenter: its description, and its "revision", as JSON.
        width: how many features the sources have.
    """
    regions = _segmenter(segmenter)(pixels, cells)[:, : extent[0], : extent[1]]
    regions = padded(without_gaps(regions, count), pixels.shape[2:])
    return regions, *describe(pixels, regions, extent, sources, count)


@cut.register_fake
def _shapes_of_cut(
    pixels: Tensor,
    cells: Tensor | None,
    extent: list[int],
    segmenter: str,
    sources: str,
    count: int,
    width: int,
) -> tuple[Tensor, Tensor, Tensor]:
    batch, _, rows, columns = pixels.shape
    return (
        pixels.new_empty((batch, rows, columns), dtype=torch.int64),
        pixels.new_empty((batch, count, width), dtype=torch.float32),
        pixels.new_empty((batch, count, BANDS), dtype=torch.float32),
    )


@lru_cache
def _segmenter(text: str) -> Segmenter:
    description = json.loads(text)
    segmenter = SEGMENTERS.build(description)
    segmenter.revision = description["revision"]
    return segmenter


def describe(
    pixels: Tensor, regions: Tensor, extent: Sequence[int], sources: str, count: int
) -> tuple[Tensor, Tensor]:
    """The regions' ``(B, count, width)`` built-in features and ``(B, count, 3)`` areas, padded with zeros.

    The ``sources`` are names that are joined by "+".
    """
    bags = RegionFeatures(sources)(pixels, regions, extents=extents_of(regions, extent))
    assert bags.areas is not None
    features, areas = (each.padded()[0] for each in (bags, bags.with_instances(bags.areas)))
    padding = 0, 0, 0, count - features.shape[1]
    return F.pad(features, padding), F.pad(areas, padding)


def extents_of(regions: Tensor, extent: Sequence[int]) -> Tensor:
    """``(B, 2)``, for the regions of padded images that all have the same height and width."""
    return constant(tuple(extent), regions, torch.int64).expand(regions.shape[0], -1)


@torch.library.custom_op("torchmil::resize", mutates_args=())
def resize(pixels: Tensor, size: int, adapts_shapes: bool, height: int, width: int) -> Tensor:
    """``(B, 3, H, W)`` uint8 images as a model of that size reads them, which is at that height and width."""
    return upload(
        torch.stack([working_pixels(each, size, adapts_shapes) for each in pixels.cpu()]), pixels.device
    ).contiguous()


@resize.register_fake
def _shape_of_resize(pixels: Tensor, size: int, adapts_shapes: bool, height: int, width: int) -> Tensor:
    return pixels.new_empty((pixels.shape[0], 3, height, width))


normalize_stain = torch.library.custom_op("torchmil::normalize_stain", normalize_each, mutates_args=())
normalize_stain.register_fake(lambda images, reference: torch.empty_like(images))
