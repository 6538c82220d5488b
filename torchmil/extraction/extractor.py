"""The stages that turn a batch of images into bags."""

import copy
import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from torchmil.core.bags import Bags
from torchmil.core.errors import InputError, check_count
from torchmil.core.padding import padded_shape
from torchmil.extraction.features.backbones import Backbone
from torchmil.extraction.features.region_features import Features, RegionFeatures
from torchmil.extraction.filters import run_filters
from torchmil.extraction.segmentation.base import Segmenter
from torchmil.io.images.pixels import PixelScale
from torchmil.io.slides.stain import REFERENCE, normalize_each
from torchmil.io.slides.tiling import Tiling
from torchmil.kernels.color import rgb_to_luv

Cut = Callable[..., Tensor]
"""A segmenter, or any function from ``(B, 3, H, W)`` images to their ``(B, H, W)`` regions."""


class Extracted(NamedTuple):
    """What an `Extractor` makes of ``(B, 3, H, W)`` images.

    Attributes:
        regions: ``(B, H, W)``.
        maps, filters: the networks' maps or else the filters, if the cut has read them and cells can too.
    """

    bags: Bags
    regions: Tensor
    maps: dict[str, Tensor]
    filters: Tensor | None = None


class Extractor(nn.Module):
    """A segmenter, region features and a working size: all that decides what bag an image becomes."""

    tiling: Tiling | None = None  # only an extractor of slides has one
    scale = PixelScale()
    adapts_shapes = False  # see `adapt_to_images`
    stain_reference: Tensor

    def __init__(self, segmenter: Cut, features: Features, size: int, stain: bool = False) -> None:
        super().__init__()
        check_count("size", size)
        if isinstance(segmenter, type) or not callable(segmenter):
            raise InputError(f"segmenter must be a module such as NCut(), got {segmenter!r}")
        self.segmenter: Any = copy.deepcopy(segmenter)  # None for tiles
        self.size = size
        self.stain = stain
        if stain:
            self.register_buffer("stain_reference", torch.tensor(REFERENCE, device="cpu"))
        features = copy.deepcopy(features)
        self.features: Any = features if _makes_bags(features) else RegionFeatures(features)
        self.device = torch.device("cpu")
        self.batch_size: int | None = None
        self.eval()

    def place(self, device: torch.device, batch_size: int | None) -> Self:
        """Move to a device. Small batches suit a CPU's caches, and large ones a GPU."""
        check_count("batch_size", batch_size, optional=True)
        self.device = device
        self.batch_size = batch_size or (max(16, torch.get_num_threads()) if device.type == "cpu" else 64)
        return self.to(device)

    def adapt_to_images(self) -> None:
        """Pad the images, work on long ones at a `stretched` size, and run backbones at the images' size.

        Extractors that were stored without this go on without it, so that their bags keep their meaning.
        """
        if self.tiling is not None:
            return
        self.adapts_shapes = True
        for backbone in self.features.modules():
            if isinstance(backbone, Backbone):
                backbone.settings = backbone.settings | {"follows_image": True}

    @property
    def pads(self) -> bool:
        """Whether images are padded to a few shapes. A user's own stage gets no padding."""
        is_built_in = isinstance(self.segmenter, Segmenter) and type(self.features) is RegionFeatures
        return self.adapts_shapes and is_built_in

    def frame(self, shape: Sequence[int]) -> tuple[int, int]:
        """The shape in which an image of that working size is extracted."""
        return padded_shape(shape) if self.pads else (shape[0], shape[1])

    @property
    def feature_names(self) -> list[str]:
        """The feature sources, or the class of a user's own stage."""
        return getattr(self.features, "names", [type(self.features).__name__])

    @property
    def cut_revision(self) -> int:
        return getattr(self.segmenter, "revision", Segmenter.revision)

    @property
    def shares_networks(self) -> bool:
        """Whether the cut reads the features' own maps."""
        return getattr(self.segmenter, "reads_features", False) and type(self.features) is RegionFeatures

    def forward(self, images: Tensor) -> tuple[Bags, Tensor]:
        """``(B, 3, H, W)`` uint8 to the bags and the ``(B, H, W)`` regions."""
        return self.with_maps(images)[:2]

    @torch.no_grad()
    def with_maps(self, images: Tensor, extents: Tensor | None = None) -> Extracted:
        """`forward`, and the maps that the stages share. Each network and each filter runs once.

        For padded images, ``extents`` are their own ``(B, 2)`` heights and widths. The regions go on into
        the padding, but the bags describe none of it.
        """
        if self.stain:
            images = normalize_each(images, self.stain_reference)
        describe = partial(self.features, images, **({} if extents is None else {"extents": extents}))
        if not self.shares_networks:
            regions = self.cut(images)
            return Extracted(describe(regions), regions, {})
        maps = self.features.network_maps(images)
        if maps or self.cut_revision == 1:
            regions = self.cut(images, *list(maps.values())[:1])
            return Extracted(describe(regions, maps), regions, maps)
        luv = rgb_to_luv(images)
        filters = run_filters(luv)
        regions = self.segmenter(images, filters=filters)
        of_cells = None if self.stain else filters  # cells see an image in its own stain
        return Extracted(describe(regions, luv=luv), regions, {}, of_cells)

    def cut(self, images: Tensor, *cells: Tensor) -> Tensor:
        """The regions, numbered from 0 without gaps."""
        regions = self.segmenter(images, *cells)
        return regions if isinstance(self.segmenter, Segmenter) else _renumber(regions, images)


def _makes_bags(features: Features) -> bool:
    """Whether this is a whole stage, (images, regions) -> Bags, rather than a spec or a feature map."""
    if not isinstance(features, nn.Module):
        return False
    try:
        parameters = inspect.signature(features.forward).parameters.values()
    except ValueError:  # a TorchScript module has no signature
        return False
    return sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters) == 2


def _renumber(regions: ArrayLike, images: Tensor) -> Tensor:
    """Number the regions from 0 without gaps, which a user's segmenter need not do."""
    regions = torch.as_tensor(regions, device=images.device)
    if regions.shape != images[:, 0].shape:
        raise InputError(
            f"the segmenter must return the shape {tuple(images[:, 0].shape)}, got {tuple(regions.shape)}"
        )
    return torch.stack([image.unique(return_inverse=True)[1] for image in regions])
