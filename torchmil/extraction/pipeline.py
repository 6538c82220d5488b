"""The stages that turn a batch of images into bags."""

import copy
import inspect
from typing import Any, Self

import torch
from torch import Tensor, nn

from torchmil.bags import Bags
from torchmil.errors import InputError, check_count
from torchmil.features.backbones import Backbone
from torchmil.features.region_features import RegionFeatures
from torchmil.io.images.scale import PixelScale
from torchmil.segmentation.base import Segmenter
from torchmil.slides.stain import REFERENCE, normalize_each


class Extractor(nn.Module):
    """A segmenter, region features and a working size: all that decides what bag an image becomes."""

    tiling: Any = None  # only an extractor of slides has one
    scale = PixelScale()
    keeps_oblongs = False  # see `keep_detail`
    stain_reference: Tensor

    def __init__(self, segmenter: Any, features: Any, size: int, stain: bool = False) -> None:
        super().__init__()
        check_count("size", size)
        if isinstance(segmenter, type) or not callable(segmenter):
            raise InputError(f"segmenter must be a module such as NCut(), got {segmenter!r}")
        self.segmenter = copy.deepcopy(segmenter)
        self.size = size
        self.stain = stain
        if stain:
            self.register_buffer("stain_reference", torch.tensor(REFERENCE, device="cpu"))
        features = copy.deepcopy(features)
        self.features = features if _makes_bags(features) else RegionFeatures(features)
        self.device = torch.device("cpu")
        self.batch_size: int | None = None
        self.eval()

    def place(self, device: torch.device, batch_size: int | None) -> Self:
        """Move to a device. Small batches suit a CPU's caches, and large ones a GPU."""
        check_count("batch_size", batch_size, optional=True)
        self.device = device
        self.batch_size = batch_size or (max(16, torch.get_num_threads()) if device.type == "cpu" else 64)
        return self.to(device)

    def keep_detail(self) -> None:
        """Let an oblong image be longer than the working size, and run backbones at that size too.

        Extractors that were stored without this go on without it, so that their bags keep their meaning.
        """
        if self.tiling is not None:
            return
        self.keeps_oblongs = True
        for backbone in self.features.modules():
            if isinstance(backbone, Backbone):
                backbone.settings = backbone.settings | {"follows_image": True}

    @property
    def feature_names(self) -> list[str]:
        """The feature sources, or the class of a user's own stage."""
        return getattr(self.features, "names", [type(self.features).__name__])

    @property
    def shares_networks(self) -> bool:
        """Whether the cut reads the features' own maps."""
        return getattr(self.segmenter, "reads_features", False) and type(self.features) is RegionFeatures

    def forward(self, images: Tensor) -> tuple[Bags, Tensor]:
        """``(B, 3, H, W)`` uint8 to the bags and the ``(B, H, W)`` regions."""
        return self.with_maps(images)[:2]

    @torch.no_grad()
    def with_maps(self, images: Tensor) -> tuple[Bags, Tensor, dict[str, Tensor]]:
        """`forward`, and the networks' maps if the cut shares them. Each network runs once."""
        if self.stain:
            images = normalize_each(images, self.stain_reference)
        if self.shares_networks:
            cells = self.features.network_maps(images)
            regions = self.segmenter(images, *list(cells.values())[:1])
            return self.features(images, regions, cells), regions, cells
        regions = self.segmenter(images)
        if not isinstance(self.segmenter, Segmenter):
            regions = _renumber(regions, images)
        return self.features(images, regions), regions, {}


def _makes_bags(features: Any) -> bool:
    """Whether this is a whole stage, (images, regions) -> Bags, rather than a spec or a feature map."""
    if not isinstance(features, nn.Module):
        return False
    try:
        parameters = inspect.signature(features.forward).parameters.values()
    except ValueError:  # a TorchScript module has no signature
        return False
    return sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters) == 2


def _renumber(regions: Any, images: Tensor) -> Tensor:
    """Number the regions from 0 without gaps, which a user's segmenter need not do."""
    regions = torch.as_tensor(regions, device=images.device)
    if regions.shape != images[:, 0].shape:
        raise InputError(
            f"the segmenter must return the shape {tuple(images[:, 0].shape)}, got {tuple(regions.shape)}"
        )
    return torch.stack([image.unique(return_inverse=True)[1] for image in regions])
